"""The arguments of a model's call, validated against its spec. Every backend runs a `Request`."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from pinglab.arguments import check_arguments
from pinglab.arguments.frozen import Frozen
from pinglab.errors import InputError, require_choice
from pinglab.interventions import Replay
from pinglab.interventions.transmission import Intervention, Transmission, build_transmissions
from pinglab.io.memory import require_memory
from pinglab.simulation.model import ModelInput
from pinglab.simulation.spikes import Spikes, require_no_gradient
from pinglab.simulation.state import InsertionCursors, State
from pinglab.spec import Spec


@dataclass(frozen=True)
class Request:
    inputs: dict[str, Spikes]  # by input population
    n_steps: int
    batch: int
    state: State[Any]
    # The hidden populations under an intervention. Those on inputs are in `inputs` already.
    transmissions: dict[str, Transmission]
    altered_inputs: tuple[str, ...]  # the input populations under an intervention
    final_cursors: InsertionCursors
    # By field, the tensors in the arguments that require a gradient, which no engine computes.
    gradient_sources: dict[str, Any]
    # The populations whose spikes, voltages and conductances are to be recorded.
    spikes: tuple[str, ...]
    voltage: tuple[str, ...]
    conductance: tuple[str, ...]

    def advance_clock[Array](self, state: State[Array]) -> State[Array]:
        """The final `state`, as an engine returned it, with the clock at the end of this call."""
        elapsed_steps = self.state.elapsed_steps + self.n_steps
        return replace(state, elapsed_steps=elapsed_steps, insertion_cursors=self.final_cursors)


@check_arguments
def make_request(
    spec: Spec,
    x: ModelInput,
    record: str | Iterable[str],
    state: Any,
    itemsize: int,
    interventions: Intervention | Iterable[Any] = (),
    first_presentation: int = 0,
) -> Request:
    """Check a call's arguments. `itemsize` is the size of one recorded value in bytes."""
    inputs, n_steps, batch = _split_inputs(spec, x)
    if n_steps == 0 or batch == 0:
        raise InputError(f"x has {n_steps} steps and {batch} presentations; give at least one")
    initial = State.initial(spec, batch)
    if state is not None:
        if not isinstance(state, State):
            raise InputError(f"state is a {type(state).__name__}; pass an earlier result's .state")
        state = state.validate()
        state.require_shapes_of(initial)
        initial = state
    recorded = _parse_record(spec, [record] if isinstance(record, str) else record)
    n_traces = sum(spec.population(name).size for name in recorded["voltage"]) + sum(
        spec.population(name).size * len(spec.receptors_on(name))
        for name in recorded["conductance"]
    )
    require_memory(
        n_steps * batch * n_traces * itemsize,
        "the recorded traces",
        "record fewer presentations, or one population, as in record='voltage:e'",
    )
    if not 0 <= first_presentation < 2**62:
        raise InputError(
            f"first_presentation = {first_presentation!r}: must be 0 or more, and under 2⁶²"
        )
    intervention_list: list[Any] = (
        [interventions] if isinstance(interventions, Frozen) else list(interventions)
    )
    presentations = int(first_presentation) + np.arange(batch)
    transmissions = build_transmissions(
        spec, intervention_list, inputs, n_steps, presentations, initial
    )
    cursors = dict(item for t in transmissions.values() for item in t.final_cursors.items())
    altered_inputs = tuple(name for name in inputs if name in transmissions)
    inputs |= {name: transmissions.pop(name).added for name in altered_inputs}
    sources = _find_gradient_sources(x, intervention_list, state)
    return Request(
        inputs, n_steps, batch, initial, transmissions, altered_inputs, cursors, sources, **recorded
    )


def find_spike_gradients(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """By field, the gradient carrier of each of `arguments` that is `Spikes` and has one."""
    return {
        field: carrier
        for field, value in arguments.items()
        if isinstance(value, Spikes) and (carrier := value.get_gradient_carrier()) is not None
    }


def _find_gradient_sources(
    x: Any, interventions: Iterable[Intervention], state: State[Any] | None
) -> dict[str, Any]:
    spikes = {f"x[{name!r}]": x[name] for name in x} if isinstance(x, Mapping) else {"x": x}
    for index, intervention in enumerate(interventions):
        if isinstance(intervention, Replay):
            spikes[f"interventions[{index}].spikes"] = intervention.spikes
    return find_spike_gradients(spikes) | {
        f"state.{path}": array
        for path, array in (state.arrays() if state else {}).items()
        if getattr(array, "requires_grad", False)
    }


def _split_inputs(spec: Spec, x: Any) -> tuple[dict[str, Spikes], int, int]:
    if isinstance(x, Mapping):
        sizes = {population.name: population.size for population in spec.inputs}
        if not x or set(x) != set(sizes):
            raise InputError(f"x has the keys {list(x)}, but the spec's inputs are {list(sizes)}")
        inputs = {key: to_input_spikes(spec, x[key], f"x[{key!r}]", sizes[key]) for key in sizes}
        shapes = {spikes.shape[:2] for spikes in inputs.values()}
        if len(shapes) > 1:
            raise InputError(
                f"x's inputs differ in [time, batch]: {sorted(shapes)}; make them equal"
            )
        return inputs, *shapes.pop()
    spikes = to_input_spikes(spec, x, "x", spec.n_channels)
    stops = accumulate(population.size for population in spec.inputs)
    inputs = {
        p.name: spikes if len(spec.inputs) == 1 else spikes.take_cells(stop - p.size, stop)
        for p, stop in zip(spec.inputs, stops, strict=True)
    }
    return inputs, spikes.n_steps, spikes.batch


def to_input_spikes(spec: Spec, x: Any, field: str, n_channels: int) -> Spikes:
    require_no_gradient(x, field)
    spikes = x.numpy() if isinstance(x, Spikes) else Spikes.from_dense(x, spec.dt_ms)
    if not math.isclose(spikes.dt_ms, spec.dt_ms, rel_tol=1e-9):
        raise InputError(
            f"{field} was made with dt_ms = {spikes.dt_ms}, but the spec has dt_ms = {spec.dt_ms}; "
            "encode it with the spec's"
        )
    if spikes.n_cells != n_channels:
        raise InputError(
            f"{field} has {spikes.n_cells} channels, but the spec takes {n_channels}; "
            "arrays are [time, batch, channel]"
        )
    return spikes


def _parse_record(spec: Spec, record: Iterable[str]) -> dict[str, tuple[str, ...]]:
    hidden = [population.name for population in spec.hidden]
    cells = hidden + [population.name for population in spec.outputs]
    available = {"spikes": cells, "voltage": cells, "conductance": hidden}
    requested: dict[str, set[str]] = {quantity: set() for quantity in available}
    for entry in record:
        quantity, _, name = str(entry).partition(":")
        require_choice("record", quantity, available)
        if name:
            require_choice(f"record {quantity}: population", name, available[quantity])
        requested[quantity].update([name] if name else available[quantity])
    return {
        quantity: tuple(name for name in names if name in requested[quantity])
        for quantity, names in available.items()
    }
