"""Initial weights, drawn or validated outside the backends so that all get the same values."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from pinglab.arguments import check_arguments
from pinglab.arguments.arrays import require_all, to_real_array
from pinglab.errors import InputError, require_choice
from pinglab.io.memory import require_memory
from pinglab.spec import Projection, Spec
from pinglab.spec.random_streams import make_generator

# A float64 draw, its mask and the backend's copy.
_BYTES_PER_WEIGHT = 20


@check_arguments
def draw_weights(
    spec: Spec, seed: int = 42, given: Mapping[str, npt.ArrayLike] | None = None
) -> dict[str, np.ndarray]:
    """Draw each projection's initial weights.

    Parameters
    ----------
    spec, seed
        A draw depends on `seed` and the projection's name, and not on other projections.
    given
        Weights by projection name, which are validated and copied instead of drawn.

    Returns
    -------
    dict
        By projection name, float64 [source, target] if all-to-all and otherwise [synapse]: in µS
        onto conductance cells, dimensionless onto outputs.

    Raises
    ------
    InputError
        If `given` has an unknown name, a wrong shape, or a negative or non-finite weight, or if
        the weights would not fit in memory.
    """
    given = {} if given is None else dict(given)
    for name in given:
        require_choice("weights: projection", name, (p.name for p in spec.projections))
    n_weights = sum(math.prod(spec.weight_shape(p)) for p in spec.projections)
    require_memory(n_weights * _BYTES_PER_WEIGHT, "the weights", "use smaller populations")
    weights = {}
    for projection in spec.projections:
        name, shape = projection.name, spec.weight_shape(projection)
        if name in given:
            weights[name] = _validate_weights(projection, shape, given[name])
        else:
            rng = make_generator(seed, f"weights/{name}")
            weights[name] = projection.init.draw(shape, spec.fan_in(projection), rng)
    return weights


def _validate_weights(projection: Projection, shape: tuple[int, ...], values: Any) -> np.ndarray:
    field = f"weights[{projection.name!r}]"
    unit = None if projection.receptor is None else "us"
    weights = to_real_array(values, field, unit).astype(np.float64, order="C")
    if weights.shape != shape:
        hint = "rows are presynaptic" if len(shape) == 2 else "give one weight for each synapse"
        raise InputError(
            f"{field} has shape {list(weights.shape)}, but {projection.source!r} → "
            f"{projection.target!r} needs {list(shape)}; {hint}"
        )
    require_all(np.isfinite(weights), weights, field, "weights must be finite")
    hint = "weights must be 0 or more; inhibit through a receptor"
    require_all(weights >= 0, weights, field, hint)
    return weights
