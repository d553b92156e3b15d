"""A compiled model on Brian2 and snnTorch."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import brian2
import numpy as np
import numpy.typing as npt
import torch
from brian2 import mV, uS
from brian2.devices.device import RuntimeDevice

from pinglab.arguments import check_arguments
from pinglab.arguments.arrays import to_numpy
from pinglab.backends.brian2.circuit import Circuit, get_variable_name, needs_keep_mask
from pinglab.backends.snntorch import Readout
from pinglab.errors import InputError, require_choice
from pinglab.interventions.transmission import Intervention
from pinglab.io.memory import require_memory
from pinglab.simulation.model import ModelInput, format_model_html
from pinglab.simulation.request import Request, make_request
from pinglab.simulation.result import Result
from pinglab.simulation.spikes import Spikes
from pinglab.simulation.state import State, map_arrays
from pinglab.spec import Spec, draw_weights

TARGETS = {"numpy": brian2.NumpyCodeObject, "cython": brian2.CythonCodeObject}
# Presentations share a run, and so the overhead of a step, up to this many synapses and cells.
_MAX_ELEMENTS_PER_RUN = 4_000_000
_BYTES_PER_ELEMENT = 100
_FLOAT64_BYTES = 8
# Brian2 keeps its objects' names and its running state in globals.
_RUN_LOCK = threading.Lock()


@dataclass(frozen=True)
class _HiddenActivity:
    """Brian2's results for a range of presentations, by population."""

    spikes: dict[str, Spikes]
    # Keyed by the fields of Result and State. Every array has the batch as its second-to-last axis.
    arrays: dict[str, Any]


class Brian2Model:
    """A spec and its weights, simulated by Brian2 and snnTorch in float64 on the CPU.

    Parameters
    ----------
    spec, weights
        As for `pinglab.compile`. Omitted weights are drawn with the default seed.
    target
        Brian2's code generation target: "numpy", or "cython", which needs a C++ compiler.
    """

    engine = "brian2"

    @check_arguments
    def __init__(
        self, spec: Spec, weights: Mapping[str, npt.ArrayLike], target: str = "numpy"
    ) -> None:
        require_choice("target", target, TARGETS)
        self.spec = spec
        self.weights = draw_weights(spec, given=weights)
        self.target = target

    def build(
        self,
        x: ModelInput,
        record: str | Iterable[str] = (),
        state: State[Any] | None = None,
        *,
        interventions: Intervention | Iterable[Intervention] = (),
        first_presentation: int = 0,
    ) -> Circuit:
        """Build the Brian2 objects of a call without running them, also on `cpp_standalone`.

        The parameters and errors are those of `TorchModel.forward`.
        """
        request = make_request(
            self.spec, x, record, state, _FLOAT64_BYTES, interventions, first_presentation
        )
        return self._build_circuit(request)

    def __call__(
        self,
        x: ModelInput,
        record: str | Iterable[str] = (),
        state: State[Any] | None = None,
        *,
        interventions: Intervention | Iterable[Intervention] = (),
        first_presentation: int = 0,
    ) -> Result[np.ndarray]:
        """Simulate the network, as `TorchModel.forward` does, and return NumPy arrays.

        Raises `InputError` if Brian2's active device is a standalone one; use `build` there.
        """
        if not _is_runtime_device():
            raise InputError(
                "Brian2's active device is a standalone one; call brian2.set_device('runtime'), "
                "or use model.build(x) and run that"
            )
        request = make_request(
            self.spec, x, record, state, _FLOAT64_BYTES, interventions, first_presentation
        )
        request = replace(request, state=request.state.map(to_numpy))
        hidden = self._run_hidden(request)
        sent = {**request.inputs, **hidden.spikes}
        # The readout takes the steps and batch from its spikes, and a spec may have only outputs.
        no_spikes = Spikes(np.empty(0, int), request.n_steps, request.batch, 0, self.spec.dt_ms)
        with torch.no_grad():
            outputs = Readout(self.spec, self.weights)(sent or {"": no_spikes}, request.state)
        spikes = hidden.spikes | {
            name: Spikes.from_dense(dense, self.spec.dt_ms)
            for name, dense in outputs.spikes.items()
        }
        voltage = hidden.arrays["voltage"] | map_arrays(to_numpy, outputs.voltage)
        final_state = State(
            **hidden.arrays["state"],
            output=map_arrays(to_numpy, outputs.final),
            recent_spikes={
                name: _advance_history(history, sent[name])
                for name, history in request.state.recent_spikes.items()
            },
        )
        return Result(
            logits=to_numpy(outputs.logits),
            counts={name: fired.counts().astype(np.float64) for name, fired in spikes.items()},
            spikes={name: spikes[name] for name in request.spikes},
            voltage={name: voltage[name] for name in request.voltage},
            conductance=hidden.arrays["conductance"],
            state=request.advance_clock(final_state),
            engine=self.engine,
            n_steps=request.n_steps,
            dt_ms=self.spec.dt_ms,
        )

    def __repr__(self) -> str:
        weight_count = sum(values.size for values in self.weights.values())
        return f"<Brian2Model: {self.target} target, {weight_count:,} weights>"

    def _repr_html_(self) -> str:
        return format_model_html(self, self.weights)

    def _count_elements(self, request: Request) -> int:
        """Count one presentation's synapses and cells, plus its masks' equivalent in memory."""
        n_synapses = sum(np.count_nonzero(values) for values in self.weights.values())
        masked = filter(needs_keep_mask, request.transmissions.values())
        n_masked = sum(transmission.added.n_cells for transmission in masked)
        mask_elements = n_masked * request.n_steps * _FLOAT64_BYTES // _BYTES_PER_ELEMENT
        n_cells = sum(population.size for population in self.spec.populations)
        return int(n_synapses) + n_cells + mask_elements

    def _build_circuit(self, request: Request) -> Circuit:
        require_memory(
            request.batch * self._count_elements(request) * _BYTES_PER_ELEMENT,
            "Brian2's synapses",
            "use a smaller batch or smaller populations",
        )
        codeobj_class = TARGETS[self.target] if _is_runtime_device() else None
        return Circuit(self.spec, self.weights, request, codeobj_class)

    def _run_hidden(self, request: Request) -> _HiddenActivity:
        chunk_size = max(1, _MAX_ELEMENTS_PER_RUN // self._count_elements(request))
        activities = []
        for start in range(0, request.batch, chunk_size):
            chunk = _take_presentations(request, start, min(start + chunk_size, request.batch))
            with _RUN_LOCK:
                activities.append(_simulate(self._build_circuit(chunk), chunk))
        return _HiddenActivity(
            {
                name: Spikes.join_presentations([activity.spikes[name] for activity in activities])
                for name in activities[0].spikes
            },
            _join_arrays([activity.arrays for activity in activities]),
        )


def _is_runtime_device() -> bool:
    return isinstance(brian2.get_device(), RuntimeDevice)


def _simulate(circuit: Circuit, request: Request) -> _HiddenActivity:
    spec, groups = circuit.spec, circuit.groups

    def split_batch(values: Any) -> np.ndarray:
        return np.reshape(values, (request.batch, -1))

    def read_trace(monitor: Any, variable: str, unit: Any) -> np.ndarray:
        return (getattr(monitor, variable).T / unit).reshape(request.n_steps, request.batch, -1)

    def read_receptors(name: str, read: Any) -> dict[str, np.ndarray]:
        return {
            receptor.name: read(name, get_variable_name(receptor.name))
            for receptor in spec.receptors_on(name)
        }

    last_used_us = {}
    steps = iter(range(1, request.n_steps + 1))

    def save_last_conductances() -> None:
        # By the end of a step Brian2 has decayed them, and added the step's recurrent spikes.
        if next(steps) == request.n_steps:
            for cells in spec.hidden:
                last_used_us[cells.name] = read_receptors(
                    cells.name, lambda name, g: split_batch(getattr(groups[name], g)[:] / uS)
                )

    if spec.hidden:
        schedule = {"clock": circuit.clock, "when": "before_groups"}
        circuit.network.add(brian2.NetworkOperation(save_last_conductances, **schedule))
        circuit.run()
        if not last_used_us:  # On SIGINT, Brian2 returns early.
            raise KeyboardInterrupt

    voltage_mv, refractory_steps = {}, {}
    for cells in spec.hidden:
        group = groups[cells.name]
        voltage_mv[cells.name] = split_batch(group.v[:] / mV)
        elapsed = request.n_steps - 1 - split_batch(circuit.steps(group.lastspike[:]))
        steps_left = np.maximum(spec.cells(cells.name).refractory_steps - elapsed, 0)
        refractory_steps[cells.name] = steps_left.astype(np.int32)
    return _HiddenActivity(
        {cells.name: circuit.spikes(cells.name) for cells in spec.hidden},
        {
            "voltage": {
                name: read_trace(monitor, "v", mV)
                for name, monitor in circuit.voltage_monitors.items()
            },
            "conductance": {
                name: read_receptors(
                    name, lambda n, g: read_trace(circuit.conductance_monitors[n], g, uS)
                )
                for name in request.conductance
            },
            "state": {
                "voltage_mv": voltage_mv,
                "refractory_steps": refractory_steps,
                "conductance_us": last_used_us,
            },
        },
    )


def _take_presentations(request: Request, start: int, stop: int) -> Request:
    return replace(
        request,
        inputs={name: x.take_presentations(start, stop) for name, x in request.inputs.items()},
        batch=stop - start,
        state=request.state.map(lambda values: values[..., start:stop, :]),
        transmissions={
            name: replace(
                transmission,
                added=transmission.added.take_presentations(start, stop),
                presentations=transmission.presentations[start:stop],
            )
            for name, transmission in request.transmissions.items()
        },
    )


def _join_arrays(trees: Sequence[Any]) -> Any:
    if isinstance(trees[0], dict):
        return {key: _join_arrays([tree[key] for tree in trees]) for key in trees[0]}
    return np.concatenate(trees, axis=-2)


def _advance_history(history: np.ndarray, spikes: Spikes) -> np.ndarray:
    """Append `spikes` to `history` [time, batch, cell], and keep its original length."""
    latest = spikes.take_steps(max(0, spikes.n_steps - len(history)), spikes.n_steps)
    return np.concatenate([history, latest.dense()])[-len(history) :].astype(bool)
