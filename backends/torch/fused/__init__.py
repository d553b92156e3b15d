"""The fused engine: compiled kernels and their adjoint, in Numba (`cpu`) and Triton (`gpu`)."""
