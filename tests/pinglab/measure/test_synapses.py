"""Measurements on real recordings, which must not depend on the backend."""

import numpy as np
import pytest

import pinglab
from pinglab import InputError, measure
from pinglab.interventions import Delete, Insert

SPEC = pinglab.ping_classifier(n_in=40, n_e=16, n_i=4, n_out=3, loop_strength=2)
X = pinglab.poisson(np.ones((2, 40)), rate_hz=200, duration_ms=30)
EVERYTHING = ("spikes", "voltage", "conductance")


@pytest.fixture(scope="module")
def model():
    return pinglab.compile(SPEC, engine="eager", dtype="float64")


@pytest.fixture(scope="module")
def result(model):
    return model(X, record=EVERYTHING)


def test_field_potential_of_a_clamped_cell_is_its_two_decaying_currents():
    def synapse(receptor, weight_us):
        init = pinglab.Constant(value=weight_us)
        return pinglab.Projection(
            name=receptor, source="in", target="e", receptor=receptor, init=init
        )

    cells = pinglab.ConductanceLIF(name="e", size=3, capacitance_nf=1e12)
    spec = SPEC.replace(
        populations=(pinglab.Input(name="in", size=1), cells),
        projections=(synapse("ampa", 0.5), synapse("gaba", 2)),
    )
    x = measure.from_trains([[0]], duration_ms=5)
    result = pinglab.compile(spec, engine="eager", dtype="float64")(x, record=EVERYTHING)
    t_ms = np.arange(50) * 0.1
    expected_na = 0.5 * 65 * np.exp(-t_ms / 2) + 2 * 15 * np.exp(-t_ms / 6)
    np.testing.assert_allclose(measure.field_potential_na(spec, result)[:, 0], expected_na)


def test_operations_are_spikes_times_synapses(model, result):
    fired = {"in": X.dense(), **{name: result.numpy().spikes[name].dense() for name in "ei"}}
    structural = measure.synaptic_operations(SPEC, X, result)
    pruned = measure.synaptic_operations(SPEC, X.dense(), result, model.weights)
    for projection in SPEC.projections:
        weights, spikes = (
            model.numpy_weights()[projection.name],
            fired[projection.source].astype(int),
        )
        assert spikes.any()
        np.testing.assert_array_equal(
            structural[projection.name], spikes.sum((0, 2)) * weights.shape[1]
        )
        np.testing.assert_array_equal(pruned[projection.name], (spikes @ (weights > 0)).sum((0, 2)))
    assert (pruned["w_in"] < structural["w_in"] / 10).all()


def test_operations_count_what_is_sent_under_interventions(model):
    # The conductances show independently what arrived: g less its decayed self is Σ weights.
    changes = [Delete("in", probability=0.5), Insert("e", rate_hz=300), Delete("i", probability=1)]
    call = {"interventions": changes, "first_presentation": 3}
    weights = {name: np.full(w.shape, 0.01) for name, w in model.weights.items()}
    actual = pinglab.compile(SPEC, engine="eager", dtype="float64", weights=weights)(
        X, EVERYTHING, **call
    ).numpy()
    operations = measure.synaptic_operations(SPEC, X, actual, **call)
    g_us = actual.conductance["e"]["ampa"].sum(2)
    arrived = (g_us.sum(0) - g_us[:-1].sum(0) * np.exp(-0.1 / 2)) / 0.01
    np.testing.assert_allclose(operations["w_in"], arrived)
    np.testing.assert_array_equal(operations["w_ei"], actual.spikes["e"].counts().sum(1) * 4)
    assert not operations["w_ie"].any()


def test_operations_of_a_split_run_sum_to_those_of_one_run(model):
    call = {"interventions": [Delete("in", probability=0.5), Insert("in", rate_hz=100)]}
    head, tail = X.take_steps(0, 113), X.take_steps(113, X.n_steps)
    first = model(head, **call)
    second = model(tail, state=first.state, **call)
    expected = measure.synaptic_operations(SPEC, X, model(X, **call), **call)
    before = measure.synaptic_operations(SPEC, head, first, **call)
    after = measure.synaptic_operations(SPEC, tail, second, state=first.state, **call)
    for name, operations in expected.items():
        np.testing.assert_array_equal(before[name] + after[name], operations)
    for state in None, second.state:
        with pytest.raises(InputError, match="result starts at step 113"):
            measure.synaptic_operations(SPEC, tail, second, state=state, **call)


def test_a_one_to_one_spike_is_one_operation():
    spec = SPEC.with_population("in", size=16).with_projection("w_in", connectivity="one_to_one")
    x = X.take_cells(0, 16)
    result = pinglab.compile(spec, engine="eager")(x)
    counts = x.counts()
    assert (measure.synaptic_operations(spec, x, result)["w_in"] == counts.sum(1)).all()
    first_only = {"w_in": np.arange(16) == 0}
    assert (measure.synaptic_operations(spec, x, result, first_only)["w_in"] == counts[:, 0]).all()


def test_brian2_recordings_measure_the_same(result):
    other = pinglab.compile(SPEC, backend="brian2")(X, record=EVERYTHING)
    for take in (
        lambda run_result: measure.field_potential_na(SPEC, run_result),
        lambda run_result: sum(measure.synaptic_operations(SPEC, X, run_result).values()),
        lambda run_result: measure.spectrum(run_result.spikes["e"]).power,
    ):
        np.testing.assert_allclose(take(other), take(result), rtol=1e-8)


def test_mismatched_recordings_are_refused(model, result):
    with pytest.raises(InputError, match=r"record=\('voltage:e', 'conductance:e'"):
        measure.field_potential_na(SPEC, model(X.take_steps(0, 2)))
    with pytest.raises(InputError, match="pass the input that produced it"):
        measure.synaptic_operations(SPEC, X.take_presentations(0, 1), result)
    with pytest.raises(InputError, match=r"pass model\.spec"):
        measure.synaptic_operations(SPEC.with_population("e", size=5), X, result)
