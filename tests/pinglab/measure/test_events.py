"""Spike times from elsewhere, rates, intervals and synchrony, on trains whose answer is known."""

import math
import pickle
import tracemalloc

import numpy as np
import pytest

import pinglab
from pinglab import InputError, Spikes, measure
from pinglab.measure import Undefined, events


def make_poisson_spikes(rate_hz, n_cells, batch=1, duration_ms=200, dt_ms=0.1):
    return pinglab.poisson(np.ones((batch, n_cells)), rate_hz, duration_ms, dt_ms)


def make_trains(*times_ms, duration_ms=100, dt_ms=0.1):
    return measure.from_trains(times_ms, duration_ms=duration_ms, dt_ms=dt_ms)


def test_undefined_is_nan_that_keeps_its_reason():
    value = pickle.loads(pickle.dumps(Undefined("there are no spikes")))
    assert math.isnan(np.mean([value, 1.0]))
    assert value.reason == "there are no spikes"
    assert f"{value}" == "undefined (there are no spikes)"


@pytest.mark.parametrize("dt_ms", [0.05, 0.1, 0.3])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_times_on_the_grid_map_to_their_step(dt_ms, dtype):
    steps = np.arange(20_000)
    for times_ms in (steps * dt_ms, steps * (dt_ms / 1000) * 1000, (steps + 0.99) * dt_ms):
        spikes = make_trains(times_ms.astype(dtype), duration_ms=20_000 * dt_ms, dt_ms=dt_ms)
        np.testing.assert_array_equal(spikes.steps, steps)


def test_times_round_trip_in_any_order():
    spikes = make_poisson_spikes(50, 7, batch=3)
    table = np.column_stack([spikes.times_ms, spikes.cells, spikes.presentations])[::-1]
    sizes = {"n_cells": 7, "duration_ms": 200, "batch": 3}
    assert measure.from_times(*table.T[:2], presentations=table[:, 2], **sizes) == spikes


@pytest.mark.parametrize(
    ("times_ms", "cells", "message"),
    [
        ([1.01, 1.05], [0, 0], "cell 0 spikes twice in step 10.*smaller dt_ms"),
        ([10.0], [0], r"times_ms\[0\] = 10.0.*raise duration_ms"),
        ([1e300], [0], "raise duration_ms"),
        ([1, -0.5], [0, 1], r"times_ms\[1\] = -0.5"),
        ([math.nan], [0], "must be finite"),
        ([1], [2], r"cells\[0\] = 2.*n_cells = 2"),
        ([1], [0.5], "must be an integer"),
        ([1, 2], [0], "one for each of the 2 times"),
    ],
)
def test_no_spike_is_dropped_silently(times_ms, cells, message):
    with pytest.raises(InputError, match=message):
        measure.from_times(times_ms, cells, n_cells=2, duration_ms=10)


def test_rates_count_silent_cells_and_presentations():
    spikes = Spikes.join_presentations([make_trains([1, 2, 3], [4], []), make_trains([], [], [])])
    assert measure.rate_hz(spikes) == pytest.approx(4 / (3 * 0.2))
    np.testing.assert_allclose(measure.rates_hz(spikes, "cell"), [15, 5, 0])
    np.testing.assert_allclose(measure.rates_hz(spikes, "presentation"), [40 / 3, 0])
    np.testing.assert_allclose(measure.population_rate_hz(spikes, 40), [[100 / 3, 0], [0, 0]])


def test_population_rate_is_flat_when_dt_does_not_divide_the_bin():
    every_step = make_trains(np.arange(100) * 0.3, duration_ms=30, dt_ms=0.3)
    np.testing.assert_allclose(measure.population_rate_hz(every_step, 1.0), 1000 / 0.3)


def test_intervals_stay_within_a_cell_and_a_presentation():
    spikes = Spikes.join_presentations(
        [make_trains([0, 10, 40], [5, 7]), make_trains([50], [1, 3, 5, 7])]
    )
    np.testing.assert_allclose(measure.intervals_ms(spikes), [10, 30, 2, 2, 2, 2])
    actual = measure.interval_statistics(spikes)
    assert (actual.n_intervals, actual.n_trains) == (6, 2)
    assert (actual.mean_ms, actual.shortest_ms) == pytest.approx((8, 2))
    assert actual.cv == pytest.approx((math.sqrt(200) / 20 + 0) / 2)
    assert measure.interval_statistics(spikes, min_intervals=3).cv == 0


def test_cv_of_a_bernoulli_train():
    # 100,000 geometric intervals: the standard error is 0.003.
    actual = measure.interval_statistics(make_poisson_spikes(100, 20, duration_ms=50_000))
    assert actual.cv == pytest.approx(math.sqrt(1 - 0.01), abs=0.012)


def test_too_few_spikes_give_no_interval_statistics():
    assert "twice" in measure.interval_statistics(make_trains([1], [2])).mean_ms.reason
    assert "3 times" in measure.interval_statistics(make_trains([1, 2])).cv.reason


def test_correlation_equals_the_mean_over_all_pairs():
    dense = make_poisson_spikes(30, 12, batch=4, duration_ms=103).dense()
    dense[::170, :, :5] = 1
    dense[:, 0, 3] = dense[:, 3, 1:] = 0
    dense[:, 1, 4] = 1
    expected = []
    for counts in dense[:1000].reshape(20, 50, 4, 12).sum(1).transpose(1, 2, 0)[:3]:
        r = np.corrcoef(counts[counts.std(1) > 0])
        expected.append(r[np.triu_indices_from(r, 1)].mean())
    actual = measure.pairwise_correlation(Spikes.from_dense(dense, 0.1))
    assert actual == pytest.approx(np.mean(expected), rel=1e-12)


def test_correlation_at_its_limits():
    even = np.arange(0, 100, 10)
    assert measure.pairwise_correlation(make_trains(even, even)) == pytest.approx(1)
    assert measure.pairwise_correlation(make_trains(even, even + 5)) == pytest.approx(-1)
    assert "two cells" in measure.pairwise_correlation(make_trains(even, [])).reason
    assert "two cells" in measure.pairwise_correlation(make_trains([], [])).reason
    assert "two bins" in measure.pairwise_correlation(make_trains(even, even), bin_ms=60).reason


@pytest.mark.parametrize("shift_ms", [-3.2, 0, 1.7])
def test_lag_recovers_a_shift(shift_ms):
    volleys = np.arange(20, 190, 25)
    e = make_trains(volleys - 0.5, volleys + 0.5, duration_ms=200)
    i = make_trains(volleys + shift_ms, duration_ms=200)
    assert measure.lag_ms(e, i) == pytest.approx(shift_ms)


def test_lag_is_undefined_with_a_reason():
    e = make_trains([30, 60])
    assert measure.lag_ms(e, make_trains([])).reason == "i has no spikes"
    assert "do not rise together" in measure.lag_ms(e, make_trains(np.arange(1000) * 0.1)).reason
    assert "still rising" in measure.lag_ms(e, make_trains([41, 71])).reason


MEASUREMENTS = {
    "cell rates": lambda e, i: measure.rates_hz(e, "cell"),
    "spectrum": lambda e, i: measure.spectrum(e).power,
    "autocorrelogram": lambda e, i: measure.autocorrelogram(e).raw,
    "cycles": lambda e, i: measure.spikes_per_cycle(e, i, 40).counts,
    "cv": lambda e, i: measure.interval_statistics(e).cv,
    "correlation": lambda e, i: measure.pairwise_correlation(e),
    "lag": lambda e, i: measure.lag_ms(e, e),
}


@pytest.mark.parametrize("name", MEASUREMENTS)
def test_block_size_changes_nothing(name, monkeypatch):
    e, i = (
        make_poisson_spikes([40, 0, 10, 80, 20], 30, batch=5),
        make_poisson_spikes([20, 30, 0, 9, 5], 8, batch=5),
    )
    expected = MEASUREMENTS[name](e, i)
    monkeypatch.setattr(events, "_BLOCK_SIZE", 10_000)
    np.testing.assert_allclose(MEASUREMENTS[name](e, i), expected, rtol=1e-10, equal_nan=False)


@pytest.mark.parametrize("name", MEASUREMENTS)
def test_nothing_is_dense_in_time_and_cells(name):
    few = make_poisson_spikes(40, 20, batch=10)
    wide = Spikes.from_events(few.steps, few.presentations, few.cells, (2000, 10, 50_000), 0.1)
    tracemalloc.start()
    try:
        MEASUREMENTS[name](wide, few)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2000 * 50_000 / 10


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: measure.rate_hz(s.dense()), "spikes = .*ndarray.*must be a Spikes"),
        (lambda s: measure.spectrum(s.take_steps(0, 0)), "at least one step"),
        (lambda s: measure.rates_hz(s, "cells"), "did you mean 'cell'"),
        (lambda s: measure.population_rate_hz(s, 0.01), "wider bin"),
        (lambda s: measure.population_rate_hz(s, 101), "within the recording"),
        (lambda s: measure.lag_ms(s, s.take_steps(0, 500)), "use one recording"),
        (lambda s: measure.lag_ms(s, s, max_lag_ms=100), "max_lag_ms = 100"),
        (lambda s: measure.bursts(s, Undefined("silence")), r"undefined \(silence\)"),
        (lambda s: measure.rhythmicity_null(s, 0), "n_shuffles = 0"),
        (lambda s: measure.spectrum(s).peak_hz(80, 30), "must rise"),
        (lambda s: measure.trace_spectrum([1, math.inf], 0.1), r"trace\[1\] = inf"),
    ],
)
def test_invalid_input_names_its_field(call, message):
    with pytest.raises(InputError, match=message):
        call(make_trains([1, 2]))
