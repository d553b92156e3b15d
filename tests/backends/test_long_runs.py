"""float32 over many steps."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from general_graph import RECORD_ALL, assert_same, build_varied_spec, make_input, make_projection

import pinglab
from pinglab.backends.torch import precision

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def build_saturated_spec(**projection_fields):
    """One cell that fires at every step, onto an output that stays below its threshold."""
    cell = pinglab.ConductanceLIF(name="cell", size=1, tonic_us={"ampa": 50})
    projection = make_projection("cell", "out", None, 1).replace(
        init=pinglab.Constant(value=0.03), **projection_fields
    )
    return pinglab.Spec(
        receptors=[pinglab.Receptor(name="ampa", tau_ms=2, reversal_mv=0)],
        populations=[cell, pinglab.OutputLIF(name="out", size=1)],
        projections=[projection],
    )


def build_silence(n_steps):
    return pinglab.Spikes(np.empty(0, int), n_steps, 1, 0, 0.1)


@pytest.mark.parametrize("device", DEVICES)
def test_counts_and_mean_logits_are_accurate_beyond_2_to_the_24_steps(device):
    n_steps = 2**24 + 100_000
    model = pinglab.compile(build_saturated_spec(trainable=False), device=device)
    result = model(build_silence(n_steps))
    assert result.counts["cell"].item() == n_steps
    assert result.logits.item() == pytest.approx(0.03 / 0.1, rel=1e-4)
    assert result.logits.dtype == result.counts["cell"].dtype == torch.float32


@pytest.mark.parametrize("device", DEVICES)
def test_weight_gradients_are_accurate_over_a_million_steps(device):
    gradients = []
    for dtype in ("float32", "float64"):
        model = pinglab.compile(build_saturated_spec(), dtype=dtype, device=device)
        model(build_silence(10**6)).logits.sum().backward()
        gradients.append(model.weights["cell_out"].grad.item())
    assert gradients[0] == pytest.approx(gradients[1], rel=1e-4)


@pytest.mark.parametrize("engine", ["eager", "fused"])
def test_segments_change_neither_results_nor_gradients(engine, monkeypatch):
    spec = build_varied_spec(21, 5)
    model = pinglab.compile(spec, engine=engine, dtype="float64")

    def run_with_gradients():
        result = model(make_input(spec), RECORD_ALL)
        loss = result.logits.sum() + result.counts["e"].sum() + result.voltage["i"].mean()
        return result, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)

    expected, expected_gradients = run_with_gradients()
    monkeypatch.setattr(precision, "MAX_UNSEGMENTED_STEPS", 1)
    monkeypatch.setattr(precision, "SEGMENT_STEPS", 1)
    actual, gradients = run_with_gradients()
    assert_same(actual, expected)
    torch.testing.assert_close(gradients, expected_gradients, rtol=1e-9, atol=1e-12)


def build_near_threshold_spec(dt_ms, tau_ms=2, **cell_fields):
    """A cell with a 20-ms membrane, whose steady state is 0.02 mV above its threshold."""
    fields = {"current_na": 0.751, "initial_mv": -50.01, "initial_us": {"ampa": 0}} | cell_fields
    return pinglab.Spec(
        dt_ms=dt_ms,
        receptors=[pinglab.Receptor(name="ampa", tau_ms=tau_ms, reversal_mv=0)],
        populations=[pinglab.ConductanceLIF(name="cell", size=1, **fields)],
    )


@pytest.mark.parametrize(
    ("dt_ms", "dtype"),
    [(0.05, "float32"), (0.01, "float32"), (0.0025, "float32"), (1e-3, "float64")],
)
def test_a_cell_near_threshold_fires_at_an_accepted_time_step(dt_ms, dtype):
    model = pinglab.compile(build_near_threshold_spec(dt_ms, tau_ms=150), dtype=dtype)
    assert model(pinglab.silence(30, dt_ms)).counts["cell"].item() == 1


@pytest.mark.parametrize("engine", ["eager", "fused"])
def test_a_time_step_that_float32_cannot_resolve_is_refused(engine):
    spec, message = build_near_threshold_spec(1e-3), "dt_ms = 0.001.*'cell'.*float64.*least 0.0025"
    with pytest.raises(pinglab.InputError, match=message):
        pinglab.compile(spec, engine=engine)
    model = pinglab.compile(spec, engine=engine, dtype="float64").to(torch.float32)
    with pytest.raises(pinglab.InputError, match=message):
        model(pinglab.silence(1, 1e-3))


@pytest.mark.parametrize(
    ("fields", "message"), [({"tau_ms": 1e7}, "receptor 'ampa'"), ({"leak_us": 1e-7}, "membrane")]
)
def test_a_very_long_time_constant_is_refused_only_in_a_long_run(fields, message):
    model = pinglab.compile(build_near_threshold_spec(0.1, **fields))
    state = model(pinglab.silence(200)).state
    with pytest.raises(pinglab.InputError, match=message):
        model(pinglab.silence(200), state=replace(state, elapsed_steps=10**5))
