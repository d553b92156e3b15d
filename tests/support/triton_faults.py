"""The self-test, and faults injected into the Triton engine. These run under the interpreter."""

import os
from contextlib import contextmanager
from unittest import mock

import torch
import triton_checks
from general_graph import build_general_spec, make_input

import pinglab
from pinglab.backends.torch.fused import self_test

_ENGINE = "pinglab.backends.torch.fused.gpu"


def run_without_barriers():
    with mock.patch("triton.language.debug_barrier", lambda: None):
        triton_checks.run_check("saturated", "cpu")


@contextmanager
def _simulate_new_process(cache_directory):
    """Clear the in-memory passes, and shorten the self-test for the interpreter."""
    with (
        mock.patch.dict(os.environ, PINGLAB_CACHE_DIR=str(cache_directory)),
        mock.patch.multiple(self_test, _passed=set(), _DURATION_MS=0.8, _BATCH=1),
    ):
        yield


def _run_inference(dtype=torch.float32):
    spec = build_general_spec(1, 1)
    with torch.inference_mode():
        pinglab.compile(spec, dtype=dtype)(make_input(spec, 1, duration_ms=0.2))


def check_self_test_is_cached(cache_directory):
    with mock.patch.object(self_test, "_check", wraps=self_test._check) as check:
        for _ in range(2):
            with _simulate_new_process(cache_directory):
                _run_inference()
        assert check.call_count == 1
    # A pass is valid for one dtype and one version of Triton.
    with mock.patch.object(self_test, "_check") as check:
        with _simulate_new_process(cache_directory):
            _run_inference(torch.float64)
        with _simulate_new_process(cache_directory), mock.patch("triton.__version__", "another"):
            _run_inference()
        assert check.call_count == 2


def run_with_injected_fault(cache_directory, fault):
    from pinglab.backends.torch.fused.gpu import compute_weight_gradients

    faults = {
        "gradients": mock.patch(
            f"{_ENGINE}.compute_weight_gradients",
            lambda *arguments: 1.001 * compute_weight_gradients(*arguments),
        ),
        "compiler": mock.patch(
            f"{_ENGINE}.forward.launch", side_effect=RuntimeError("no C compiler")
        ),
    }
    with _simulate_new_process(cache_directory), faults[fault]:
        _run_inference()
