"""The Triton kernels against eager, through the public model: on a GPU, or interpreted on the CPU.

The interpreter takes about 50 ms per presentation-step, so on the CPU each check runs a few steps,
starting from a state in which the network is already active.
"""

import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from general_graph import (
    RECORD_ALL,
    assert_same,
    build_general_spec,
    build_varied_spec,
    collect_arrays,
    make_input,
)
from small_training import make_small_spec, make_small_task, train_without_gate
from snnlab_cases import CASES, load_case

import pinglab
from pinglab.backends.torch import precision
from pinglab.interventions import Delete, Insert, Replay
from pinglab.validation.compare import compare_results


def _compile_pair(spec, device, weights=None, dtype=torch.float64):
    """Eager in float64 on the CPU, and the fused engine on `device`."""
    return (
        pinglab.compile(spec, engine="eager", weights=weights, dtype=torch.float64),
        pinglab.compile(spec, engine="fused", weights=weights, dtype=dtype, device=device),
    )


def _make_input(spec, device, batch, interpreted_steps):
    n_steps = interpreted_steps if device == "cpu" else 150
    return make_input(spec, batch, n_steps * spec.dt_ms, rate_hz=400)


def _compute_active_state(eager, batch):
    with torch.no_grad():
        return eager(make_input(eager.spec, batch, duration_ms=8, seed=1)).state


def _compute_loss(result):
    """Depends on every array that was recorded."""
    rng = np.random.default_rng(0)
    arrays = [array for _, array in sorted(collect_arrays(result).items())]
    return sum((array * array.new_tensor(rng.normal(size=array.shape))).sum() for array in arrays)


def _compare(pair, x, state=None, record=RECORD_ALL, firing=("e", "i"), loss=_compute_loss):
    expected, actual = (model(x, record, state) for model in pair)
    assert actual.engine == "fused"
    assert all(expected.counts[name].any() for name in firing)
    if pair[1].dtype == torch.float64:
        assert_same(expected, actual)
    else:
        check = compare_results(pair[0].spec, actual, expected, "float32")
        assert check.passed, check
    loss(expected).backward()
    loss(actual).backward()
    tolerance = 1e-9 if pair[1].dtype == torch.float64 else 1e-3
    for name, weights in pair[0].weights.items():
        if weights.requires_grad:
            gradient = pair[1].weights[name].grad.cpu()
            assert (gradient - weights.grad).norm() <= tolerance * weights.grad.norm(), name
    assert any(weights.grad is not None and weights.grad.any() for weights in pair[0].parameters())


def check_snnlab_case(device, stem):
    spec, weights, case = load_case(next(path for path in CASES if path.stem == stem))
    pair, x, state = _compile_pair(spec, device, weights), case["input_spikes"], None
    labels = torch.from_numpy(case["labels"])
    if device == "cpu":
        # Two presentations, over more than a chunk, where the first one's outputs are busiest.
        busiest = np.convolve(case["spikes_out"][:, 0].sum(1), np.ones(36), "valid").argmax()
        start = max(int(busiest), 1)
        with torch.no_grad():
            state = pair[0](x[:start, :2]).state
        x, labels = x[start : start + 36, :2], labels[:2]

    def loss(result):
        return torch.nn.functional.cross_entropy(result.logits.cpu(), labels)

    firing = ("e", "i", "out") if case["loop"] else ("e", "out")
    _compare(pair, x, state, firing=firing, loss=loss)


def check_general_graph(device, n_e, n_i, batch, interpreted_steps, dtype=torch.float64):
    spec = build_general_spec(n_e, n_i)
    pair = _compile_pair(spec, device, dtype=dtype)
    x = _make_input(spec, device, batch, interpreted_steps)
    _compare(pair, x, _compute_active_state(pair[0], batch))


def check_heterogeneous_graph(device):
    spec = build_varied_spec(21, 5)
    pair = _compile_pair(spec, device)
    _compare(pair, _make_input(spec, device, 2, 10), _compute_active_state(pair[0], 2))


def check_many_projections(device):
    """More projections than one kernel takes, so populations are launched in groups."""
    spec = build_general_spec(9, 3)
    loop = spec.projection("e_e")
    extra_projections = [
        loop.replace(name=f"e_e_{n}", delay_ms=n * spec.dt_ms) for n in range(1, 6)
    ]
    spec = spec.replace(projections=[*spec.projections, *extra_projections])
    pair = _compile_pair(spec, device)
    _compare(pair, _make_input(spec, device, 2, 8), _compute_active_state(pair[0], 2))


def check_rank_one(device):
    spec = build_general_spec()
    frozen = [
        projection.replace(trainable=projection.name in ("ear_i", "e_votes"))
        for projection in spec.projections
    ]
    spec = spec.replace(projections=frozen).with_projection("e_e", delay_ms=40)
    pair = _compile_pair(spec, device)
    for model in pair:
        model.loop_gradient = "rank-one"
    _compare(pair, _make_input(spec, device, 2, 8), _compute_active_state(pair[0], 2), record=())


def check_extreme_conductances(device):
    spec = build_general_spec(9, 3)
    pair = _compile_pair(spec, device)
    for model in pair:
        model.weights["ear_e"].data *= 300
        model.weights["e_passive"].data *= -100
    x = make_input(spec, 1, duration_ms=3, rate_hz=1500)
    assert pair[0](x, "voltage").voltage["passive"].min() == -200
    _compare(pair, x, firing=("e",))


def check_interventions(device):
    spec = build_general_spec()
    pair, x = _compile_pair(spec, device), _make_input(spec, device, 2, 10)
    state = _compute_active_state(pair[0], 2)
    unperturbed = pair[0](x, "spikes", state)
    changes = [
        Insert("e", rate_hz=60),
        Delete("e", probability=0.3, seed=1),
        Delete("e", probability=0.2),
        Replay("i", spikes=unperturbed.spikes["i"]),
        Delete("eye", probability=0.5),
    ]
    expected, actual = (
        model(x, RECORD_ALL, state, interventions=changes, first_presentation=2**40)
        for model in pair
    )
    assert expected.spikes["e"] != unperturbed.spikes["e"]
    assert_same(expected, actual)


def check_continuation(device):
    """Chunks shorter than the longest delay, from the initial state."""
    spec = build_general_spec()
    eager, fused = _compile_pair(spec, device)
    x, state = make_input(spec, 1, duration_ms=1.8, rate_hz=2000), None
    for start in range(0, x.n_steps, 3):
        state = fused(x.take_steps(start, start + 3), state=state).state
    expected = eager(x).state
    assert expected.recent_spikes["e"].any()
    torch.testing.assert_close(
        state.arrays(), expected.arrays(), rtol=0, atol=1e-9, check_device=False
    )


def check_segments(device):
    """Segments of one chunk, the last of a single step, with and without checkpoints."""
    spec = build_general_spec(9, 3)
    # Run the self-test first, since the patches must not apply to it.
    pinglab.compile(spec, dtype="float64", device=device)(make_input(spec, 1, spec.dt_ms))
    pair, x = _compile_pair(spec, device), make_input(spec, 2, 7 * spec.dt_ms, rate_hz=2000)
    state = _compute_active_state(pair[0], 2)
    with (
        mock.patch.multiple(precision, MAX_UNSEGMENTED_STEPS=1, SEGMENT_STEPS=1),
        mock.patch("pinglab.backends.torch.fused.gpu.forward.get_chunk_steps", return_value=3),
        mock.patch("pinglab.backends.torch.fused.gpu.gradients.get_chunk_steps", return_value=3),
    ):
        _compare(pair, x, state, record=())
        with torch.no_grad():
            assert_same(*(model(x, state=state) for model in pair))


def check_saturation(device):
    cells = pinglab.ConductanceLIF(name="e", size=2100, tonic_us={"ampa": 50})
    spec = pinglab.Spec(receptors=build_general_spec().receptors, populations=[cells])
    result = pinglab.compile(spec, device=device)(pinglab.silence(0.3, batch=2), "spikes")
    assert result.spikes["e"].n_spikes == result.counts["e"].sum() == 3 * 2 * 2100


def check_encoding(device):
    """Spikes drawn on the device, read back through a delay history that holds them all."""
    n_channels, duration_ms = 300, 0.8 if device == "cpu" else 200
    relay = pinglab.Projection(
        name="relay", source="x", target="y", delay_ms=duration_ms, init=pinglab.Uniform(high=1)
    )
    populations = [pinglab.Input(name="x", size=n_channels), pinglab.OutputLIF(name="y", size=1)]
    model = pinglab.compile(
        pinglab.Spec(populations=populations, projections=[relay]), device=device
    )
    levels = np.random.default_rng(0).random((3, n_channels))
    levels[:, :2] = 0, 1
    x = pinglab.poisson(levels, [10_000, 900, 0], duration_ms, seed=5, presentations=[7, 2**40, 3])
    drawn = model(x).state.recent_spikes["x"][1:].cpu()
    assert "indices" not in vars(x), "the host drew them"
    np.testing.assert_array_equal(drawn, x.dense())
    assert x.counts()[1].any()
    # A changed copy must not be drawn from the original's Poisson parameters.
    thinned = replace(x, indices=x.indices[::2])
    np.testing.assert_array_equal(
        model(thinned).state.recent_spikes["x"][1:].cpu(), thinned.dense()
    )


def check_trainer(device):
    recipe = {"epochs": 1, "batch_size": 5, "validation_draws": 1, "input_rates_hz": 1000}
    recipe |= {"duration_ms": 1.2 if device == "cpu" else 30, "rate_ceiling_hz": 1}
    spec, runs = make_small_spec(), []
    for engine_options in ({"engine": "eager"}, {"engine": "fused", "device": device}):
        with tempfile.TemporaryDirectory() as directory:
            options = engine_options | {"dtype": torch.float64}
            run = train_without_gate(
                Path(directory), spec, make_small_task(30), options=options, **recipe
            )
            runs.append(run.weights("final"))
    assert not np.array_equal(runs[0]["w_in"], pinglab.draw_weights(spec, run.recipe.seed)["w_in"])
    torch.testing.assert_close(*runs, rtol=0, atol=1e-9)


# Each takes the device, then these arguments.
CHECKS = {
    **{path.stem: (check_snnlab_case, path.stem) for path in CASES},
    "general-graph": (check_general_graph, 67, 13, 1, 35),
    "single-cells": (check_general_graph, 1, 1, 5, 9),
    "several-tiles": (check_general_graph, 9, 3, 17, 3),
    "many-projections": (check_many_projections,),
    "several-blocks": (check_general_graph, 530, 33, 1, 3),
    "float32": (check_general_graph, 67, 13, 2, 6, torch.float32),
    "sparse": (check_heterogeneous_graph,),
    "rank-one": (check_rank_one,),
    "extreme-conductances": (check_extreme_conductances,),
    "interventions": (check_interventions,),
    "state": (check_continuation,),
    "segments": (check_segments,),
    "saturated": (check_saturation,),
    "encoding": (check_encoding,),
    "trainer": (check_trainer,),
}


def run_check(name, device):
    check, *arguments = CHECKS[name]
    check(device, *arguments)
