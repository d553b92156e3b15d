"""The forward pass, which synchronises only if spikes are recorded.

One program takes one presentation through all its steps, and programs share nothing that they
write. Within one, spikes between cells arrive one step late and outputs send nothing, so one
barrier per step is enough: between two barriers no address is both read and written, whichever
threads the compiler assigns it to.
"""

from dataclasses import replace

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from pinglab.backends.torch.devices import upload
from pinglab.backends.torch.fused.gpu.cells import (
    integrate,
    load_constants,
    load_state,
    reset,
    store_state,
)
from pinglab.backends.torch.fused.gpu.launch import handle_out_of_memory, launch
from pinglab.backends.torch.fused.gpu.raster import (
    advance_history,
    create_raster,
    read_spikes,
    spare,
)
from pinglab.backends.torch.fused.gpu.structure import build_structure, part, tile_forward
from pinglab.backends.torch.fused.gpu.synapses import (
    arrivals_at,
    fetch_ahead,
    first_words,
    load_block_bits,
    store_block_bits,
)
from pinglab.backends.torch.fused.gpu.table import (
    buffer,
    build_network_table,
    concatenate_buffers,
    item,
    whole,
)
from pinglab.backends.torch.fused.interface import (
    Simulation,
    allocate_traces,
    get_chunk_steps,
    get_state_views,
)
from pinglab.backends.torch.fused.layout import Layout
from pinglab.backends.torch.lowering import DRIVE
from pinglab.backends.torch.precision import split_steps
from pinglab.simulation.request import Request

# A step reads one of the first two slots and writes the other. States that are kept have the rest.
FIRST_KEPT = tl.constexpr(2)


@triton.jit
def _load_block(
    network: tl.tensor, row: tl.tensor, start: tl.tensor, NET: tl.constexpr, POP: tl.constexpr
) -> tl.tuple:
    """Its constants, whether interventions alter it, its state and its spike counts."""
    cells = start + tl.arange(0, POP.block)
    altered = whole(item(network, "populations", POP.number), "altered") != 0
    counts = tl.load(row + (NET.count_at + POP.column) + cells, cells < POP.width, other=0.0)
    return (
        load_constants(network, NET, POP, cells),
        altered,
        load_state(row, NET, POP, cells),
        counts,
    )


@triton.jit
def _step_block(
    network: tl.tensor,
    place: tl.tuple,
    block: tl.tuple,
    start: tl.tensor,
    keeping: tl.tensor,
    NET: tl.constexpr,
    POP: tl.constexpr,
) -> tl.tuple:
    values, step, now, _, new = place
    constants, altered, state, counts = block
    cells = start + tl.arange(0, POP.block)
    arrivals = arrivals_at(network, values, now, cells, NET, POP)
    state, fired, _ = integrate(constants, state, arrivals, POP)
    state = reset(constants, state, fired, POP)
    # Padding columns step like cells, but never send.
    sent = fired & (cells < POP.size)
    if altered:
        sent = spare(item(network, "populations", POP.number), sent, tl.program_id(0), cells, step)
        sent |= load_block_bits(now, start, POP)
        tl.debug_barrier()  # The added spikes are read before they are overwritten.
    store_block_bits(now, start, sent, POP)
    counts += sent.to(counts.dtype)
    if keeping:
        store_state(new, state, NET, POP, cells)
        tl.store(new + (NET.count_at + POP.column) + cells, counts, cells < POP.width)
    return constants, altered, state, counts


# Triton's compile time grows steeply with the length of a function, so this one stays apart.
@triton.jit(noinline=True)
def _step_in_memory(
    network: tl.tensor, place: tl.tuple, NET: tl.constexpr, POP: tl.constexpr
) -> None:
    old = place[3]
    for start in range(0, POP.size, POP.block):
        block = _load_block(network, old, start, NET, POP)
        _step_block(network, place, block, start, True, NET, POP)


@triton.jit
def _step_population(
    network: tl.tensor,
    place: tl.tuple,
    resident: tl.tuple,
    keeping: tl.tensor,
    NET: tl.constexpr,
    POP: tl.constexpr,
) -> tl.tuple:
    if POP.is_output:
        tl.debug_barrier()  # Outputs hear this very step's spikes.
    if POP.is_resident:
        resident = _step_block(network, place, resident, 0, keeping, NET, POP)
    else:
        _step_in_memory(network, place, NET, POP)
    return resident


@triton.jit
def _record(network: tl.tensor, new: tl.tensor, step: tl.tensor) -> None:
    """Each probe copies part of the state row into its trace."""
    for number in range(whole(network, "n_probes")):
        probe = item(network, "probes", number)
        size, source = whole(probe, "size"), new + whole(probe, "at")
        trace = whole(probe, "address").to(new.dtype)
        trace += step * whole(probe, "step_stride") + tl.program_id(0) * size
        for start in range(0, size, 512):
            cells = start + tl.arange(0, 512)
            tl.store(trace + cells, tl.load(source + cells, cells < size, other=0.0), cells < size)


@triton.jit(do_not_specialize=["first_step", "stop_step"])
def run_forward(
    network: tl.tensor, first_step: tl.int64, stop_step: tl.int64, NET: tl.constexpr
) -> None:
    """Advance `rows` [slot, presentation, row] through `raster`, which has the spikes known ahead.

    The state before step n is in slot `slots[n]`. A resident population writes its part only to
    the slots that are kept, unless there are probes to read it. The slots of `first_step` and
    `stop_step` must be kept ones.
    """
    presentation = tl.program_id(0).to(tl.int64)
    n_steps, recording = whole(network, "n_steps"), whole(network, "n_probes") > 0
    values, slots = buffer(network, "values", NET.dtype), buffer(network, "slots", tl.int64)
    rows = buffer(network, "rows", NET.dtype) + presentation * NET.row_width
    slot_width = whole(network, "batch") * NET.row_width
    words = first_words(network, presentation, NET)
    new = rows + tl.load(slots + first_step) * slot_width
    blocks: tl.tuple = ()
    for number in tl.static_range(len(NET.populations)):
        blocks += (_load_block(network, new, 0, NET, part(NET.populations, number)),)
    for step in range(first_step, stop_step):
        now, slot = words + step * NET.step_words, tl.load(slots + step + 1)
        fetch_ahead(now, n_steps - step, NET)
        old, new = new, rows + slot * slot_width
        place, keeping = (values, step, now, old, new), recording | (slot >= FIRST_KEPT)
        stepped: tl.tuple = ()
        for number in tl.static_range(len(NET.populations)):
            stepped += (
                _step_population(
                    network, place, blocks[number], keeping, NET, part(NET.populations, number)
                ),
            )
        blocks = stepped
        if recording | (not part(NET.populations, -1).is_output):
            tl.debug_barrier()
            _record(network, new, step)


@handle_out_of_memory()
def simulate(layout: Layout, request: Request) -> Simulation:
    prototype, device = layout.prototype, layout.prototype.device
    batch, n_steps = request.batch, request.n_steps
    values, offsets = concatenate_buffers(layout.weights, layout)
    structure = tile_forward(build_structure(layout, offsets))
    chunk = get_chunk_steps(n_steps)
    segments = split_steps(n_steps, chunk)
    slots = np.arange(n_steps + 1, dtype=np.int64) % FIRST_KEPT.value
    if layout.gradient_offsets:
        checkpoints = range(0, n_steps, chunk)
        slots[[*checkpoints, n_steps]] = FIRST_KEPT.value + np.arange(len(checkpoints) + 1)
    else:
        # A segment's first state is not needed once it has run, so two saved slots alternate.
        stops = [steps.stop for steps in segments]
        slots[stops] = FIRST_KEPT.value + np.arange(len(stops)) % 2
    rows = prototype.new_empty(int(slots.max()) + 1, batch, structure.row_width)
    # The kernel skips some padding, which must not show in the final state.
    final = rows[int(slots[-1])].zero_()
    initial_arrays = request.state.arrays()
    for path, view in get_state_views(layout, rows[int(slots[0])].zero_()).arrays().items():
        if not _is_broadcast_zero(initial_arrays[path]):
            view.copy_(upload(initial_arrays[path], device))
    recent, delay_history = {}, {}
    for name, history in request.state.recent_spikes.items():
        recent[name] = upload(history, device) != 0
        if not _is_broadcast_zero(history):
            delay_history[name] = recent[name]

    raster = create_raster(layout, request, delay_history)
    voltage, conductance, probes = allocate_traces(layout, request)
    buffers = {"values": values, "raster": raster, "rows": rows, "slots": upload(slots, device)}
    network = build_network_table(layout, request, buffers, probes=probes)
    drive_columns = {
        outputs.name: layout.get_conductance_columns(outputs.name, DRIVE)
        for outputs in layout.lowered.outputs
    }
    sum_columns = [slice(structure.count_at, None), *drive_columns.values()]
    totals = torch.zeros_like(final, dtype=torch.float64) if len(segments) > 1 else None
    for steps in segments:
        launch(run_forward, (batch,), network, steps.start, steps.stop, structure)
        if totals is not None:
            last_state = rows[int(slots[steps.stop])]
            for columns in sum_columns:
                totals[:, columns].add_(last_state[:, columns])
                last_state[:, columns].zero_()

    final = final.clone() if totals is None else (final + totals).to(prototype.dtype)
    counts = final[:, structure.count_at :].clone()
    spikes = {
        name: read_spikes(layout, raster, name, int(counts[:, layout.get_columns(name)].sum()))
        for name in request.spikes
    }
    sums = final.new_zeros(batch, layout.n_cell_columns)
    for name, columns in drive_columns.items():
        sums[:, layout.get_columns(name)] = final[:, columns]
    recent = {name: advance_history(layout, raster, name, recent[name]) for name in recent}
    state = replace(get_state_views(layout, final), recent_spikes=recent)
    saved_tensors = [rows, raster] if layout.gradient_offsets else []
    return Simulation(counts, sums, voltage, conductance, spikes, state, saved_tensors)


def _is_broadcast_zero(values: np.ndarray | Tensor) -> bool:
    """Whether `values` is a broadcast 0, as most of an initial state is. It needs no transfer."""
    return isinstance(values, np.ndarray) and not any(values.strides) and not values.flat[0]
