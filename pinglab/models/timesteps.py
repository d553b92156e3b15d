"""Convert durations to step counts despite rounding: 1.2 / 0.1 is 11.999… in floating point."""

import math

import numpy as np

from pinglab.errors import InputError, require_positive

MAX_STEPS = 2**31 - 1
MAX_DELAY_STEPS = 1_000_000
_RELATIVE_TOLERANCE = 1e-12


def to_decimal_float(value: float | np.floating) -> float:
    """The shortest decimal for `value`. A float32 dt of 0.1 is 0.10000000149, and loses a step."""
    return float(str(value)) if isinstance(value, np.floating) else float(value)


def require_timestep(dt_ms: float) -> None:
    require_positive("dt_ms", dt_ms)


def floor_to_steps(duration_ms: float, dt_ms: float, field: str = "duration_ms") -> int:
    """The number of whole steps that fit in a duration."""
    require_timestep(dt_ms)
    steps = to_decimal_float(duration_ms) / to_decimal_float(dt_ms)
    if not 0 <= steps <= MAX_STEPS:
        raise InputError(
            f"{field} = {duration_ms}: must be between 0 and {MAX_STEPS:,} steps of {dt_ms} ms"
        )
    return math.floor(steps * (1 + _RELATIVE_TOLERANCE))


def to_exact_steps(duration_ms: float, dt_ms: float, field: str) -> int:
    """The number of steps in a duration that dt must divide."""
    steps = floor_to_steps(duration_ms, dt_ms, field)
    if not math.isclose(steps * dt_ms, duration_ms, rel_tol=2 * _RELATIVE_TOLERANCE):
        raise InputError(
            f"{field} = {duration_ms} is not a multiple of dt_ms = {dt_ms}; "
            f"use {steps * dt_ms:.12g} or {(steps + 1) * dt_ms:.12g}, or change dt_ms"
        )
    return steps


def round_to_steps(duration_ms: float, dt_ms: float) -> float:
    """The nearest duration of one or more whole steps; `duration_ms` itself if dt divides it."""
    require_timestep(dt_ms)
    step_count = max(1.0, round(duration_ms / dt_ms, 0))
    return float(f"{step_count * dt_ms:.14g}")


def to_delay_steps(duration_ms: float, dt_ms: float, field: str) -> int:
    """The number of steps in a delay or a refractory period."""
    steps = to_exact_steps(duration_ms, dt_ms, field)
    if steps > MAX_DELAY_STEPS:
        raise InputError(f"{field} = {duration_ms}: must be at most {MAX_DELAY_STEPS:,} steps")
    return steps


def to_presentation_steps(duration_ms: float, dt_ms: float) -> int:
    """The number of whole steps in a presentation, which must be at least 1."""
    steps = floor_to_steps(duration_ms, dt_ms)
    if steps == 0:
        raise InputError(f"duration_ms = {duration_ms}: must be at least one step of {dt_ms} ms")
    return steps
