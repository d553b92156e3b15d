import numpy as np
import pytest
import torch

from pinglab import InputError, poisson
from pinglab.spec.sampling import compute_philox


def test_philox_matches_its_published_test_vectors():
    zero, ones = np.uint64(0), np.uint64(2**64 - 1)
    assert compute_philox(zero, zero, zero) == 0xE169C58D_6627E8D5
    assert compute_philox(ones, ones, ones) == 0x41C83B0E_408F276D


@pytest.mark.parametrize("dt_ms", [0.05, 0.1, 0.2, 0.3, 0.6])
def test_the_rate_in_hertz_is_right_at_every_dt(dt_ms):
    x = poisson(np.tile([0, 0.4, 1], (4000, 1)), rate_hz=100, duration_ms=200, dt_ms=dt_ms)
    rates_hz = x.counts().mean(0) / x.duration_ms * 1000
    np.testing.assert_allclose(rates_hz, [0, 40, 100], rtol=0.02)


def test_steps_and_channels_are_independent_bernoulli_trials():
    dense = poisson(np.full((20_000, 2), 0.3), rate_hz=10_000, duration_ms=0.4).dense()
    trials = dense.transpose(0, 2, 1).reshape(8, -1)
    np.testing.assert_allclose(np.cov(trials), 0.3 * 0.7 * np.eye(8), atol=0.007)


def test_the_highest_rate_fills_every_step():
    assert poisson(np.ones((2, 3)), 1000 / 0.3, 3, 0.3).dense().all()


def test_draws_do_not_depend_on_the_batch():
    intensities = np.random.default_rng(0).random((6, 20))
    rates_hz = np.arange(6) * 20
    full_batch = poisson(intensities, rates_hz, seed=3)
    assert poisson(
        intensities[4:], rates_hz[4:], seed=3, presentations=[4, 5]
    ) == full_batch.take_presentations(4, 6)
    assert poisson(intensities, rates_hz, seed=4) != full_batch
    assert poisson(intensities, rates_hz, seed=3, purpose="test") != full_batch


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intensities": np.full((1, 2), 255, np.uint8)}, "divide 0–255 pixels by 255"),
        ({"intensities": [[0.5, np.nan]]}, r"intensities\[0, 1\] = nan"),
        ({"intensities": np.ones((1, 28, 28))}, "reshape"),
        ({"intensities": torch.ones(1, 2, requires_grad=True)}, "requires a gradient"),
        ({"rate_hz": -1}, "rate_hz = -1"),
        ({"rate_hz": 10_001}, "one spike per step"),
        ({"rate_hz": [1, 2]}, "give one rate"),
        ({"duration_ms": 0.05}, "at least one step"),
        ({"duration_ms": -1}, "duration_ms = -1"),
        ({"dt_ms": 0}, "dt_ms = 0"),
        ({"seed": 1.5}, "seed = 1.5"),
        ({"presentations": [1, 2]}, "one for each row"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        poisson(**{"intensities": np.ones((1, 2)), **changes})


def test_slicing_before_and_after_sampling_gives_the_same_spikes():
    undrawn, drawn = (poisson(np.full((5, 7), 0.8), 300, 20) for _ in range(2))
    assert drawn.n_spikes
    assert undrawn.take_presentations(1, 4) == drawn.take_presentations(1, 4)
    with pytest.raises(InputError, match="within 0 to 5"):
        undrawn.take_presentations(3, 6)
