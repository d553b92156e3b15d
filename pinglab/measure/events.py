"""Argument checks, binning and blockwise iteration shared by the measurements."""

from collections.abc import Iterator

import numpy as np
from scipy.ndimage import gaussian_filter1d

from pinglab.errors import InputError, require_positive
from pinglab.io.memory import require_memory
from pinglab.models.timesteps import floor_to_steps
from pinglab.simulation.spikes import Spikes

# A block of about this many spikes and steps keeps every temporary array in cache.
_BLOCK_SIZE = 2**17
# Relative tolerance at the edge of a bin or a band.
ROUNDING = 1e-12
_KERNEL_RADIUS_SDS = 4


def require_spikes(spikes: Spikes, field: str = "spikes") -> None:
    """Refuse `spikes` with an axis of length 0."""
    if 0 in spikes.shape:
        raise InputError(
            f"{field} has shape {list(spikes.shape)}; give at least one step, presentation and cell"
        )


def require_together(**populations: Spikes) -> None:
    """Require equal steps, presentations and `dt_ms`."""
    for field, spikes in populations.items():
        require_spikes(spikes, field)
    grids = {
        field: (spikes.n_steps, spikes.batch, spikes.dt_ms) for field, spikes in populations.items()
    }
    if len(set(grids.values())) > 1:
        raise InputError(f"(steps, presentations, dt_ms) differ: {grids}; use one recording")


def require_count(field: str, value: int, minimum: int = 1) -> None:
    if value < minimum:
        raise InputError(f"{field} = {value!r}: must be an integer, {minimum} or more")


def get_bin_index(times_ms: np.ndarray, width_ms: float) -> np.ndarray:
    """Return each time's bin. A time within rounding error of an edge counts as on it."""
    precision = float(np.finfo(times_ms.dtype).eps) if times_ms.dtype.kind == "f" else 0.0
    position = times_ms.astype(np.float64) / width_ms
    tolerance = np.minimum(position * max(ROUNDING, precision), 0.5)
    return np.floor(position + tolerance).astype(np.int64)


def get_step_bins(spikes: Spikes, bin_ms: float) -> tuple[np.ndarray, int]:
    """Return each step's bin, and the number of complete bins, which is any remainder's index."""
    require_positive("bin_ms", bin_ms)
    if bin_ms < spikes.dt_ms * (1 - ROUNDING):
        raise InputError(
            f"bin_ms = {bin_ms} is under the spikes' dt_ms = {spikes.dt_ms}; use a wider bin"
        )
    bins = get_bin_index(np.arange(spikes.n_steps + 1) * spikes.dt_ms, bin_ms)
    return bins[:-1], int(bins[-1])


def iter_blocks(*populations: Spikes) -> Iterator[tuple[Spikes, ...]]:
    """Yield consecutive blocks of presentations, aligned across `populations`."""
    batch = populations[0].batch
    size = sum(spikes.n_spikes + spikes.n_steps * batch for spikes in populations)
    stride = max(1, _BLOCK_SIZE * batch // size)
    for start in range(0, batch, stride):
        stop = min(start + stride, batch)
        yield tuple(spikes.take_presentations(start, stop) for spikes in populations)


def count_per_step(spikes: Spikes) -> np.ndarray:
    """Return the population's spike counts [batch, time]."""
    size = spikes.batch * spikes.n_steps
    require_memory(8 * size, "the population's counts", "use a larger dt_ms or a shorter recording")
    return np.bincount(spikes.indices // spikes.n_cells, minlength=size).reshape(spikes.batch, -1)


def count_per_bin(spikes: Spikes, bin_ms: float) -> np.ndarray:
    """Return the population's spike counts [batch, bin], in complete bins."""
    bins, n_bins = get_step_bins(spikes, bin_ms)
    first_steps = np.flatnonzero(np.diff(bins, prepend=-1))
    sums = [
        np.add.reduceat(count_per_step(block), first_steps, axis=1)
        for (block,) in iter_blocks(spikes)
    ]
    return np.concatenate(sums)[:, :n_bins]


def smooth(rows: np.ndarray, sd_ms: float, dt_ms: float) -> np.ndarray:
    """Convolve `rows` [batch, time] with a unit-sum Gaussian, truncated at ±4 SD, zero-padded."""
    radius = floor_to_steps(_KERNEL_RADIUS_SDS * sd_ms, dt_ms)
    return gaussian_filter1d(rows, sd_ms / dt_ms, output=float, mode="constant", radius=radius)
