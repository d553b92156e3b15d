"""The fused engine against the eager one, which defines the gradient."""

import copy
import math

import numpy as np
import pytest
import torch
from general_graph import (
    RECORD_ALL,
    assert_same,
    build_general_spec,
    build_varied_spec,
    collect_arrays,
    make_input,
)

import pinglab

ENGINES = ("eager", "fused")


def compile_engines(spec):
    return [pinglab.compile(spec, engine=engine, dtype=torch.float64) for engine in ENGINES]


def compute_gradients(model, loss):
    weights = {name: values for name, values in model.weights.items() if values.requires_grad}
    actual = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    return dict(zip(weights, actual, strict=True))


def compute_weighted_sum(values):
    factors = np.random.default_rng(0).normal(size=values.shape)
    return (values * torch.from_numpy(factors)).sum()


def assert_same_gradients(pair, x, loss, state=None):
    expected, actual = (
        compute_gradients(model, loss(model(x, RECORD_ALL, state))) for model in pair
    )
    assert any(gradient.any() for gradient in expected.values())
    for name in expected:
        assert (actual[name] - expected[name]).norm() <= 1e-9 * expected[name].norm(), name


def compute_logit_loss(result):
    return compute_weighted_sum(result.logits)


@pytest.mark.parametrize(
    ("n_e", "n_i", "batch"), [(67, 13, 3), (1, 1, 1), (192, 64, 13), (130, 70, 97)]
)
@pytest.mark.parametrize("make_spec", [build_general_spec, build_varied_spec])
def test_any_size_matches_eager(make_spec, n_e, n_i, batch):
    spec = make_spec(n_e, n_i)
    pair, x = compile_engines(spec), make_input(spec, batch, duration_ms=14)
    eager, fused = (model(x, RECORD_ALL) for model in pair)
    assert all(eager.counts[name].sum() > 0 for name in ("e", "i", "votes"))
    assert_same(eager, fused)
    assert_same_gradients(
        pair, x, lambda result: compute_logit_loss(result) + result.rate_hz("e").square().mean()
    )


@pytest.mark.parametrize(
    "name", ["counts i", "spikes e", "spikes votes", "voltage passive", "voltage level", "gaba e"]
)
def test_gradient_of_loss_on_recording_matches_eager(name):
    spec = build_general_spec()
    assert_same_gradients(
        compile_engines(spec),
        make_input(spec),
        lambda result: compute_weighted_sum(collect_arrays(result)[name]),
    )


def test_gradients_from_a_continued_state():
    spec = build_varied_spec()
    pair = compile_engines(spec)
    state = pair[0](make_input(spec, seed=1)).state
    assert state.recent_spikes["e"].any()
    assert_same_gradients(pair, make_input(spec), compute_logit_loss, state)


@pytest.mark.parametrize("trained", ["eye_e", "autapse", "e_votes"])
def test_gradients_pass_through_frozen_projections(trained):
    spec = build_general_spec()
    frozen = [
        projection.replace(trainable=projection.name == trained) for projection in spec.projections
    ]
    assert_same_gradients(
        compile_engines(spec.replace(projections=frozen)), make_input(spec), compute_logit_loss
    )


def test_gradients_at_weights_that_are_all_zero():
    spec = build_general_spec()
    pair = compile_engines(spec)
    for model in pair:
        model.weights["e_e"].data.zero_()
    assert_same_gradients(pair, make_input(spec), compute_logit_loss)


def test_a_delay_longer_than_the_presentation():
    spec = build_general_spec().with_projection("e_e", delay_ms=40)
    assert_same_gradients(compile_engines(spec), make_input(spec), compute_logit_loss)


@pytest.mark.parametrize("scale", [1, 30, -1])
def test_huge_and_negative_conductances(scale):
    spec = build_general_spec()
    pair, x = compile_engines(spec), make_input(spec)
    for model in pair:
        model.weights["ear_e"].data *= scale
        model.weights["e_passive"].data *= 30 * scale
    eager, fused = (model(x, ("spikes", "voltage")) for model in pair)
    assert eager.spikes["e"] == fused.spikes["e"]
    torch.testing.assert_close(
        fused.voltage["passive"], eager.voltage["passive"], rtol=0, atol=1e-9
    )
    assert (eager.voltage["passive"].min() == -200) == (scale < 0)
    assert_same_gradients(pair, x, lambda result: compute_weighted_sum(result.voltage["passive"]))


def test_volleys_onto_a_large_population():
    spec = build_general_spec(301, 37)
    pair, x = compile_engines(spec), make_input(spec, duration_ms=8, rate_hz=5000)
    assert x.take_cells(9, 46).dense().sum(2).max() > 16
    assert_same(*(model(x, RECORD_ALL) for model in pair))
    assert_same_gradients(pair, x, compute_logit_loss)


def test_every_cell_firing_at_every_step():
    cells = pinglab.ConductanceLIF(name="e", size=4200, tonic_us={"ampa": 50})
    spec = pinglab.Spec(receptors=build_general_spec().receptors, populations=[cells])
    result = pinglab.compile(spec)(pinglab.silence(3, batch=2), "spikes")
    assert result.spikes["e"].n_spikes == math.prod(result.spikes["e"].shape) == 30 * 2 * 4200


def test_spike_log_grows_from_zero_capacity(monkeypatch):
    monkeypatch.setattr("pinglab.backends.torch.fused.cpu.forward._INITIAL_LOG_CAPACITY", 0)
    spec = build_varied_spec()
    pair, x = compile_engines(spec), make_input(spec, batch=5)
    state = pair[0](make_input(spec, batch=5, seed=1)).state
    assert_same(*(model(x, RECORD_ALL, state) for model in pair))
    assert_same_gradients(pair, x, compute_logit_loss, state)


def test_discarding_spike_history_preserves_final_state(monkeypatch):
    monkeypatch.setattr("pinglab.backends.torch.fused.cpu.forward._INITIAL_LOG_CAPACITY", 0)
    spec = build_varied_spec()
    with torch.no_grad():
        eager, fused = (model(make_input(spec, duration_ms=40)) for model in compile_engines(spec))
    assert eager.state.recent_spikes["e"].any()
    torch.testing.assert_close(fused.counts, eager.counts)
    torch.testing.assert_close(fused.state.arrays(), eager.state.arrays())


@pytest.mark.parametrize("initial_mv", [-65, -55])
def test_cells_without_input(initial_mv):
    spec = pinglab.ping_classifier(9, 20, 5, loop_strength=0)
    spec = spec.with_population("i", initial_mv=initial_mv)
    eager, fused = (model(make_input(spec), RECORD_ALL) for model in compile_engines(spec))
    assert (eager.voltage["i"][-1] < initial_mv).all() == (initial_mv > -65)
    assert_same(eager, fused)


def test_unconnected_cells_that_rest_at_threshold_fire():
    cells = pinglab.ConductanceLIF(name="e", size=3, leak_reversal_mv=-50.1, threshold_mv=-50.1)
    spec = pinglab.Spec(receptors=build_general_spec().receptors, populations=[cells])
    eager, fused = (
        model(pinglab.silence(1), "spikes").spikes["e"] for model in compile_engines(spec)
    )
    assert eager.n_spikes == 3
    assert eager == fused


def test_rank_one_gradient_is_the_mean_row_gradient():
    spec = build_general_spec().with_projection("e_i", trainable=False)
    pair, x = compile_engines(spec), make_input(spec)
    exact = compute_gradients(pair[1], compute_logit_loss(pair[1](x)))
    for model in pair:
        model.loop_gradient = "rank-one"
    assert_same_gradients(pair, x, compute_logit_loss)
    assert not torch.allclose(
        compute_gradients(pair[1], compute_logit_loss(pair[1](x)))["eye_e"], exact["eye_e"]
    )

    # It is exact for a matrix whose rows are all the same.
    model = pair[1]
    model.weights["e_i"].data[:] = model.weights["e_i"][0].clone()
    approximate = compute_gradients(model, compute_logit_loss(model(x)))
    model.loop_gradient = "exact"
    torch.testing.assert_close(approximate, compute_gradients(model, compute_logit_loss(model(x))))


def test_rank_one_needs_a_frozen_loop():
    with pytest.raises(pinglab.InputError, match="needs a frozen"):
        pinglab.compile(build_general_spec()).loop_gradient = "rank-one"


def test_gradients_do_not_depend_on_the_thread_count():
    spec = build_general_spec()
    model, x = pinglab.compile(spec), make_input(spec, batch=40)
    original_threads, actual = torch.get_num_threads(), []
    try:
        for n_threads in (1, 3):
            torch.set_num_threads(n_threads)
            actual.append(compute_gradients(model, model(x).logits.sum()))
    finally:
        torch.set_num_threads(original_threads)
    torch.testing.assert_close(*actual, rtol=0, atol=0)


def test_calling_thread_does_not_flush_denormals():
    spec = build_general_spec()
    pinglab.compile(spec)(make_input(spec))
    assert np.float32(1e-30) * np.float32(1e-10) > 0


def test_weights_changed_before_the_backward_pass_are_refused():
    spec = build_general_spec()
    model = pinglab.compile(spec)
    loss = model(make_input(spec)).logits.sum()
    model.clamp_weights()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("engine", ENGINES)
def test_the_module_copies_converts_and_reloads(engine):
    spec = build_general_spec()
    model, x = pinglab.compile(spec, engine=engine), make_input(spec)
    other = pinglab.compile(spec, engine=engine, seed=1)
    assert not torch.equal(other(x).logits, model(x).logits)
    other.load_state_dict(model.state_dict())
    assert torch.equal(copy.deepcopy(other)(x).logits, model(x).logits)
    assert other.double()(x).logits.dtype == torch.float64
    with pytest.raises(pinglab.InputError, match="dtype = 'float16'"):
        other.half()(x)


@pytest.mark.parametrize("engine", ENGINES)
def test_invalid_weights_assigned_after_compiling_are_refused(engine):
    spec = build_general_spec()
    model = pinglab.compile(spec, engine=engine)
    model.weights["eye_e"].data[:, 3] = math.nan
    with pytest.raises(pinglab.PinglabError, match="no longer finite"):
        model(make_input(spec))
    model.weights["eye_e"].data = torch.zeros(2, 2)
    with pytest.raises(pinglab.InputError, match="eye_e"):
        model(make_input(spec))


def test_eager_gradient_is_the_same_when_blocks_are_recomputed(monkeypatch):
    monkeypatch.setattr("pinglab.backends.torch.eager.engine._RECOMPUTE_ABOVE_CELL_STEPS", 0)
    spec = build_general_spec()
    assert_same_gradients(compile_engines(spec), make_input(spec), compute_logit_loss)
