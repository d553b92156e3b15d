"""The state variables of a network between two steps."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from textwrap import shorten
from typing import Any

import numpy as np

from pinglab.arguments import check_argument, check_arguments
from pinglab.arguments.arrays import to_real_array
from pinglab.errors import InputError
from pinglab.io.memory import require_memory
from pinglab.models.units import get_unit_suffix
from pinglab.spec import Spec

# By (key, probability, cell count, presentation, step): the index of an inserted train's next draw,
# and the slot of its last spike, which is negative since it counts from that step.
type InsertionCursors = Mapping[tuple[int, float, int, int, int], tuple[int, int]]
_ARRAY_FIELDS = ("voltage_mv", "refractory_steps", "conductance_us", "output", "recent_spikes")


@dataclass(frozen=True, repr=False)
class State[Array]:
    """The state of a network after some step, from which any backend can continue.

    The dicts are by population. No gradient flows into a state that is passed to a model.

    Attributes
    ----------
    voltage_mv
        [batch, cell].
    refractory_steps
        The remaining refractory steps [batch, cell]; at its maximum, the cell has just fired.
    conductance_us
        By receptor, [batch, cell], without `tonic_us`.
    output
        The outputs' state [batch, cell] after the reset.
    recent_spikes
        The delay history, bool [time, batch, cell].
    elapsed_steps, insertion_cursors
        The clock that keys the interventions' random draws, and the position of each `Insert`.
    """

    voltage_mv: dict[str, Array]
    refractory_steps: dict[str, Array]
    conductance_us: dict[str, dict[str, Array]]
    output: dict[str, Array]
    recent_spikes: dict[str, Array]
    elapsed_steps: int = 0
    insertion_cursors: InsertionCursors = field(default_factory=dict)

    @staticmethod
    @check_arguments
    def initial(spec: Spec, batch: int) -> "State[np.ndarray]":
        """The state of `spec` at step 0 for `batch` presentations, as read-only arrays."""
        if batch < 0:
            raise InputError(f"batch = {batch}: must be 0 or more")

        def broadcast_value(value: Any, size: int, dtype: type = np.float64) -> np.ndarray:
            return np.broadcast_to(np.asarray(value, dtype), (batch, size))

        history_shapes: dict[str, tuple[int, int, int]] = {}
        for projection in spec.projections:
            source = spec.population(projection.source)
            shape = spec.delay_steps(projection) + 1, batch, source.size
            history_shapes[source.name] = max(shape, history_shapes.get(source.name, shape))
        history_bytes = 2 * sum(map(math.prod, history_shapes.values()))
        require_memory(
            history_bytes, "the delay history", "use a smaller batch or a shorter delay_ms"
        )
        return State(
            voltage_mv={
                p.name: broadcast_value(spec.cells(p.name).initial_mv, p.size) for p in spec.hidden
            },
            refractory_steps={p.name: broadcast_value(0, p.size, np.int32) for p in spec.hidden},
            conductance_us={
                p.name: {
                    r.name: broadcast_value(spec.cells(p.name).initial_us.get(r.name, 0), p.size)
                    for r in spec.receptors_on(p.name)
                }
                for p in spec.hidden
            },
            output={p.name: broadcast_value(0, p.size) for p in spec.outputs},
            recent_spikes=map_arrays(partial(np.broadcast_to, False), history_shapes),
        )

    def reset_outputs(self) -> "State[Array]":
        """A copy with `output` set to zero, as at a boundary in a stream."""
        return replace(self, output=map_arrays(lambda values: values * 0, self.output))

    @check_arguments
    def map(self, convert: Callable[[Any], Any]) -> "State[Any]":
        """The state with `convert` applied to each array."""
        return replace(self, **map_arrays(convert, self._get_array_fields()))

    def arrays(self) -> dict[str, Any]:
        """Every array, by a dotted path such as `conductance_us.e.ampa`."""
        return dict(_iterate_leaves("", self._get_array_fields()))

    def _get_array_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _ARRAY_FIELDS}

    def validate(self) -> "State[Any]":
        """The state with its fields checked, and quantities converted to their fields' units."""
        elapsed_steps = int(check_argument(self.elapsed_steps, "state.elapsed_steps", int))
        if elapsed_steps < 0:
            raise InputError(f"state.elapsed_steps = {elapsed_steps}: must be 0 or more")
        arrays = {
            name: map_arrays(partial(_read_array, name), tree)
            for name, tree in self._get_array_fields().items()
        }
        return replace(self, **arrays, elapsed_steps=elapsed_steps)

    def require_shapes_of(self, reference: "State[Any]") -> None:
        """Raise `InputError` unless the arrays have the paths and shapes of `reference`'s."""
        actual, expected = (
            {path: list(array.shape) for path, array in state.arrays().items()}
            for state in (self, reference)
        )
        for path in actual | expected:
            if actual.get(path) != expected.get(path):
                raise InputError(
                    f"state.{path} has shape {actual.get(path)}, where this call needs "
                    f"{expected.get(path)}; pass the state of the same spec and batch size"
                )

    def __repr__(self) -> str:
        names = format_names([*self.voltage_mv, *self.output])
        return f"<State at step {self.elapsed_steps} of {names}>"


def map_arrays(convert: Callable[[Any], Any], tree: Any) -> Any:
    """Nested dicts with `convert` applied to each leaf."""
    if isinstance(tree, Mapping):
        return {key: map_arrays(convert, value) for key, value in tree.items()}
    return convert(tree)


def format_names(names: Iterable[str]) -> str:
    """A comma-separated list, truncated to fit in a repr."""
    return shorten(", ".join(names), 60)


def _read_array(name: str, values: Any) -> Any:
    if hasattr(values, "detach"):  # A tensor stays on its device.
        return values
    return to_real_array(values, f"state.{name}", get_unit_suffix(name))


def _iterate_leaves(prefix: str, tree: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _iterate_leaves(f"{prefix}{key}.", value)
        else:
            yield prefix + key, value
