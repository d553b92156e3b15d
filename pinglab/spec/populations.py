"""Populations (inputs, conductance cells and outputs), and their resolved per-cell parameters."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import numpy as np
import numpy.typing as npt
from pydantic import (
    AfterValidator,
    Discriminator,
    Field,
    Tag,
    ValidationInfo,
    field_serializer,
    field_validator,
)

from pinglab.arguments.arrays import require_all
from pinglab.arguments.frozen import NOT_BOOL, Finite, Frozen, NonNegative, Positive
from pinglab.errors import InputError, require_choice
from pinglab.models.timesteps import to_delay_steps
from pinglab.models.units import get_unit_suffix
from pinglab.spec.distributions import Distribution, Normal, Uniform, ValueSource
from pinglab.spec.random_streams import derive_stream_key

VOLTAGE_FLOOR_MV = -200.0
MAX_POPULATION_SIZE = 10_000_000
# The fields of ConductanceLIF that map receptors to conductances.
BY_RECEPTOR = ("tonic_us", "adaptation_us", "initial_us")


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise ValueError("must be a letter followed by up to 63 letters, digits or underscores")
    return name


def _get_form_tag(value: Any) -> str:
    if isinstance(value, dict | Frozen):
        return "(table)"
    is_list = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return "(list)" if is_list else "(one)"


def _resolve_cell_unit(distribution: ValueSource, info: ValidationInfo) -> ValueSource:
    expected = get_unit_suffix(info.field_name or "")
    return distribution.resolve_unit(expected, "give plain numbers, or quantities of that unit")


Name = Annotated[str, AfterValidator(_check_name)]
Size = Annotated[int, Field(ge=1, le=MAX_POPULATION_SIZE), NOT_BOOL]
Millivolts = Annotated[float, Field(ge=VOLTAGE_FLOOR_MV, le=-VOLTAGE_FLOOR_MV), NOT_BOOL]
_Value = TypeVar("_Value")
# One value for a whole population, one for each cell, or a distribution to draw them from.
PerCell = Annotated[
    Annotated[_Value, Tag("(one)")]
    | Annotated[tuple[_Value, ...], Tag("(list)")]
    | Annotated[Distribution, AfterValidator(_resolve_cell_unit), Tag("(table)")],
    Discriminator(_get_form_tag),
]
ByReceptor = tuple[tuple[Name, PerCell[NonNegative]], ...]
type PerCellLike = npt.ArrayLike | Distribution
type ByReceptorLike = Mapping[str, PerCellLike] | ByReceptor


class Input(Frozen):
    """A population of `size` input channels, whose spikes are passed to the model's call."""

    name: Name
    kind: Literal["input"] = "input"
    size: Size


class ConductanceLIF(Frozen):
    """A population of `size` conductance-based leaky integrate-and-fire cells.

    Each parameter is a scalar, an array [cell], or a `Uniform` or `Normal` to draw from;
    `Spec.cells` returns the resolved values. An invalid value raises `InputError`.

    Attributes
    ----------
    capacitance_nf, leak_us, leak_reversal_mv
        The passive membrane. `_us` means microsiemens.
    threshold_mv, reset_mv
        A threshold of None or inf disables firing. The reset must be below the threshold.
    refractory_ms
        The minimum interspike interval, a multiple of the spec's `dt_ms`.
    current_na
        A constant injected current.
    initial_mv
        The voltage at step 0. The default is `leak_reversal_mv`.
    tonic_us, adaptation_us, initial_us
        By receptor name: a constant conductance, the increment after each of the cell's spikes,
        and the conductance at step 0.
    """

    name: Name
    kind: Literal["conductance_lif"] = "conductance_lif"
    size: Size
    capacitance_nf: PerCell[Positive] = 1.0
    leak_us: PerCell[Positive] = 0.05
    leak_reversal_mv: PerCell[Millivolts] = -65.0
    threshold_mv: PerCell[Annotated[float, NOT_BOOL]] = -50.0
    reset_mv: PerCell[Millivolts] = -65.0
    refractory_ms: PerCell[NonNegative] = 0.0
    current_na: PerCell[Finite] = 0.0
    initial_mv: PerCell[Millivolts] | None = None
    tonic_us: ByReceptor = ()
    adaptation_us: ByReceptor = ()
    initial_us: ByReceptor = ()

    if TYPE_CHECKING:
        # Validation converts arguments, so they have wider types than the fields.
        def __init__(
            self,
            *,
            name: str,
            size: int,
            capacitance_nf: PerCellLike = ...,
            leak_us: PerCellLike = ...,
            leak_reversal_mv: PerCellLike = ...,
            threshold_mv: PerCellLike | None = ...,
            reset_mv: PerCellLike = ...,
            refractory_ms: PerCellLike = ...,
            current_na: PerCellLike = ...,
            initial_mv: PerCellLike | None = ...,
            tonic_us: ByReceptorLike = ...,
            adaptation_us: ByReceptorLike = ...,
            initial_us: ByReceptorLike = ...,
        ) -> None: ...

    @property
    def has_threshold(self) -> bool:
        """Whether any of the cells can fire."""
        return isinstance(self.threshold_mv, Frozen) or bool(np.isfinite(self.threshold_mv).any())

    @property
    def varying_fields(self) -> list[str]:
        """The parameters that are per-cell lists or distributions."""
        return [
            field
            for field, value in self
            if any(
                isinstance(entry, tuple | Frozen)
                for entry in (dict(value).values() if field in BY_RECEPTOR else [value])
            )
        ]

    @field_validator("threshold_mv", mode="before")
    @classmethod
    def _convert_missing_threshold(cls, value: Any) -> Any:
        return math.inf if value is None else value

    @field_validator(*BY_RECEPTOR, mode="before")
    @classmethod
    def _freeze_mapping(cls, value: Any) -> Any:
        with suppress(TypeError, ValueError):
            if isinstance(value, Mapping | tuple):
                return tuple(dict(value).items())
        raise ValueError("must map receptors to conductances, such as {ampa = 0.02}")

    @field_serializer(*BY_RECEPTOR, mode="wrap")
    def _serialise_mapping(self, pairs: ByReceptor, serialise: Any) -> dict[str, Any]:
        return dict(serialise(pairs))

    def _build_key(self) -> tuple[Any, ...]:
        # TOML writes a table's scalars before its subtables, so saving can reorder receptors.
        return tuple(frozenset(value) if field in BY_RECEPTOR else value for field, value in self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ConductanceLIF) and self._build_key() == other._build_key()

    def __hash__(self) -> int:
        return hash(self._build_key())


class OutputLIF(Frozen):
    """A population of `size` dimensionless current-based units, each of which gives one logit.

    Attributes
    ----------
    tau_ms, threshold
        The state's decay time, and the level at which a unit spikes and subtracts `threshold`.
    readout
        The logit is the "mean" state before the reset, or the spike "count".
    """

    name: Name
    kind: Literal["output_lif"] = "output_lif"
    size: Size
    tau_ms: Positive = 2.0
    threshold: Positive = 1.0
    readout: Literal["mean", "count"] = "mean"


# A ConductanceLIF whose parameters are all scalars.
HomogeneousCells = Any
Population = Input | ConductanceLIF | OutputLIF
# A float that all cells share, or a read-only array [cell].
PerCellValues = Any

_POSITIVE = (lambda values: values > 0), "above 0"
_NON_NEGATIVE = (lambda values: values >= 0), "0 or more"
_VOLTAGE = (lambda values: abs(values) <= -VOLTAGE_FLOOR_MV), f"within ±{-VOLTAGE_FLOOR_MV:g} mV"
# The constraints on drawn values. pydantic has already validated explicit ones.
_CONSTRAINTS = {
    **dict.fromkeys(["capacitance_nf", "leak_us"], _POSITIVE),
    **dict.fromkeys(["leak_reversal_mv", "reset_mv", "initial_mv"], _VOLTAGE),
    **dict.fromkeys(["refractory_ms", *BY_RECEPTOR], _NON_NEGATIVE),
}


@dataclass(frozen=True)
class CellValues:
    """The parameters of a `ConductanceLIF`, each a float or a read-only array [cell].

    `refractory_steps` is the minimum interspike interval, so at least 1. The voltage is clamped
    for one step fewer.
    """

    capacitance_nf: PerCellValues
    leak_us: PerCellValues
    leak_reversal_mv: PerCellValues
    threshold_mv: PerCellValues
    reset_mv: PerCellValues
    refractory_steps: PerCellValues
    current_na: PerCellValues
    initial_mv: PerCellValues
    tonic_us: dict[str, PerCellValues]
    adaptation_us: dict[str, PerCellValues]
    initial_us: dict[str, PerCellValues]


def compute_resting_point(
    cells: CellValues, reversals_mv: Mapping[str, float]
) -> tuple[PerCellValues, PerCellValues]:
    """The total conductance (µS) and reversal potential (mV) of the leak and all tonic drive."""
    rest_us = cells.leak_us + sum(cells.tonic_us.values())
    tonic_na = cells.current_na + sum(
        tonic_us * (reversals_mv[receptor] - cells.leak_reversal_mv)
        for receptor, tonic_us in cells.tonic_us.items()
    )
    return rest_us, cells.leak_reversal_mv + tonic_na / rest_us


def resolve_cells(
    population: ConductanceLIF, dt_ms: float, seed: int, reversals_mv: Mapping[str, float]
) -> CellValues:
    """Draw and validate the parameters of `population`."""
    prefix = f"population {population.name!r}"

    def require_valid(valid: Any, field: str, values: PerCellValues, hint: str) -> None:
        values = np.broadcast_to(values, np.shape(valid))
        require_all(np.asarray(valid), values, f"{prefix}: {field}", hint)

    def resolve_parameter(field: str, parameter: Any) -> PerCellValues:
        if isinstance(parameter, float):
            return parameter
        size = population.size
        if isinstance(parameter, tuple):
            values = np.array(parameter)
            if len(values) != size:
                raise InputError(
                    f"{prefix}: {field} has {len(values)} values; give one, or size = {size}"
                )
        else:
            key = derive_stream_key(seed, f"cells/{population.name}/{field}")
            values = _draw_values(parameter, size, key, f"{prefix}: {field}")
            if constraint := _CONSTRAINTS.get(field.partition(".")[0]):
                is_valid, expected = constraint
                hint = f"must be {expected}; narrow its distribution"
                require_valid(is_valid(values), field, values, hint)
        values.flags.writeable = False
        return values

    fields: dict[str, Any] = {}
    for field, value in population:
        if field in BY_RECEPTOR:
            for receptor, _ in value:
                require_choice(f"{prefix}: {field} receptor", receptor, reversals_mv)
            fields[field] = {name: resolve_parameter(f"{field}.{name}", us) for name, us in value}
        elif field not in ("name", "kind", "size") and value is not None:
            fields[field] = resolve_parameter(field, value)
    fields.setdefault("initial_mv", fields["leak_reversal_mv"])

    refractory_ms = fields.pop("refractory_ms")
    if isinstance(population.refractory_ms, Uniform | Normal):
        refractory_ms = np.rint(refractory_ms / dt_ms) * dt_ms
    periods_ms, inverse = np.unique(refractory_ms, return_inverse=True)
    steps = [max(1, to_delay_steps(ms, dt_ms, f"{prefix}: refractory_ms")) for ms in periods_ms]
    fields["refractory_steps"] = steps[0] if len(steps) == 1 else np.array(steps)[inverse]
    cells = CellValues(**fields)
    # Compared in float32, where a refractory cell could otherwise be clamped at its threshold.
    above_reset = np.float32(cells.threshold_mv) > np.float32(cells.reset_mv)
    require_valid(above_reset, "threshold_mv", cells.threshold_mv, "must be above reset_mv")
    above_floor = compute_resting_point(cells, reversals_mv)[1] >= VOLTAGE_FLOOR_MV
    hint = f"gives a resting potential below {VOLTAGE_FLOOR_MV:g} mV; weaken it (the unit is nA)"
    require_valid(above_floor, "current_na", cells.current_na, hint)
    return cells


def _draw_values(source: Uniform | Normal, size: int, key: int, name: str) -> np.ndarray:
    from pinglab.spec.sampling import sample_uniforms

    if isinstance(source, Normal) and (source.zero_fraction or source.divide_by_fan_in):
        raise InputError(f"{name}: zero_fraction and divide_by_fan_in are for weights; remove them")
    # Unlike NumPy's streams, these draws cannot change between releases.
    zeros = np.zeros(size, np.int64)
    return source.quantiles(sample_uniforms(np.uint64(key), zeros, np.arange(size), zeros))
