"""The fused engine's kernels for the CPU, in Numba."""

from pinglab.backends.torch.fused.cpu.backward import compute_weight_gradients
from pinglab.backends.torch.fused.cpu.forward import simulate

__all__ = ["compute_weight_gradients", "simulate"]
