"""Spike-train statistics: interspike intervals, pairwise correlation and population lag."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.signal import fftconvolve

from pinglab.arguments import check_arguments
from pinglab.errors import InputError, require_positive
from pinglab.measure.events import (
    count_per_step,
    get_step_bins,
    iter_blocks,
    require_count,
    require_spikes,
    require_together,
    smooth,
)
from pinglab.measure.undefined import Undefined
from pinglab.models.timesteps import floor_to_steps
from pinglab.simulation.spikes import Spikes


@check_arguments
@dataclass(frozen=True)
class IntervalStatistics:
    """A summary of interspike intervals. A train is one cell in one presentation.

    Attributes
    ----------
    mean_ms, shortest_ms, n_intervals
        Mean, minimum and number of all intervals.
    cv, n_trains
        Sample SD over mean within a train, averaged over the `n_trains` with enough intervals.
    """

    mean_ms: float
    shortest_ms: float
    n_intervals: int
    cv: float
    n_trains: int


@check_arguments
def intervals_ms(spikes: Spikes) -> np.ndarray:
    """Return every interspike interval in ms, ordered by presentation, cell and time."""
    require_spikes(spikes)
    return np.concatenate([intervals * spikes.dt_ms for _, intervals in _iter_intervals(spikes)])


@check_arguments
def interval_statistics(spikes: Spikes, min_intervals: int = 2) -> IntervalStatistics:
    """Summarise the interspike intervals. A train needs `min_intervals` to enter the CV.

    Raises
    ------
    InputError
        If `min_intervals` is under 2.
    """
    require_spikes(spikes)
    require_count("min_intervals", min_intervals, minimum=2)
    n_intervals, total_steps, shortest_steps = 0, 0, spikes.n_steps
    n_trains, total_cv = 0, 0.0
    for trains, intervals in _iter_intervals(spikes):
        if not intervals.size:
            continue
        n_intervals += len(intervals)
        total_steps += int(intervals.sum())
        shortest_steps = min(shortest_steps, int(intervals.min()))
        starts = np.flatnonzero(np.diff(trains, prepend=-1))
        sizes = np.diff(starts, append=len(intervals))
        means = np.add.reduceat(intervals, starts) / sizes
        squares = np.add.reduceat((intervals - np.repeat(means, sizes)) ** 2, starts)
        is_eligible = sizes >= min_intervals
        n_trains += int(is_eligible.sum())
        deviations = np.sqrt(squares[is_eligible] / (sizes[is_eligible] - 1))
        total_cv += float(np.sum(deviations / means[is_eligible]))
    undefined_cv = Undefined(f"no cell fires {min_intervals + 1} times in one presentation")
    if not n_intervals:
        undefined = Undefined("no cell fires twice in one presentation")
        return IntervalStatistics(undefined, undefined, 0, undefined_cv, 0)
    return IntervalStatistics(
        mean_ms=total_steps / n_intervals * spikes.dt_ms,
        shortest_ms=shortest_steps * spikes.dt_ms,
        n_intervals=n_intervals,
        cv=total_cv / n_trains if n_trains else undefined_cv,
        n_trains=n_trains,
    )


def _iter_intervals(spikes: Spikes) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield, per block, each interval's train index and its length in steps."""
    for (block,) in iter_blocks(spikes):
        trains = block.presentations * block.n_cells + block.cells
        by_train = np.sort(trains * block.n_steps + block.steps)
        trains = by_train // block.n_steps
        is_same_train = trains[1:] == trains[:-1]
        yield trains[1:][is_same_train], np.diff(by_train)[is_same_train]


@check_arguments
def pairwise_correlation(spikes: Spikes, bin_ms: float = 5.0) -> float:
    """Return Pearson's r of binned counts, averaged over cell pairs and then presentations.

    A cell whose count is constant in a presentation, such as a silent one, is excluded there.

    Raises
    ------
    InputError
        If `bin_ms` is shorter than a step.
    """
    require_spikes(spikes)
    bins, n_bins = get_step_bins(spikes, bin_ms)
    if n_bins < 2:
        return Undefined(f"{spikes.duration_ms:g} ms holds under two bins of {bin_ms:g} ms")
    means = np.concatenate(
        [_compute_mean_correlations(block, bins, n_bins) for (block,) in iter_blocks(spikes)]
    )
    if not means.size:
        return Undefined("no presentation has two cells whose counts vary")
    return float(means.mean())


def _compute_mean_correlations(spikes: Spikes, bins: np.ndarray, n_bins: int) -> np.ndarray:
    """Return the mean r of each presentation that has a pair of varying cells.

    With z_i a cell's counts, centred and of unit length, |Σ z_i|² is the sum of r over all ordered
    pairs plus the number of cells, so the cost is linear in the spike count.
    """
    spike_bins = bins[spikes.steps]
    keys = (spikes.presentations * spikes.n_cells + spikes.cells) * n_bins + spike_bins
    keys, counts = np.unique(keys[spike_bins < n_bins], return_counts=True)
    trains = keys // n_bins
    starts = np.flatnonzero(np.diff(trains, prepend=-1))
    totals = np.add.reduceat(counts, starts)
    scaled_variances = n_bins * np.add.reduceat(counts**2, starts) - totals**2
    varies = scaled_variances > 0
    scales = varies * np.sqrt(n_bins / np.maximum(scaled_variances, 1))
    rows = trains // spikes.n_cells
    summed = np.bincount(
        rows * n_bins + keys - trains * n_bins,
        counts * np.repeat(scales, np.diff(starts, append=len(keys))),
        minlength=spikes.batch * n_bins,
    ).reshape(spikes.batch, n_bins)
    n_varying = np.bincount(rows[starts][varies], minlength=spikes.batch)
    has_pair = n_varying > 1
    return (n_bins * summed.var(1) - n_varying)[has_pair] / (n_varying * (n_varying - 1))[has_pair]


@check_arguments
def lag_ms(e: Spikes, i: Spikes, max_lag_ms: float = 10.0, smoothing_ms: float = 1.0) -> float:
    """Return the delay of `i` after `e` in ms: the peak of their counts' cross-covariance.

    Parameters
    ----------
    max_lag_ms, smoothing_ms
        The largest lag searched, and the SD of the Gaussian that smooths the counts.

    Raises
    ------
    InputError
        If `e` and `i` are from different recordings, or `max_lag_ms` is not between
        `smoothing_ms` and the duration.
    """
    require_together(e=e, i=i)
    require_positive("max_lag_ms", max_lag_ms)
    require_positive("smoothing_ms", smoothing_ms)
    if smoothing_ms > max_lag_ms:
        raise InputError(f"smoothing_ms = {smoothing_ms}: must be within max_lag_ms = {max_lag_ms}")
    max_lag_steps = floor_to_steps(max_lag_ms, e.dt_ms, "max_lag_ms")
    if not 1 <= max_lag_steps < e.n_steps:
        raise InputError(
            f"max_lag_ms = {max_lag_ms}: must be at least one step of {e.dt_ms} ms, and under the "
            f"recording's {e.duration_ms:g} ms"
        )
    if not (e.n_spikes and i.n_spikes):
        return Undefined(f"{'i' if e.n_spikes else 'e'} has no spikes")
    covariance = np.zeros(2 * max_lag_steps + 1)
    for pair in iter_blocks(e, i):
        leading, following = (_compute_fluctuations(block, smoothing_ms) for block in pair)
        full = fftconvolve(following, leading[:, ::-1], axes=1).sum(0)
        covariance += full[e.n_steps - 1 - max_lag_steps : e.n_steps + max_lag_steps]
    peak_index = int(np.argmax(covariance))
    if covariance[peak_index] <= 0:
        return Undefined(f"e and i do not rise together at any lag within {max_lag_ms:g} ms")
    if peak_index in (0, 2 * max_lag_steps):
        return Undefined(f"the covariance is still rising at max_lag_ms = {max_lag_ms:g}")
    return (peak_index - max_lag_steps) * e.dt_ms


def _compute_fluctuations(spikes: Spikes, smoothing_ms: float) -> np.ndarray:
    # Centring comes first, or the zero padding would give both populations the same two ramps.
    counts = count_per_step(spikes)
    return smooth(counts - counts.mean(1, keepdims=True), smoothing_ms, spikes.dt_ms)
