import pytest
import torch
from general_graph import build_general_spec, make_input

import pinglab
from pinglab import InputError, State
from pinglab.interventions import rewire, stream

SPEC = build_general_spec()
X = make_input(SPEC)


def test_inputs_are_concatenated_or_passed_by_name():
    model, dense = pinglab.compile(SPEC), torch.from_numpy(X.dense()).float()
    by_name = {"ear": X.take_cells(9, 22), "eye": dense[:, :, :9]}
    assert torch.equal(model(by_name).logits, model(X).logits)
    assert torch.equal(model(dense).logits, model(X).logits)


def test_only_the_requested_quantities_are_recorded():
    result = pinglab.compile(SPEC)(X, "voltage:i")
    assert list(result.voltage) == ["i"]
    with pytest.raises(KeyError, match=r"record=\('spikes',\)"):
        result.spikes["e"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X.take_cells(0, 9)}, "9 channels, but the spec takes 22"),
        ({"x": make_input(SPEC.replace(dt_ms=0.1))}, "dt_ms = 0.1, but the spec has"),
        ({"x": {"eye": X}}, "the spec's inputs are"),
        ({"x": X.take_steps(0, 0)}, "0 steps"),
        ({"x": torch.zeros(5, 1, 22, requires_grad=True)}, "requires a gradient"),
        ({"record": ("voltages",)}, "did you mean 'voltage'"),
        ({"record": "conductance:votes"}, "Choose from: e, i, passive"),
        ({"state": State.initial(SPEC, 2)}, "same spec and batch size"),
        ({"x": pinglab.silence(1e8, 0.2, 22, 99), "record": "voltage"}, "would take about"),
    ],
)
def test_bad_calls_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        pinglab.compile(SPEC)(**{"x": X, **arguments})


@pytest.mark.parametrize(
    ("call", "field"),
    [
        (lambda model: model(X, interventions=None), "interventions"),
        (lambda model: model(X, interventions="e"), "interventions"),
        (lambda model: model(X, first_presentation="1"), "first_presentation"),
        (lambda model: model(X, record=[1]), "record"),
        (lambda model: model(X, state=pinglab.State(*[None] * 5)), "state.voltage_mv"),
        (lambda model: model(X).rate_hz(None), "population"),
        (lambda model: stream(model, X), "parts"),
        (lambda model: stream(SPEC, [X]), "model"),
        (lambda model: stream(model, [X], reset_hidden="no"), "reset_hidden"),
        (lambda model: rewire(SPEC, None), "weights"),
        (lambda model: pinglab.State.initial(SPEC, 1.5), "batch"),
        (lambda model: X.take_steps(0, 2.5), "stop"),
        (lambda model: X.take_cells(None, 2), "start"),
        (lambda model: pinglab.Spikes.join_in_time([X, None]), "parts"),
        (lambda model: pinglab.Spikes.from_dense(X.dense(), "0.1"), "dt_ms"),
        (lambda model: pinglab.Spikes.from_events([0], [0], [0], 3, 0.1), "shape"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(call, field):
    with pytest.raises(pinglab.InputError, match=f"^{field}"):
        call(pinglab.compile(SPEC))


def test_quantities_are_converted_in_spikes_and_states():
    from brian2 import ms, mV

    assert pinglab.Spikes.from_dense(X.dense(), SPEC.dt_ms * ms) == X
    model, state = pinglab.compile(SPEC, engine="eager"), pinglab.State.initial(SPEC, X.batch)
    state.voltage_mv["e"] = state.voltage_mv["e"] * mV
    assert torch.equal(model(X, state=state).logits, model(X).logits)
    state.voltage_mv["e"] = state.voltage_mv["e"] / mV * ms
    with pytest.raises(pinglab.InputError, match=r"state\.voltage_mv has the unit s"):
        model(X, state=state)
