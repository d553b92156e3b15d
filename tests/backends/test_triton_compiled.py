"""The Triton kernels compile for an A100 and an H100, and fit on them."""

import importlib
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from triton.runtime.cache import FileCacheManager
from triton_compiler import compile_launch, read_resource_usage, record_launches

import pinglab

# The default shared memory limit of every CUDA GPU.
MAX_SHARED_BYTES = 48 * 1024
MAX_SPILLED_BYTES_PER_THREAD = 128


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("capability", [80, 90])
def test_triton_kernels_compile_and_fit(capability, dtype):
    recorded = record_launches(dtype)
    names = {kernel.__name__ for kernel, _, _ in recorded}
    assert names == {"draw_trains", "run_forward", "run_replay", "run_backward", "add_row_sums"}
    for kernel, arguments, keywords in recorded:
        compiled = compile_launch(kernel, arguments, keywords, capability)
        usage, ptx = read_resource_usage(compiled), compiled.asm["ptx"]
        assert f".target sm_{capability}" in ptx
        assert usage["shared_bytes"] <= MAX_SHARED_BYTES, (kernel, usage)
        assert usage["spilled_bytes"] <= MAX_SPILLED_BYTES_PER_THREAD, (kernel, usage)
        # No load through the cache that ignores stores, and TF32 only in the split product.
        assert "ld.global.nc" not in ptx, kernel
        assert ".tf32" not in ptx or "tf32x3" in compiled.asm["ttir"], kernel
        if dtype == torch.float64:
            assert "cvt.rn.f32.f64" not in ptx, kernel


def test_triton_kernels_are_compiled_once_for_any_batch_duration_and_time_constant():
    def compile_hashes(**settings):
        return {
            compile_launch(*launch, 90).hash
            for launch in record_launches(torch.float32, **settings)
        }

    assert compile_hashes(batch=17, duration_ms=9.7, tau_gaba_ms=11) == compile_hashes()


def test_triton_caches_in_pinglab_cache_dir_if_its_home_is_not_writable(tmp_path):
    package = importlib.import_module("pinglab.backends.torch.fused.gpu")
    (tmp_path / "home").touch()  # Unlike permission bits, this also stops root.
    variables = {"TRITON_HOME": str(tmp_path / "home"), "PINGLAB_CACHE_DIR": str(tmp_path)}
    with mock.patch.dict(os.environ, variables, clear=True):
        importlib.reload(package)
        path = FileCacheManager("key").put(b"kernel", "kernel.cubin")
    assert Path(path).is_relative_to(tmp_path / "triton")


@pytest.mark.parametrize("function", ["simulate", "compute_weight_gradients"])
def test_out_of_memory_error_becomes_input_error(function):
    kernels = importlib.import_module("pinglab.backends.torch.fused.gpu")
    layout = mock.Mock()
    type(layout).prototype = mock.PropertyMock(side_effect=torch.OutOfMemoryError("Needs 9 GiB"))
    arguments = [None] * (1 if function == "simulate" else 3)
    for _ in range(2):  # The decorator is a context manager, which must be reusable.
        with pytest.raises(pinglab.InputError, match=r"GPU memory \(Needs 9 GiB\).*smaller batch"):
            getattr(kernels, function)(layout, *arguments)
