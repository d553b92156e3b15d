"""A lowered spec as flat tables, so that one compiled CPU kernel runs every spec.

Each population takes a range of *columns*, padded to whole 64-bit words: cells first, inputs last.
A presentation's state is one *row*: every conductance, then every cell's voltage, then every
cell's refractory count. An output keeps its drive, its state, and its state before the reset in
those three sections.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from torch import Tensor

from pinglab.backends.torch.lowering import (
    CELL_PARAMETERS,
    DRIVE,
    LoweredCells,
    LoweredOutputs,
    LoweredReceptor,
    LoweredSpec,
)

WORD_BITS = 64
# The rows of `Tables.parameters`.
DT_PER_NF, REST_US, REST_MV, THRESHOLD_MV, RESET_MV, REFRACTORY_STEPS = range(len(CELL_PARAMETERS))


class Tables(NamedTuple):
    """What the kernels read. Each record's fields are listed in `Layout`."""

    populations: np.ndarray
    channels: np.ndarray
    pathways: np.ndarray
    parameters: np.ndarray  # [parameter, column]
    adaptation_us: np.ndarray  # laid out like the conductances
    voltage_at: int  # the offsets of these sections in a state row
    refractory_at: int
    n_columns: int
    n_slots: int  # in the spike log, for each step
    history: int  # the steps of delay history before step 0
    damping: float
    surrogate_slope: float


def pad_to_word(size: int) -> int:
    return -(-size // WORD_BITS) * WORD_BITS


def allocate_aligned(
    shape: Sequence[int], dtype: np.dtype, allocate: Callable[..., np.ndarray] = np.zeros
) -> np.ndarray:
    """Allocate an array that starts on a cache line."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    raw = allocate(n_bytes + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + n_bytes].view(dtype).reshape(shape)


def build_records(
    rows: Sequence[Mapping], integers: str, floats: str = "", dtype: DTypeLike = np.float64
) -> np.ndarray:
    """Build a structured array with the named fields, which are 0 where a row omits them."""
    fields: list[tuple[str, DTypeLike]] = [(name, np.int64) for name in integers.split()]
    fields += [(name, dtype) for name in floats.split()]
    values = [tuple(row.get(name, 0) for name, _ in fields) for row in rows]
    return np.array(values, np.dtype(fields, align=True))


class Layout:
    """The offset of every population, receptor and gradient, and the tables that the kernels read.

    `trained` names the projections that require a gradient. The tables hold the addresses of
    `weights`, which must be contiguous. `prototype` has the working dtype and device.
    """

    def __init__(
        self,
        lowered: LoweredSpec,
        weights: Mapping[str, Tensor],
        trained: Sequence[str],
        prototype: Tensor,
    ) -> None:
        self.lowered, self.weights, self.prototype = lowered, weights, prototype
        self.dtype = np.dtype(f"f{prototype.itemsize}")
        self.populations: list[LoweredCells | LoweredOutputs] = [*lowered.hidden, *lowered.outputs]
        cell_sizes = {population.name: population.size for population in self.populations}
        self.sizes = cell_sizes | dict(lowered.inputs)
        *starts, self.n_columns = accumulate(map(pad_to_word, self.sizes.values()), initial=0)
        self.column_offsets = dict(zip(self.sizes, starts, strict=True))
        self.slots = {name: index for index, name in enumerate(dict(lowered.inputs) | cell_sizes)}
        self.n_cell_columns = sum(map(pad_to_word, cell_sizes.values()))

        # By population and receptor name.
        self.receptors = {
            (cells.name, receptor.name): receptor
            for cells in lowered.hidden
            for receptor in cells.receptors
        }
        for outputs in lowered.outputs:
            self.receptors[outputs.name, DRIVE] = LoweredReceptor(
                DRIVE, 0.0, 0.0, outputs.projections
            )
        widths = (pad_to_word(self.sizes[target]) for target, _ in self.receptors)
        *starts, self.voltage_offset = accumulate(widths, initial=0)
        self.receptor_offsets = dict(zip(self.receptors, starts, strict=True))
        self.refractory_offset = self.voltage_offset + self.n_cell_columns
        self.row_width = self.refractory_offset + self.n_cell_columns

        self.projections = projections = lowered.projections
        self.history_steps = max((projection.lag_steps for projection in projections), default=0)
        self.differentiated = self._find_downstream(trained)
        # The projections that adjoints propagate through.
        self.backward_projections = [
            projection for projection in projections if projection.source in self.differentiated
        ]
        backward_lags = (projection.lag_steps for projection in self.backward_projections)
        self.max_backward_lag = max([1, *backward_lags])
        # Gradients are concatenated, shaped like their weights but with padded rows.
        names = [projection.name for projection in projections if projection.name in trained]
        *starts, self.n_gradients = accumulate(map(self._get_gradient_size, names), initial=0)
        self.gradient_offsets = dict(zip(names, starts, strict=True))
        self.tables = Tables(
            self._build_population_table(),
            self._build_receptor_table(),
            self._build_projection_table(),
            self._build_parameter_table(),
            self._build_adaptation_table(),
            self.voltage_offset,
            self.refractory_offset,
            self.n_columns,
            len(self.slots),
            self.history_steps,
            lowered.damping,
            lowered.surrogate_slope,
        )

    def get_columns(self, population: str, offset: int = 0) -> slice:
        """Return a population's columns within the section of a row that starts at `offset`."""
        start = offset + self.column_offsets[population]
        return slice(start, start + self.sizes[population])

    def get_conductance_columns(self, population: str, receptor: str) -> slice:
        start = self.receptor_offsets[population, receptor]
        return slice(start, start + self.sizes[population])

    def is_output(self, population: str) -> bool:
        return any(outputs.name == population for outputs in self.lowered.outputs)

    def get_gradient(self, gradients: Tensor, projection: str) -> Tensor:
        """Return one projection's view into `gradients`, shaped like its weights."""
        *n_rows, size = self.weights[projection].shape
        offset = self.gradient_offsets[projection]
        values = gradients.narrow(0, offset, self._get_gradient_size(projection))
        return values.view(*n_rows, pad_to_word(size))[..., :size]

    def _get_gradient_size(self, projection: str) -> int:
        *n_rows, size = self.weights[projection].shape
        return math.prod(n_rows) * pad_to_word(size)

    def _find_downstream(self, trained: Sequence[str]) -> set[str]:
        """Find the populations that a trained weight can influence. Only they need an adjoint."""
        edges = self.projections
        reached = {edge.target for edge in edges if edge.name in trained}
        while targets := {edge.target for edge in edges if edge.source in reached} - reached:
            reached |= targets
        return reached

    def _build_population_table(self) -> np.ndarray:
        rows, first = [], 0
        for population in self.populations:
            stop = first + sum(target == population.name for target, _ in self.receptors)
            is_uniform = isinstance(population, LoweredCells) and population.is_uniform
            row = {
                "column": self.column_offsets[population.name],
                "is_output": isinstance(population, LoweredOutputs),
                "differentiated": population.name in self.differentiated,
                "is_plain": is_uniform and stop - first in (1, 2),
            }
            rows.append(vars(population) | row | {"first_channel": first, "stop_channel": stop})
            first = stop
        integers = "size column is_output differentiated is_plain first_channel stop_channel"
        return build_records(rows, integers, "decay gain threshold", self.dtype)

    def _build_receptor_table(self) -> np.ndarray:
        rows, stop = [], 0
        for key, receptor in self.receptors.items():
            first, stop = stop, stop + len(receptor.projections)
            row = {"at": self.receptor_offsets[key], "first_pathway": first, "stop_pathway": stop}
            rows.append(vars(receptor) | row)
        return build_records(rows, "at first_pathway stop_pathway", "decay reversal_mv", self.dtype)

    def _build_parameter_table(self) -> np.ndarray:
        table = allocate_aligned([len(CELL_PARAMETERS), self.n_cell_columns], self.dtype)
        for cells in self.lowered.hidden:
            columns = self.get_columns(cells.name)
            for row, name in zip(table, CELL_PARAMETERS, strict=True):
                row[columns] = getattr(cells, name)
                row[columns.stop : pad_to_word(columns.stop)] = row[columns.start]
        for outputs in self.lowered.outputs:
            table[THRESHOLD_MV, self.get_columns(outputs.name)] = outputs.threshold
        return table

    def _build_adaptation_table(self) -> np.ndarray:
        table = allocate_aligned([self.voltage_offset], self.dtype)
        for key, receptor in self.receptors.items():
            if receptor.adaptation_us is not None:
                table[self.get_conductance_columns(*key)] = receptor.adaptation_us
        return table

    def _build_projection_table(self) -> np.ndarray:
        rows = []
        for projection in self.projections:
            source, target = projection.source, projection.target
            row = vars(projection) | {
                "source_column": self.column_offsets[source],
                "source_slot": self.slots[source] - projection.lag_steps * len(self.slots),
                "source_size": self.sizes[source],
                "target_at": self.receptor_offsets[target, projection.receptor],
                "target_size": self.sizes[target],
                "address": self.weights[projection.name].data_ptr(),
                "gradient_at": self.gradient_offsets.get(projection.name, -1),
                "sparse": projection.pattern is not None,
            }
            if projection.pattern is not None:
                row["starts_address"] = projection.pattern.by_source.starts.ctypes.data
                row["targets_address"] = projection.pattern.by_source.partners.ctypes.data
            rows.append(row)
        return build_records(
            rows,
            "source_column source_slot source_size target_at target_size lag_steps rank_one "
            "address gradient_at sparse starts_address targets_address",
        )
