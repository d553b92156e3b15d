"""A batch's weight gradients, a chunk of steps at a time. The host never synchronises.

Each spike adds its target's adjoint to its source's row of the gradient. One program owns each
block of a row. There are no atomic additions, so the sums are deterministic.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from pinglab.backends.torch.fused.gpu.backward import run_backward, run_replay
from pinglab.backends.torch.fused.gpu.forward import FIRST_KEPT
from pinglab.backends.torch.fused.gpu.launch import handle_out_of_memory, launch, launch_all
from pinglab.backends.torch.fused.gpu.structure import (
    Route,
    Structure,
    build_routes,
    build_structure,
    tile_backward,
    tile_replay,
    tile_row_sums,
)
from pinglab.backends.torch.fused.gpu.synapses import add_rows, synapses_of
from pinglab.backends.torch.fused.gpu.table import (
    buffer,
    build_network_table,
    concatenate_buffers,
    whole,
)
from pinglab.backends.torch.fused.interface import LossGradients, build_loss_probes, get_chunk_steps
from pinglab.backends.torch.fused.layout import Layout
from pinglab.simulation.request import Request


@triton.jit(do_not_specialize=["first_step", "stop_step"])
def add_row_sums(
    network: tl.tensor,
    first_step: tl.int64,
    stop_step: tl.int64,
    NET: tl.constexpr,
    ROUTE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add a chunk's share to one pathway's gradient. `by_word` is the raster, axes reversed."""
    source, places = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gradient = buffer(network, "gradients", NET.dtype) + ROUTE.at
    if ROUTE.is_sparse:
        grouping, first, degree = synapses_of(
            network, source, ROUTE, "by_source", ROUTE.source_size
        )
        entries, inside = grouping + first + 2 * places, places < degree
        targets = tl.load(entries, inside, other=0)
        gradient += tl.load(entries + 1, inside, other=0)
    else:
        targets, inside = places, places < ROUTE.target_width
        gradient += source.to(tl.int64) * ROUTE.target_width + places

    batch, n_steps = whole(network, "batch"), whole(network, "n_steps")
    sent_at = ((ROUTE.source_column + source) >> 5) * (NET.history + n_steps) + first_step
    words = buffer(network, "by_word", tl.int32) + (sent_at + NET.history - ROUTE.lag_steps) * batch
    # The ring is a whole number of chunks, so a chunk's rows lie in one piece.
    width: tl.constexpr = NET.n_conductances
    d_g = buffer(network, "d_g", NET.dtype) + ROUTE.target_at
    d_g += first_step % whole(network, "ring_steps") * batch * width

    total = tl.full([BLOCK], 0.0, NET.dtype)
    n_rows, lanes = (stop_step - first_step) * batch, tl.arange(0, 32)
    for start in range(0, n_rows, 1024):
        rows = 32 * lanes[:, None] + lanes[None, :]
        some = tl.load(
            words + start + rows, rows < tl.minimum(n_rows - start, 1024).to(tl.int32), 0
        )
        # The source's own spikes in 1,024 rows: bit b of word w is that of row 32·b + w.
        own = tl.sum(((some >> (source & 31)) & 1) << lanes[:, None], 0)
        total = add_rows(total, own, d_g + start * width, targets, inside, width, 32 * width)
    total += tl.load(gradient, inside, other=0.0)
    tl.debug_barrier()  # Several threads may read what one of them is about to write.
    tl.store(gradient, total, inside)


@dataclass(frozen=True)
class _Schedule:
    """Every launch of a backward pass."""

    batch: int
    n_steps: int
    chunk_steps: int
    replays: tuple[Structure, ...]
    stages: tuple[tuple[tuple[Structure, ...], int], ...]  # each with its steps per launch
    trained: tuple[tuple[Route, int], ...]  # each with its maximum out-degree

    def __call__(self, network: Tensor) -> None:
        def launch_stage(kernel: Any, stage: tuple[Structure, ...], *arguments: int) -> None:
            for structure in stage:
                grid = (structure.n_programs * cdiv(self.batch, structure.group_rows),)
                launch(kernel, grid, network, *arguments, structure)

        for index, first in reversed(list(enumerate(range(0, self.n_steps, self.chunk_steps)))):
            stop = min(first + self.chunk_steps, self.n_steps)
            launch_stage(run_replay, self.replays, FIRST_KEPT.value + index, first, stop)
            for stage, stride in self.stages:
                for end in range(stop, first, -stride):
                    launch_stage(run_backward, stage, first, max(end - stride, first), end)
            for route, max_out_degree in self.trained:
                grid, block, n_warps = tile_row_sums(route, max_out_degree)
                arguments = network, first, stop, self.replays[0], route, block
                launch(add_row_sums, grid, *arguments, n_warps=n_warps)


@handle_out_of_memory()
def compute_weight_gradients(
    layout: Layout, request: Request, saved_tensors: Sequence[Tensor], loss: LossGradients
) -> Tensor:
    prototype, batch, n_steps = layout.prototype, request.batch, request.n_steps
    rows, raster = saved_tensors
    chunk = min(get_chunk_steps(n_steps), n_steps)
    # The ring holds a chunk for the row sums, and the later steps that its spikes reach.
    ring_steps = chunk * (1 + cdiv(min(layout.max_backward_lag, n_steps), chunk))
    mean_rows = {
        f"{projection.name} mean": layout.weights[projection.name].mean(0, dtype=torch.float64)
        for projection in layout.backward_projections
        if projection.rank_one
    }
    values, offsets = concatenate_buffers({**layout.weights, **mean_rows}, layout)
    buffers = {
        "values": values,
        "rows": rows,
        "raster": raster,
        "by_word": raster.permute(2, 1, 0).contiguous(),
        "tape": prototype.new_empty(chunk, batch, layout.row_width),
        # A view might not start where an allocation does.
        "d_counts": loss.counts.clone(),
        "d_sums": loss.output_sums.clone(),
        "d_v": prototype.new_zeros(batch, layout.n_cell_columns),
        "d_spike": prototype.new_empty(batch, layout.n_cell_columns),
        "d_g": prototype.new_zeros(ring_steps, batch, layout.voltage_offset),
        "gradients": prototype.new_zeros(layout.n_gradients),
    }
    cell_probes, conductance_probes = build_loss_probes(layout, loss)
    probes = {"cell_probes": cell_probes, "conductance_probes": conductance_probes}
    network = build_network_table(layout, request, buffers, ring_steps=ring_steps, **probes)
    has_probes = bool(len(cell_probes) or len(conductance_probes))
    launch_all(_build_schedule(layout, offsets, batch, n_steps, chunk, has_probes), network)
    return buffers["gradients"]


def _build_schedule(
    layout: Layout, offsets: dict[str, int], batch: int, n_steps: int, chunk: int, has_probes: bool
) -> _Schedule:
    backward_offsets = {
        projection.name: offsets[projection.name + (" mean" if projection.rank_one else "")]
        for projection in layout.backward_projections
    }
    forward = build_structure(layout, offsets)
    backward = build_structure(layout, backward_offsets, backward=True)
    is_differentiated = [cells.name in layout.differentiated for cells in layout.populations]
    differentiated = list(compress(backward.populations, is_differentiated))
    stages = []
    # Outputs go first, since they receive the same step's spikes and project nowhere.
    for are_outputs in (True, False):
        if populations := [cells for cells in differentiated if cells.is_output == are_outputs]:
            targets = {channel.at for cells in populations for channel in cells.channels}
            routes = (route for cells in populations for route in cells.routes)
            lags = [route.lag_steps for route in routes if route.target_at in targets]
            stage = replace(backward, is_stepwise=1 in lags, has_probes=has_probes)
            stages.append((tile_backward(stage, populations), min([chunk, *lags])))
    trained = [
        (route, _get_max_out_degree(layout, route))
        for route in build_routes(layout, layout.gradient_offsets)
    ]
    replays = tile_replay(forward, compress(forward.populations, is_differentiated))
    return _Schedule(batch, n_steps, chunk, replays, tuple(stages), tuple(trained))


def _get_max_out_degree(layout: Layout, route: Route) -> int:
    pattern = layout.projections[route.number].pattern
    return route.target_size if pattern is None else int(np.diff(pattern.by_source.starts).max())
