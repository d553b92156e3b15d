"""One step of one population in one presentation, on its state row, and that step's adjoint.

A *plain* population has one or two channels, and identical cells that do not adapt. Its loop reads
their constants once, in advance, since the compiler would read them again after every store.

Refractory counts are brought up to date only after each chunk of steps. Within one, they are as of
its start, and `elapsed` is the number of steps since then.

`d_x` is the loss's derivative with respect to x. An *adjoint row* holds, for every cell, that of
its voltage, of its spike, and of an output's state before the reset. Reversing a step leaves the
last two at the loss's direct dependence on the step before, for the projections to add to.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from pinglab.backends.torch.fused.cpu.jit import inlined
from pinglab.backends.torch.fused.cpu.simd import (
    bits,
    fma,
    full,
    lanes,
    load,
    magnitude,
    polynomial,
    prefetch_vector,
    rarely,
    store,
    where,
)
from pinglab.backends.torch.fused.cpu.spike_log import SpikeLog
from pinglab.backends.torch.fused.cpu.synapses import Arrivals, arriving_row, gather
from pinglab.backends.torch.fused.interface import BEFORE_RESET, SPIKE, VOLTAGE
from pinglab.backends.torch.fused.layout import (
    DT_PER_NF,
    REFRACTORY_STEPS,
    RESET_MV,
    REST_MV,
    REST_US,
    THRESHOLD_MV,
    Tables,
)
from pinglab.spec.populations import VOLTAGE_FLOOR_MV


class Parameters(NamedTuple):
    dt_per_nf: Any
    rest_us: Any
    rest_mv: Any
    threshold_mv: Any
    reset_mv: Any
    refractory_steps: Any


class Channel(NamedTuple):
    at: int
    decay: Any
    reversal_mv: Any


@inlined
def _parameter(tables: Tables, which: int, column: int, alike: bool) -> Any:
    row = tables.parameters[which]
    return full(row, row[np.uint64(column)]) if alike else load(row, column)


@inlined
def parameters(tables: Tables, column: int, alike: bool) -> Parameters:
    """Those of the vector of cells that starts at `column`."""
    return Parameters(
        _parameter(tables, DT_PER_NF, column, alike),
        _parameter(tables, REST_US, column, alike),
        _parameter(tables, REST_MV, column, alike),
        _parameter(tables, THRESHOLD_MV, column, alike),
        _parameter(tables, RESET_MV, column, alike),
        _parameter(tables, REFRACTORY_STEPS, column, alike),
    )


@inlined
def channel_of(tables: Tables, number: int) -> Channel:
    record, like = tables.channels[np.uint64(number)], tables.parameters
    return Channel(record.at, full(like, record.decay), full(like, record.reversal_mv))


# With z = dt·g_tot/C and the total current I, exponential Euler's change in voltage is
# (V_inf − V)·(1 − e⁻ᶻ) = I·(dt/C)·φ(z), where φ(z) = (1 − e⁻ᶻ)/z. For the usual small z, φ is a
# short polynomial, so a step needs neither an exponential nor a division.
_USUAL_Z = -1 / 32, 1 / 2
_MIDDLE, _HALF_WIDTH = np.mean(_USUAL_Z), np.ptp(_USUAL_Z) / 2
_HALVINGS = 7
_SATURATED = 2.0 ** (_HALVINGS - 1)  # e⁻⁶⁴ is negligible beside 1
_SERIES = Polynomial([(-1) ** n / math.factorial(n + 1) for n in range(20)])


def _fit_polynomial(function: Callable[..., Any], *degrees: int) -> Any:
    """Interpolate `function` over `_USUAL_Z`, at one degree for float32 and one for float64."""
    fits = (Chebyshev.interpolate(function, degree, _USUAL_Z) for degree in degrees)
    return polynomial(*(fit.convert(kind=Polynomial).coef for fit in fits))


# Each degree is the lowest that errs by about the dtype's rounding.
_usual_phi = _fit_polynomial(_SERIES, 4, 9)
_usual_log_slope = _fit_polynomial(lambda z: _SERIES.deriv()(z) / _SERIES(z), 3, 9)
_series = polynomial(_SERIES.coef[:7], _SERIES.coef[:15])  # for |z| ≤ ½


@inlined
def _relaxed(z: Any) -> Any:
    """m(z) = 1 − e⁻ᶻ, by doubling: m(2y) = m·(2 − m) does not amplify rounding."""
    y = where(z > _SATURATED, _SATURATED, where(z < -_SATURATED, -_SATURATED, z)) * 2.0**-_HALVINGS
    m = y * _series(y)
    for _ in range(_HALVINGS):
        m = m * (2.0 - m)
    return m


@inlined
def phi_and_log_slope(z: Any) -> tuple[Any, Any]:
    """φ, and φ′/φ = (e⁻ᶻ − φ)/(1 − e⁻ᶻ). The compiler drops the second where it goes unused."""
    phi, log_slope = _usual_phi(z), _usual_log_slope(z)
    unusual = magnitude(z - _MIDDLE) > _HALF_WIDTH
    if rarely(bits(unusual) != 0):
        relaxed = _relaxed(z)
        phi = where(unusual, relaxed / z, phi)
        log_slope = where(unusual, (1.0 - relaxed - phi) / relaxed, log_slope)
    return phi, log_slope


# What a tape row keeps of each vector of cells, side by side: the voltage before the step, z, and
# the candidate voltage. An output's candidate is its state before the reset.
TAPE_PARTS = 3
BEFORE, Z, CANDIDATE = range(TAPE_PARTS)
# A held cell's candidate on the tape. Like any below the floor, it passes no gradient.
_HELD_MV = 2 * VOLTAGE_FLOOR_MV


@inlined
def on_tape(tape: np.ndarray, column: int, part: int) -> int:
    return TAPE_PARTS * column + part * lanes(tape)


@inlined
def _step_cells(
    tables: Tables,
    cells: Any,
    arrivals: Arrivals,
    state: np.ndarray,
    elapsed: int,
    tape: np.ndarray | None,
    plain: bool,
    n_channels: int,
) -> bool:
    """Everything but the resets."""
    held_above = full(state, elapsed + 1)
    column, first_channel = cells.column, cells.first_channel
    v_at, refractory_at = tables.voltage_at + column, tables.refractory_at + column
    shared, highest = parameters(tables, column, True), full(state, VOLTAGE_FLOOR_MV)
    if plain:
        last_channel = first_channel + n_channels - 1
        channels = channel_of(tables, first_channel), channel_of(tables, last_channel)
        rows = arriving_row(arrivals, first_channel), arriving_row(arrivals, last_channel)
    for cell in range(0, cells.size, lanes(state)):
        own = shared if plain else parameters(tables, column + cell, False)
        refractory = load(state, refractory_at + cell)
        # The current times dt/C is drive − z·V. Unlike 0, a start of −0 needs no addition.
        rest_z, synaptic_us = own.rest_us * own.dt_per_nf, full(state, -0.0)
        drive_mv = rest_z * own.rest_mv
        for number in range(n_channels):
            channel = channels[number] if plain else channel_of(tables, first_channel + number)
            row = rows[number] if plain else arriving_row(arrivals, first_channel + number)
            at, added = channel.at + cell, load(row, cell)
            if not plain:
                just_fired = refractory - elapsed >= own.refractory_steps
                added = added + where(just_fired, load(tables.adaptation_us, at), 0.0)
            g = fma(load(state, at), channel.decay, added)
            store(state, at, g)
            synaptic_us = synaptic_us + g
            drive_mv = fma(g, channel.reversal_mv * own.dt_per_nf, drive_mv)
        v, z = load(state, v_at + cell), fma(synaptic_us, own.dt_per_nf, rest_z)
        candidate = fma(fma(-z, v, drive_mv), phi_and_log_slope(z)[0], v)
        held = refractory > held_above
        floored = where(candidate < VOLTAGE_FLOOR_MV, VOLTAGE_FLOOR_MV, candidate)
        after = where(held, own.reset_mv, floored)
        highest = where(after > highest, after, highest)
        store(state, v_at + cell, after)
        if tape is not None:
            store(tape, on_tape(tape, column + cell, BEFORE), v)
            store(tape, on_tape(tape, column + cell, Z), z)
            store(tape, on_tape(tape, column + cell, CANDIDATE), where(held, _HELD_MV, candidate))
    return not plain or bits(highest >= shared.threshold_mv) != 0


@inlined
def reset(tables: Tables, cells: Any, fired: np.ndarray, state: np.ndarray, elapsed: int) -> None:
    """Finish the step for the cells that fired."""
    reset_mv, periods = tables.parameters[RESET_MV], tables.parameters[REFRACTORY_STEPS]
    for cell in fired:
        column = cells.column + cell
        source = np.uint64(cells.column if cells.is_plain else column)
        state[np.uint64(tables.voltage_at + column)] = reset_mv[source]
        state[np.uint64(tables.refractory_at + column)] = periods[source] + (elapsed + 1)


@inlined
def count_down(tables: Tables, state: np.ndarray, n_steps: int) -> None:
    """Bring the refractory counts up to date, after a chunk of `n_steps`."""
    for cells in tables.populations:
        if not cells.is_output:
            first = tables.refractory_at + cells.column
            for at in range(first, first + cells.size, lanes(state)):
                left = load(state, at) - n_steps
                store(state, at, where(left > 0.0, left, 0.0))


@inlined
def _step_outputs(
    tables: Tables, outputs: Any, arrivals: Arrivals, state: np.ndarray, tape: np.ndarray | None
) -> None:
    for cell in range(0, outputs.size, lanes(state)):
        column = outputs.column + cell
        drive = load(arriving_row(arrivals, outputs.first_channel), cell)
        u = load(state, tables.voltage_at + column) * outputs.decay + drive * outputs.gain
        store(state, tables.refractory_at + column, u)
        after_reset = where(u >= outputs.threshold, u - outputs.threshold, u)
        store(state, tables.voltage_at + column, after_reset)
        if tape is not None:
            store(tape, on_tape(tape, column, CANDIDATE), u)


@inlined
def step_population(
    tables: Tables,
    population: Any,
    log: SpikeLog,
    now: int,
    arrivals: Arrivals,
    state: np.ndarray,
    elapsed: int,
    tape: np.ndarray | None,
) -> bool:
    """Step at the moment whose first slot is `now`, and say whether a cell may have fired.

    Conductance cells that did then need their `reset`.
    """
    gather(tables, population, log, now, arrivals)
    n_channels = population.stop_channel - population.first_channel
    if population.is_output:
        _step_outputs(tables, population, arrivals, state, tape)
        return True
    # Each constant compiles a loop of its own, with less to look up.
    if not population.is_plain:
        return _step_cells(tables, population, arrivals, state, elapsed, tape, False, n_channels)
    if n_channels == 1:
        return _step_cells(tables, population, arrivals, state, elapsed, tape, True, 1)
    return _step_cells(tables, population, arrivals, state, elapsed, tape, True, 2)


class Rows(NamedTuple):
    """One presentation at one step."""

    tape: np.ndarray
    ahead: int  # elements from there to the tape row that is read next
    adjoint: np.ndarray  # [part, column]
    d_counts: np.ndarray
    d_g_later: np.ndarray
    d_g: np.ndarray


@inlined
def _through_spike(d_spike: Any, x: Any, slope: Any, d_rest: Any) -> Any:
    """d_spike·ψ(x) + d_rest"""
    root = fma(magnitude(x), slope, 1.0)
    return fma(slope / (root * root), d_spike, d_rest)


@inlined
def _reverse_cells(tables: Tables, cells: Any, rows: Rows, plain: bool, n_channels: int) -> None:
    """With a = dt/C, z = a·g_tot and the current I, the change in voltage is F = a·I·φ(z).

    So ∂F/∂V = −z·φ and ∂F/∂g = a·(φ·(E − V) + F·φ′/φ). Both are damped.
    """
    tape, d_voltage, d_spike = rows.tape, rows.adjoint[VOLTAGE], rows.adjoint[SPIKE]
    column, first_channel = cells.column, cells.first_channel
    slope, undamped = full(tape, tables.surrogate_slope), full(tape, 1.0 / tables.damping)
    shared = parameters(tables, column, True)
    if plain:
        last_channel = first_channel + n_channels - 1
        channels = channel_of(tables, first_channel), channel_of(tables, last_channel)
    for cell in range(0, cells.size, lanes(tape)):
        at = column + cell
        own = shared if plain else parameters(tables, at, False)
        for part in range(TAPE_PARTS):  # The tape outgrows the near caches.
            prefetch_vector(tape, rows.ahead + on_tape(tape, at, part))
        v, z = load(tape, on_tape(tape, at, BEFORE)), load(tape, on_tape(tape, at, Z))
        phi, log_slope = phi_and_log_slope(z)
        d_fired = load(d_spike, at)
        store(d_spike, at, load(rows.d_counts, at))
        if not plain:
            for number in range(n_channels):
                g_at = channel_of(tables, first_channel + number).at + cell
                d_fired = fma(load(tables.adaptation_us, g_at), load(rows.d_g_later, g_at), d_fired)

        # A reset passes nothing back to the candidate, and a hold or the floor not even a spike's.
        candidate = load(tape, on_tape(tape, at, CANDIDATE))
        d_kept = where(candidate < own.threshold_mv, load(d_voltage, at), 0.0)
        d_candidate = _through_spike(d_fired, candidate - own.threshold_mv, slope, d_kept)
        d_candidate = where(candidate >= VOLTAGE_FLOOR_MV, d_candidate, 0.0)

        store(d_voltage, at, fma(-d_candidate, z * undamped * phi, d_candidate))
        scale = d_candidate * (undamped * own.dt_per_nf)
        common_mv = fma(-phi, v, (candidate - v) * log_slope)
        for number in range(n_channels):
            channel = channels[number] if plain else channel_of(tables, first_channel + number)
            g_at, effect_mv = channel.at + cell, fma(phi, channel.reversal_mv, common_mv)
            store(rows.d_g, g_at, fma(effect_mv, scale, load(rows.d_g_later, g_at) * channel.decay))


@inlined
def reverse_cells(tables: Tables, cells: Any, rows: Rows) -> None:
    """Carry the adjoint row from after a step to before it, and set `d_g`."""
    n_channels = cells.stop_channel - cells.first_channel
    # Each constant compiles a loop of its own, with less to look up.
    if not cells.is_plain:
        _reverse_cells(tables, cells, rows, False, n_channels)
    elif n_channels == 1:
        _reverse_cells(tables, cells, rows, True, 1)
    else:
        _reverse_cells(tables, cells, rows, True, 2)


@inlined
def reverse_outputs(tables: Tables, outputs: Any, rows: Rows, d_sums: np.ndarray) -> None:
    """The same for outputs, whose reset u = ũ − θ·s does pass a gradient through the spike."""
    tape, adjoint = rows.tape, rows.adjoint
    drive_at = tables.channels[outputs.first_channel].at
    for cell in range(0, outputs.size, lanes(tape)):
        at = outputs.column + cell
        x = load(tape, on_tape(tape, at, CANDIDATE)) - outputs.threshold
        d_u = load(adjoint[VOLTAGE], at)
        d_spike = load(adjoint[SPIKE], at) - d_u * outputs.threshold
        d_before = d_u + load(adjoint[BEFORE_RESET], at)
        d_before = _through_spike(d_spike, x, full(tape, tables.surrogate_slope), d_before)
        store(adjoint[VOLTAGE], at, d_before * outputs.decay)
        store(adjoint[SPIKE], at, load(rows.d_counts, at))
        store(adjoint[BEFORE_RESET], at, load(d_sums, at))
        store(rows.d_g, drive_at + cell, d_before * outputs.gain)
