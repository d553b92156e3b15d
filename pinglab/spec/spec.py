"""A network as data: populations, receptors, and the projections between them."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, get_args
from weakref import WeakValueDictionary

import numpy as np
from pydantic import Field, model_validator

from pinglab.arguments import check_arguments
from pinglab.arguments.frozen import Frozen, Positive, Seed
from pinglab.errors import InputError, format_choices, require_choice
from pinglab.io.html_tables import format_html_tables
from pinglab.io.toml_format import read_toml, to_toml, write_toml
from pinglab.models.timesteps import to_delay_steps
from pinglab.spec import ConductanceLIF, Given, Input, OutputLIF, Population, Projection, Receptor
from pinglab.spec.connectivity import Pattern
from pinglab.spec.populations import BY_RECEPTOR, CellValues, resolve_cells
from pinglab.spec.random_streams import derive_stream_key

FORMAT_VERSION = 1
MAX_COMPONENTS = 1_000
LoopGradient = Literal["exact", "rank-one"]
LOOP_GRADIENTS = get_args(LoopGradient)
_TaggedPopulation = Annotated[Population, Field(discriminator="kind")]
# Variants of a spec, such as a sweep's points, share the patterns that they have in common.
_PATTERN_CACHE: WeakValueDictionary[tuple[Any, ...], Pattern] = WeakValueDictionary()


class Spec(Frozen):
    """An immutable description of a network, which `pinglab.compile` turns into a model.

    An invalid or inconsistent field raises `InputError`, as does an unknown name in any method.

    Attributes
    ----------
    dt_ms
        The timestep. It must divide every refractory period and delay.
    damping
        The divisor of the gradient through each change in voltage; 1 is no damping.
    surrogate_slope
        The slope k of a spike's surrogate derivative.
    structure_seed
        The seed of the sparse patterns and of drawn cell parameters, but not of the weights.
    receptors, populations, projections
        The components, with unique names within each field.
    """

    argument_hint: ClassVar[str] = "build one, or use Spec.load(path)"

    dt_ms: Positive = 0.1
    damping: Annotated[Positive, Field(ge=1)] = 1000.0
    surrogate_slope: Positive = 1.0
    structure_seed: Seed = 0
    receptors: Annotated[tuple[Receptor, ...], Field(max_length=MAX_COMPONENTS)] = ()
    populations: Annotated[tuple[_TaggedPopulation, ...], Field(max_length=MAX_COMPONENTS)]
    projections: Annotated[tuple[Projection, ...], Field(max_length=MAX_COMPONENTS)] = ()

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            dt_ms: float = ...,
            damping: float = ...,
            surrogate_slope: float = ...,
            structure_seed: int = ...,
            receptors: Iterable[Receptor] = ...,
            populations: Iterable[Population],
            projections: Iterable[Projection] = ...,
        ) -> None: ...

    @property
    def inputs(self) -> tuple[Input, ...]:
        """The input populations."""
        return tuple(p for p in self.populations if isinstance(p, Input))

    @property
    def hidden(self) -> tuple[ConductanceLIF, ...]:
        """The conductance populations."""
        return tuple(p for p in self.populations if isinstance(p, ConductanceLIF))

    @property
    def outputs(self) -> tuple[OutputLIF, ...]:
        """The output populations."""
        return tuple(p for p in self.populations if isinstance(p, OutputLIF))

    @property
    def n_channels(self) -> int:
        """The total size of the input populations."""
        return sum(population.size for population in self.inputs)

    @property
    def n_classes(self) -> int:
        """The total size of the output populations, which is the number of logits."""
        return sum(population.size for population in self.outputs)

    def population(self, name: str) -> Population:
        """The population called `name`."""
        return _find_by_name("population", name, self.populations)

    def receptor(self, name: str) -> Receptor:
        """The receptor called `name`."""
        return _find_by_name("receptor", name, self.receptors)

    def projection(self, name: str) -> Projection:
        """The projection called `name`."""
        return _find_by_name("projection", name, self.projections)

    def cells(self, population: str) -> CellValues:
        """A conductance population's parameters, with any distribution drawn."""
        require_choice("conductance population", population, self._cells)
        return self._cells[population]

    def receptors_on(self, population: str) -> tuple[Receptor, ...]:
        """The receptors whose conductance varies in a population's cells."""
        self.population(population)
        names = {p.receptor for p in self.projections if p.target == population}
        if cells := self._cells.get(population):
            names |= {*cells.adaptation_us, *cells.initial_us}
        return tuple(receptor for receptor in self.receptors if receptor.name in names)

    def pattern(self, projection: Projection | str) -> Pattern | None:
        """The synapses of a projection (or its name), or None if it is all-to-all."""
        name = self._get_projection(projection).name
        if name not in self._patterns:
            require_choice("projection", name, self._patterns)
        return self._patterns[name]

    def weight_shape(self, projection: Projection | str) -> tuple[int, ...]:
        """[source, target] for all-to-all, and [synapse] otherwise."""
        pattern = self.pattern(projection)
        return self._get_sizes(projection) if pattern is None else (len(pattern),)

    def fan_in(self, projection: Projection | str) -> float:
        """The mean number of synapses per target cell."""
        return math.prod(self.weight_shape(projection)) / self._get_sizes(projection)[1]

    def delay_steps(self, projection: Projection | str) -> int:
        """The projection's `delay_ms` in steps."""
        projection = self._get_projection(projection)
        field = f"projection {projection.name!r}: delay_ms"
        return to_delay_steps(projection.delay_ms, self.dt_ms, field)

    def with_population(self, name: str, /, **changes: Any) -> Self:
        """A validated copy with `changes` to the fields of the population `name`."""
        return self._replace_component("populations", self.population(name), changes)

    def with_receptor(self, name: str, /, **changes: Any) -> Self:
        """A validated copy with `changes` to the fields of the receptor `name`."""
        return self._replace_component("receptors", self.receptor(name), changes)

    def with_projection(self, name: str, /, **changes: Any) -> Self:
        """A validated copy with `changes` to the fields of the projection `name`."""
        return self._replace_component("projections", self.projection(name), changes)

    def digest(self) -> str:
        """The SHA-256 of the saved form, so saving and loading does not change it."""
        return hashlib.sha256(to_toml(self, FORMAT_VERSION).encode()).hexdigest()

    @check_arguments
    def save(self, path: str | Path) -> None:
        """Write a TOML file. Raises `InputError` if `path` exists and is not a spec file."""
        write_toml(path, self, FORMAT_VERSION)

    @classmethod
    @check_arguments
    def load(cls, path: str | Path) -> Self:
        """Read a TOML file. Raises `InputError` if it is unreadable or not a valid spec."""
        return read_toml(path, cls, FORMAT_VERSION)

    @cached_property
    def _cells(self) -> dict[str, CellValues]:
        reversals_mv = {receptor.name: receptor.reversal_mv for receptor in self.receptors}
        return {
            cells.name: resolve_cells(cells, self.dt_ms, self.structure_seed, reversals_mv)
            for cells in self.hidden
        }

    @cached_property
    def _patterns(self) -> dict[str, Pattern | None]:
        return {projection.name: self._make_pattern(projection) for projection in self.projections}

    def _replace_component(self, field: str, old: Frozen, changes: dict[str, Any]) -> Self:
        new = old.replace(**changes)
        return self.replace(**{field: [new if c is old else c for c in getattr(self, field)]})

    def _get_projection(self, projection: Projection | str) -> Projection:
        return projection if isinstance(projection, Projection) else self.projection(projection)

    def _get_sizes(self, projection: Projection | str) -> tuple[int, int]:
        projection = self._get_projection(projection)
        return self.population(projection.source).size, self.population(projection.target).size

    def _make_pattern(self, projection: Projection) -> Pattern | None:
        connectivity, shape = projection.connectivity, self._get_sizes(projection)
        if isinstance(connectivity, str):
            is_dense = connectivity == "all_to_all"
            return None if is_dense else Pattern(np.arange(shape[0]), np.arange(shape[0]), shape)
        key = np.uint64(derive_stream_key(self.structure_seed, f"synapses/{projection.name}"))
        arguments = shape, projection.source == projection.target, key
        if (cached := _PATTERN_CACHE.get(cache_key := (connectivity, arguments))) is not None:
            return cached
        try:
            return _PATTERN_CACHE.setdefault(cache_key, connectivity.pattern(*arguments))
        except InputError as error:
            raise InputError(f"projection {projection.name!r}: {error}") from None

    def __eq__(self, other: object) -> bool:
        # pydantic would compare the cached arrays too.
        return isinstance(other, Spec) and dict(self) == dict(other)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        sizes = [f"{population.name}[{population.size}]" for population in self.populations]
        return (
            f"<Spec of {shorten(', '.join(sizes), 80)}: {len(self.projections)} projections, "
            f"dt_ms = {self.dt_ms}>"
        )

    __str__ = __repr__

    def _repr_html_(self) -> str:
        constants = (f"{name} = {value}" for name, value in self if not isinstance(value, tuple))
        tables = {
            "Inputs": map(_build_row, self.inputs),
            "Conductance cells": map(_build_row, self.hidden),
            "Outputs": map(_build_row, self.outputs),
            "Receptors": map(_build_row, self.receptors),
            "Projections": [
                _build_row(p) | {"synapses": math.prod(self.weight_shape(p))}
                for p in self.projections
            ],
        }
        return format_html_tables(f"Spec: {', '.join(constants)}", tables)

    @model_validator(mode="after")
    def _check_graph(self) -> Self:
        for field in ("receptors", "populations", "projections"):
            for name, count in Counter(c.name for c in getattr(self, field)).items():
                if count > 1:
                    raise InputError(f"{count} {field} are named {name!r}; rename all but one")
        if not self.hidden and not self.outputs:
            raise InputError("populations has no cells; add a conductance_lif or an output_lif")
        for cells in self.hidden:
            self.cells(cells.name)
        for projection in self.projections:
            self._check_projection(projection)
        for projection in self.projections:
            shape = self.weight_shape(projection)
            if isinstance(projection.init, Given):
                _check_init_shape(f"projection {projection.name!r}", projection.init, shape)
        return self

    def _check_projection(self, projection: Projection) -> None:
        prefix = f"projection {projection.name!r}"
        source = _find_by_name(f"{prefix}: source", projection.source, self.populations)
        target = _find_by_name(f"{prefix}: target", projection.target, self.populations)
        receptors = [receptor.name for receptor in self.receptors]
        if isinstance(source, OutputLIF):
            raise InputError(
                f"{prefix}: source = {source.name!r} is an output, which only receives"
            )
        if isinstance(target, Input):
            raise InputError(f"{prefix}: target = {target.name!r} is an input, which only sends")
        if isinstance(target, OutputLIF):
            if projection.receptor is not None:
                raise InputError(
                    f"{prefix}: receptor = {projection.receptor!r}, but outputs have no receptors; "
                    "remove it"
                )
        elif projection.receptor is None:
            raise InputError(f"{prefix}: receptor is missing; {format_choices('', receptors)}")
        else:
            require_choice(f"{prefix}: receptor", projection.receptor, receptors)
        if projection.connectivity == "one_to_one" and source.size != target.size:
            raise InputError(
                f"{prefix}: connectivity = 'one_to_one' needs equal sizes, but {source.name!r} has "
                f"{source.size} and {target.name!r} has {target.size}"
            )
        self.delay_steps(projection)


def _check_init_shape(prefix: str, init: Given, shape: tuple[int, ...]) -> None:
    if len(init.values) != math.prod(shape):
        raise InputError(
            f"{prefix}: init has {len(init.values)} values; give one for each of its "
            f"{math.prod(shape)} synapses"
        )
    actual = init.values.original_shape
    if len(actual) > 1 and actual != shape:
        hint = "rows are presynaptic" if len(shape) == 2 else "give a flat list"
        raise InputError(f"{prefix}: init has shape {list(actual)}, not {list(shape)}; {hint}")


def _find_by_name[Component: (Population, Receptor, Projection)](
    field: str, name: str, components: Sequence[Component]
) -> Component:
    names = [component.name for component in components]
    require_choice(field, name, names)
    return components[names.index(name)]


def _build_row(component: Frozen) -> dict[str, str]:
    """A table row of the fields that have a value."""
    return {
        field: _format_value(dict(value) if field in BY_RECEPTOR else value)
        for field, value in component
        if field != "kind" and value not in (None, ())
    }


def _format_value(value: Any) -> str:
    """`value` without default fields, and with long lists abbreviated."""
    if isinstance(value, Frozen):
        defaults = {name: field.default for name, field in type(value).model_fields.items()}
        fields = {name: actual for name, actual in value if actual != defaults[name]}
        return f"{type(value).__name__}({_format_value(fields)})"
    if isinstance(value, dict):
        return ", ".join(f"{name}={_format_value(entry)}" for name, entry in value.items())
    if isinstance(value, tuple):
        return np.array2string(np.array(value), precision=4, threshold=6, separator=", ")
    return f"{value:g}" if isinstance(value, float) else str(value)


def find_frozen_loop(spec: Spec) -> list[str]:
    """The names of the frozen all-to-all projections between conductance cells."""
    hidden = {cells.name for cells in spec.hidden}
    return [
        projection.name
        for projection in spec.projections
        if {projection.source, projection.target} <= hidden
        and projection.connectivity == "all_to_all"
        and not projection.trainable
    ]


def require_loop_gradient(spec: Spec, kind: str) -> None:
    require_choice("loop_gradient", kind, LOOP_GRADIENTS)
    if kind == "rank-one" and not find_frozen_loop(spec):
        raise InputError(
            "loop_gradient = 'rank-one' needs a frozen all-to-all projection between "
            "conductance cells, and this spec has none; use 'exact'"
        )
