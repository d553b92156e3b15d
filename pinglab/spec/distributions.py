"""Weight initialisers, and the distributions of per-cell parameters."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
import numpy.typing as npt
from pydantic import Field, model_validator

from pinglab.arguments.frozen import Finite, Frozen, NonNegative, convert_field
from pinglab.errors import InputError, require_choice
from pinglab.models.units import UNITS, infer_unit_suffix
from pinglab.spec.packed_array import Reals

_VALUE_FIELDS = ("value", "values", "low", "high", "mean", "sd")


class ValueSource(Frozen):
    """Values whose unit is that of the field that they are assigned to.

    Quantities are converted on construction to pinglab's unit of their dimension. `unit` stores
    its suffix until `resolve_unit` compares it with the field's, so in a spec it is always None.
    """

    unit: Literal["ms", "hz", "mv", "na", "us", "nf"] | None = Field(
        default=None, repr=False, exclude_if=lambda unit: unit is None
    )

    def resolve_unit(self, expected: str | None, hint: str) -> Self:
        """A copy without `unit`, which must be None or the `expected` suffix."""
        if self.unit is None:
            return self
        if self.unit != expected:
            raise InputError(
                f"{self!r} has the unit {UNITS[self.unit].symbol}, but must be "
                f"{f'in {UNITS[expected].symbol}' if expected else 'dimensionless'}; {hint}"
            )
        return self.replace(unit=None)

    @classmethod
    def _convert_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        values = {name: fields[name] for name in _VALUE_FIELDS if name in fields}
        if (inferred := infer_unit_suffix(values)) is None:
            return super()._convert_fields(fields)
        unit = fields.get("unit") or inferred
        require_choice("unit", unit, UNITS)
        converted = {name: convert_field(value, name, unit) for name, value in values.items()}
        return super()._convert_fields({**fields, **converted, "unit": unit})


class Constant(ValueSource):
    """Set every weight to `value`: in µS onto conductance cells, dimensionless onto outputs."""

    kind: Literal["constant"] = "constant"
    value: NonNegative

    def draw(self, shape: tuple[int, ...], fan_in: float, rng: np.random.Generator) -> np.ndarray:
        return np.full(shape, self.value)


class Given(ValueSource):
    """Explicit weights: in µS onto conductance cells, dimensionless onto outputs.

    `values` is [synapse], in the order of the projection's pattern. For an all-to-all projection
    it is [source, target], or that matrix flattened row by row.
    """

    kind: Literal["given"] = "given"
    values: Reals

    if TYPE_CHECKING:

        def __init__(self, *, values: npt.ArrayLike) -> None: ...

    def draw(self, shape: tuple[int, ...], fan_in: float, rng: np.random.Generator) -> np.ndarray:
        return self.values.array.reshape(shape).copy()


class Uniform(ValueSource):
    """A uniform distribution from `low` to `high`, in the unit of the field that it is for."""

    kind: Literal["uniform"] = "uniform"
    low: Finite = 0.0
    high: Finite

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.low > self.high:
            raise InputError(f"low = {self.low} is above high = {self.high}; swap them")
        return self

    def draw(self, shape: tuple[int, ...], fan_in: float, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform(self.low, self.high, shape)

    def quantiles(self, probabilities: np.ndarray) -> np.ndarray:
        return self.low + (self.high - self.low) * probabilities


class Normal(ValueSource):
    """A normal distribution. Weights that are drawn from it are clamped at 0.

    Attributes
    ----------
    mean, sd
        In the unit of the field that the distribution is for.
    zero_fraction
        Weights only: the fraction that starts at 0. Those weights stay trainable.
    divide_by_fan_in
        Weights only: divide by a cell's expected number of non-zero inputs, so that `mean` is
        their expected sum.
    """

    kind: Literal["normal"] = "normal"
    mean: Finite
    sd: NonNegative
    zero_fraction: Annotated[NonNegative, Field(lt=1)] = 0.0
    divide_by_fan_in: bool = False

    def draw(self, shape: tuple[int, ...], fan_in: float, rng: np.random.Generator) -> np.ndarray:
        weights = rng.normal(self.mean, self.sd, shape)
        np.maximum(weights, 0, out=weights)
        if self.zero_fraction:
            weights *= rng.random(shape) >= self.zero_fraction
        if self.divide_by_fan_in:
            weights /= (1 - self.zero_fraction) * fan_in
        return weights

    def quantiles(self, probabilities: np.ndarray) -> np.ndarray:
        from scipy.special import ndtri

        return self.mean + self.sd * ndtri(np.minimum(probabilities, 1 - 2.0**-53))


Initialiser = Annotated[Constant | Given | Uniform | Normal, Field(discriminator="kind")]
Distribution = Annotated[Uniform | Normal, Field(discriminator="kind")]
