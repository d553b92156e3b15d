"""The real Triton kernels, run by Triton's interpreter in a separate process."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest
import torch
import triton_checks
import triton_faults
import triton_interpreter
from general_graph import build_general_spec, make_input
from triton.runtime.errors import InterpreterError

import pinglab
from pinglab.backends.torch import interface
from pinglab.backends.torch.fused import cpu, self_test


@pytest.fixture(scope="module")
def run_interpreted():
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, triton_interpreter.start) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.mark.parametrize("name", triton_checks.CHECKS)
def test_triton_kernels_match_eager(run_interpreted, name):
    run_interpreted(triton_checks.run_check, name, "cpu")


def test_missing_barriers_are_detected(run_interpreted):
    with pytest.raises(InterpreterError, match="between barriers"):
        run_interpreted(triton_faults.run_without_barriers)


def test_self_test_runs_once_and_is_cached(run_interpreted, tmp_path):
    run_interpreted(triton_faults.check_self_test_is_cached, tmp_path)


@pytest.mark.parametrize("dtype", self_test.TOLERANCES, ids=str)
def test_cpu_kernels_pass_the_full_self_test(dtype):
    self_test._check(cpu, torch.empty(0, dtype=dtype))


@pytest.mark.parametrize(
    ("fault", "message"),
    [("gradients", "gradient of w_in differs"), ("compiler", "no C compiler")],
)
def test_failed_self_test_suggests_the_eager_engine(run_interpreted, tmp_path, fault, message):
    with pytest.raises(self_test.FusedEngineError, match=f"(?s){message}.*--engine eager"):
        run_interpreted(triton_faults.run_with_injected_fault, tmp_path, fault)
    assert not list(tmp_path.rglob("*.json"))


def test_nan_marking_of_non_finite_state_raises_in_numpy():
    spec = build_general_spec()
    result = pinglab.compile(spec)(make_input(spec))
    state = result.state.voltage_mv["e"].clone()
    state[1, 5] = torch.inf
    marked = interface._mark_non_finite(
        interface.Activity(result.counts, {}, {}, {}, {}, None), [state]
    )
    assert marked.counts["i"].isnan().any(1).tolist() == [False, True, False]
    with pytest.raises(pinglab.PinglabError, match="no longer finite"):
        replace(result, counts=marked.counts).numpy()
