"""The decorators that compile and cache the kernels."""

from collections.abc import Callable
from typing import Any

from numba import njit

from pinglab.io.kernel_cache import compile_cached
from pinglab.io.source_digest import digest_sources, read_sources

# Kernels allocate nothing, so they need no reference counting (`_nrt`), which is slow on slices.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
# Every module whose functions, constants or compiler options end up in a kernel's machine code.
KERNEL_MODULES = (
    "pinglab.backends.torch.fused.cpu",
    "pinglab.backends.torch.fused.interface",
    "pinglab.backends.torch.fused.layout",
    "pinglab.backends.torch.lowering",
    "pinglab.io.kernel_cache",
    "pinglab.spec.populations",
    "pinglab.spec.sampling",
)
_SOURCE_DIGEST = digest_sources(read_sources(*KERNEL_MODULES))[:12]


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a function that LLVM inlines into its callers."""
    return njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


def view(function: Callable[..., Any]) -> Any:
    """Compile a function that returns a slice, which Numba allows only if inlined before typing."""
    return njit(inline="always", **_OPTIONS)(function)


def routine(function: Callable[..., Any]) -> Any:
    """Compile a function that is large enough to need its own register allocation."""
    return njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, once for each dtype, and cache it on disk."""
    # Numba's cache checks only the defining file, so a changed callee would leave a stale kernel.
    function.__qualname__ += f"_{_SOURCE_DIGEST}"
    return compile_cached(function, **_OPTIONS)
