"""Every gradient is correct or raises."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from general_graph import build_varied_spec, make_input, make_projection

import pinglab
from pinglab import InputError, Spikes
from pinglab.backends.snntorch import Readout
from pinglab.interventions import Replay

SPEC = build_varied_spec(21, 5)
X = make_input(SPEC, duration_ms=12)
DOWNSTREAM_SPEC = pinglab.Spec(
    dt_ms=SPEC.dt_ms,
    populations=[pinglab.Input(name="e", size=21), pinglab.OutputLIF(name="out", size=2)],
    projections=[make_projection("e", "out", None, 1)],
)


@pytest.fixture(params=["eager", "fused"])
def model(request):
    return pinglab.compile(SPEC, engine=request.param, dtype="float64")


def compute_gradient(model, values, **options):
    coefficients = torch.from_numpy(np.random.default_rng(0).normal(size=values.shape))
    loss = (values * coefficients).sum()
    return torch.autograd.grad(loss, model.weights["eye_e"], retain_graph=True, **options)[0]


def test_spike_operations_have_the_gradient_of_their_dense_equivalent(model):
    spikes = model(X, "spikes:e").spikes["e"]
    dense, constant = spikes.dense(), spikes.numpy()
    pairs = [
        (spikes.take_steps(7, 55).dense(), dense[7:55]),
        (spikes.take_presentations(1, 3).dense(), dense[:, 1:3]),
        (spikes.take_cells(4, 9).dense(), dense[:, :, 4:9]),
        (spikes.take_steps(7, 55).dense().sum(0), dense[7:55].sum(0)),
        (Spikes.from_dense(dense.flip(0), SPEC.dt_ms).dense(), dense.flip(0)),
        (
            Spikes.join_in_time([constant, spikes, spikes.take_steps(3, 9)]).dense(),
            torch.cat([dense.detach(), dense, dense[3:9]]),
        ),
        (
            Spikes.join_presentations([spikes, constant]).dense(),
            torch.cat([dense, dense.detach()], 1),
        ),
    ]
    for actual, expected in pairs:
        assert torch.equal(actual, expected)
        expected_gradient = compute_gradient(model, expected)
        assert expected_gradient.any()
        torch.testing.assert_close(compute_gradient(model, actual), expected_gradient)
    assert isinstance(constant.dense(), np.ndarray)


def test_counts_of_recorded_spikes_are_numpy_integers(model):
    spikes = model(X, "spikes:e").spikes["e"]
    for events in spikes, spikes.take_steps(7, 55):
        assert events.counts().dtype == np.int64
        assert np.mean(events.counts()) == events.n_spikes / (events.batch * events.n_cells) > 0


def test_joining_recorded_spikes_allocates_no_dense_array(model):
    spikes = model(X, "spikes:e").spikes["e"]
    assert Spikes.join_in_time([spikes, spikes]).carrier.untyped_storage().nbytes() == 8


@pytest.mark.parametrize(
    "run_downstream",
    [
        lambda model, spikes: model(spikes).logits,
        lambda model, spikes: model({"e": spikes.take_steps(0, 30)}, "voltage").voltage["out"],
        lambda model, spikes: model(spikes, "spikes").spikes["out"].dense(),
        lambda model, spikes: (
            model(spikes.numpy(), interventions=Replay("e", spikes=spikes)).logits
        ),
        lambda model, spikes: model(Spikes.from_dense(spikes.dense(), SPEC.dt_ms)).logits,
    ],
)
def test_a_gradient_into_another_models_spikes_raises_in_backward(model, run_downstream):
    downstream = pinglab.compile(DOWNSTREAM_SPEC, engine=model.engine)
    spikes = model(X, "spikes:e").spikes["e"]
    actual, expected = (run_downstream(downstream, source) for source in (spikes, spikes.numpy()))
    assert torch.equal(actual, expected)
    expected.sum().backward()
    weights = downstream.weights["e_out"]
    assert torch.equal(
        torch.autograd.grad(actual.sum(), weights, retain_graph=True)[0], weights.grad
    )
    with pytest.raises(InputError, match=r"carries a gradient.*spikes\.numpy\(\)"):
        actual.sum().backward()


def test_a_gradient_into_the_snntorch_readouts_spikes_raises_in_backward(model):
    readout = Readout(DOWNSTREAM_SPEC, pinglab.draw_weights(DOWNSTREAM_SPEC))
    logits = readout(model(X, "spikes:e").spikes).logits
    with pytest.raises(InputError, match=r"spikes\['e'\] carries a gradient"):
        logits.sum().backward()


def test_a_gradient_into_a_state_raises_in_backward(model):
    state = model(X).state
    model(X, state=state).logits.sum().backward()
    voltage_mv = state.voltage_mv | {"e": torch.nn.Parameter(state.voltage_mv["e"].clone())}
    logits = model(X, state=replace(state, voltage_mv=voltage_mv)).logits
    with pytest.raises(InputError, match=r"state\.voltage_mv\.e carries a gradient"):
        logits.sum().backward()


@pytest.mark.parametrize("exponent", [1, 2])
def test_second_derivatives_raise_on_the_fused_engine(exponent):
    model = pinglab.compile(SPEC, engine="fused", dtype="float64")
    values, weights = model(X).logits ** exponent, model.weights["eye_e"]
    gradient = compute_gradient(model, values, create_graph=True)
    assert torch.equal(gradient, compute_gradient(model, values))
    loss = values.sum() + gradient.square().sum()
    with pytest.raises(InputError, match="no second derivatives"):
        torch.autograd.grad(loss, weights, retain_graph=True)
    with pytest.raises(InputError, match="no second derivatives"):
        loss.backward()


def test_second_derivatives_on_the_eager_engine_match_finite_differences():
    # Without damping or spikes, the surrogate gradient is the true one.
    spec = pinglab.ping_classifier(2, 2, 1, 1, damping=1, loop_strength=0)
    spec = spec.with_population("e", threshold_mv=None)
    model = pinglab.compile(spec, engine="eager", dtype="float64")

    def get_voltage(weights):
        arguments = np.ones((3, 1, 2)), "voltage:e"
        return torch.func.functional_call(model, {"weights.w_in": weights}, arguments).voltage["e"]

    assert torch.autograd.gradgradcheck(get_voltage, model.weights["w_in"])


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize("scale", [torch.nan, torch.inf, 1e308])
def test_a_non_finite_gradient_raises_before_it_is_accumulated(model, scale):
    with pytest.raises(pinglab.PinglabError, match=r"gradient of .*'eye_e'.* is not finite"):
        (scale * model(X).logits).sum().backward()
    assert all(weights.grad is None for weights in model.parameters())
    model.check_gradients = False
    (scale * model(X).logits).sum().backward()
    assert not model.weights["eye_e"].grad.isfinite().all()


@pytest.mark.gpu
def test_a_non_finite_gradient_on_cuda_raises_at_the_next_call():
    model = pinglab.compile(SPEC, device="cuda")
    for scale in (1, torch.nan):
        (scale * model(X).logits).sum().backward()
        torch.cuda.synchronize()
    with pytest.raises(pinglab.PinglabError, match="is not finite"):
        model.clamp_weights()
    model(X)
