"""`peak_hz` on signals whose fundamental is known by construction."""

import numpy as np
import pytest

from pinglab import InputError, measure

DT_MS = 0.1
TRIAL_COUNT = 20


def draw_volley_counts(
    rng, frequency_hz, duration_ms=1000, size=100, width_ms=0.0, period_cv=0.0, theta_hz=None
):
    """Return spike counts by step, for volleys of a Poisson number of spikes with mean `size`."""
    period_ms = 1000 / frequency_hz
    periods_ms = period_ms * rng.normal(1, period_cv, int(2 * duration_ms / period_ms) + 4)
    centres_ms = np.cumsum(periods_ms) - period_ms * rng.uniform(1, 2)
    gains = 1 + 0.8 * np.cos(2 * np.pi * theta_hz * centres_ms / 1000) if theta_hz else 1
    times_ms = np.repeat(centres_ms, rng.poisson(size * gains, len(centres_ms)))
    times_ms = rng.normal(times_ms, width_ms)
    return np.histogram(times_ms, round(duration_ms / DT_MS), (0, duration_ms))[0]


def make_sinusoids(amplitudes_by_hz, duration_ms=1000):
    times_s = np.arange(round(duration_ms / DT_MS)) * DT_MS / 1000
    return sum(a * np.sin(2 * np.pi * hz * times_s) for hz, a in amplitudes_by_hz.items())


def estimate_peak_hz(trace, *band_hz, **options):
    return measure.trace_spectrum(trace, DT_MS).peak_hz(*band_hz, **options)


@pytest.mark.parametrize("frequency_hz", [31.7, 43.5, 48.5, 184, 311])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"duration_ms": 100},
        {"duration_ms": 200, "width_ms": 0.3},
        {"period_cv": 0.03, "width_ms": 0.2},
        {"size": 2, "width_ms": 0.3},
        {"theta_hz": 6, "width_ms": 0.3},
    ],
    ids=str,
)
def test_volleys_give_their_fundamental(frequency_hz, options):
    rng = np.random.default_rng(0)
    found_hz = [
        estimate_peak_hz(draw_volley_counts(rng, frequency_hz, **options))
        for _ in range(TRIAL_COUNT)
    ]
    half_bin_hz = 500 / options.get("duration_ms", 1000)
    np.testing.assert_allclose(
        found_hz, frequency_hz, atol=half_bin_hz, rtol=options.get("period_cv", 0)
    )


def test_short_irregular_rhythms_rarely_give_a_harmonic():
    rng = np.random.default_rng(0)
    traces = [draw_volley_counts(rng, 55, 200, width_ms=0.2, period_cv=0.2) for _ in range(300)]
    found_hz = np.array([estimate_peak_hz(trace) for trace in traces])
    # Measured: 91% are near the fundamental, and 68% without the tolerance for irregular volleys.
    assert np.mean(np.abs(found_hz / 55 - 1) < 0.4) >= 0.85


@pytest.mark.parametrize("order", [4, 5, 6, 8])
def test_gamma_locked_to_theta_gives_gamma(order):
    counts = draw_volley_counts(np.random.default_rng(0), 8 * order, width_ms=1, theta_hz=8)
    assert estimate_peak_hz(counts) == pytest.approx(8 * order, abs=0.5)


@pytest.mark.parametrize("frequency_hz", [12.3, 40, 80.5, 240])
def test_a_sinusoid_in_noise_has_no_subharmonic(frequency_hz):
    rng = np.random.default_rng(0)
    signal = make_sinusoids({frequency_hz: 0.2})
    found_hz = [estimate_peak_hz(rng.normal(signal)) for _ in range(TRIAL_COUNT)]
    np.testing.assert_allclose(found_hz, frequency_hz, atol=0.5)


@pytest.mark.parametrize(
    ("amplitudes_by_hz", "expected_hz"),
    [
        ({40: 1, 80: 2}, 40),
        ({40: 1, 120: 1.2}, 40),
        ({40: 0.2, 80: 1}, 80),  # alternate cycles differ slightly
        ({33: 0.9, 80: 1}, 80),  # unrelated frequencies
        ({10: 0.9, 60: 1}, 60),  # no harmonics in between
        ({3: 1, 6: 1, 9: 1}, 3),
    ],
)
def test_only_a_harmonic_series_lowers_the_peak(amplitudes_by_hz, expected_hz):
    assert estimate_peak_hz(make_sinusoids(amplitudes_by_hz)) == pytest.approx(expected_hz)


def test_a_band_and_the_largest_bin_method_are_respected():
    trace = make_sinusoids({40: 1, 80: 1.2, 160: 2})
    assert estimate_peak_hz(trace, 50, 100) == pytest.approx(80)
    assert estimate_peak_hz(trace, 5, 150) == pytest.approx(40)
    assert estimate_peak_hz(trace, 5, 150, method="largest_bin") == pytest.approx(80)
    assert estimate_peak_hz(trace, method="largest_bin") == pytest.approx(160)
    with pytest.raises(InputError, match="largest_bin"):
        estimate_peak_hz(trace, method="largest")


@pytest.mark.parametrize("frequency_hz", [48.5, 184])
def test_cycles_follow_the_fundamental(frequency_hz):
    times_ms = np.arange(3, 997, 1000 / frequency_hz)
    spikes = measure.from_trains([times_ms] * 4, duration_ms=1000)
    cycles = measure.spikes_per_cycle(spikes, spikes)
    assert cycles.frequency_hz == pytest.approx(frequency_hz, abs=0.2)
    assert (cycles.n_cycles, cycles.fractions[1]) == (len(times_ms), 1)
