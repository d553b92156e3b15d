"""The forward pass: its kernel, and the host code that runs it on tiles of a batch in parallel.

The kernel runs whole presentations, one at a time, so that the state stays in cache.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from pinglab.arguments.arrays import to_numpy
from pinglab.backends.torch.fused.cpu.jit import inlined, kernel
from pinglab.backends.torch.fused.cpu.simd import lanes, load, pointer, store
from pinglab.backends.torch.fused.cpu.spike_log import (
    OVERRUN_CELLS,
    SpikeLog,
    list_fired,
    merge_known,
    read_events,
)
from pinglab.backends.torch.fused.cpu.step import count_down, reset, step_population
from pinglab.backends.torch.fused.cpu.synapses import ROW_BLOCK_SIZE, Arrivals, allocate_arrivals
from pinglab.backends.torch.fused.cpu.workers import map_in_parallel
from pinglab.backends.torch.fused.interface import (
    Simulation,
    allocate_traces,
    build_deletion_table,
    get_chunk_steps,
    get_scheduled_spikes,
    get_state_views,
    require_spike_memory,
)
from pinglab.backends.torch.fused.layout import (
    THRESHOLD_MV,
    Layout,
    Tables,
    allocate_aligned,
    build_records,
)
from pinglab.backends.torch.lowering import LoweredCells, LoweredOutputs
from pinglab.backends.torch.precision import split_steps
from pinglab.io.memory import require_memory
from pinglab.simulation.request import Request
from pinglab.simulation.spikes import Spikes
from pinglab.simulation.state import State
from pinglab.spec.sampling import sample_uniform


class Tile(NamedTuple):
    """Some presentations of a batch."""

    first_presentation: int
    n_steps: int
    remembered: np.ndarray  # by slot, the spikes known ahead: before step 0,
    given: np.ndarray  # and from then on, as inputs or by interventions
    resting: np.ndarray  # by population: whether a step would leave it as it is
    states: np.ndarray  # [presentation, row]
    counts: np.ndarray  # [presentation, column], over the current segment
    output_sums: np.ndarray
    totals: np.ndarray  # float64 [presentation, 2, column]: both, over the earlier segments
    segment_steps: int  # a multiple of `chunk_steps`, or `n_steps`
    checkpoints: np.ndarray  # [presentation, chunk, row]: the state before each chunk, if any
    chunk_steps: int


@inlined
def copy_row(source: np.ndarray, destination: np.ndarray) -> None:
    for at in range(0, len(source), lanes(source)):
        store(destination, at, load(source, at))


@inlined
def _survivors(deletion: Any, presentation: int, step: int, cells: np.ndarray) -> int:
    """Move the spikes that a deletion spares to the front, and count them."""
    key, count = np.uint64(deletion.key), 0
    if deletion.probability < 1:
        for cell in cells:
            cells[count] = cell
            number = deletion.first_presentation + presentation
            draw = sample_uniform(key, number, cell, deletion.first_step + step)
            count += draw > deletion.probability
    return count


@inlined
def _flush_sums(partial_sums: np.ndarray, totals: np.ndarray) -> None:
    for column in range(len(partial_sums)):
        totals[column] += partial_sums[column]
        partial_sums[column] = 0


@kernel
def run_forward(
    tables: Tables,
    tile: Tile,
    arrivals: Arrivals,
    probes: np.ndarray,
    deletions: np.ndarray,
    log: SpikeLog,
    first_moment: int,
) -> int:
    """Advance a tile from `first_moment`, and return the moment reached.

    It stops short where the log might overflow, to be called again with a larger one. Each probe
    copies part of the state into a trace at every step.
    """
    n_slots, span = tables.n_slots, tables.history + tile.n_steps
    n_inputs, cells = n_slots - len(tables.populations), log.cells
    room = len(cells) - OVERRUN_CELLS - tables.n_columns
    for moment in range(first_moment, len(tile.states) * span):
        row, step = divmod(moment, span)
        now, presentation = moment * n_slots, tile.first_presentation + row
        stop = log.starts[now]
        if stop > room:
            return moment
        if step < tables.history:
            known_step = row * tables.history + step
            for slot, known in enumerate(tile.remembered):
                stop = merge_known(known, known_step, cells, stop, stop, arrivals.scratch)
                log.starts[now + slot + 1] = stop
            continue

        step -= tables.history
        known_step, state = row * tile.n_steps + step, tile.states[row]
        chunk, elapsed = divmod(step, tile.chunk_steps)
        if elapsed == 0 and tile.checkpoints.shape[1]:
            copy_row(state, tile.checkpoints[row, chunk])
        for slot in range(n_inputs):
            stop = merge_known(tile.given[slot], known_step, cells, stop, stop, arrivals.scratch)
            log.starts[now + slot + 1] = stop
        for number, population in enumerate(tables.populations):
            may_fire = not tile.resting[number] and step_population(
                tables, population, log, now, arrivals, state, elapsed, None
            )
            start, column, slot = stop, population.column, n_inputs + number
            at = column + (tables.refractory_at if population.is_output else tables.voltage_at)
            if may_fire:
                thresholds = tables.parameters[THRESHOLD_MV, column:]
                stop = list_fired(state[at:], thresholds, population.size, cells, start)
            if population.is_output:
                sums = tile.output_sums[row, column:]
                for cell in range(0, population.size, lanes(state)):
                    store(sums, cell, load(sums, cell) + load(state, at + cell))
            else:
                reset(tables, population, cells[start:stop], state, elapsed)
            for deletion in deletions:
                if deletion.population == number:
                    stop = start + _survivors(deletion, presentation, step, cells[start:stop])
            stop = merge_known(tile.given[slot], known_step, cells, start, stop, arrivals.scratch)
            log.starts[now + slot + 1] = stop
            for cell in cells[start:stop]:
                tile.counts[row, np.uint64(column + cell)] += 1
        if elapsed + 1 == tile.chunk_steps or step + 1 == tile.n_steps:
            count_down(tables, state, elapsed + 1)
            if step + 1 < tile.n_steps and (step + 1) % tile.segment_steps == 0:
                _flush_sums(tile.counts[row], tile.totals[row, 0])
                _flush_sums(tile.output_sums[row], tile.totals[row, 1])
        for probe in probes:
            trace = pointer(probe.address, state)
            start = step * probe.step_stride + presentation * probe.size
            part = state[probe.at : probe.at + probe.size]
            for cell in range(len(part)):
                trace[start + cell] = part[cell]
    return len(tile.states) * span


_MEMORY_HINT = "use a smaller batch, or split the run in time and pass on its state"
_INITIAL_LOG_CAPACITY = 2**18


def _run_logged(
    layout: Layout, tile: Tile, probes: np.ndarray, deletions: np.ndarray, discard_history: bool
) -> SpikeLog:
    """Run a tile to its end. With `discard_history`, the log keeps only the delay history."""
    n_moments = len(tile.states) * (layout.history_steps + tile.n_steps)
    n_slots, step_capacity = layout.tables.n_slots, layout.n_columns + OVERRUN_CELLS
    starts = np.zeros(n_moments * n_slots + 1, np.int64)
    cells = np.empty(_INITIAL_LOG_CAPACITY + step_capacity, np.int32)
    arrivals, moment = allocate_arrivals(layout), 0
    while True:
        log = SpikeLog(starts, cells)
        moment = run_forward(layout.tables, tile, arrivals, probes, deletions, log, moment)
        if moment == n_moments:
            return log
        oldest = max(moment - layout.history_steps - 1, 0) if discard_history else 0
        retained_starts = starts[oldest * n_slots : moment * n_slots + 1]
        retained_cells = cells[retained_starts[0] : retained_starts[-1]]
        retained_starts -= retained_starts[0]
        capacity = max(2 * len(retained_cells) + step_capacity, len(cells))
        require_memory(capacity * cells.itemsize, "the simulation's spikes", _MEMORY_HINT)
        cells = np.empty(capacity, np.int32)
        cells[: len(retained_cells)] = retained_cells


def _get_history_indices(recent: np.ndarray, layout: Layout) -> np.ndarray:
    """Index the last spikes of `recent` [time, batch, cell] in flattened [batch, history, cell]."""
    latest = recent[max(len(recent) - layout.history_steps, 0) :].transpose(1, 0, 2)
    rows, steps, cells = np.unravel_index(np.flatnonzero(latest), latest.shape)
    return ((rows + 1) * layout.history_steps - latest.shape[1] + steps) * latest.shape[2] + cells


def _build_spike_cursors(layout: Layout, indices: Mapping[str, np.ndarray]) -> np.ndarray:
    """Build a cursor for each slot, over its flat `indices` into [presentation, step, cell]."""
    rows = [{"size": layout.sizes[name]} for name in layout.slots]
    for name, spikes in indices.items():
        rows[layout.slots[name]] |= {"address": spikes.ctypes.data, "stop": len(spikes)}
    return build_records(rows, "size address next stop")


def _read_logged_spikes(
    layout: Layout, log: SpikeLog, span: int, name: str, n_last: int
) -> np.ndarray:
    """Read a population's last `n_last` steps, as flat indices into [presentation, step, cell]."""
    n_slots = layout.tables.n_slots
    ends = np.arange(span, (len(log.starts) - 1) // n_slots + 1, span)
    slots = np.add.outer(ends, np.arange(-n_last, 0)).ravel() * n_slots + layout.slots[name]
    n_spikes = int((log.starts[slots + 1] - log.starts[slots]).sum())
    require_spike_memory(n_spikes)
    indices = np.empty(n_spikes, np.int64)
    read_events(log, slots, layout.sizes[name], indices)
    return indices


MIN_CHUNK_STEPS = 64
_TASK_CELL_STEPS = 2**26


def split_tiles(layout: Layout, request: Request) -> list[slice]:
    """Split the batch into tiles of presentations, one for each task."""
    batch = request.batch
    if layout.gradient_offsets:
        # Gradients are summed tile by tile, so tiles must not depend on the thread count.
        block = ROW_BLOCK_SIZE
        size = 2 * block if batch >= 16 * block else min(block, -(-batch // 2))
    else:
        max_size = _TASK_CELL_STEPS // ((layout.history_steps + request.n_steps) * layout.n_columns)
        size = max(1, min(max_size, batch // (8 * torch.get_num_threads())))
    return [slice(start, min(start + size, batch)) for start in range(0, batch, size)]


def simulate(layout: Layout, request: Request) -> Simulation:
    batch, n_steps, dtype = request.batch, request.n_steps, layout.dtype
    tasks, span = split_tiles(layout, request), layout.history_steps + n_steps
    chunk = get_chunk_steps(n_steps, MIN_CHUNK_STEPS)
    n_chunks = -(-n_steps // chunk) if layout.gradient_offsets else 0
    n_logged = batch if n_chunks else min(batch, tasks[0].stop * torch.get_num_threads())
    require_memory(
        batch * (n_chunks + 3) * layout.row_width * dtype.itemsize
        + 8 * n_logged * span * layout.tables.n_slots,
        "the simulation",
        _MEMORY_HINT,
    )
    initial = request.state.map(to_numpy)
    rows = allocate_aligned([batch, layout.row_width], dtype)
    initial_arrays = initial.arrays()
    for path, view in get_state_views(layout, rows).arrays().items():
        view[:] = initial_arrays[path]
    checkpoints = allocate_aligned([batch, n_chunks, layout.row_width], dtype, np.empty)
    counts, output_sums = allocate_aligned([2, batch, layout.n_cell_columns], dtype)
    segments = split_steps(n_steps, chunk)
    is_segmented = len(segments) > 1
    totals = np.zeros([batch, 2, layout.n_cell_columns * is_segmented])
    voltage, conductance, probes = allocate_traces(layout, request)
    deletions = build_deletion_table(layout, request)
    scheduled = get_scheduled_spikes(request)
    resting = np.array([_is_resting(cells, initial, dtype) for cells in layout.populations])
    recent = {}
    for name, history in initial.recent_spikes.items():
        recent[name] = np.zeros(history.shape, bool)
        # A delay history that is longer than the run keeps its latest steps.
        recent[name][: max(len(history) - n_steps, 0)] = history[n_steps:]

    def run_tile(presentations: slice) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
        delay_history = {
            name: _get_history_indices(history[:, presentations], layout)
            for name, history in initial.recent_spikes.items()
        }
        # Poisson input is drawn here, so in parallel.
        scheduled_indices = {
            name: x.take_presentations(presentations.start, presentations.stop).indices
            for name, x in scheduled.items()
        }
        tile = Tile(
            presentations.start,
            n_steps,
            _build_spike_cursors(layout, delay_history),
            _build_spike_cursors(layout, scheduled_indices),
            resting,
            rows[presentations],
            counts[presentations],
            output_sums[presentations],
            totals[presentations],
            len(segments[0]),
            checkpoints[presentations],
            chunk,
        )
        discard_history = len(tile.states) == 1 and not (n_chunks or request.spikes)
        log = _run_logged(layout, tile, probes, deletions, discard_history)
        for name, spikes in recent.items():
            latest = spikes[-n_steps:, presentations].transpose(1, 0, 2)
            indices = _read_logged_spikes(layout, log, span, name, latest.shape[1])
            latest[np.unravel_index(indices, latest.shape)] = True
        events = {}
        for name in request.spikes:
            events[name] = _read_logged_spikes(layout, log, span, name, n_steps)
            events[name] += presentations.start * n_steps * layout.sizes[name]
        if not n_chunks:
            return events, []
        cells = log.cells[: log.starts[-1]]
        tiles_left = (batch - presentations.start) / len(tile.states)
        require_memory(cells.nbytes * tiles_left, "the spikes saved for the gradient", _MEMORY_HINT)
        return events, [log.starts, cells.copy()]

    events, logs = zip(*map_in_parallel(run_tile, tasks), strict=True)
    if is_segmented:
        counts += totals[:, 0]
        output_sums += totals[:, 1]
    spikes = {}
    for name in request.spikes:
        indices = np.concatenate([tile_events[name] for tile_events in events])
        spikes[name] = Spikes(indices, n_steps, batch, layout.sizes[name], layout.lowered.dt_ms)
    state = get_state_views(layout, rows)
    state.recent_spikes.update(recent)
    # Left to torch, this would wake its threads, which then busy-wait on the kernels' cores.
    for name, steps_left in state.refractory_steps.items():
        state.refractory_steps[name] = steps_left.astype(np.int32)
    # For the backward pass: [batch, chunk, row], and the two arrays of each tile's log.
    saved_arrays = [checkpoints, *(array for log in logs for array in log)] if n_chunks else []
    final_state = state.map(torch.from_numpy)
    saved_tensors = list(map(torch.from_numpy, saved_arrays))
    sums = torch.from_numpy(counts), torch.from_numpy(output_sums)
    return Simulation(*sums, voltage, conductance, spikes, final_state, saved_tensors)


def _is_resting(
    cells: LoweredCells | LoweredOutputs, state: State[np.ndarray], dtype: np.dtype
) -> bool:
    """Whether `cells` are at rest and have no receptors, such as the I cells without a loop."""
    if isinstance(cells, LoweredOutputs) or cells.receptors:
        return False
    v_mv, is_active = state.voltage_mv[cells.name], state.refractory_steps[cells.name] == 0
    is_subthreshold = v_mv.astype(dtype) < np.asarray(cells.threshold_mv, dtype)
    return bool(np.all(is_active & (v_mv == cells.rest_mv) & is_subthreshold))
