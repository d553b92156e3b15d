"""Power spectra, and the estimation of their peak."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.signal import find_peaks, periodogram

from pinglab.arguments import check_arguments
from pinglab.arguments.arrays import require_all, to_real_array
from pinglab.errors import InputError, require_positive
from pinglab.measure.events import ROUNDING, count_per_step, iter_blocks, require_spikes
from pinglab.measure.undefined import Undefined
from pinglab.models.units import UNITS
from pinglab.simulation.spikes import Spikes

_DEFAULT_LOW_HZ = 5.0
# Ratios to the power of the dominant peak. A peak at the first needs no other evidence; one
# between the two must also exceed its local noise floor. Below the second, a line is absent.
_COMPARABLE_RATIO = 0.5
_PRESENT_RATIO = 0.1
# A periodogram bin of noise exceeds 12 times its median with probability 2**-12.
_MIN_SIGNAL_TO_MEDIAN = 12.0
_MAX_MEDIAN_RADIUS_BINS = 200
# How far a fundamental may be from an exact divisor of the dominant frequency.
_TOLERANCE_BINS = 0.5
_RELATIVE_TOLERANCE = 0.04
# Irregular volleys spread each harmonic over a cluster of peaks.
_IRREGULAR_RELATIVE_TOLERANCE = 0.25
# Such a peak must exceed the spectrum's lower quartile by a factor that white noise never reaches.
_MIN_VOLLEY_RATIO = 60.0
# Of the harmonics below the dominant one. Doublets of volleys cancel some of them.
_MAX_ABSENT_FRACTION = 0.25
_MAX_ABSENT_FRACTION_IF_COMPARABLE = 0.35
# Under a Hann window, bins 0 and 1 hold the leakage of the mean and of any drift.
_FIRST_RESOLVED_BIN = 2


@check_arguments
@dataclass(frozen=True, eq=False)
class Spectrum:
    """A one-sided density: `power` [frequency] in `unit`²/Hz, averaged over presentations."""

    frequencies_hz: np.ndarray
    power: np.ndarray
    unit: str = "Hz"

    def __post_init__(self) -> None:
        if self.frequencies_hz.ndim != 1 or self.power.shape != self.frequencies_hz.shape:
            raise InputError(
                f"frequencies_hz has shape {list(self.frequencies_hz.shape)} and power "
                f"{list(self.power.shape)}; give two flat arrays of equal length"
            )

    @check_arguments
    def peak_hz(
        self,
        low_hz: float | None = None,
        high_hz: float | None = None,
        *,
        method: Literal["fundamental", "largest_bin"] = "fundamental",
    ) -> float:
        """Estimate the frequency of the rhythm.

        Parameters
        ----------
        low_hz, high_hz
            The band to search, in Hz. By default the dominant peak is sought from 5 Hz to the
            Nyquist frequency, and its fundamental may be lower.
        method
            "fundamental" returns the lowest peak of the dominant peak's harmonic series.
            "largest_bin" returns the band's largest bin, which may be a harmonic.

        Returns
        -------
        float
            The frequency in Hz, interpolated between bins. `Undefined` if the band has no power.

        Raises
        ------
        InputError
            If not 0 ≤ `low_hz` < `high_hz`, or for "fundamental" if the first bin is not 0 Hz.
        """
        min_hz = _DEFAULT_LOW_HZ if low_hz is None else low_hz
        max_hz = np.inf if high_hz is None else high_hz
        if not 0 <= min_hz < max_hz:
            raise InputError(f"low_hz, high_hz = {min_hz}, {max_hz}: must rise from 0 or more")
        frequencies_hz, power = self.frequencies_hz, self.power
        band = np.flatnonzero(
            (frequencies_hz >= min_hz * (1 - ROUNDING))
            & (frequencies_hz <= max_hz * (1 + ROUNDING))
        )
        limits = f"from {min_hz:g} Hz up" if high_hz is None else f"within {min_hz:g}–{max_hz:g} Hz"
        if not band.size:
            return Undefined(f"no frequency bin lies {limits}")
        index = int(band[np.argmax(power[band])])
        # The FFT's rounding error leaves residual power in every bin.
        if power[index] <= ROUNDING**2 * power.max():
            return Undefined(f"there is no power {limits}")
        if method == "fundamental":
            if frequencies_hz[0]:
                raise InputError(
                    f"frequencies_hz starts at {frequencies_hz[0]:g}; keep the bins from 0 Hz and "
                    "pass low_hz, or use method='largest_bin'"
                )
            min_index = 0 if low_hz is None else band[0]
            index = _find_fundamental_bin(power, _find_dominant_bin(power, band), min_index)
        shift = _compute_peak_offset(power, index)
        shift_hz = shift * (frequencies_hz[1] - frequencies_hz[0]) if shift else 0.0
        return float(frequencies_hz[index] + shift_hz)


@check_arguments
def spectrum(spikes: Spikes) -> Spectrum:
    """Compute the spectrum of the population's mean rate at each step, in Hz²/Hz."""
    require_spikes(spikes)
    total: Any = 0
    for (block,) in iter_blocks(spikes):
        # Detrending integer counts is exact, so constant firing has zero power.
        frequencies_hz, power = _sum_periodograms(count_per_step(block), spikes.dt_ms)
        total += power
    hz_per_spike = 1000 / (spikes.dt_ms * spikes.n_cells)
    return Spectrum(frequencies_hz, total * hz_per_spike**2 / spikes.batch)


@check_arguments
def trace_spectrum(trace: ArrayLike, dt_ms: float, unit: str = "nA") -> Spectrum:
    """Compute the spectrum of a signal, such as a field potential.

    Parameters
    ----------
    trace
        Samples [time] or [time, batch] at intervals of `dt_ms`. A quantity is converted to `unit`.

    Raises
    ------
    InputError
        If `trace` has another shape or a non-finite value, or `dt_ms` is not positive.
    """
    require_positive("dt_ms", dt_ms)
    unit_suffix = next((key for key in UNITS if unit in (key, UNITS[key].symbol)), None)
    values = to_real_array(trace, "trace", unit_suffix).astype(np.float64)
    if values.ndim not in (1, 2) or not values.size:
        raise InputError(f"trace has shape {list(values.shape)}; give [time] or [time, batch]")
    require_all(np.isfinite(values), values, "trace", "must be finite")
    # Subtracting the first sample leaves a constant signal at exactly 0.
    rows = np.atleast_2d((values - values[0]).T)
    frequencies_hz, power = _sum_periodograms(rows, dt_ms)
    return Spectrum(frequencies_hz, power / len(rows), unit)


def _sum_periodograms(rows: np.ndarray, dt_ms: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the frequencies, and the sum of each row's Hann-windowed periodogram."""
    frequencies_hz, power = periodogram(rows.astype(np.float64), 1000 / dt_ms, window="hann")
    return frequencies_hz, power.sum(0)


def _compute_peak_offset(power: np.ndarray, index: int) -> float:
    """Return the offset from `index` to the vertex of a three-point parabola, within ±0.5 bins."""
    if 0 < index < len(power) - 1:
        before, centre, after = power[index - 1 : index + 2]
        if curvature := before - 2 * centre + after:
            return float(np.clip((before - after) / (2 * curvature), -0.5, 0.5))
    return 0.0


def _find_dominant_bin(power: np.ndarray, band: np.ndarray) -> int:
    """Return the index in `band` that most probably holds a spectral line. Bin 0 is at 0 Hz.

    In white noise the log-likelihood of a line is its power over the noise's scale. A prior that
    is uniform in log frequency keeps the maximum of thousands of high-frequency noise bins from
    outranking a weak rhythm. It has no effect on a line that is well above the noise.
    """
    lower_quartile, median = np.quantile(power, [0.25, 0.5])
    # For exponentially distributed bins this is their mean. It shrinks as spectra are averaged.
    noise_scale = (median - lower_quartile) / np.log(1.5)
    peaks = np.intersect1d(find_peaks(power)[0], band)
    indices = np.union1d(peaks[peaks >= _FIRST_RESOLVED_BIN], band[np.argmax(power[band])])
    log_prior = -np.log(np.maximum(indices, 1))
    return int(indices[np.argmax(power[indices] + noise_scale * log_prior)])


def _find_fundamental_bin(power: np.ndarray, dominant_index: int, min_index: int) -> int:
    """Return the lowest peak from `min_index` whose harmonic series includes `dominant_index`."""
    dominant = dominant_index + _compute_peak_offset(power, dominant_index)
    baseline = np.quantile(power, 0.25)
    dominant_height = power[dominant_index] - baseline
    indices, properties = find_peaks(
        power[: dominant_index + 1], prominence=_PRESENT_RATIO * dominant_height
    )
    is_broadband = not _exceeds_noise_floor(power, dominant_index)
    for index, prominence in zip(indices, properties["prominences"], strict=True):
        candidate = index + _compute_peak_offset(power, index)
        order = round(dominant / candidate)
        if index < max(min_index, _FIRST_RESOLVED_BIN) or order < 2:
            continue
        is_comparable = prominence >= _COMPARABLE_RATIO * dominant_height
        is_irregular = is_broadband and is_comparable and prominence >= _MIN_VOLLEY_RATIO * baseline
        relative_tolerance = _IRREGULAR_RELATIVE_TOLERANCE if is_irregular else _RELATIVE_TOLERANCE
        tolerance = max(_TOLERANCE_BINS, relative_tolerance * candidate)
        if abs(dominant / order - candidate) > tolerance:
            continue
        if not (is_comparable or _exceeds_noise_floor(power, index)):
            continue
        # A slower modulation, such as theta under gamma, lacks the harmonics in between. Order 3
        # is exempt, because a waveform with half-wave symmetry has no second harmonic.
        harmonics = np.rint(np.arange(2, order) * dominant / order).astype(int)
        heights = power[harmonics[:, None] + [-1, 0, 1]].max(1) - baseline
        absent_count = np.count_nonzero(heights < _PRESENT_RATIO * dominant_height)
        max_fraction = _MAX_ABSENT_FRACTION_IF_COMPARABLE if is_comparable else _MAX_ABSENT_FRACTION
        if order <= 3 or absent_count <= max_fraction * (order - 1):
            return int(index)
    return dominant_index


def _exceeds_noise_floor(power: np.ndarray, index: int) -> bool:
    radius = min((index + 1) // 2, _MAX_MEDIAN_RADIUS_BINS)
    local_median = np.median(power[index - radius : index + radius + 1])
    return bool(power[index] >= _MIN_SIGNAL_TO_MEDIAN * local_median)
