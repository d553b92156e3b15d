"""The update rule and its derivatives, on a block of cells held in registers.

A block's *state* is (voltage, refractory count, conductances). An output keeps its state, its state
before the reset, and that one's sum over the steps in those three fields.

φ(z) = (1 − e⁻ᶻ)/z is computed to the precision of the dtype.
"""

import triton
import triton.language as tl

from pinglab.backends.torch.fused.gpu.structure import part
from pinglab.backends.torch.fused.gpu.table import buffer, item, real
from pinglab.backends.torch.lowering import CELL_PARAMETERS
from pinglab.spec.populations import VOLTAGE_FLOOR_MV


@triton.constexpr_function
def _reciprocal_factorial(n: int) -> float:
    product = 1
    for factor in range(2, n + 1):
        product *= factor
    return 1 / product


@triton.jit
def phi_and_slope(z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Both follow from χ = (1 − φ)/z = Σ (−z)ⁿ/(n + 2)!, since φ′ = χ − φ."""
    # The first term left out is below the dtype's rounding at |z| = ½.
    n_terms: tl.constexpr = 7 if z.dtype == tl.float32 else 14
    series = tl.full(z.shape, _reciprocal_factorial(n_terms + 1), z.dtype)
    for n in tl.static_range(n_terms, 1, -1):
        series = tl.full(z.shape, _reciprocal_factorial(n), z.dtype) - z * series
    large = tl.abs(z) > 0.5
    reciprocal = 1 / tl.where(large, z, 1.0)
    phi = tl.where(large, (1 - tl.exp(-z)) * reciprocal, 1 - z * series)
    return phi, tl.where(large, (1 - phi) * reciprocal, series) - phi


_FLOOR_MV = tl.constexpr(VOLTAGE_FLOOR_MV)
_N_PARAMETERS = tl.constexpr(len(CELL_PARAMETERS))


@triton.jit
def load_channel(
    network: tl.tensor,
    NET: tl.constexpr,
    POP: tl.constexpr,
    CHANNEL: tl.constexpr,
    cells: tl.tensor,
) -> tl.tuple:
    """Its decay, its reversal potential, and the jump that follows a cell's own spike."""
    record = item(network, "channels", CHANNEL.number)
    jump_us = tl.full([], 0.0, NET.dtype)
    if CHANNEL.adapts:
        jumps = buffer(network, "values", NET.dtype) + _N_PARAMETERS * NET.n_cell_columns
        jump_us = tl.load(jumps + CHANNEL.at + cells, cells < POP.width, other=0.0)
    return real(record, "decay", NET.dtype), real(record, "reversal_mv", NET.dtype), jump_us


@triton.jit
def load_constants(
    network: tl.tensor, NET: tl.constexpr, POP: tl.constexpr, cells: tl.tensor
) -> tl.tuple:
    """The population's parameters, and each channel's."""
    parameters: tl.tuple = ()
    channels: tl.tuple = ()
    if POP.is_output:
        record = item(network, "populations", POP.number)
        parameters += (real(record, "decay", NET.dtype), real(record, "gain", NET.dtype))
        parameters += (real(record, "threshold", NET.dtype),)
    else:
        values = buffer(network, "values", NET.dtype) + POP.column
        for row in tl.static_range(_N_PARAMETERS):
            first = values + row * NET.n_cell_columns
            if POP.is_uniform:
                parameters += (tl.load(first),)
            else:
                parameters += (tl.load(first + cells, cells < POP.width, other=0.0),)
        for number in tl.static_range(len(POP.channels)):
            channels += (load_channel(network, NET, POP, part(POP.channels, number), cells),)
    return parameters, channels


@triton.jit
def load_state(row: tl.tensor, NET: tl.constexpr, POP: tl.constexpr, cells: tl.tensor) -> tl.tuple:
    inside = cells < POP.width
    conductances: tl.tuple = ()
    for number in tl.static_range(len(POP.channels)):
        conductances += (tl.load(row + part(POP.channels, number).at + cells, inside, other=0.0),)
    v = tl.load(row + (NET.voltage_at + POP.column) + cells, inside, other=0.0)
    refractory = tl.load(row + (NET.refractory_at + POP.column) + cells, inside, other=0.0)
    return v, refractory, conductances


@triton.jit
def store_state(
    row: tl.tensor, state: tl.tuple, NET: tl.constexpr, POP: tl.constexpr, cells: tl.tensor
) -> None:
    inside = cells < POP.width
    tl.store(row + (NET.voltage_at + POP.column) + cells, state[0], inside)
    tl.store(row + (NET.refractory_at + POP.column) + cells, state[1], inside)
    for number in tl.static_range(len(POP.channels)):
        tl.store(row + part(POP.channels, number).at + cells, state[2][number], inside)


@triton.jit
def _integrate_cells(
    constants: tl.tuple, state: tl.tuple, arrivals: tl.tuple, POP: tl.constexpr
) -> tl.tuple:
    """With a = dt/C, z = a·g_tot and the current I, the change in voltage is F = a·I·φ(z).

    So ∂F/∂V = −z·φ and ∂F/∂g = a·φ·(E − V) + a²·I·φ′.
    """
    dt_per_nf, total, rest_mv, threshold_mv, _, period = constants[0]
    v, refractory, before = state
    current = total * (rest_mv - v)
    conductances: tl.tuple = ()
    for number in tl.static_range(len(POP.channels)):
        decay, reversal_mv, jump_us = constants[1][number]
        g = before[number] * decay + arrivals[number]
        if part(POP.channels, number).adapts:
            # A full refractory count marks a cell that fired in the step before.
            g += tl.where(refractory >= period, jump_us, 0.0)
        total += g
        current += g * (reversal_mv - v)
        conductances += (g,)
    z, euler = tl.broadcast_to(total * dt_per_nf, v.shape), current * dt_per_nf
    phi, phi_slope = phi_and_slope(z)
    candidate = v + euler * phi
    by_conductance: tl.tuple = ()
    for number in tl.static_range(len(POP.channels)):
        _, reversal_mv, _ = constants[1][number]
        by_conductance += (dt_per_nf * (phi * (reversal_mv - v) + euler * phi_slope),)

    refractory = tl.maximum(refractory - 1, 0.0)
    passes = (refractory == 0) & (candidate >= _FLOOR_MV)
    v = tl.where(candidate < _FLOOR_MV, _FLOOR_MV, candidate)
    crossed = (v >= threshold_mv) & (refractory == 0)
    slopes = -z * phi, by_conductance, candidate - threshold_mv, passes
    return (v, refractory, conductances), crossed, slopes


@triton.jit
def _integrate_outputs(constants: tl.tuple, state: tl.tuple, arrivals: tl.tuple) -> tl.tuple:
    decay, gain, threshold = constants[0]
    u = state[0] * decay + arrivals[0] * gain
    return (u, u, (state[2][0] + u,)), u >= threshold, (u - threshold,)


@triton.jit
def integrate(
    constants: tl.tuple, state: tl.tuple, arrivals: tl.tuple, POP: tl.constexpr
) -> tl.tuple:
    """The state before any reset, the cells that cross their threshold, and the step's slopes.

    The slopes are ∂F/∂V, each ∂F/∂g, the height above threshold, and whether a gradient passes.
    An output has only its height. Where they go unused, the compiler drops them.
    """
    if POP.is_output:
        result = _integrate_outputs(constants, state, arrivals)
    else:
        result = _integrate_cells(constants, state, arrivals, POP)
    return result


@triton.jit
def reset(constants: tl.tuple, state: tl.tuple, fired: tl.tensor, POP: tl.constexpr) -> tl.tuple:
    v, refractory, conductances = state
    if POP.is_output:
        _, _, threshold = constants[0]
        v = tl.where(fired, v - threshold, v)
    else:
        _, _, _, _, reset_mv, period = constants[0]
        v = tl.where(fired | (refractory > 0), reset_mv, v)
        refractory = tl.where(fired, period, refractory)
    return v, refractory, conductances
