"""The interface that the compiled models of all backends share."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

from pinglab.interventions.transmission import Intervention
from pinglab.io.html_tables import format_html_tables
from pinglab.simulation.result import Result
from pinglab.simulation.spikes import Spikes
from pinglab.simulation.state import State
from pinglab.spec import Spec

type ModelInput = Spikes | npt.ArrayLike | Mapping[str, Spikes | npt.ArrayLike]


class CompiledModel[Array](Protocol):
    """A spec with its weights on one backend, as `pinglab.compile` returns it.

    `Array` is the array type of its results: `torch.Tensor`, or `numpy.ndarray` on Brian2.
    """

    @property
    def spec(self) -> Spec:
        """The spec that the model was compiled from."""

    @property
    def engine(self) -> str:
        """The engine that a call runs: "fused", "eager" or "brian2"."""

    def __call__(
        self,
        x: ModelInput,
        record: str | Iterable[str] = (),
        state: State[Any] | None = None,
        *,
        interventions: Intervention | Iterable[Intervention] = (),
        first_presentation: int = 0,
    ) -> Result[Array]:
        """Simulate the network. `TorchModel.forward` documents the parameters."""


def format_model_html(model: CompiledModel[Any], weights: Mapping[str, np.ndarray]) -> str:
    """Format the model's repr and a table of its `weights` for a notebook."""
    rows = [
        {
            "projection": projection.name,
            "source": projection.source,
            "target": projection.target,
            "shape": " × ".join(map(str, values.shape)),
            **({"mean": float(values.mean()), "max": float(values.max())} if values.size else {}),
        }
        for projection in model.spec.projections
        for values in [weights[projection.name]]
    ]
    return format_html_tables(repr(model).strip("<>"), {"Weights": rows})
