"""The backward pass: tiles of a batch run in parallel, and are summed in a fixed order.

The kernel recomputes a chunk of steps from its checkpoint, then traverses it in reverse. A tile's
presentations advance in lockstep, so that they share each pass over the weights.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pinglab.backends.torch.fused.cpu.forward import MIN_CHUNK_STEPS, copy_row, split_tiles
from pinglab.backends.torch.fused.cpu.jit import inlined, kernel, routine
from pinglab.backends.torch.fused.cpu.simd import fma, full, lane_sum, lanes, load, pointer, store
from pinglab.backends.torch.fused.cpu.spike_log import SpikeLog, sent
from pinglab.backends.torch.fused.cpu.step import (
    TAPE_PARTS,
    Rows,
    reset,
    reverse_cells,
    reverse_outputs,
    step_population,
)
from pinglab.backends.torch.fused.cpu.synapses import (
    ROW_BLOCK_SIZE,
    Arrivals,
    add_product,
    add_synapse_gradients,
    allocate_arrivals,
    gather_adjoints,
    pack_panels,
)
from pinglab.backends.torch.fused.cpu.workers import map_in_parallel
from pinglab.backends.torch.fused.interface import (
    ADJOINT_PARTS,
    BEFORE_RESET,
    SPIKE,
    LossGradients,
    build_loss_probes,
    get_chunk_steps,
)
from pinglab.backends.torch.fused.layout import (
    WORD_BITS,
    Layout,
    Tables,
    allocate_aligned,
    pad_to_word,
)
from pinglab.backends.torch.lowering import LoweredProjection
from pinglab.backends.torch.precision import split_steps
from pinglab.simulation.request import Request


class Upstream(NamedTuple):
    """The loss's derivatives with respect to what the forward pass returned."""

    counts: np.ndarray  # [presentation, column]
    output_sums: np.ndarray
    cell_probes: np.ndarray  # traces that add into an adjoint row
    conductance_probes: np.ndarray
    first_presentation: int


class Workspace(NamedTuple):
    state: np.ndarray  # one row
    tape: np.ndarray  # [presentation, step, tape row]: one chunk
    adjoints: np.ndarray  # [presentation, part, column]
    flat_adjoints: np.ndarray  # the same memory, [presentation, adjoint row]
    d_g: np.ndarray  # [step, presentation, conductance]: a ring as long as the longest lag
    arrivals: Arrivals


@inlined
def _add_probes(probes: np.ndarray, presentation: int, step: int, row: np.ndarray) -> None:
    for probe in probes:
        trace = pointer(probe.address, row)
        start = step * probe.step_stride + presentation * probe.size
        part = row[probe.at : probe.at + probe.size]
        for cell in range(len(part)):
            part[cell] += trace[start + cell]


@inlined
def _pull_back(
    pathway: Any, address: int, d_g: np.ndarray, work: Workspace, backwards: bool
) -> None:
    """Add a pathway's share to the adjoints of its source's spikes."""
    totals, weights = work.flat_adjoints, pointer(address, d_g)
    column, size = SPIKE * work.adjoints.shape[2] + pathway.source_column, pathway.source_size
    if pathway.rank_one:
        # With one row for them all, every source cell gets the same sum.
        for row in range(len(work.tape)):
            products = full(totals, 0.0)
            for first in range(0, pathway.target_size, WORD_BITS):
                part = full(totals, 0.0)  # A sum of its own need not wait for the one before.
                for lane in range(0, WORD_BITS, lanes(totals)):
                    factor = load(d_g[row], pathway.target_at + first + lane)
                    part = fma(load(weights, first + lane), factor, part)
                products = products + part
            share = lane_sum(products)
            for at in range(column, column + size, lanes(totals)):
                store(totals[row], at, load(totals[row], at) + share)
    elif pathway.sparse:
        gather_adjoints(pathway, d_g, totals, column)
    else:
        add_product(
            totals, column, size, d_g, pathway.target_at, pathway.target_size, weights, backwards
        )


@inlined
def _add_weight_gradients(
    tables: Tables, log: SpikeLog, now: int, d_g: np.ndarray, gradients: np.ndarray
) -> None:
    """Each arriving spike adds its target's adjoint to its own row."""
    for pathway in tables.pathways:
        if pathway.gradient_at < 0:
            continue
        size, target_at = pathway.target_size, pathway.target_at
        stride = (size + WORD_BITS - 1) // WORD_BITS * WORD_BITS
        for source in sent(log, now + pathway.source_slot):
            if pathway.sparse:
                add_synapse_gradients(pathway, source, d_g, gradients)
                continue
            at = pathway.gradient_at + source * stride
            for cell in range(0, size, lanes(d_g)):
                total = load(gradients, at + cell) + load(d_g, target_at + cell)
                store(gradients, at + cell, total)


@routine
def _recompute(tables: Tables, log: SpikeLog, now: int, tape: np.ndarray, work: Workspace) -> None:
    """Fill a chunk's tape, from the workspace's state at the moment whose first slot is `now`."""
    n_inputs = tables.n_slots - len(tables.populations)
    for step in range(len(tape)):
        for number, population in enumerate(tables.populations):
            if population.differentiated:
                step_population(
                    tables, population, log, now, work.arrivals, work.state, step, tape[step]
                )
                if not population.is_output:
                    reset(tables, population, sent(log, now + n_inputs + number), work.state, step)
        now += tables.n_slots


@inlined
def _rows(upstream: Upstream, work: Workspace, row: int, step: int) -> Rows:
    n_rows, chunk_steps, width = work.tape.shape
    # The next presentation's tape, or after the last, the first one's step before.
    rows_ahead = chunk_steps if row + 1 < n_rows else -row * chunk_steps - 1
    return Rows(
        work.tape[row, step % chunk_steps],
        rows_ahead * width,
        work.adjoints[row],
        upstream.counts[row],
        work.d_g[(step + 1) % len(work.d_g), row],
        work.d_g[step % len(work.d_g), row],
    )


@kernel
def run_backward(
    tables: Tables,
    packed: np.ndarray,
    upstream: Upstream,
    log: SpikeLog,
    n_steps: int,
    first_step: int,
    stop_step: int,
    checkpoints: np.ndarray,
    work: Workspace,
    gradients: np.ndarray,
) -> None:
    """Add a tile's weight gradients over the chunks `first_step` to `stop_step` to `gradients`.

    `packed` has the address of each pathway's weights as `_pull_back` reads them, or 0 where the
    source needs no adjoint or they are all 0. The workspace's adjoints are those at `stop_step`,
    which are 0 at the end of the run.
    """
    (n_rows, chunk_steps, _), ring = work.tape.shape, len(work.d_g)
    n_slots, span = tables.n_slots, tables.history + n_steps
    for row in range(n_rows):
        copy_row(upstream.counts[row], work.adjoints[row, SPIKE])
        copy_row(upstream.output_sums[row], work.adjoints[row, BEFORE_RESET])
    for chunk in range((stop_step - 1) // chunk_steps, first_step // chunk_steps - 1, -1):
        first = chunk * chunk_steps
        stop = min(first + chunk_steps, n_steps)
        for row in range(n_rows):
            copy_row(checkpoints[row, chunk], work.state)
            now = (row * span + tables.history + first) * n_slots
            _recompute(tables, log, now, work.tape[row, : stop - first], work)

        for step in range(stop - 1, first - 1, -1):
            # Outputs go first, since they may hear this very step's spikes.
            for row in range(n_rows):
                rows = _rows(upstream, work, row, step)
                presentation = upstream.first_presentation + row
                _add_probes(upstream.cell_probes, presentation, step, work.flat_adjoints[row])
                for population in tables.populations:
                    if population.differentiated and population.is_output:
                        reverse_outputs(tables, population, rows, upstream.output_sums[row])
            backwards = step % 2 == 1
            for passed in range(len(tables.pathways)):
                number = len(tables.pathways) - 1 - passed if backwards else passed
                pathway = tables.pathways[number]
                arrival = step + pathway.lag_steps
                if packed[number] and arrival < n_steps:
                    _pull_back(pathway, packed[number], work.d_g[arrival % ring], work, backwards)
            for row in range(n_rows):
                rows = _rows(upstream, work, row, step)
                for population in tables.populations:
                    if population.differentiated and not population.is_output:
                        reverse_cells(tables, population, rows)
                presentation = upstream.first_presentation + row
                _add_probes(upstream.conductance_probes, presentation, step, rows.d_g)
                now = (row * span + tables.history + step) * n_slots
                _add_weight_gradients(tables, log, now, rows.d_g, gradients)


def compute_weight_gradients(
    layout: Layout, request: Request, saved_tensors: Sequence[Tensor], loss: LossGradients
) -> Tensor:
    checkpoints, *log_arrays = (tensor.numpy() for tensor in saved_tensors)
    logs = map(SpikeLog, log_arrays[::2], log_arrays[1::2])
    d_counts, d_sums = loss.counts.numpy(), loss.output_sums.numpy()
    packed_weights = {
        projection.name: _pack_backward_weights(projection, weights)
        for projection in layout.backward_projections
        if (weights := layout.weights[projection.name].numpy()).any()
    }
    by_name = {name: weights.ctypes.data for name, weights in packed_weights.items()}
    addresses = np.array([by_name.get(edge.name, 0) for edge in layout.projections], np.int64)
    probes = build_loss_probes(layout, loss)
    segments = split_steps(request.n_steps, get_chunk_steps(request.n_steps, MIN_CHUNK_STEPS))

    def run_tile(task: tuple[slice, SpikeLog]) -> np.ndarray:
        tile, log = task
        workspace = _allocate_workspace(layout, tile.stop - tile.start, request.n_steps)

        def run_segment(steps: range) -> np.ndarray:
            gradients = allocate_aligned([layout.n_gradients], layout.dtype)
            run_backward(
                layout.tables,
                addresses,
                Upstream(d_counts[tile], d_sums[tile], *probes, tile.start),
                log,
                request.n_steps,
                steps.start,
                steps.stop,
                checkpoints[tile],
                workspace,
                gradients,
            )
            return gradients

        if len(segments) == 1:
            return run_segment(segments[0])
        tile_total = np.zeros(layout.n_gradients)
        for steps in reversed(segments):
            tile_total += run_segment(steps)
        return tile_total

    total = np.zeros(layout.n_gradients, layout.dtype)
    tasks = zip(split_tiles(layout, request), logs, strict=True)
    for gradients in map_in_parallel(run_tile, tasks):
        total += gradients
    return torch.from_numpy(total)


def _pack_backward_weights(projection: LoweredProjection, weights: np.ndarray) -> np.ndarray:
    if projection.rank_one:
        mean_row = weights.mean(0, np.float64).astype(weights.dtype)
        return np.pad(mean_row, (0, pad_to_word(len(mean_row)) - len(mean_row)))
    return pack_panels(weights) if projection.pattern is None else weights


def _allocate_workspace(layout: Layout, n_rows: int, n_steps: int) -> Workspace:
    ring_steps = min(layout.max_backward_lag, n_steps) + 1
    chunk_steps = get_chunk_steps(n_steps, MIN_CHUNK_STEPS)
    tape_shape = n_rows, chunk_steps, TAPE_PARTS * layout.n_cell_columns
    product_rows = 1 if n_rows == 1 else -(-n_rows // ROW_BLOCK_SIZE) * ROW_BLOCK_SIZE
    adjoints = allocate_aligned([product_rows, ADJOINT_PARTS, layout.n_cell_columns], layout.dtype)
    return Workspace(
        state=allocate_aligned([layout.row_width], layout.dtype),
        tape=allocate_aligned(tape_shape, layout.dtype, np.empty),
        adjoints=adjoints,
        flat_adjoints=adjoints.reshape(product_rows, -1),
        d_g=allocate_aligned([ring_steps, product_rows, layout.voltage_offset], layout.dtype),
        arrivals=allocate_arrivals(layout),
    )
