"""Synaptic measurements, which need the spec as well as the result."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pinglab.arguments import check_arguments
from pinglab.arguments.arrays import to_numpy
from pinglab.errors import InputError, require_choice
from pinglab.interventions.transmission import Intervention
from pinglab.measure.events import iter_blocks
from pinglab.simulation.request import make_request
from pinglab.simulation.result import Result
from pinglab.simulation.spikes import Spikes
from pinglab.simulation.state import State
from pinglab.spec import Spec, draw_weights


@check_arguments
def field_potential_na(spec: Spec, result: Result[Any], population: str = "e") -> np.ndarray:
    """Return a field-potential proxy [time, batch] in nA: the cells' mean Σ |g·(reversal − V)|.

    Raises
    ------
    InputError
        If `result` is not from `spec`, or lacks the voltage or conductance of `population`.
    """
    _require_result_of(spec, result)
    require_choice("population", population, (cells.name for cells in spec.hidden))
    if population not in result.voltage or population not in result.conductance:
        raise InputError(
            f"result lacks the traces of {population!r}; call the model with "
            f"record=('voltage:{population}', 'conductance:{population}')"
        )
    v_mv = to_numpy(result.voltage[population])
    total_na = np.zeros(v_mv.shape[:2])
    for receptor, trace in result.conductance[population].items():
        g_us, reversal_mv = to_numpy(trace), spec.receptor(receptor).reversal_mv
        for presentation in range(v_mv.shape[1]):
            current_na = g_us[:, presentation] * (reversal_mv - v_mv[:, presentation])
            total_na[:, presentation] += np.abs(current_na).mean(1, dtype=np.float64)
    return total_na


@check_arguments
def synaptic_operations(
    spec: Spec,
    x: Spikes | ArrayLike | Mapping[str, Spikes | ArrayLike],
    result: Result[Any],
    weights: Mapping[str, ArrayLike] | None = None,
    *,
    interventions: Intervention | Iterable[Intervention] = (),
    first_presentation: int = 0,
    state: State[Any] | None = None,
) -> dict[str, np.ndarray]:
    """Return, by projection, the spikes sent times the synapses that each reaches, as [batch].

    Parameters
    ----------
    x
        The input that produced `result`.
    weights
        A weight of 0 counts as no synapse. In an omitted projection every synapse counts.
    interventions, first_presentation, state
        Those of the call that produced `result`, if an intervention altered its input.

    Raises
    ------
    InputError
        If `spec`, `x` or `state` does not match `result`.
    """
    _require_result_of(spec, result)
    request = make_request(spec, x, (), state, 0, interventions, first_presentation)
    first_step = result.state.elapsed_steps - result.n_steps
    if request.altered_inputs and request.state.elapsed_steps != first_step:
        raise InputError(
            f"result starts at step {first_step}, and the interventions' draws depend on the step; "
            "pass the state that its call started from as state="
        )
    counts = {name: to_numpy(count).astype(np.int64) for name, count in result.counts.items()}
    actual = result.n_steps, len(result.logits)
    if (request.n_steps, request.batch) != actual:
        raise InputError(
            f"x has [time, batch] = {[request.n_steps, request.batch]}, but result has "
            f"{list(actual)}; pass the input that produced it"
        )
    for name, spikes in request.inputs.items():
        counts[name] = np.concatenate([block.counts() for (block,) in iter_blocks(spikes)])
    checked_weights = {} if weights is None else draw_weights(spec, given=weights)
    operations = {}
    for projection in spec.projections:
        shape, pattern = spec.weight_shape(projection), spec.pattern(projection)
        name = projection.name
        has_weights = weights is not None and name in weights
        mask = checked_weights[name] != 0 if has_weights else np.broadcast_to(True, shape)
        if pattern is None:
            fan_out = mask.sum(1)
        else:
            fan_out = np.bincount(pattern.sources[mask], minlength=pattern.shape[0])
        operations[name] = counts[projection.source] @ fan_out
    return operations


def _require_result_of(spec: Spec, result: Result[Any]) -> None:
    actual = {name: counts.shape[1] for name, counts in result.counts.items()}
    expected = {cells.name: cells.size for cells in spec.populations if cells not in spec.inputs}
    if actual != expected:
        raise InputError(f"result has the cells {actual}, but spec has {expected}; pass model.spec")
