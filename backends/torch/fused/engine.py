"""Run a request on the fused kernels of the model's device."""

from collections.abc import Mapping

from torch import Tensor

from pinglab.backends.torch.devices import TRITON_DEVICE_TYPES
from pinglab.backends.torch.fused.autograd import run_kernels
from pinglab.backends.torch.fused.interface import Kernels
from pinglab.backends.torch.interface import Activity
from pinglab.backends.torch.lowering import LoweredSpec
from pinglab.simulation.request import Request


def run(
    lowered: LoweredSpec, weights: Mapping[str, Tensor], request: Request, prototype: Tensor
) -> Activity:
    """Simulate `request` in the dtype and on the device of `prototype`."""
    return run_kernels(_load_kernels(prototype), lowered, weights, request, prototype)


def _load_kernels(prototype: Tensor) -> Kernels:
    # Each package is imported on first use, since it imports its compiler.
    if prototype.device.type in TRITON_DEVICE_TYPES:
        from pinglab.backends.torch.fused.self_test import load_gpu_kernels

        return load_gpu_kernels(prototype)
    from pinglab.backends.torch.fused import cpu

    return cpu
