"""Each injected fault fails the check that is meant to detect it."""

import injected_faults
import pytest

from pinglab.validation import validate
from pinglab.validation.cases import build_small_cases

SPECS = {case.name: case.spec for case in build_small_cases()}
FORWARD = "eager float64 against Brian2 and snnTorch"


def get_failures(case_name="general graph", engines=("eager",), dtypes=("float64",)):
    report = validate(SPECS[case_name], engines=engines, dtypes=dtypes, duration_ms=40)
    assert not report.passed
    return {check.name: check for _, check in report.failures}


@pytest.mark.parametrize(
    ("fault", "populations"),
    [
        ("refractory period + 1 step", {"e"}),
        ("delay - 1 step", {"e"}),
        ("readout delay - 1 step", {"mean"}),
        ("decay in float32", {"e", "i"}),
        ("reset + 0.1 mV", {"e", "i"}),
        ("output threshold + 5%", {"mean", "count"}),
    ],
)
def test_shared_lowering_fault_is_detected_by_brian2(monkeypatch, fault, populations):
    injected_faults.inject_into_both_engines(monkeypatch, fault)
    assert get_failures()[FORWARD].difference.population in populations


@pytest.mark.parametrize("fault", ["no damping", "surrogate slope + 10%"])
def test_shared_gradient_fault_is_detected_by_the_closed_form(monkeypatch, fault):
    injected_faults.inject_into_both_engines(monkeypatch, fault)
    failures = get_failures()
    assert "eager float64 damped gradient against its closed form" in failures
    assert FORWARD not in failures


@pytest.mark.parametrize(
    ("inject", "check"),
    [
        (injected_faults.inject_decay_after_input, FORWARD),
        (
            injected_faults.inject_detached_output_reset,
            "eager float64 readout gradients against snnTorch",
        ),
        (
            injected_faults.inject_no_damping,
            "eager float64 damped gradient against its closed form",
        ),
    ],
)
def test_eager_fault_is_detected(monkeypatch, inject, check):
    inject(monkeypatch)
    assert next(iter(get_failures())) == check


def test_detached_inhibition_in_one_engine_is_detected(monkeypatch):
    injected_faults.inject_detached_inhibition(monkeypatch)
    assert list(get_failures(engines=["fused"])) == [
        "fused float64 gradients against eager float64"
    ]


@pytest.mark.parametrize(("step", "population"), [("step_cells", "cell"), ("step_outputs", "out")])
def test_strict_threshold_is_detected(monkeypatch, step, population):
    injected_faults.inject_strict_threshold(monkeypatch, step)
    difference = get_failures("exactly on threshold")[FORWARD].difference
    assert (difference.population, difference.only_fired) == (population, "brian2")


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        ("refractory period + 1 step", "against"),
        ("delay - 1 step", "against"),
        ("threshold + 0.1 mV", "against"),
        ("no damping", "gradients against"),
    ],
)
def test_fused_only_fault_is_detected_in_both_dtypes(monkeypatch, fault, check):
    injected_faults.inject_into_fused_engine(monkeypatch, fault)
    failures = get_failures(engines=["fused"], dtypes=["float64", "float32"])
    assert all(name.startswith("fused") for name in failures)
    for dtype in ("float64", "float32"):
        assert f"fused {dtype} {check} eager float64" in failures
