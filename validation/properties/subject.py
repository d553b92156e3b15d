"""The subject of a property (a network, a call and a backend), and what the checks share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import numpy.typing as npt
import torch

from pinglab.arguments import check_arguments
from pinglab.arguments.arrays import to_numpy
from pinglab.backends import compile
from pinglab.backends.comparison import RECORD, Tolerances, get_tolerances
from pinglab.errors import PinglabError
from pinglab.interventions import Replay
from pinglab.interventions.transmission import Intervention
from pinglab.simulation.model import ModelInput
from pinglab.simulation.request import Request, make_request
from pinglab.simulation.result import Result
from pinglab.simulation.spikes import Spikes
from pinglab.simulation.state import State, map_arrays
from pinglab.simulation.stimuli import silence
from pinglab.spec import ConductanceLIF, Spec, draw_weights
from pinglab.validation.probe import make_probe
from pinglab.validation.report import Check


class Inapplicable(PinglabError):
    """A check's preconditions do not hold, so it has neither passed nor failed."""


def require_precondition(condition: object, message: str) -> None:
    if not condition:
        raise Inapplicable(message)


@check_arguments
@dataclass(frozen=True, eq=False)
class Subject:
    """The arguments of `pinglab.compile` and of one call to the model.

    Attributes
    ----------
    spec, weights, backend, engine, dtype, device
        As for `pinglab.compile`, except that `dtype` defaults to float64.
    x, state, interventions
        As for a model call. `x` defaults to Poisson input at the rate that `make_probe` finds.
    seed
        The seed of the weights that `weights` omits, and of the checks' random draws.

    Raises
    ------
    InputError
        If `dtype` is not float32 or float64, or an array `x` does not fit `spec`.
    """

    argument_hint: ClassVar[str] = "use Subject(spec)"

    spec: Spec
    x: ModelInput = None  # type: ignore[assignment]  # __post_init__ replaces None.
    weights: Mapping[str, npt.ArrayLike] | None = None
    state: State[Any] | None = None
    interventions: Intervention | Sequence[Intervention] = ()
    seed: int = 42
    backend: str = "torch"
    engine: str = "auto"
    dtype: torch.dtype | str = "float64"
    device: torch.device | str | int = "cpu"

    def __post_init__(self) -> None:
        get_tolerances(self.dtype)
        if self.x is None:
            probe = make_probe(self.spec, self.weights, self.seed, adjust_weights=False)
            object.__setattr__(self, "x", probe.x)
        elif not isinstance(self.x, Spikes):
            make_request(self.spec, self.x, (), None, 0)  # Raises for an invalid `x`.

    @property
    def tolerances(self) -> Tolerances:
        """The tolerances of `dtype`."""
        return get_tolerances(self.dtype)

    @cached_property
    def all_weights(self) -> dict[str, np.ndarray]:
        """Every projection's weights."""
        return draw_weights(self.spec, self.seed, self.weights)

    @cached_property
    def request(self) -> Request:
        """The call, with its inputs after interventions and its starting state as NumPy arrays."""
        request = make_request(self.spec, self.x, (), self.state, 0, self.interventions)
        return replace(request, state=request.state.map(to_numpy))

    @cached_property
    def result(self) -> Result[np.ndarray]:
        """The result, with everything recorded."""
        spec, weights = self.spec, self.all_weights
        model = compile(
            spec, self.backend, self.engine, self.seed, weights, self.dtype, self.device
        )
        with torch.no_grad():
            return model(self.x, RECORD, self.state, interventions=self.interventions).numpy()

    @property
    def sent_spikes(self) -> dict[str, Spikes]:
        """The spikes sent by each input, and by each population under an intervention."""
        altered = {name: self.result.spikes[name] for name in self.request.transmissions}
        return self.request.inputs | altered

    def replace_spikes(self, sent: Mapping[str, Spikes], n_steps: int, **changes: Any) -> Self:
        """A copy whose `sent_spikes` are `sent`, as inputs and replays.

        Unlike an intervention's draws, which are keyed by step, presentation and cell, a replay
        can be split and permuted.
        """
        spec = changes.get("spec", self.spec)
        inputs = {source.name: sent[source.name] for source in spec.inputs}
        replays = [
            Replay(population=name, spikes=spikes)
            for name, spikes in sent.items()
            if name not in inputs
        ]
        x = inputs or silence(n_steps * spec.dt_ms, spec.dt_ms, 0, self.request.batch)
        return replace(self, x=x, interventions=replays, **changes)

    def replace_network(self, spec: Spec, x: Spikes) -> Self:
        """Another network on this backend, from its initial state and with no interventions."""
        return replace(self, spec=spec, x=x, weights=None, state=None, interventions=())

    def make_feed_forward(self) -> Self:
        """A copy whose conductance cells receive only input spikes, from the initial state."""
        spec, inputs = self.spec, self.request.inputs
        require_precondition(spec.hidden, "the spec has no conductance cells")
        projections = [p for p in spec.projections if p.source in inputs and p.receptor]
        return self.replace_spikes(
            inputs,
            self.request.n_steps,
            spec=spec.replace(populations=spec.inputs + spec.hidden, projections=projections),
            weights={p.name: self.all_weights[p.name] for p in projections},
            state=None,
        )


def make_unique_name(name: str, items: Iterable[Any]) -> str:
    used_names = {item.name for item in items}
    while name in used_names:
        name += "_"
    return name


def select_cells(
    spec: Spec, cells: ConductanceLIF, select: Callable[[np.ndarray], Any], **changes: Any
) -> ConductanceLIF:
    """A population whose varying parameters are `select` of those of `cells`."""
    values = vars(spec.cells(cells.name))
    values = values | {"refractory_ms": values["refractory_steps"] * spec.dt_ms}

    def select_values(value: Any) -> Any:
        return select(value).tolist() if np.ndim(value) else value

    varying = {field: map_arrays(select_values, values[field]) for field in cells.varying_fields}
    return cells.replace(**varying | changes)


class CheckBuilder:
    """Collects one property's largest errors, and its first failure."""

    def __init__(self, name: str, subject: Subject) -> None:
        self._name, self._dtype = name, subject.tolerances.dtype
        self._failure: str | None = None
        self.measured: dict[str, float] = {}
        self.notes: list[str] = []

    def fail(self, message: str) -> None:
        self._failure = self._failure or message

    def measure(self, key: str, value: float) -> None:
        self.measured[key] = float(np.maximum(value, self.measured.get(key, value)))

    def check_errors(self, key: str, errors: np.ndarray, tolerance: float, label: str) -> None:
        """Fail where `errors` [time, batch, cell] first exceed `tolerance`, or are NaN."""
        self.measure(key, errors.max(initial=0))
        exceeds = ~(errors <= tolerance)
        if exceeds.any():
            step, row, cell = np.unravel_index(np.argmax(exceeds), exceeds.shape)
            self.fail(
                f"{label} by {errors[step, row, cell]:.3g} (tolerance {tolerance:.1g}) "
                f"in cell {cell} at step {step} of presentation {row}"
            )

    def build(self) -> Check:
        return Check(self._name, self.measured, self._failure, None, tuple(self.notes), self._dtype)
