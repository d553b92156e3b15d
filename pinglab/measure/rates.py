"""Firing rates. Silent cells count, so silence is 0 Hz."""

from typing import Literal

import numpy as np

from pinglab.arguments import check_arguments
from pinglab.errors import InputError
from pinglab.measure.events import count_per_bin, get_step_bins, iter_blocks, require_spikes
from pinglab.simulation.spikes import Spikes


@check_arguments
def rate_hz(spikes: Spikes) -> float:
    """Return the mean firing rate in Hz over cells, time and presentations."""
    require_spikes(spikes)
    return 1000 * spikes.n_spikes / (spikes.n_cells * spikes.batch * spikes.duration_ms)


@check_arguments
def rates_hz(spikes: Spikes, per: Literal["cell", "presentation"]) -> np.ndarray:
    """Return rates in Hz: [cell] averaged over presentations, or [batch] averaged over cells."""
    require_spikes(spikes)
    if per == "cell":
        totals = sum(
            np.bincount(block.cells, minlength=block.n_cells) for (block,) in iter_blocks(spikes)
        )
        return np.asarray(totals) * (1000 / (spikes.batch * spikes.duration_ms))
    starts = np.arange(spikes.batch + 1) * spikes.n_steps * spikes.n_cells
    counts = np.diff(np.searchsorted(spikes.indices, starts))
    return counts * (1000 / (spikes.n_cells * spikes.duration_ms))


@check_arguments
def population_rate_hz(spikes: Spikes, bin_ms: float | None = None) -> np.ndarray:
    """Return the cells' mean rate [bin, batch] in Hz, in complete bins, by default of one step.

    Raises
    ------
    InputError
        If `bin_ms` is shorter than a step or longer than the recording.
    """
    require_spikes(spikes)
    bin_ms = spikes.dt_ms if bin_ms is None else bin_ms
    bins, n_bins = get_step_bins(spikes, bin_ms)
    if n_bins == 0:
        raise InputError(
            f"bin_ms = {bin_ms}: must be within the recording's {spikes.duration_ms:g} ms"
        )
    # Bins hold unequal numbers of steps when dt does not divide them.
    widths_ms = np.bincount(bins)[:n_bins] * spikes.dt_ms
    return (count_per_bin(spikes, bin_ms) * (1000 / spikes.n_cells) / widths_ms).T
