"""The built-in intervention cases pass, and fail on an injected fault."""

from dataclasses import replace

import pytest

from pinglab.backends.torch.fused import engine as fused_engine
from pinglab.interventions import Delete
from pinglab.validation import Report, suite, validate
from pinglab.validation.cases import build_intervention_cases


@pytest.fixture(scope="module")
def cases():
    return {case.name: case for case in build_intervention_cases()}


def get_failed_checks(case):
    return {check.name for _, check in Report((case.check_engines(["eager", "fused"]),)).failures}


def test_both_engines_match_brian2_under_each_intervention(monkeypatch, cases):
    monkeypatch.setattr(suite, "build_validation_cases", list)
    report = validate()
    report.require()
    assert [case.name for case in report.cases] == list(cases)
    for case in report.cases:
        assert not case.caveats
        assert {check.name.split()[0] for check in case.checks} == {"eager", "fused"}


def inject_transmission_fault(monkeypatch, change):
    run = fused_engine.run

    def run_with_fault(lowered, weights, request, prototype):
        altered = {name: change(sent) for name, sent in request.transmissions.items()}
        return run(lowered, weights, replace(request, transmissions=altered), prototype)

    monkeypatch.setattr(fused_engine, "run", run_with_fault)


@pytest.mark.parametrize("name", ["deletion", "replay"])
def test_skipped_deletions_are_detected(monkeypatch, cases, name):
    inject_transmission_fault(monkeypatch, lambda sent: replace(sent, deletions=()))
    assert get_failed_checks(cases[name]) == {"fused float64 against Brian2 and snnTorch"}


@pytest.mark.parametrize("name", ["insertion", "group jitter"])
def test_added_spikes_one_step_late_are_detected(monkeypatch, cases, name):
    def delay_added_spikes(sent):
        added = sent.added
        indices = added.indices[added.steps < added.n_steps - 1]
        return replace(sent, added=replace(added, indices=indices + added.n_cells))

    inject_transmission_fault(monkeypatch, delay_added_spikes)
    assert get_failed_checks(cases[name]) == {"fused float64 against Brian2 and snnTorch"}


def test_stream_that_repeats_its_first_draws_is_detected(monkeypatch, cases):
    inject_transmission_fault(monkeypatch, lambda sent: replace(sent, first_step=0))
    failed = get_failed_checks(cases["perturbed stream"])
    assert "fused float64 against Brian2 and snnTorch, part 3" in failed
    assert not any("eager" in name or "part 1" in name for name in failed)


def test_intervention_without_an_effect_fails(cases):
    no_op = replace(cases["deletion"], interventions=(Delete("e", probability=0),))
    assert get_failed_checks(no_op) == {"its effect"}
