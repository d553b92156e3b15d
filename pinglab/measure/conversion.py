"""Conversion of spike times to `Spikes`. No spike is dropped."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from pinglab.arguments import check_arguments
from pinglab.arguments.arrays import require_all, to_real_array
from pinglab.errors import InputError
from pinglab.measure.events import get_bin_index, require_count
from pinglab.models.timesteps import to_presentation_steps
from pinglab.simulation.spikes import Spikes


@check_arguments
def from_times(
    times_ms: ArrayLike,
    cells: ArrayLike,
    *,
    n_cells: int,
    duration_ms: float,
    dt_ms: float = 0.1,
    presentations: ArrayLike | None = None,
    batch: int = 1,
) -> Spikes:
    """Build `Spikes` from spike times, in any order.

    Parameters
    ----------
    times_ms, cells, presentations
        Each spike's time, cell index and presentation index (default 0), as arrays [spike].
    n_cells, duration_ms, dt_ms, batch
        The recording's extent. Silent cells and silent time count towards a rate.

    Raises
    ------
    InputError
        If a spike is outside the extent, or a cell has two spikes in one step.
    """
    require_count("n_cells", n_cells)
    require_count("batch", batch)
    n_steps = to_presentation_steps(duration_ms, dt_ms)
    steps = _to_steps(times_ms, "times_ms", n_steps, dt_ms)
    presentation_indices = np.zeros_like(steps) if presentations is None else presentations
    return Spikes.from_events(
        steps,
        _to_indices(presentation_indices, "presentations", len(steps), "batch", batch),
        _to_indices(cells, "cells", len(steps), "n_cells", n_cells),
        (n_steps, batch, n_cells),
        dt_ms,
    )


@check_arguments
def from_trains(
    trains_ms: Iterable[ArrayLike], *, duration_ms: float, dt_ms: float = 0.1
) -> Spikes:
    """Build one presentation of `Spikes` from an array of spike times in ms for each cell.

    Raises
    ------
    InputError
        If a time is outside `duration_ms`, or a cell has two spikes in one step.
    """
    if isinstance(trains_ms, Mapping):
        raise InputError("trains_ms is a mapping; pass its .values(), in the order of the cells")
    n_steps = to_presentation_steps(duration_ms, dt_ms)
    trains = [
        _to_steps(train, f"trains_ms[{cell}]", n_steps, dt_ms)
        for cell, train in enumerate(trains_ms)
    ]
    if not trains:
        raise InputError("trains_ms is empty; give an array of times for each cell")
    cells = np.repeat(np.arange(len(trains)), [len(train) for train in trains])
    shape = n_steps, 1, len(trains)
    return Spikes.from_events(np.concatenate(trains), np.zeros_like(cells), cells, shape, dt_ms)


def _to_steps(times_ms: ArrayLike, field: str, n_steps: int, dt_ms: float) -> np.ndarray:
    times = to_real_array(times_ms, field)
    if times.ndim != 1:
        raise InputError(f"{field} has shape {list(times.shape)}; give a flat array of times")
    require_all(np.isfinite(times) & (times >= 0), times, field, "must be finite, and 0 or more")
    end_ms = n_steps * dt_ms
    late_hint = (
        f"must be before the last complete step ends, at {end_ms:.12g} ms; raise duration_ms"
    )
    require_all(times <= 2 * end_ms, times, field, late_hint)
    steps = get_bin_index(times, dt_ms)
    require_all(steps < n_steps, times, field, late_hint)
    return steps


def _to_indices(
    values: ArrayLike, field: str, spike_count: int, size_field: str, size: int
) -> np.ndarray:
    """Validate integer indices, which a text file may have stored as floats."""
    indices = to_real_array(values, field)
    if indices.shape != (spike_count,):
        raise InputError(
            f"{field} has shape {list(indices.shape)}; give one for each of the {spike_count} times"
        )
    valid = (indices >= 0) & (indices < size) & (indices == np.floor(indices))
    require_all(valid, indices, field, f"must be an integer from 0 to under {size_field} = {size}")
    return indices.astype(np.int64)
