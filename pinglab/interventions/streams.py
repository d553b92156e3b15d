"""Consecutive presentations without a gap."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pinglab.arguments import check_arguments
from pinglab.interventions.transmission import Intervention
from pinglab.simulation.model import ModelInput
from pinglab.simulation.result import Result


@check_arguments
def stream[Array](
    model: Callable[..., Result[Array]],
    parts: Iterable[ModelInput],
    record: str | Iterable[str] = (),
    interventions: Intervention | Iterable[Intervention] = (),
    reset_hidden: bool = False,
) -> list[Result[Array]]:
    """Run `model` on consecutive inputs, and return one result per input.

    Each row of the batch is one stream. Outputs and their counts are cleared at each boundary.

    Parameters
    ----------
    model, record, interventions
        A compiled model of any backend, and the arguments of each call to it.
    parts
        The inputs [time, batch, channel], which must have equal batch sizes.
    reset_hidden
        If false, conductance cells keep their state and interventions draw as in one continuous
        run. If true, each input starts from the initial state and counts as new presentations.
    """
    # The first call would exhaust an iterator.
    record = tuple(record) if isinstance(record, Iterator) else record
    interventions = tuple(interventions) if isinstance(interventions, Iterator) else interventions
    results: list[Result[Array]] = []
    presentation_count = 0
    for x in parts:
        state = results[-1].state.reset_outputs() if results and not reset_hidden else None
        result: Result[Any] = model(
            x, record, state, interventions=interventions, first_presentation=presentation_count
        )
        results.append(result)
        if reset_hidden:
            presentation_count += len(result.logits)
    return results
