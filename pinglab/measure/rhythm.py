"""A population's rhythm in the time domain: its autocorrelogram, bursts and cycles."""

from dataclasses import dataclass, field

import numpy as np
from scipy.signal import find_peaks

from pinglab.arguments import check_arguments
from pinglab.errors import InputError, require_positive
from pinglab.measure.events import (
    count_per_bin,
    count_per_step,
    get_step_bins,
    iter_blocks,
    require_count,
    require_spikes,
    require_together,
    smooth,
)
from pinglab.measure.spectra import spectrum
from pinglab.measure.undefined import Undefined
from pinglab.models.timesteps import floor_to_steps
from pinglab.simulation.spikes import Spikes
from pinglab.spec.random_streams import make_generator

_BIN_MS = 1.0
_MAX_LAG_BINS = 100
_SMOOTHING_MS = 1.0
_MIN_RELATIVE_HEIGHT = 0.05  # of the presentation's maximum
_COUNT_CLASSES = 4


@check_arguments
@dataclass(frozen=True, eq=False)
class Autocorrelogram:
    """Coincidences relative to chance, which is 1; NaN for silent or too short recordings.

    Attributes
    ----------
    lags_ms, raw, smoothed
        Arrays [lag].
    lobe_ms, trough_ms, rhythmicity
        The lags of the central lobe's maximum and of the first trough, and their contrast.
    """

    lags_ms: np.ndarray = field(repr=False)
    raw: np.ndarray = field(repr=False)
    smoothed: np.ndarray = field(repr=False)
    lobe_ms: float
    trough_ms: float
    rhythmicity: float


@check_arguments
@dataclass(frozen=True, eq=False)
class RhythmicityNull:
    """A shuffle test of rhythmicity.

    Attributes
    ----------
    observed, shuffled, chance
        The rhythmicity of the spikes, of each shuffle for which it is defined, and their mean.
    p_value
        (1 + shuffles at or above `observed`) / (1 + shuffles).
    """

    observed: float
    shuffled: np.ndarray = field(repr=False)
    chance: float
    p_value: float


@check_arguments
def autocorrelogram(spikes: Spikes) -> Autocorrelogram:
    """Compute the population autocorrelogram at 0–100 ms in 1-ms bins, pooling presentations."""
    require_spikes(spikes)
    return _correlate(count_per_bin(spikes, _BIN_MS))


@check_arguments
def rhythmicity(spikes: Spikes) -> float:
    """Return (lobe − trough) / (lobe + trough): near 0 for steady firing, 1 for sharp volleys."""
    return autocorrelogram(spikes).rhythmicity


@check_arguments
def rhythmicity_null(spikes: Spikes, n_shuffles: int = 200, seed: int = 0) -> RhythmicityNull:
    """Compare the rhythmicity with that of spikes moved to random steps of their presentation.

    Raises
    ------
    InputError
        If `n_shuffles` is under 1, or `seed` is negative.
    """
    require_spikes(spikes)
    require_count("n_shuffles", n_shuffles)
    rng = make_generator(seed, "rhythmicity null")
    counts = count_per_bin(spikes, _BIN_MS)
    observed = _correlate(counts).rhythmicity
    if isinstance(observed, Undefined):
        return RhythmicityNull(observed, np.empty(0), observed, observed)
    # Only the pooled counts matter, so draw those, and the cost does not grow with the spikes.
    bins, n_bins = get_step_bins(spikes, _BIN_MS)
    widths = np.bincount(bins)[:n_bins]
    totals, probabilities = counts.sum(1), widths / widths.sum()
    scores = np.array(
        [_correlate(rng.multinomial(totals, probabilities)).rhythmicity for _ in range(n_shuffles)]
    )
    shuffled = scores[~np.isnan(scores)]
    if not shuffled.size:
        undefined = Undefined(f"none of {n_shuffles} shuffles has a rhythmicity")
        return RhythmicityNull(observed, shuffled, undefined, undefined)
    p_value = (1 + np.count_nonzero(shuffled >= observed)) / (1 + len(shuffled))
    return RhythmicityNull(observed, shuffled, float(shuffled.mean()), float(p_value))


def _correlate(counts: np.ndarray) -> Autocorrelogram:
    """Compute the autocorrelogram of `counts` [batch, bin]."""
    n_bins = counts.shape[1]
    lags = np.arange(_MAX_LAG_BINS + 1)
    raw = smoothed = np.full(len(lags), np.nan)

    def make_undefined(reason: str) -> Autocorrelogram:
        undefined = Undefined(reason)
        return Autocorrelogram(lags * _BIN_MS, raw, smoothed, undefined, undefined, undefined)

    if n_bins <= len(lags):
        return make_undefined(f"it needs over {len(lags)} whole 1-ms bins, and there are {n_bins}")
    if not counts.any():
        return make_undefined("there are no spikes")
    # Integer sums are exact, whereas an FFT's rounding error would create spurious troughs.
    # Zero padding prevents products across presentations.
    flat = np.pad(counts.astype(np.float64), ((0, 0), (0, _MAX_LAG_BINS))).ravel()
    products = np.array([flat[:-lag] @ flat[lag:] for lag in lags[1:]])
    raw = products / (n_bins - lags[1:]) / np.sum(counts.mean(1) ** 2)
    raw = np.concatenate([raw[:1], raw])
    smoothed = np.convolve(raw, [0.25, 0.5, 0.25], "same")

    inner = smoothed[2:-1]
    troughs = 2 + np.flatnonzero((inner <= smoothed[1:-2]) & (inner < smoothed[3:]))
    if not troughs.size:
        return make_undefined("the autocorrelogram has no trough")
    trough = int(troughs[0])
    lobe = 1 + int(np.argmax(smoothed[1:trough]))
    if smoothed[lobe] == 0:
        return make_undefined("no two spikes are close enough in time to make a lobe")
    contrast = (smoothed[lobe] - smoothed[trough]) / (smoothed[lobe] + smoothed[trough])
    return Autocorrelogram(
        lags * _BIN_MS, raw, smoothed, lobe * _BIN_MS, trough * _BIN_MS, float(contrast)
    )


@check_arguments
@dataclass(frozen=True, eq=False)
class Bursts:
    """Burst positions: `steps` has one array of step indices per presentation."""

    steps: tuple[np.ndarray, ...]
    n_steps: int
    dt_ms: float

    @check_arguments
    def times_ms(self, presentation: int = 0) -> np.ndarray:
        """Return the burst times [burst] of one presentation, in ms."""
        return self._get_steps(presentation) * self.dt_ms

    @check_arguments
    def cycle_edges(self, presentation: int = 0) -> np.ndarray:
        """Return the step indices [cycle + 1] that bound the cycles; empty without a burst."""
        peaks = self._get_steps(presentation)
        if not peaks.size:
            return peaks
        return np.concatenate([[0], (peaks[:-1] + peaks[1:]) // 2, [self.n_steps]])

    def _get_steps(self, presentation: int) -> np.ndarray:
        if not -len(self.steps) <= presentation < len(self.steps):
            raise InputError(f"presentation = {presentation}: must be under {len(self.steps)}")
        return self.steps[presentation]


@check_arguments
@dataclass(frozen=True, eq=False)
class CycleCounts:
    """The distribution of spikes per cell and cycle.

    Attributes
    ----------
    counts, fractions
        Number and fraction of (cell, cycle) pairs with 0, 1, 2, and 3 or more spikes.
    n_cycles, n_left_out
        Number of cycles, and of presentations excluded for having no burst.
    frequency_hz
        The frequency that was used to separate bursts.
    """

    counts: np.ndarray
    fractions: tuple[float, ...]
    n_cycles: int
    n_left_out: int
    frequency_hz: float


@check_arguments
def bursts(spikes: Spikes, frequency_hz: float) -> Bursts:
    """Find peaks of the smoothed population count, at least half a period of `frequency_hz` apart.

    Raises
    ------
    InputError
        If `frequency_hz` is not finite and positive.
    """
    require_spikes(spikes)
    require_positive("frequency_hz", frequency_hz)
    min_separation_ms = min(500 / frequency_hz, spikes.duration_ms)
    distance = max(1, floor_to_steps(min_separation_ms, spikes.dt_ms))
    steps = tuple(
        find_peaks(row, height=_MIN_RELATIVE_HEIGHT * row.max(), distance=distance)[0]
        for (block,) in iter_blocks(spikes)
        for row in smooth(count_per_step(block), _SMOOTHING_MS, spikes.dt_ms)
    )
    return Bursts(steps, spikes.n_steps, spikes.dt_ms)


@check_arguments
def spikes_per_cycle(e: Spikes, i: Spikes, frequency_hz: float | None = None) -> CycleCounts:
    """Count the spikes of each cell of `e` in the cycles defined by the bursts of `i`.

    `frequency_hz` is the rhythm's frequency; by default the fundamental of `e`.

    Raises
    ------
    InputError
        If `e` and `i` differ in steps, presentations or `dt_ms`.
    """
    require_together(e=e, i=i)
    frequency_hz = spectrum(e).peak_hz() if frequency_hz is None else frequency_hz
    counts = np.zeros(_COUNT_CLASSES, np.int64)
    if isinstance(frequency_hz, Undefined):
        undefined = Undefined(f"the rhythm has no frequency: {frequency_hz.reason}")
        return CycleCounts(counts, (undefined,) * _COUNT_CLASSES, 0, e.batch, frequency_hz)

    n_cycles = n_left_out = 0
    for e_block, i_block in iter_blocks(e, i):
        block_bursts = bursts(i_block, frequency_hz)
        cycle_by_step = np.full((e_block.batch, e.n_steps), -1)
        for row, peaks in enumerate(block_bursts.steps):
            if peaks.size:
                lengths = np.diff(block_bursts.cycle_edges(row))
                cycle_by_step[row] = np.repeat(n_cycles + np.arange(len(peaks)), lengths)
            n_cycles += len(peaks)
            n_left_out += not peaks.size
        cycles = cycle_by_step.ravel()[e_block.indices // e.n_cells]
        pairs = (cycles * e.n_cells + e_block.cells)[cycles >= 0]
        _, spike_counts = np.unique(pairs, return_counts=True)
        classes = np.minimum(spike_counts, _COUNT_CLASSES - 1)
        counts += np.bincount(classes, minlength=_COUNT_CLASSES)
    counts[0] = n_cycles * e.n_cells - counts.sum()
    fractions: tuple[float, ...] = (Undefined("no presentation has a burst"),) * _COUNT_CLASSES
    if n_cycles:
        fractions = tuple((counts / counts.sum()).tolist())
    return CycleCounts(counts, fractions, n_cycles, n_left_out, frequency_hz)
