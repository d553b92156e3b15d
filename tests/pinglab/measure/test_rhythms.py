"""Spectra, rhythmicity and cycles, against closed forms and plain loops."""

import numpy as np
import pytest
from scipy.signal import welch

import pinglab
from pinglab import Spikes, measure


def make_volleys(period_ms, duration_ms=400, n_cells=4, dt_ms=0.1):
    times_ms = np.arange(period_ms / 2, duration_ms - 1, period_ms)
    return measure.from_trains([times_ms] * n_cells, duration_ms=duration_ms, dt_ms=dt_ms)


def make_modulated_spikes(
    frequency_hz, depth, duration_ms, n_cells=200, batch=1, rate_hz=100, dt_ms=0.1
):
    """Cells that fire at rate × (1 + depth × cos)."""
    times_s = np.arange(int(duration_ms / dt_ms)) * dt_ms / 1000
    chance = rate_hz * dt_ms / 1000 * (1 + depth * np.cos(2 * np.pi * frequency_hz * times_s))
    draws = np.random.default_rng(0).random((len(times_s), batch, n_cells))
    return Spikes.from_dense(draws < chance[:, None, None], dt_ms)


def make_trains(*times_ms, duration_ms=200):
    return measure.from_trains(times_ms, duration_ms=duration_ms)


def test_spectrum_is_the_mean_of_each_presentations_welch_estimate():
    spikes = make_modulated_spikes(40, 0.5, 200, batch=3)
    rate_hz = spikes.dense().mean(2) * 10_000
    frequencies_hz, power = welch(rate_hz, 10_000, "hann", nperseg=2000, axis=0)
    for actual in (measure.spectrum(spikes), measure.trace_spectrum(rate_hz, 0.1)):
        np.testing.assert_allclose(actual.frequencies_hz, frequencies_hz)
        np.testing.assert_allclose(actual.power, power.mean(1), rtol=1e-9)


def test_a_sine_has_its_variance_and_its_frequency():
    actual = measure.trace_spectrum(7 + 3 * np.sin(2 * np.pi * 42.5 * np.arange(2000) / 1e4), 0.1)
    assert actual.power.sum() * 5 == pytest.approx(3**2 / 2, rel=0.01)
    assert actual.peak_hz() == pytest.approx(42.5, abs=0.01)


@pytest.mark.parametrize(
    ("power", "band_hz", "expected_hz"),
    [
        ([0, 1, 4, 3, 0], (5, 20), 11.25),
        ([0, 0, 4, 0, 4, 0], (5, 25), 10),  # a tie goes to the lower bin
        ([9, 4, 1, 0, 0], (5, 20), 7.5),  # the vertex is far off, so the shift is clipped
        ([1, 2, 3, 4, 5], (5, 10), 10),  # no curvature
        ([0, 1, 2, 3, 9], (5, 20), 20),  # the end of the spectrum
        ([9, 1, 0, 0, 0], (0, 20), 0),
    ],
)
def test_peak_refinement(power, band_hz, expected_hz):
    actual = measure.Spectrum(5.0 * np.arange(len(power)), np.array(power, float))
    for method in ("fundamental", "largest_bin"):
        assert actual.peak_hz(*band_hz, method=method) == pytest.approx(expected_hz)


def test_no_power_is_no_peak():
    steady, fast = np.arange(2000) * 0.1, np.arange(200)
    for spikes in (make_trains([]), make_trains(steady, [], [])):
        assert "no power" in measure.spectrum(spikes).peak_hz().reason
    assert "no power" in measure.spectrum(make_trains(fast)).peak_hz(5, 150).reason
    assert "no power" in measure.trace_spectrum(np.full(2000, 0.1), 0.1).peak_hz().reason
    short = measure.spectrum(make_trains([1], duration_ms=5))
    assert "no frequency bin" in short.peak_hz(5, 150).reason


@pytest.mark.parametrize("tenths", [1, 3])
def test_rhythmicity_follows_its_definition(tenths):
    spikes = make_modulated_spikes(35, 0.4, 250.5, dt_ms=tenths / 10)
    n = np.bincount(spikes.steps * tenths // 10, minlength=251)[:250]
    a = [n[:-lag] @ n[lag:] / ((250 - lag) * n.mean() ** 2) for lag in [1, *range(1, 101)]]
    padded = [0, *a, 0]
    a = [padded[k] / 4 + padded[k + 1] / 2 + padded[k + 2] / 4 for k in range(101)]
    trough = next(k for k in range(2, 100) if a[k] <= a[k - 1] and a[k] < a[k + 1])
    lobe = max(a[1:trough])

    actual = measure.autocorrelogram(spikes)
    np.testing.assert_allclose(actual.smoothed, a, rtol=1e-12)
    assert actual.trough_ms == trough
    assert actual.rhythmicity == pytest.approx((lobe - a[trough]) / (lobe + a[trough]))


def test_rhythmicity_of_a_modulated_rate():
    # A = 1 + (depth² / 2)·cos(2πf·lag), so the contrast is near depth² / 2.
    actual = measure.autocorrelogram(make_modulated_spikes(25, 0.8, 1000, batch=3))
    assert actual.rhythmicity == pytest.approx(0.32, abs=0.02)
    assert (actual.lobe_ms, actual.trough_ms) == (1, 20)


def test_presentations_neither_overlap_nor_bias_chance():
    apart = Spikes.join_presentations([make_trains([199]), make_trains([0])])
    assert not measure.autocorrelogram(apart).raw.any()
    unequal = pinglab.poisson(np.ones((2, 500)), [20, 200], 1000)
    np.testing.assert_allclose(measure.autocorrelogram(unequal).raw, 1, atol=0.01)


@pytest.mark.parametrize(
    ("spikes", "reason"),
    [
        (make_trains([]), "no spikes"),
        (make_volleys(20, duration_ms=101.9), "there are 101"),
        (make_trains(np.arange(200)), "no trough"),
        (make_trains([50]), "no trough"),
        (make_trains([50, 90]), "make a lobe"),
    ],
)
def test_rhythmicity_is_undefined_with_a_reason(spikes, reason):
    assert reason in measure.rhythmicity(spikes).reason
    assert reason in measure.rhythmicity_null(spikes).p_value.reason


def test_null_distinguishes_a_rhythm_from_sparse_firing():
    rhythm = measure.rhythmicity_null(make_modulated_spikes(40, 0.8, 400), n_shuffles=49)
    assert rhythm.p_value == 1 / 50
    assert rhythm.chance < 0.02 < 0.25 < rhythm.observed

    sparse = pinglab.poisson(np.ones((60, 50)), 2, 400)
    nulls = [
        measure.rhythmicity_null(sparse.take_presentations(k, k + 1), 19, k) for k in range(60)
    ]
    assert np.nanmean([null.observed for null in nulls]) > 0.15
    # Without a rhythm p is uniform, with a standard error of 0.04 over 60 trials.
    assert np.nanmean([null.p_value for null in nulls]) == pytest.approx(0.525, abs=0.12)


def test_null_depends_on_its_seed_alone():
    spikes = make_modulated_spikes(40, 0.5, 200)
    first, again, other = (measure.rhythmicity_null(spikes, 5, seed).shuffled for seed in (1, 1, 2))
    assert list(first) == list(again) != list(other)


@pytest.mark.parametrize("dt_ms", [0.05, 0.1, 0.6])
def test_bursts_are_the_volleys(dt_ms):
    actual = measure.bursts(make_volleys(24, dt_ms=dt_ms), 1000 / 24)
    np.testing.assert_allclose(actual.times_ms(), np.arange(12, 399, 24))


def test_bursts_are_interior_high_enough_and_far_enough_apart():
    sizes = {0: 30, 30: 100, 42.4: 50, 80: 100, 92.5: 50, 130: 4, 160: 6}
    spikes = make_trains(*([time] for time, size in sizes.items() for _ in range(size)))
    actual = measure.bursts(spikes, 40)
    assert actual.steps[0].tolist() == [300, 800, 925, 1600]
    assert actual.cycle_edges().tolist() == [0, 550, 862, 1262, 2000]


def test_spikes_per_cycle_of_a_known_raster():
    # The cycles are [0, 100) and [100, 200) ms; then one whole presentation; then none.
    e = [
        make_trains([0, 99.9, 100], [101, 102, 103, 199.9], []),
        make_trains([5], [], []),
        make_trains([1], [], []),
    ]
    i = [make_trains([50, 150]), make_trains([70]), make_trains([])]
    actual = measure.spikes_per_cycle(*map(Spikes.join_presentations, (e, i)), frequency_hz=40)
    assert actual.counts.tolist() == [5, 2, 1, 1]
    assert actual.fractions == pytest.approx([5 / 9, 2 / 9, 1 / 9, 1 / 9])
    assert (actual.n_cycles, actual.n_left_out) == (3, 1)


def test_cycles_take_their_frequency_from_e():
    actual = measure.spikes_per_cycle(make_modulated_spikes(40, 0.8, 400), make_volleys(25))
    assert actual.frequency_hz == pytest.approx(40, abs=0.2)
    assert actual.n_cycles == 16


def test_no_cycles_is_not_zero_spikes():
    assert (
        "burst"
        in measure.spikes_per_cycle(make_trains([9]), make_trains([]), 40).fractions[0].reason
    )
    assert (
        "no power"
        in measure.spikes_per_cycle(make_trains([]), make_trains([9])).fractions[0].reason
    )
