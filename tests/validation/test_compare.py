import json
from dataclasses import replace

import numpy as np
import pytest

import pinglab
from pinglab.validation import RECORD, agreeing_steps, compare_gradients, compare_results
from pinglab.validation.engines import EngineRun, check_engine
from pinglab.validation.probe import make_probe

SPEC = pinglab.ping_classifier(20, 12, 4, 3, dt_ms=0.3)


@pytest.fixture(scope="module")
def probe():
    return make_probe(SPEC, duration_ms=50)


def simulate(probe, spec=SPEC, record=RECORD):
    model = pinglab.compile(spec, engine="eager", weights=probe.weights, dtype="float64")
    return model(probe.x, record).numpy()


@pytest.mark.parametrize(
    ("get_array", "allowed_error", "excess_error"),
    [
        (lambda result: result.voltage["i"], 5e-10, 2e-9),
        (lambda result: result.conductance["i"]["ampa"], 5e-13, 2e-12),
        (lambda result: result.voltage["i"], 0, np.nan),
    ],
)
def test_single_value_just_above_its_tolerance_is_found(
    probe, get_array, allowed_error, excess_error
):
    result, reference = simulate(probe), simulate(probe)
    get_array(result)[70, 1, 2] += allowed_error
    compare_results(SPEC, result, reference).require()
    get_array(result)[70, 1, 2] += excess_error
    check = compare_results(SPEC, result, reference)
    assert "'i' cell 2 first differs at step 70 (21 ms) of presentation 1" in check.failure
    json.dumps(check.to_dict(), allow_nan=False)


@pytest.mark.parametrize(
    ("path", "get_array"),
    [
        ("logits", lambda result: result.logits),
        ("counts.e", lambda result: result.counts["e"]),
        ("state.refractory_steps.e", lambda result: result.state.refractory_steps["e"]),
        ("state.conductance_us.e.gaba", lambda result: result.state.conductance_us["e"]["gaba"]),
    ],
)
def test_logits_counts_and_final_state_are_compared(probe, path, get_array):
    result = simulate(probe)
    get_array(result)[1, 2] += 1
    assert compare_results(SPEC, result, simulate(probe)).failure.startswith(
        f"{path}[1, 2] differs"
    )


def test_only_float32_allows_a_spike_to_move_near_threshold(probe):
    reference = simulate(probe)
    moved = simulate(probe, SPEC.with_population("e", threshold_mv=-50.009))
    assert (agreeing_steps(moved, reference) < reference.n_steps).any()
    compare_results(SPEC, moved, reference, "float32").require()
    assert compare_results(SPEC, moved, reference).difference.only_fired == "eager"
    far = simulate(probe, SPEC.with_population("e", threshold_mv=-50.1))
    assert compare_results(SPEC, far, reference, "float32").difference.only_fired == "eager"


def test_stimulus_is_truncated_for_gradients_if_a_spike_moves_in_every_presentation(probe):
    reference = EngineRun(probe)
    perturbed = replace(probe, spec=SPEC.with_population("e", threshold_mv=-50.009))
    step_counts = agreeing_steps(EngineRun(perturbed).result, reference.result)
    row = int(np.argmax(np.where(step_counts < probe.x.n_steps, step_counts, -1)))
    x = probe.x.take_presentations(row, row + 1)
    run = EngineRun(replace(perturbed, x=x), "eager", "float32")
    _, gradients = check_engine(run, EngineRun(replace(probe, x=x)))
    assert gradients.measured["steps"] == step_counts[row]
    assert "over the first" in gradients.notes[-1]


def test_results_without_recordings_are_refused(probe):
    unrecorded = simulate(probe, record=())
    with pytest.raises(pinglab.InputError, match="lacks the spikes or voltage of 'e'"):
        compare_results(SPEC, unrecorded, unrecorded)


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_gradient_tolerance_is_relative(scale):
    reference = {"w": np.full((2, 2), scale)}
    assert compare_gradients({"w": reference["w"] * (1 + 5e-10)}, reference).passed
    for factor in (1 + 2e-9, np.nan, 0):
        assert not compare_gradients({"w": reference["w"] * factor}, reference).passed
    assert not compare_gradients({"w": None}, reference).passed


def test_zero_gradient_is_noted_and_must_be_matched():
    zero = {"w": np.zeros(3)}
    assert "is 0" in compare_gradients(zero, zero).notes[0]
    assert not compare_gradients({"w": np.full(3, 1e-20)}, zero, "float32").passed
