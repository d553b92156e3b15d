"""Training hyperparameters. The defaults are the study's."""

from numbers import Real
from typing import TYPE_CHECKING, Annotated, Any

import numpy.typing as npt
from pydantic import Field, field_validator

from pinglab.arguments import check_arguments
from pinglab.arguments.frozen import NOT_BOOL, Frozen, NonNegative, Positive
from pinglab.errors import InputError, require_choice
from pinglab.models.timesteps import to_presentation_steps
from pinglab.spec import Spec
from pinglab.spec.populations import Name
from pinglab.spec.spec import LoopGradient, require_loop_gradient

MAX_EPOCHS = 10_000
MAX_DRAWS = 1_000
# The rates at which the study trained its classifiers for streams.
VARIABLE_RATES_HZ = (0.5, 0.75, 1.0, 1.5, 2.0, 3.0, 5.0, 7.5, 10.0, 15.0, 25.0)


class Recipe(Frozen):
    """AdamW on the mean cross-entropy, with a clipped gradient and weights clamped at 0.

    An invalid value raises `InputError`.

    Attributes
    ----------
    epochs, batch_size, learning_rate, max_gradient_norm
        The optimiser's settings.
    seed
        The seed of the initial weights, the data order and the input spikes.
    duration_ms
        The length of a presentation.
    input_rates_hz
        The rate of a full-intensity channel. With several, each presentation draws one uniformly.
    rate_ceiling_hz, rate_penalty, penalised_population
        With a ceiling, the loss gains `rate_penalty` × the mean of max(0, rate − ceiling)², where
        rate is one presentation's mean over `penalised_population`.
    validation_draws
        The number of spike encodings of each validation item.
    loop_gradient
        "rank-one" is a faster approximation for frozen loops. It is compared with the exact
        gradient before each epoch, and permanently replaced by it once they disagree.
    """

    epochs: Annotated[int, Field(ge=1, le=MAX_EPOCHS), NOT_BOOL] = 50
    seed: Annotated[int, Field(ge=0, lt=2**63), NOT_BOOL] = 42
    batch_size: Annotated[int, Field(ge=1, lt=2**31), NOT_BOOL] = 256
    learning_rate: Annotated[Positive, Field(le=1e6)] = 4e-4
    max_gradient_norm: Positive = 1.0
    duration_ms: Positive = 200.0
    input_rates_hz: Annotated[tuple[Positive, ...], Field(min_length=1)] = (25.0,)
    rate_ceiling_hz: NonNegative | None = None
    rate_penalty: NonNegative = 0.041
    penalised_population: Name = "e"
    validation_draws: Annotated[int, Field(ge=1, le=MAX_DRAWS), NOT_BOOL] = 3
    loop_gradient: LoopGradient = "exact"

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            epochs: int = ...,
            seed: int = ...,
            batch_size: int = ...,
            learning_rate: float = ...,
            max_gradient_norm: float = ...,
            duration_ms: float = ...,
            input_rates_hz: npt.ArrayLike = ...,
            rate_ceiling_hz: float | None = ...,
            rate_penalty: float = ...,
            penalised_population: str = ...,
            validation_draws: int = ...,
            loop_gradient: LoopGradient = ...,
        ) -> None: ...

    @field_validator("input_rates_hz", mode="before")
    @classmethod
    def _wrap_scalar_rate(cls, value: Any) -> Any:
        return (value,) if isinstance(value, Real) or getattr(value, "ndim", 1) == 0 else value

    @check_arguments
    def require_fits(self, spec: Spec) -> None:
        """Raise `InputError` if this recipe cannot train `spec`."""
        to_presentation_steps(self.duration_ms, spec.dt_ms)
        require_loop_gradient(spec, self.loop_gradient)
        if max(self.input_rates_hz) > 1000 / spec.dt_ms:
            raise InputError(
                f"input_rates_hz = {max(self.input_rates_hz):g}: must be at most "
                f"{1000 / spec.dt_ms:g}, which is one spike per step at dt_ms = {spec.dt_ms}"
            )
        in_loss = {population.name for population in spec.outputs}
        if self.rate_ceiling_hz is not None:
            cells = [population.name for population in spec.hidden + spec.outputs]
            require_choice("penalised_population", self.penalised_population, cells)
            in_loss.add(self.penalised_population)
        else:
            for field in ("rate_penalty", "penalised_population"):
                if getattr(self, field) != Recipe.model_fields[field].default:
                    raise InputError(
                        f"{field} = {getattr(self, field)!r} does nothing without a "
                        "rate_ceiling_hz; give one"
                    )
        while upstream := {p.source for p in spec.projections if p.target in in_loss} - in_loss:
            in_loss |= upstream
        if not any(p.trainable and p.target in in_loss for p in spec.projections):
            raise InputError(
                "no trainable projection leads to the outputs; set trainable = true on one"
            )
