"""Interventions on a trained network's projections."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from pinglab.arguments import check_arguments
from pinglab.arguments.frozen import Frozen, NonNegative, Seed
from pinglab.errors import InputError
from pinglab.spec import Projection, Spec, draw_weights
from pinglab.spec.populations import Name

_Network = tuple[Spec, dict[str, np.ndarray]]


class _ProjectionChange(Frozen):
    def __init__(self, projection: Any, **fields: Any) -> None:
        super().__init__(projection=projection, **fields)


class ScaleProjection(_ProjectionChange):
    """A change for `rewire`: multiply the weights of `projection` by `factor`."""

    projection: Name
    factor: NonNegative

    if TYPE_CHECKING:

        def __init__(self, projection: str, *, factor: float) -> None: ...

    def apply(self, spec: Spec, weights: dict[str, np.ndarray]) -> _Network:
        name = spec.projection(self.projection).name
        return spec, weights | {name: weights[name] * self.factor}


class InsertProjection(_ProjectionChange):
    """A change for `rewire`: add `projection`, with weights drawn from `seed`."""

    projection: Projection
    seed: Seed = 42

    if TYPE_CHECKING:

        def __init__(self, projection: Projection, *, seed: int = ...) -> None: ...

    def apply(self, spec: Spec, weights: dict[str, np.ndarray]) -> _Network:
        spec = spec.replace(projections=(*spec.projections, self.projection))
        return spec, draw_weights(spec, self.seed, weights)


@check_arguments
def rewire(
    spec: Spec, weights: Mapping[str, npt.ArrayLike], *changes: ScaleProjection | InsertProjection
) -> _Network:
    """Apply `changes` in order, and return a new spec and weights for `pinglab.compile`.

    `weights` has one array per projection of `spec`, as from `draw_weights`, and is not modified.

    Raises
    ------
    InputError
        If a projection's weights are missing or invalid, or a change does not fit the spec.
    """
    missing = [p.name for p in spec.projections if p.name not in weights]
    if missing:
        raise InputError(f"weights lacks {', '.join(missing)}; give all of the network's")
    network = spec, draw_weights(spec, given=weights)
    for change in changes:
        network = change.apply(*network)
    return network
