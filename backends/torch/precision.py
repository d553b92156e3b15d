"""Bound the rounding error of a simulation.

A step moves a variable with time constant τ by dt/τ of its distance from its target. Rounding
errors therefore accumulate over τ/dt steps, or over the whole run if that is shorter, and a time
step that the dtype cannot resolve is refused.

A float32 sum of n terms has a relative error of up to n·2⁻²⁴/3, and a count saturates at 2²⁴. A
long run is therefore summed in segments, whose partial sums are added in float64.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from pinglab.arguments.arrays import get_dtype_name
from pinglab.errors import InputError
from pinglab.spec import Spec
from pinglab.spec.populations import compute_resting_point

# The minimum dt/τ, in units of the dtype's epsilon. A voltage stalls once a step is under half its
# spacing: at this limit, 0.016 mV short of a target near −50 mV in float32.
_MIN_VOLTAGE_STEP = 2**10
# A decay factor is rounded by up to a quarter of epsilon: at this limit, τ is off by 0.2%.
_MIN_DECAY_STEP = 2**7
# Every model must resolve a run of this length, so that most refusals come from `compile`.
_MIN_DURATION_MS = 100.0
# A run of up to this many steps is a single segment, whose error is below 1e-4.
MAX_UNSEGMENTED_STEPS = 4096
SEGMENT_STEPS = 1024


class TimeConstant(NamedTuple):
    description: str
    tau_ms: float
    min_step: int  # the minimum dt/τ, in units of epsilon


def list_time_constants(spec: Spec) -> list[TimeConstant]:
    """List the longest time constant of each state variable that `spec` simulates."""
    reversals_mv = {receptor.name: receptor.reversal_mv for receptor in spec.receptors}
    constants = []
    for population in spec.hidden:
        cells = spec.cells(population.name)
        tau_ms = float(np.max(cells.capacitance_nf / compute_resting_point(cells, reversals_mv)[0]))
        description = f"the membrane of population {population.name!r}"
        constants.append(TimeConstant(description, tau_ms, _MIN_VOLTAGE_STEP))
        constants += [
            TimeConstant(f"receptor {receptor.name!r}", receptor.tau_ms, _MIN_DECAY_STEP)
            for receptor in spec.receptors_on(population.name)
        ]
    return constants + [
        TimeConstant(f"population {outputs.name!r}", outputs.tau_ms, _MIN_DECAY_STEP)
        for outputs in spec.outputs
    ]


def require_resolvable(
    constants: list[TimeConstant], dt_ms: float, dtype: torch.dtype, total_steps: int = 0
) -> None:
    """Raise `InputError` unless `dtype` resolves every time constant over `total_steps`."""
    duration_ms, epsilon = max(total_steps * dt_ms, _MIN_DURATION_MS), torch.finfo(dtype).eps

    def get_min_dt_ms(constant: TimeConstant) -> float:
        return min(constant.tau_ms, duration_ms) * constant.min_step * epsilon

    worst = max(constants, key=get_min_dt_ms, default=None)
    if worst is None or dt_ms >= get_min_dt_ms(worst):
        return
    unit = 10.0 ** (math.floor(math.log10(get_min_dt_ms(worst))) - 1)
    hint = f"dt_ms of at least {math.ceil(get_min_dt_ms(worst) / unit) * unit:.2g}"
    if dtype != torch.float64:
        hint = f"dtype='float64' (`--dtype float64`), or {hint}"
    raise InputError(
        f"dt_ms = {dt_ms:g} is too small for {get_dtype_name(dtype)}: {worst.description} has a "
        f"time constant of {worst.tau_ms:.3g} ms, so rounding would lose its change in one step; "
        f"use {hint}"
    )


def split_steps(n_steps: int, chunk_steps: int = 1) -> list[range]:
    """Split a run into segments, each of which starts at a multiple of `chunk_steps`."""
    if n_steps <= MAX_UNSEGMENTED_STEPS:
        return [range(n_steps)]
    length = chunk_steps * max(SEGMENT_STEPS // chunk_steps, 1)
    return [range(start, min(start + length, n_steps)) for start in range(0, n_steps, length)]
