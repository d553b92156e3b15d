"""Each property fails on an injected fault, and raises `Inapplicable` when it cannot be checked."""

import re
from dataclasses import replace
from pathlib import Path

import injected_faults
import pytest
import torch
from general_graph import build_general_spec, make_input

import pinglab
from pinglab.backends.torch import model
from pinglab.backends.torch.eager import engine
from pinglab.interventions import Delete
from pinglab.validation import ValidationFailure
from pinglab.validation import properties as p

SPEC = build_general_spec(n_e=9, n_i=5)
X = make_input(SPEC, duration_ms=20, rate_hz=400)


def make_lowering_fault(name):
    return lambda monkeypatch: injected_faults.inject_into_both_engines(monkeypatch, name)


def make_cell_fault(change):
    """A fault that replaces the eager step's `(cells, v_mv, g_us)` with `change` of them."""

    def inject(monkeypatch):
        step = engine.step_cells

        def step_with_fault(lowered, cells, v_mv, refractory, g_us):
            cells, v_mv, g_us = change(cells, v_mv, g_us)
            return step(lowered, cells, v_mv, refractory, g_us)

        monkeypatch.setattr(engine, "step_cells", step_with_fault)

    return inject


def negate_reversals(cells, v_mv, g_us):
    receptors = [replace(c, reversal_mv=-c.reversal_mv) for c in cells.receptors]
    return replace(cells, receptors=receptors), v_mv, g_us


def add_euler_overshoot(cells, v_mv, g_us):
    return cells, v_mv + 50 * sum(g_us.values()) * (0 - v_mv) * (cells.name == "passive"), g_us


def inject_saturating_synapses(monkeypatch):
    monkeypatch.setattr(engine, "step_conductance", lambda g, d, new: torch.maximum(g * d, new))


def inject_decay_without_dt(monkeypatch):
    lower = model.lower_spec

    def lower_with_fault(spec):
        receptors = [r.replace(tau_ms=r.tau_ms * spec.dt_ms / SPEC.dt_ms) for r in spec.receptors]
        return lower(spec.replace(receptors=receptors))

    monkeypatch.setattr(model, "lower_spec", lower_with_fault)


def inject_discarded_history(monkeypatch):
    run = engine.run

    def run_without_history(lowered, weights, request, prototype):
        recent = {name: 0 * spikes for name, spikes in request.state.recent_spikes.items()}
        state = replace(request.state, recent_spikes=recent)
        return run(lowered, weights, replace(request, state=state), prototype)

    monkeypatch.setattr(engine, "run", run_without_history)


def make_broadcast_fault(axis):
    """A fault that broadcasts the conductances of index 0 along `axis`."""
    return make_cell_fault(lambda c, v, g: (c, v, {r: g[r].narrow(axis, 0, 1) for r in g}))


FAULTS = {
    p.voltage_stays_within_reversals: make_cell_fault(add_euler_overshoot),
    p.intervals_respect_refractory_period: make_cell_fault(
        lambda c, v, g: (replace(c, refractory_steps=max(c.refractory_steps - 1, 0)), v, g)
    ),
    p.rest_stays_at_rest: make_cell_fault(
        lambda c, v, g: (replace(c, rest_mv=c.rest_mv + 1e-6), v, g)
    ),
    p.conductances_equal_closed_form: make_lowering_fault("decay in float32"),
    p.conductances_superpose: inject_saturating_synapses,
    p.tonic_rate_is_analytic: make_lowering_fault("refractory period + 1 step"),
    p.inhibition_never_advances_first_spike: make_cell_fault(negate_reversals),
    p.error_falls_with_dt: inject_decay_without_dt,
    p.split_run_equals_whole: inject_discarded_history,
    p.batch_order_does_not_matter: make_broadcast_fault(0),
    p.cell_order_does_not_matter: make_broadcast_fault(1),
    p.backends_agree: make_lowering_fault("reset + 0.1 mV"),
    p.fused_gradients_equal_autograd: injected_faults.inject_detached_inhibition,
}


@pytest.mark.parametrize("check", p.CHECKS, ids=lambda check: check.__name__)
def test_each_check_passes_and_then_detects_its_fault(monkeypatch, check):
    # Strong input, so that cells fire at their refractory limit.
    weights = {"eye_e": 6 * pinglab.draw_weights(SPEC)["eye_e"]}
    check(p.Subject(SPEC, X, weights, engine="eager")).require()
    FAULTS[check](monkeypatch)
    with pytest.raises(ValidationFailure, match="FAILED"):
        p.check_all(p.Subject(SPEC, X, weights, engine="eager"), [check]).require()


def test_no_check_applies_to_an_inactive_network():
    findings = p.check_all(
        p.Subject(pinglab.Spec(populations=[pinglab.OutputLIF(name="o", size=2)]))
    )
    assert len(findings.inapplicable) == len(p.CHECKS) and not findings.passed
    with pytest.raises(p.Inapplicable, match="not checked"):
        findings.require()


def test_silent_run_leaves_only_the_checks_that_add_drive():
    spec = pinglab.ping_classifier(4, 3, 2, 2)
    findings = p.check_all(p.Subject(spec, pinglab.silence(5, n_channels=4, batch=2)))
    assert list(findings.checks) == [
        "rest_stays_at_rest",
        "tonic_rate_is_analytic",
        "error_falls_with_dt",
    ]


@pytest.mark.parametrize(
    ("check", "fields", "reason"),
    [
        (
            p.rest_stays_at_rest,
            {"spec": SPEC.with_population("i", leak_reversal_mv=-40)},
            "no rest",
        ),
        (
            p.inhibition_never_advances_first_spike,
            {"spec": SPEC.with_receptor("gaba", reversal_mv=-60)},
            "at or above 'gaba'",
        ),
        (p.batch_order_does_not_matter, {"x": X.take_presentations(0, 1)}, "any batch order"),
        (
            p.backends_agree,
            {"dtype": "float32", "interventions": Delete("e", probability=0.5)},
            "use dtype='float64'",
        ),
        (p.fused_gradients_equal_autograd, {"backend": "brian2"}, "no gradients"),
    ],
)
def test_failed_precondition_is_named(check, fields, reason):
    with pytest.raises(p.Inapplicable, match=reason):
        check(p.Subject(**{"spec": SPEC, "x": X, **fields}))


def test_invalid_arguments_are_refused():
    with pytest.raises(pinglab.InputError, match="must be a Spec"):
        p.Subject("loop-on")
    with pytest.raises(pinglab.InputError, match=r"use Subject\(spec\)"):
        p.check_all(SPEC)
    with pytest.raises(pinglab.InputError, match="each element a Callable"):
        p.check_all(p.Subject(SPEC, X), ["rest_stays_at_rest"])


def test_documented_examples_run_and_every_check_applies():
    page = (Path(__file__).parents[2] / "docs" / "properties.md").read_text()
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert not names["findings"].inapplicable
    assert all(f"`{check.__name__}`" in page for check in p.CHECKS)


@pytest.mark.parametrize(
    "intervention",
    [
        pinglab.interventions.Delete("e", probability=0.5),
        pinglab.interventions.Insert("e", rate_hz=200),
    ],
)
def test_split_run_detects_a_reset_clock(intervention, monkeypatch):
    spec = pinglab.ping_classifier(n_in=50, n_e=40, n_i=10, dt_ms=0.3)
    subject = p.Subject(spec, interventions=intervention, engine="eager")
    p.split_run_equals_whole(subject).require()
    validate = pinglab.State.validate
    monkeypatch.setattr(
        pinglab.State, "validate", lambda state: replace(validate(state), elapsed_steps=0)
    )
    assert not p.split_run_equals_whole(subject).passed
