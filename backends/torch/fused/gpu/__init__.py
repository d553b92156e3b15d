"""The fused engine's kernels for a GPU, in Triton."""

from triton import knobs

from pinglab.backends.torch.fused.gpu.forward import simulate
from pinglab.backends.torch.fused.gpu.gradients import compute_weight_gradients
from pinglab.io.cache import redirect_compiler_cache

# Triton reads the variable at each compilation, and fails if it cannot write the directory.
redirect_compiler_cache("TRITON_CACHE_DIR", knobs.cache.dir, "triton")

__all__ = ["compute_weight_gradients", "simulate"]
