import numpy as np
from small_training import make_small_spec, make_small_task

import pinglab
from pinglab.data import Dataset
from pinglab.interventions import Delete, Insert

STIMULUS = {"input_rates_hz": 200, "duration_ms": 30, "draws": 2}


def test_interventions_do_not_depend_on_batch_size():
    model, images = pinglab.compile(make_small_spec()), make_small_task().validation

    def compute_logits(**options):
        return pinglab.evaluate(model, images, **STIMULUS, **options).logits

    interventions = [Delete("e", probability=0.5), Insert("i", rate_hz=20)]
    expected = compute_logits(interventions=interventions)
    np.testing.assert_array_equal(
        compute_logits(interventions=iter(interventions), batch_size=3), expected
    )
    assert not np.array_equal(expected, compute_logits())


def test_interventions_are_redrawn_for_each_presentation():
    blank = Dataset(np.zeros((3, 12)), np.arange(3))
    noise = Insert("e", rate_hz=100)
    scores = pinglab.evaluate(
        pinglab.compile(make_small_spec()), blank, interventions=noise, batch_size=1, **STIMULUS
    )
    assert len(np.unique(scores.logits.reshape(6, -1), axis=0)) == 6


def test_interventions_agree_between_brian2_and_torch():
    images = make_small_task().validation
    interventions = [Delete("e", probability=0.5), Insert("i", rate_hz=20)]
    models = [
        pinglab.compile(make_small_spec(), name, dtype="float64") for name in ("brian2", "torch")
    ]
    actual, expected = (
        pinglab.evaluate(model, images, interventions=interventions, **STIMULUS) for model in models
    )
    assert actual.rates_hz == expected.rates_hz
    np.testing.assert_allclose(actual.logits, expected.logits, rtol=0, atol=1e-9)
    assert not np.allclose(actual.logits, pinglab.evaluate(models[1], images, **STIMULUS).logits)
