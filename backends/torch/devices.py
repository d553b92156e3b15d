"""Resolve a device and its engine, and copy arrays to it."""

from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pinglab.errors import InputError

# The device types that run the Triton kernels. Tests add the CPU, under Triton's interpreter.
TRITON_DEVICE_TYPES = {"cuda"}


def resolve_device[Device](device: Device) -> Device | str:
    """Resolve "auto" to "cuda" if a GPU can run the fused engine, and otherwise to "cpu"."""
    if device != "auto":
        return device
    return "cuda" if torch.cuda.is_available() and find_spec("triton") else "cpu"


def list_devices(device: str) -> list[str]:
    """List this machine's devices that `device` stands for: every GPU, if it resolves to "cuda"."""
    if device == "cpu":  # Querying CUDA is slow.
        return ["cpu"]
    # `device_count` includes a GPU whose driver is too old to use.
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [f"cuda:{index}" for index in range(gpu_count)]
    choices = {"cpu": ["cpu"]}
    if gpus:
        choices |= {"cuda": gpus, **{gpu: [gpu] for gpu in gpus}}
    if torch.backends.mps.is_available():
        choices["mps"] = ["mps"]
    if (resolved := resolve_device(device)) not in choices:
        raise InputError(
            f"device = {device!r} is not on this machine; choose from: auto, {', '.join(choices)}"
        )
    return choices[resolved]


def describe_device(device: torch.device | str) -> str:
    """Return "cuda: " and the GPU's product name, or the name of any other device as it is."""
    name = str(device)
    return f"cuda: {torch.cuda.get_device_name(device)}" if name.startswith("cuda") else name


def select_engine(engine: str, device: torch.device) -> str:
    """Resolve "auto", or raise `InputError` if `device` cannot run `engine`."""
    has_fused = device.type == "cpu" or (
        device.type in TRITON_DEVICE_TYPES and find_spec("triton") is not None
    )
    if engine == "auto":
        return "fused" if has_fused else "eager"
    if engine == "fused" and not has_fused:
        raise InputError(
            f"engine = 'fused' needs the CPU, or CUDA with Triton installed; on {device}, use "
            "engine='eager' (`--engine eager`)"
        )
    return engine


def disable_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """A context in which operations on `device` keep their operands' dtype."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def upload(values: Any, device: torch.device) -> Tensor:
    """Copy an array or a tensor to `device`, without synchronising a CUDA stream."""
    if isinstance(values, Tensor):
        tensor = values.detach()
    else:
        # A broadcast axis, as in an initial state, is transferred once.
        values = np.asarray(values)
        compact = values[tuple(slice(None if stride else 1) for stride in values.strides)]
        tensor = torch.from_numpy(np.array(compact, order="C"))
    if device.type == "cuda" and tensor.is_cpu:
        # A copy from pageable memory would wait for all the work queued before it.
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
        tensor = pinned.to(device, non_blocking=True)
    return tensor.to(device).expand(values.shape)
