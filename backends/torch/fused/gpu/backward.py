"""The two kernels that compute the adjoints of a chunk of steps.

`run_replay` recomputes the steps' slopes from a checkpoint. Every spike is in the raster by then,
so each program takes one block of one presentation.

`run_backward` takes a tile [presentation, cell] back through the steps, where `d_x` is the loss's
derivative with respect to x. A launch takes no more steps than the shortest lag between its
populations, so all that a program reads from their adjoints was written by an earlier launch.
"""

import triton
import triton.language as tl

from pinglab.backends.torch.fused.gpu.cells import (
    integrate,
    load_channel,
    load_constants,
    load_state,
    reset,
    store_state,
)
from pinglab.backends.torch.fused.gpu.structure import SMALLEST_PRODUCT, part
from pinglab.backends.torch.fused.gpu.synapses import (
    arrivals_at,
    fetch_ahead,
    first_words,
    gather_adjoints,
    load_block_bits,
)
from pinglab.backends.torch.fused.gpu.table import buffer, item, real, whole


@triton.jit
def _surrogate(steepness: tl.tensor, height: tl.tensor) -> tl.tensor:
    root = 1 + steepness * tl.abs(height)
    return steepness / (root * root)


@triton.jit
def _replay_block(
    network: tl.tensor, start: tl.tensor, stretch: tl.tuple, NET: tl.constexpr, POP: tl.constexpr
) -> None:
    checkpoint, first_step, stop_step = stretch
    presentation, batch = (tl.program_id(0) // NET.n_programs).to(tl.int64), whole(network, "batch")
    cells, values = start + tl.arange(0, POP.block), buffer(network, "values", NET.dtype)
    constants = load_constants(network, NET, POP, cells)
    row = buffer(network, "rows", NET.dtype) + (checkpoint * batch + presentation) * NET.row_width
    state = load_state(row, NET, POP, cells)
    steepness = real(network, "surrogate_slope", NET.dtype)
    undamped = 1 / real(network, "damping", NET.dtype)
    words = first_words(network, presentation, NET)
    tape = buffer(network, "tape", NET.dtype) + presentation * NET.tape_width
    for step in range(first_step, stop_step):
        now = words + step * NET.step_words
        fetch_ahead(now, stop_step - step, NET)
        # The raster says which cells fired: rounding here might decide a near miss otherwise.
        fired = load_block_bits(now, start, POP)
        arrivals = arrivals_at(network, values, now, cells, NET, POP)
        state, _, slopes = integrate(constants, state, arrivals, POP)
        state = reset(constants, state, fired, POP)
        if POP.is_output:
            psi = _surrogate(steepness, slopes[0])
            tl.store(tape + (NET.refractory_at + POP.column) + cells, psi, cells < POP.width)
        else:
            by_voltage, by_conductance, height, passes = slopes
            psi = tl.where(passes, _surrogate(steepness, height), 0.0)
            damped: tl.tuple = ()
            for number in tl.static_range(len(POP.channels)):
                damped += (by_conductance[number] * undamped,)
            # A reset passes nothing back to the candidate, and a hold or the floor not even a
            # spike's. The sign bit marks all three, since ψ is 0 in a cell with no threshold.
            signed = tl.where(passes & ~fired, psi, psi * -1.0)
            entry = by_voltage * undamped, signed, damped
            store_state(tape, entry, NET, POP, cells)
        tape += batch * NET.tape_width


@triton.jit(do_not_specialize=["checkpoint", "first_step", "stop_step"])
def run_replay(
    network: tl.tensor,
    checkpoint: tl.int64,
    first_step: tl.int64,
    stop_step: tl.int64,
    NET: tl.constexpr,
) -> None:
    """Fill `tape` [step, presentation, row], laid out like a state without its counts.

    In place of the voltage is the damped ∂F/∂V, in place of each conductance the damped ∂F/∂g,
    and in place of the refractory count the surrogate ψ.
    """
    program, stretch = tl.program_id(0) % NET.n_programs, (checkpoint, first_step, stop_step)
    for number in tl.static_range(len(NET.populations)):
        own = program - part(NET.populations, number).first_program
        if (own >= 0) & (program < part(NET.populations, number).stop_program):
            start = own * part(NET.populations, number).block
            _replay_block(network, start, stretch, NET, part(NET.populations, number))


_FEW_TARGETS = tl.constexpr(SMALLEST_PRODUCT)


@triton.jit
def _in_ring(network: tl.tensor, step: tl.tensor, rows: tl.tensor, NET: tl.constexpr) -> tl.tensor:
    """Where some presentations' conductance adjoints at a step start. Past the end they are 0."""
    step = tl.minimum(step, whole(network, "n_steps").to(tl.int32))
    slot = step % whole(network, "ring_steps").to(tl.int32)
    first = buffer(network, "d_g", NET.dtype) + slot * whole(network, "batch") * NET.n_conductances
    return first + rows * NET.n_conductances


@triton.jit
def _add_traces(
    total: tl.tensor,
    network: tl.tensor,
    step: tl.tensor,
    tile: tl.tuple,
    PROBES: tl.constexpr,
    PLACE: tl.constexpr,
    NET: tl.constexpr,
) -> tl.tensor:
    """Add the loss's derivative with respect to the recording of a place, if it has one."""
    rows, cells, inside = tile
    for number in range(whole(network, "n_" + PROBES) if NET.has_probes else 0):
        probe = item(network, PROBES, number)
        if whole(probe, "at") == PLACE:
            size = whole(probe, "size")
            trace = whole(probe, "address").to(tl.pointer_type(total.dtype))
            trace += step * whole(probe, "step_stride")
            total += tl.load(trace + rows * size + cells, inside & (cells < size), other=0.0)
    return total


@triton.jit
def _pull_back(
    d_spike: tl.tensor,
    network: tl.tensor,
    step: tl.tensor,
    tile: tl.tuple,
    NET: tl.constexpr,
    POP: tl.constexpr,
    ROUTE: tl.constexpr,
) -> tl.tensor:
    """Add one pathway's share to the adjoints of its source's spikes."""
    rows, cells, inside = tile
    matrix = buffer(network, "values", NET.dtype) + ROUTE.at
    later = _in_ring(network, step + ROUTE.lag_steps, rows, NET) + ROUTE.target_at
    # Targets past the last are zero padding.
    depth: tl.constexpr = _FEW_TARGETS if ROUTE.target_size <= _FEW_TARGETS else POP.depth
    targets = tl.arange(0, depth)
    if ROUTE.is_sparse:
        d_spike = gather_adjoints(d_spike, network, matrix, later, inside, cells, ROUTE)
    elif ROUTE.is_rank_one:
        # With one row for them all, every source cell gets the same sum.
        products = tl.full([POP.rows, depth], 0.0, NET.dtype)
        for first in tl.range(0, ROUTE.target_size, depth, loop_unroll_factor=4):
            some = first + targets[None, :]
            products += tl.load(matrix + some) * tl.load(later + some, inside, other=0.0)
        d_spike += tl.sum(products, 1, keep_dims=True)
    else:
        weights = matrix + cells.to(tl.int64) * ROUTE.target_width + targets[:, None]
        # Each float32 operand is split in two TF32 parts, which together keep its precision.
        is_split: tl.constexpr = NET.dtype == tl.float32 and ROUTE.target_size > _FEW_TARGETS
        precision: tl.constexpr = "tf32x3" if is_split else "ieee"
        for first in tl.range(0, ROUTE.target_size, depth, num_stages=POP.n_stages):
            d_targets = tl.load(later + first + targets[None, :], inside, other=0.0)
            d_spike = tl.dot(
                d_targets, tl.load(weights + first), d_spike, precision, out_dtype=NET.dtype
            )
    return d_spike


@triton.jit
def _reverse_cells(
    network: tl.tensor,
    adjoints: tl.tuple,
    d_spike: tl.tensor,
    slopes: tl.tuple,
    step: tl.tensor,
    tile: tl.tuple,
    NET: tl.constexpr,
    POP: tl.constexpr,
) -> tl.tuple:
    """From the adjoints after a step: the voltage's before it, and the conductances' in it."""
    d_v, d_later = adjoints
    by_voltage, signed_psi, by_conductance = slopes
    decays: tl.tuple = ()
    for number in tl.static_range(len(POP.channels)):
        decay, _, jump_us = load_channel(network, NET, POP, part(POP.channels, number), tile[1])
        decays += (decay,)
        if part(POP.channels, number).adapts:
            d_spike += jump_us * d_later[number]
    d_v = _add_traces(d_v, network, step, tile, "cell_probes", POP.voltage_place, NET)
    bits = signed_psi.to(tl.int32 if NET.dtype == tl.float32 else tl.int64, bitcast=True)
    d_candidate = tl.where(bits < 0, 0.0, d_v) + d_spike * tl.abs(signed_psi)
    d_now: tl.tuple = ()
    for number in tl.static_range(len(POP.channels)):
        d_g = d_later[number] * decays[number] + d_candidate * by_conductance[number]
        d_now += (
            _add_traces(
                d_g, network, step, tile, "conductance_probes", part(POP.channels, number).at, NET
            ),
        )
    return d_candidate + d_candidate * by_voltage, d_now


@triton.jit
def _reverse_outputs(
    network: tl.tensor,
    d_u: tl.tensor,
    d_spike: tl.tensor,
    psi: tl.tensor,
    step: tl.tensor,
    tile: tl.tuple,
    NET: tl.constexpr,
    POP: tl.constexpr,
) -> tl.tuple:
    """The same for outputs, whose reset u = ũ − θ·s does pass a gradient through the spike."""
    rows, cells, inside = tile
    decay, gain, threshold = load_constants(network, NET, POP, cells)[0]
    d_sums = buffer(network, "d_sums", NET.dtype) + rows * NET.n_cell_columns + POP.column
    d_before = tl.load(d_sums + cells, inside, other=0.0) + d_u + (d_spike - d_u * threshold) * psi
    d_before = _add_traces(d_before, network, step, tile, "cell_probes", POP.voltage_place, NET)
    return d_before * decay, (d_before * gain,)


@triton.jit
def _load_channels(row: tl.tensor, tile: tl.tuple, POP: tl.constexpr) -> tl.tuple:
    _, cells, inside = tile
    channels: tl.tuple = ()
    for number in tl.static_range(len(POP.channels)):
        channels += (tl.load(row + part(POP.channels, number).at + cells, inside, other=0.0),)
    return channels


@triton.jit
def _load_slopes(
    entry: tl.tensor, tile: tl.tuple, NET: tl.constexpr, POP: tl.constexpr
) -> tl.tuple | tl.tensor:
    _, cells, inside = tile
    psi = tl.load(entry + (NET.refractory_at + POP.column) + cells, inside, other=0.0)
    if POP.is_output:
        slopes = psi
    else:
        by_voltage = tl.load(entry + (NET.voltage_at + POP.column) + cells, inside, other=0.0)
        slopes = by_voltage, psi, _load_channels(entry, tile, POP)
    return slopes


@triton.jit
def _reverse_tile(
    network: tl.tensor, program: tl.tensor, stretch: tl.tuple, NET: tl.constexpr, POP: tl.constexpr
) -> None:
    tape_step, first_step, stop_step = stretch
    n_blocks: tl.constexpr = (POP.size + POP.block - 1) // POP.block
    batch = whole(network, "batch")
    first_row = tl.program_id(0) // NET.n_programs * NET.group_rows + program // n_blocks * POP.rows
    rows = first_row.to(tl.int64) + tl.arange(0, POP.rows)[:, None]
    cells = program % n_blocks * POP.block + tl.arange(0, POP.block)[None, :]
    inside = rows < batch  # A tile's cells end within the padding.
    tile = rows, cells, inside
    own = rows * NET.n_cell_columns + POP.column + cells
    d_voltages, d_counts = buffer(network, "d_v", NET.dtype), buffer(network, "d_counts", NET.dtype)
    tape = buffer(network, "tape", NET.dtype) + rows * NET.tape_width
    d_g_later = _in_ring(network, stop_step, rows, NET)
    if first_row < batch:
        adjoints = (
            tl.load(d_voltages + own, inside, other=0.0),
            _load_channels(d_g_later, tile, POP),
        )
        for steps_back in range(1 if NET.is_stepwise else stop_step - first_step):
            step = stop_step - 1 - steps_back
            entry = tape + (step - tape_step) * batch * NET.tape_width
            d_spike = tl.full([POP.rows, POP.block], 0.0, NET.dtype)
            for number in tl.static_range(len(POP.routes)):
                d_spike = _pull_back(
                    d_spike, network, step, tile, NET, POP, part(POP.routes, number)
                )
            if len(POP.routes) > 0:
                # A trip through memory frees what follows from the product's register layout.
                scratch = buffer(network, "d_spike", NET.dtype) + own
                tl.debug_barrier()
                tl.store(scratch, d_spike, inside)
                tl.debug_barrier()
                d_spike = tl.load(scratch, inside, other=0.0)
            slopes = _load_slopes(entry, tile, NET, POP)
            d_spike += tl.load(d_counts + own, inside, other=0.0)
            d_spike = _add_traces(d_spike, network, step, tile, "cell_probes", POP.spike_place, NET)
            d_spike = tl.where(cells < POP.size, d_spike, 0.0)
            if POP.is_output:
                adjoints = _reverse_outputs(
                    network, adjoints[0], d_spike, slopes, step, tile, NET, POP
                )
            else:
                adjoints = _reverse_cells(network, adjoints, d_spike, slopes, step, tile, NET, POP)
            d_g = _in_ring(network, step, rows, NET)
            for number in tl.static_range(len(POP.channels)):
                tl.store(d_g + part(POP.channels, number).at + cells, adjoints[1][number], inside)
        tl.debug_barrier()  # Several threads may read what one of them is about to write.
        tl.store(d_voltages + own, adjoints[0], inside)


@triton.jit(do_not_specialize=["tape_step", "first_step", "stop_step"])
def run_backward(
    network: tl.tensor,
    tape_step: tl.int32,
    first_step: tl.int32,
    stop_step: tl.int32,
    NET: tl.constexpr,
) -> None:
    """Fill the ring `d_g` [step, presentation, conductance] for some steps of a chunk.

    The tape starts at `tape_step`. `d_v` and the ring start at 0, and carry over between launches.
    """
    program, stretch = tl.program_id(0) % NET.n_programs, (tape_step, first_step, stop_step)
    for number in tl.static_range(len(NET.populations)):
        own = program - part(NET.populations, number).first_program
        if (own >= 0) & (program < part(NET.populations, number).stop_program):
            _reverse_tile(network, own, stretch, NET, part(NET.populations, number))
