"""Kernel launches, one at a time or replayed as a CUDA graph."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources, PTXASError

from pinglab.backends.torch.fused.gpu.structure import N_WARPS
from pinglab.errors import InputError, PinglabError

# Triton compiles at a kernel's first launch, which is not documented as thread-safe.
_LAUNCH_LOCK = threading.RLock()
_GRAPH_CACHE_SIZE = 64
# A hashable sequence of launches. Equal ones must launch the same kernels on a given table.
Launches = Callable[[Tensor], None]


def launch(
    kernel: Any, grid: tuple[int, ...], first: Tensor, *others: Any, n_warps: int = N_WARPS
) -> None:
    """Queue a kernel on torch's current stream for the device of its tensors."""
    # Triton launches on the current device. One stage keeps every load where it is written.
    with _LAUNCH_LOCK, torch.cuda.device_of(first):
        try:
            kernel[grid](first, *others, num_warps=n_warps, num_stages=1, enable_fp_fusion=True)
        except (CompilationError, OutOfResources, PTXASError) as error:
            raise PinglabError(
                f"the fused engine cannot compile this spec for {first.device}: {error}\n"
                "Use `--engine eager` (engine='eager' in Python), or `--device cpu`."
            ) from error


def launch_all(launches: Launches, network: Tensor) -> None:
    """Queue many small kernels. From the second time on, they are one CUDA graph.

    Python takes several times longer to launch a step than the GPU takes to run it. Kernels find
    their buffers through the table, so a graph holds no memory but its own copy of that.
    """
    if not network.is_cuda:
        return launches(network)
    with _LAUNCH_LOCK, torch.cuda.device_of(network):
        entry = _get_graph_cache_entry(launches, torch.cuda.current_stream(), network.shape)
        if entry.network is None:
            launches(network)
            entry.network = network
        else:
            entry.network.copy_(network)
            entry.graph = entry.graph or _capture_graph(launches, entry.network)
            entry.graph.replay()


@dataclass
class _GraphCacheEntry:
    network: Tensor | None = None
    graph: torch.cuda.CUDAGraph | None = None


@lru_cache(_GRAPH_CACHE_SIZE)
def _get_graph_cache_entry(*key: Any) -> _GraphCacheEntry:
    return _GraphCacheEntry()


def _capture_graph(launches: Launches, network: Tensor) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    # torch takes streams from pools. Other threads do not use the high-priority one.
    with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            launches(network)
        finally:
            graph.capture_end()
    return graph


@contextmanager
def handle_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        cause = ". ".join(str(error).split(". ")[:3])
        raise InputError(
            f"the simulation does not fit in GPU memory ({cause}); use a smaller batch, record "
            "less, or run fewer jobs per GPU"
        ) from None
