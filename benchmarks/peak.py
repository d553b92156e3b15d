"""This machine's peak rate of float32 arithmetic."""

import numpy as np
import torch
from numba import njit

from metrics import measure_min_time_s
from pinglab.backends.torch.fused.cpu.simd import VECTOR_BYTES, fma, lane_sum, load
from pinglab.backends.torch.fused.cpu.workers import map_in_parallel

_ROUNDS = 10**7
_LANES = VECTOR_BYTES // 4


@njit(nogil=True)
def _multiply_and_add(values: np.ndarray) -> float:
    """Six independent chains of vectors, which stay in registers."""
    x = load(values, 0)
    a, b, c, d, e, f = x, x + 1.0, x + 2.0, x + 3.0, x + 4.0, x + 5.0
    for _ in range(_ROUNDS):
        a, b, c = fma(x, x, a), fma(x, x, b), fma(x, x, c)
        d, e, f = fma(x, x, d), fma(x, x, e), fma(x, x, f)
    return lane_sum(a + b + c + d + e + f)


def measure_peak_flops() -> float:
    """Floating-point operations per second, on all cores."""
    tasks = [np.ones(_LANES, np.float32)] * torch.get_num_threads()
    _multiply_and_add(tasks[0])
    seconds = measure_min_time_s(lambda: list(map_in_parallel(_multiply_and_add, tasks)), 0.5)
    return len(tasks) * _ROUNDS * 6 * 2 * _LANES / seconds
