"""Spike trains as events, so that memory is proportional to the spike count."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import numpy.typing as npt

from pinglab.arguments import check_arguments
from pinglab.arguments.arrays import require_all, to_real_array
from pinglab.errors import InputError
from pinglab.io.memory import require_memory
from pinglab.models.timesteps import require_timestep

TIME_AXIS, BATCH_AXIS, CELL_AXIS = range(3)


@check_arguments
@dataclass(frozen=True, eq=False)
class Spikes:
    """The spikes of one population over a batch of presentations.

    Invalid events, or a slice that is out of range, raise `InputError`.

    Attributes
    ----------
    indices
        Increasing flat indices into [batch, time, cell], read-only int64 [spike].
    n_steps, batch, n_cells
        The sizes of the time, batch and cell axes.
    dt_ms
        The length of a step.
    """

    indices: np.ndarray
    n_steps: int
    batch: int
    n_cells: int
    dt_ms: float

    def __post_init__(self) -> None:
        # Kernels use these indices without bounds checks, so store a private, read-only copy.
        indices = _to_index_array(self.indices, "indices")
        indices.flags.writeable = False
        object.__setattr__(self, "indices", indices)
        if not all(isinstance(n, int | np.integer) and n >= 0 for n in self.shape):
            raise InputError(f"n_steps, batch, n_cells = {self.shape}: must be integers, 0 or more")
        require_timestep(self.dt_ms)
        size = math.prod(map(int, self.shape))
        if size >= 2**63:
            raise InputError(f"n_steps × batch × n_cells = {size:.3g}: must be under 2⁶³")
        if indices.size and not (
            indices[0] >= 0 and indices[-1] < size and (indices[1:] > indices[:-1]).all()
        ):
            raise InputError(
                f"indices must increase from 0 to under {size}; see Spikes.from_events"
            )

    @staticmethod
    @check_arguments
    def from_dense(spikes: npt.ArrayLike, dt_ms: float) -> "Spikes":
        """Convert a 0/1 array [time, batch, cell]. A tensor's gradient, if any, is preserved."""
        dense = to_real_array(spikes, "spikes")
        if dense.ndim != 3:
            raise InputError(
                f"spikes has shape {list(dense.shape)}, not [time, batch, channel]; "
                "encode intensities with pinglab.poisson"
            )
        steps, presentations, cells = np.unravel_index(np.flatnonzero(dense != 0), dense.shape)
        if (dense[steps, presentations, cells] != 1).any():
            require_all((dense == 0) | (dense == 1), dense, "spikes", "must be 0 or 1")
        n_steps, batch, n_cells = dense.shape
        events = Spikes.from_events(steps, presentations, cells, (n_steps, batch, n_cells), dt_ms)
        if not getattr(spikes, "requires_grad", False):
            return events
        from pinglab.simulation.autograd import attach_gradient

        return attach_gradient(events, cast(Any, spikes))

    @staticmethod
    @check_arguments
    def from_events(
        steps: npt.ArrayLike,
        presentations: npt.ArrayLike,
        cells: npt.ArrayLike,
        shape: tuple[int, int, int],
        dt_ms: float,
    ) -> "Spikes":
        """Convert coordinates [spike], in any order, within `shape` [time, batch, cell]."""
        arguments = {"steps": steps, "presentations": presentations, "cells": cells}
        axes = {field: _to_index_array(values, field) for field, values in arguments.items()}
        if len({len(values) for values in axes.values()}) > 1:
            raise InputError("steps, presentations and cells must have the same length")
        for (field, values), size in zip(axes.items(), shape, strict=True):
            require_all((values >= 0) & (values < size), values, field, f"must be 0…{size - 1}")
        n_steps, batch, n_cells = shape
        indices = (axes["presentations"] * n_steps + axes["steps"]) * n_cells + axes["cells"]
        indices.sort()
        repeated = indices[1:][indices[1:] == indices[:-1]]
        if repeated.size:
            row, step, cell = np.unravel_index(repeated[0], (batch, n_steps, n_cells))
            raise InputError(
                f"cell {cell} spikes twice in step {step} of presentation {row}; "
                "use a smaller dt_ms, or drop the repeat"
            )
        return Spikes(indices, n_steps, batch, n_cells, dt_ms)

    @staticmethod
    @check_arguments
    def join_in_time(parts: Sequence["Spikes"]) -> "Spikes":
        """Concatenate along the time axis. The other axes and `dt_ms` must be equal."""
        first, starts = _validate_chunks(parts, TIME_AXIS)
        joined = Spikes.from_events(
            np.concatenate([chunk.steps + starts[index] for index, chunk in enumerate(parts)]),
            np.concatenate([chunk.presentations for chunk in parts]),
            np.concatenate([chunk.cells for chunk in parts]),
            (starts[-1], first.batch, first.n_cells),
            first.dt_ms,
        )
        return _join_gradients(joined, parts, TIME_AXIS)

    @staticmethod
    @check_arguments
    def join_presentations(parts: Sequence["Spikes"]) -> "Spikes":
        """Concatenate along the batch axis. The other axes and `dt_ms` must be equal."""
        first, starts = _validate_chunks(parts, BATCH_AXIS)
        stride = first.n_steps * first.n_cells
        indices = [chunk.indices + starts[index] * stride for index, chunk in enumerate(parts)]
        shape = first.n_steps, starts[-1], first.n_cells
        joined = Spikes(np.concatenate(indices), *shape, first.dt_ms)
        return _join_gradients(joined, parts, BATCH_AXIS)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The sizes [time, batch, cell]."""
        return self.n_steps, self.batch, self.n_cells

    @property
    def duration_ms(self) -> float:
        """The length of a presentation."""
        return self.n_steps * self.dt_ms

    @property
    def n_spikes(self) -> int:
        """The total spike count."""
        return len(self.indices)

    @property
    def presentations(self) -> np.ndarray:
        """The batch index of each spike."""
        return self.indices // (self.n_steps * self.n_cells)

    @property
    def steps(self) -> np.ndarray:
        """The step index of each spike."""
        return self.indices // self.n_cells - self.presentations * self.n_steps

    @property
    def cells(self) -> np.ndarray:
        """The cell index of each spike."""
        return self.indices - self.indices // self.n_cells * self.n_cells

    @property
    def times_ms(self) -> np.ndarray:
        """The start of each spike's step."""
        return self.steps * self.dt_ms

    def numpy(self) -> "Spikes":
        """The same events without any gradient, whose `dense()` is a NumPy array."""
        return self

    def get_gradient_carrier(self) -> Any:
        """The tensor through which a gradient reaches these spikes, or None."""
        return None

    def dense(self) -> Any:
        """A 0/1 array [time, batch, cell]: a tensor if the spikes carry a gradient."""
        require_memory(math.prod(self.shape), "dense spikes", "take fewer presentations first")
        dense = np.zeros(self.shape, np.uint8)
        dense[self.steps, self.presentations, self.cells] = 1
        return dense

    def counts(self) -> np.ndarray:
        """Spike counts [batch, cell], as NumPy integers. For a gradient, use `dense().sum(0)`."""
        flat = self.presentations * self.n_cells + self.cells
        counts = np.bincount(flat, minlength=self.batch * self.n_cells)
        return counts.reshape(self.batch, self.n_cells)

    @check_arguments
    def take_presentations(self, start: int, stop: int) -> "Spikes":
        """The slice `start:stop` of the batch axis."""
        require_range("presentations", start, stop, self.batch)
        stride = self.n_steps * self.n_cells
        first, last = np.searchsorted(self.indices, [start * stride, stop * stride])
        indices = self.indices[first:last] - start * stride
        return Spikes(indices, self.n_steps, stop - start, self.n_cells, self.dt_ms)

    @check_arguments
    def take_steps(self, start: int, stop: int) -> "Spikes":
        """The slice `start:stop` of the time axis."""
        require_range("steps", start, stop, self.n_steps)
        steps = self.steps
        selected = self.indices[(steps >= start) & (steps < stop)]
        dropped_steps = selected // (self.n_steps * self.n_cells) * (self.n_steps - stop + start)
        indices = selected - (dropped_steps + start) * self.n_cells
        return Spikes(indices, stop - start, self.batch, self.n_cells, self.dt_ms)

    @check_arguments
    def take_cells(self, start: int, stop: int) -> "Spikes":
        """The slice `start:stop` of the cell axis."""
        require_range("cells", start, stop, self.n_cells)
        cells = self.cells
        mask = (cells >= start) & (cells < stop)
        indices = self.indices[mask] // self.n_cells * (stop - start) + cells[mask] - start
        return Spikes(indices, self.n_steps, self.batch, stop - start, self.dt_ms)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Spikes)
            and (self.shape, self.dt_ms) == (other.shape, other.dt_ms)
            and np.array_equal(self.indices, other.indices)
        )

    def __repr__(self) -> str:
        return f"<{self.n_spikes} spikes in {list(self.shape)} at dt_ms = {self.dt_ms}>"


def require_no_gradient(values: Any, field: str) -> None:
    if getattr(values, "requires_grad", False):
        raise InputError(
            f"{field} requires a gradient, but none flows back into input spikes; detach it"
        )


def _join_gradients(joined: Spikes, chunks: Sequence[Spikes], axis: int) -> Spikes:
    if not any(hasattr(chunk, "carrier") for chunk in chunks):
        return joined
    from pinglab.simulation.autograd import join_carriers

    return join_carriers(joined, chunks, axis)


def _validate_chunks(chunks: Sequence[Spikes], axis: int) -> tuple[Spikes, list[int]]:
    """The first of `chunks`, and their offsets along `axis` followed by the total size."""
    if not chunks:
        raise InputError("parts is empty; give at least one to join")
    other_axis, name = (BATCH_AXIS, "batch") if axis == TIME_AXIS else (TIME_AXIS, "steps")
    if len({(chunk.shape[other_axis], chunk.n_cells, chunk.dt_ms) for chunk in chunks}) > 1:
        raise InputError(f"parts must share their {name}, cells and dt_ms to be joined")
    return next(iter(chunks)), np.cumsum([0, *(chunk.shape[axis] for chunk in chunks)]).tolist()


def _to_index_array(values: Any, field: str) -> np.ndarray:
    array = to_real_array(values, field)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InputError(
            f"{field} must be a flat array of integers, not {array.dtype}{array.shape}"
        )
    return array.astype(np.int64)


def require_range(axis: str, start: int, stop: int, size: int) -> None:
    if not 0 <= start <= stop <= size:
        raise InputError(f"{axis} {start} to {stop}: must be in order, and within 0 to {size}")
