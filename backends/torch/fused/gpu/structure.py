"""What a kernel is compiled for: a layout's sizes, lags and offsets, and each population's tile.

With these as constants, a step's loops unroll and its state stays in registers. Time constants,
thresholds, the batch and the duration are read at run time, so new values compile nothing.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import triton
import triton.language as tl
from triton import cdiv, next_power_of_2

from pinglab.backends.torch.fused.interface import SPIKE, get_adjoint_offset
from pinglab.backends.torch.fused.layout import Layout, pad_to_word
from pinglab.backends.torch.lowering import CELL_PARAMETERS, LoweredCells

BITS = 32
SMALLEST_PRODUCT = 16  # along each axis of `tl.dot`


@dataclass(frozen=True)
class Route:
    """A projection. `number` is its index in the table, and `at` its matrix's buffer offset."""

    number: int
    at: int
    source_column: int
    source_size: int
    target_at: int
    target_size: int
    target_width: int
    lag_steps: int
    is_sparse: bool
    is_rank_one: bool


@dataclass(frozen=True)
class Channel:
    number: int
    at: int
    adapts: bool


@dataclass(frozen=True)
class Population:
    number: int
    size: int
    width: int
    column: int
    is_output: bool
    is_uniform: bool
    voltage_place: int  # in an adjoint row
    spike_place: int
    channels: tuple[Channel, ...]
    routes: tuple[Route, ...]  # incoming, or for the backward kernel outgoing
    # A program takes `rows` presentations of `block` cells at a time.
    rows: int = 1
    block: int = BITS
    depth: int = 0  # targets that a product takes at a time
    n_stages: int = 1  # of a product's loads, in flight at once
    is_resident: bool = False  # one block, whose state stays in registers between steps
    first_program: int = 0
    stop_program: int = 0


@dataclass(frozen=True)
class Structure:
    """A state row is the layout's, followed by every cell's spike count."""

    dtype: Any
    history: int
    step_words: int
    n_cell_columns: int
    voltage_at: int
    refractory_at: int
    count_at: int
    tape_width: int
    n_conductances: int
    row_width: int
    populations: tuple[Population, ...]
    # The programs that share a group of presentations, and the size of that group.
    n_programs: int = 1
    group_rows: int = 1
    # For the backward kernel: each launch takes one step, and the loss depends on a recording.
    is_stepwise: bool = False
    has_probes: bool = False


@triton.constexpr_function
def part(parts: tuple[Any, ...], number: int) -> Any:
    """An item that a kernel can pass on as a constant."""
    return parts[number]


def build_routes(layout: Layout, offsets: Mapping[str, int], backward: bool = False) -> list[Route]:
    """Describe the projections that `offsets` names, in the layout's order."""
    return [
        Route(
            index,
            offsets[projection.name],
            layout.column_offsets[projection.source],
            layout.sizes[projection.source],
            layout.receptor_offsets[projection.target, projection.receptor],
            layout.sizes[projection.target],
            pad_to_word(layout.sizes[projection.target]),
            projection.lag_steps,
            is_sparse=projection.pattern is not None,
            is_rank_one=backward and projection.rank_one,
        )
        for index, projection in enumerate(layout.projections)
        if projection.name in offsets
    ]


def build_structure(
    layout: Layout, offsets: Mapping[str, int], backward: bool = False
) -> Structure:
    """Describe every population, untiled, with those of its projections that `offsets` names."""
    routes, populations = build_routes(layout, offsets, backward), []
    for population_index, cells in enumerate(layout.populations):
        column = layout.column_offsets[cells.name]
        channels = tuple(
            Channel(index, layout.receptor_offsets[key], receptor.adaptation_us is not None)
            for index, (key, receptor) in enumerate(layout.receptors.items())
            if key[0] == cells.name
        )
        targets = {channel.at for channel in channels}
        incoming = (route for route in routes if route.target_at in targets)
        outgoing = (route for route in routes if route.source_column == column)
        populations.append(
            Population(
                population_index,
                cells.size,
                pad_to_word(cells.size),
                column,
                is_output=not isinstance(cells, LoweredCells),
                is_uniform=not isinstance(cells, LoweredCells) or cells.is_uniform,
                voltage_place=get_adjoint_offset(layout, cells.name),
                spike_place=get_adjoint_offset(layout, cells.name, SPIKE),
                channels=channels,
                routes=tuple(outgoing if backward else incoming),
            )
        )
    return Structure(
        dtype=tl.float32 if layout.prototype.itemsize == 4 else tl.float64,
        history=layout.history_steps,
        step_words=layout.n_columns // BITS,
        n_cell_columns=layout.n_cell_columns,
        voltage_at=layout.voltage_offset,
        refractory_at=layout.refractory_offset,
        count_at=layout.row_width,
        tape_width=layout.row_width,
        n_conductances=layout.voltage_offset,
        row_width=layout.row_width + layout.n_cell_columns,
        populations=tuple(populations),
    )


# The tile sizes were chosen by timing an H100.
N_WARPS = 4
_FORWARD_BLOCK_BYTES = 4096
_REPLAY_BLOCK_BYTES = 2048
# The register budget of a program's resident populations.
_RESIDENT_BYTES = 2**15
# Triton's compile time grows steeply with the components of a kernel: populations and projections.
_MAX_COMPONENTS = 8
# A float32 tile's presentations, cells, targets and stages, for few targets and for many.
# Cells and targets must divide a population's padded size, since their loads have no mask.
_SHALLOW, _DEEP = (32, 64, 32, 3), (16, 32, 64, 4)
_DEEP_TARGETS = 512


def tile_forward(structure: Structure) -> Structure:
    """One program takes a presentation. It keeps as many populations in registers as fit."""
    itemsize = structure.dtype.primitive_bitwidth // 8
    free_bytes, free_components, populations = _RESIDENT_BYTES, _MAX_COMPONENTS, []
    for cells in structure.populations:
        block = _get_block_size(cells, _FORWARD_BLOCK_BYTES // itemsize)
        n_parameters = 0 if cells.is_uniform else len(CELL_PARAMETERS) + len(cells.channels)
        n_values = 3 + len(cells.channels) + n_parameters
        required_bytes = n_values * max(block, BITS * N_WARPS) * itemsize
        fits = required_bytes <= free_bytes and _count_components(cells) <= free_components
        is_resident = fits and cells.size <= block
        free_components -= is_resident * _count_components(cells)
        free_bytes -= is_resident * required_bytes
        populations.append(replace(cells, block=block, is_resident=is_resident))
    return replace(structure, populations=tuple(populations))


def tile_replay(structure: Structure, populations: Iterable[Population]) -> tuple[Structure, ...]:
    max_block = _REPLAY_BLOCK_BYTES * 8 // structure.dtype.primitive_bitwidth
    tiled = [replace(cells, block=_get_block_size(cells, max_block)) for cells in populations]
    return _group_populations(structure, tiled)


def tile_backward(structure: Structure, populations: Iterable[Population]) -> tuple[Structure, ...]:
    tiled = []
    for cells in populations:
        n_targets = max((route.target_size for route in cells.routes), default=0)
        rows, block, depth, n_stages = _DEEP if n_targets >= _DEEP_TARGETS else _SHALLOW
        if structure.dtype.is_fp64():
            rows, depth = SMALLEST_PRODUCT, depth // 2
        block = min(block, max(SMALLEST_PRODUCT, next_power_of_2(cells.size)))
        tiled.append(replace(cells, rows=rows, block=block, depth=depth, n_stages=n_stages))
    return _group_populations(structure, tiled)


def tile_row_sums(route: Route, max_out_degree: int) -> tuple[tuple[int, int], int, int]:
    """Return the grid, and the synapses and warps per program."""
    block = min(max(next_power_of_2(max_out_degree), BITS), 128 if route.is_sparse else 1024)
    row_grid = route.source_size, max(cdiv(max_out_degree, block), 1)
    return row_grid, block, N_WARPS if block > 256 else 1


def _get_block_size(cells: Population, max_block: int) -> int:
    return min(max_block, max(BITS, next_power_of_2(cells.size)))


def _count_components(cells: Population) -> int:
    return 1 + len(cells.routes)


def _group_populations(
    structure: Structure, populations: list[Population]
) -> tuple[Structure, ...]:
    """Populations share a kernel up to `_MAX_COMPONENTS`."""
    groups: list[list[Population]] = []
    for cells in populations:
        if not groups or sum(map(_count_components, [*groups[-1], cells])) > _MAX_COMPONENTS:
            groups.append([])
        groups[-1].append(cells)
    return tuple(_assign_programs(structure, group) for group in groups)


def _assign_programs(structure: Structure, populations: list[Population]) -> Structure:
    """Each tile of a group of presentations gets a program."""
    group_rows, stop, assigned = max(cells.rows for cells in populations), 0, []
    for cells in populations:
        first, stop = stop, stop + group_rows // cells.rows * cdiv(cells.size, cells.block)
        assigned.append(replace(cells, first_program=first, stop_program=stop))
    return replace(structure, populations=tuple(assigned), n_programs=stop, group_rows=group_rows)
