"""The interface between the `autograd.Function` and the CPU or GPU kernels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from pinglab.backends.torch.fused.layout import Layout, build_records
from pinglab.io.memory import require_memory
from pinglab.simulation.request import Request
from pinglab.simulation.spikes import Spikes
from pinglab.simulation.state import State

# The parts of an adjoint row: a cell's voltage, its spike, and an output's state before the reset.
ADJOINT_PARTS = 3
VOLTAGE, SPIKE, BEFORE_RESET = range(ADJOINT_PARTS)


@dataclass(frozen=True)
class Simulation:
    counts: Tensor  # [batch, column]
    output_sums: Tensor
    voltage: dict[str, Tensor]
    conductance: dict[tuple[str, str], Tensor]
    spikes: dict[str, Spikes]
    state: State[Tensor]
    saved_tensors: list[Tensor]  # checkpoints and spikes, for the backward pass


@dataclass(frozen=True)
class LossGradients:
    """Contiguous derivatives of the loss with respect to a `Simulation`'s arrays."""

    counts: Tensor
    output_sums: Tensor
    spikes: Mapping[str, Tensor]
    voltage: Mapping[str, Tensor]
    conductance: Mapping[tuple[str, str], Tensor]


class Kernels(Protocol):
    def simulate(self, layout: Layout, request: Request) -> Simulation: ...

    def compute_weight_gradients(
        self, layout: Layout, request: Request, saved_tensors: Sequence[Tensor], loss: LossGradients
    ) -> Tensor:
        """Compute the weight gradients, concatenated at `layout.gradient_offsets`."""


def get_chunk_steps(n_steps: int, minimum: int = 32) -> int:
    """Return the checkpoint interval, with which memory grows as the root of `n_steps`."""
    return max(minimum, math.isqrt(n_steps // 2))


def get_state_views(layout: Layout, rows: Any) -> State[Any]:
    """Return a `State` of views into the state `rows` [batch, row]."""
    hidden, outputs = layout.lowered.hidden, layout.lowered.outputs

    def get_views(populations: Any, offset: int) -> dict[str, Any]:
        names = (population.name for population in populations)
        return {name: rows[:, layout.get_columns(name, offset)] for name in names}

    conductance_us: dict[str, dict[str, Any]] = {cells.name: {} for cells in hidden}
    for name, receptor in layout.receptors:
        if name in conductance_us:
            conductance_us[name][receptor] = rows[:, layout.get_conductance_columns(name, receptor)]
    return State(
        voltage_mv=get_views(hidden, layout.voltage_offset),
        refractory_steps=get_views(hidden, layout.refractory_offset),
        conductance_us=conductance_us,
        output=get_views(outputs, layout.voltage_offset),
        recent_spikes={},
    )


def allocate_traces(layout: Layout, request: Request) -> tuple[dict, dict, np.ndarray]:
    """Allocate the recorded voltages and conductances, and build the probes that fill them."""

    def allocate_trace(name: str) -> Tensor:
        shape = request.n_steps, request.batch, layout.sizes[name]
        if layout.prototype.is_cpu:  # NumPy requests huge pages, which cause fewer page faults.
            return torch.from_numpy(np.empty(shape, layout.dtype))
        return layout.prototype.new_empty(shape)

    voltage = {name: allocate_trace(name) for name in request.voltage}
    keys = [key for key in layout.receptors if key[0] in request.conductance]
    conductance = {key: allocate_trace(key[0]) for key in keys}
    offsets = [
        layout.column_offsets[name]
        + (layout.refractory_offset if layout.is_output(name) else layout.voltage_offset)
        for name in voltage
    ] + [layout.receptor_offsets[key] for key in conductance]
    traces = [*voltage.values(), *conductance.values()]
    return voltage, conductance, _build_probe_table(list(zip(offsets, traces, strict=True)))


def get_adjoint_offset(layout: Layout, name: str, part: int | None = None) -> int:
    """Return a population's offset in `part` of an adjoint row; by default, in its voltage's."""
    if part is None:
        part = BEFORE_RESET if layout.is_output(name) else VOLTAGE
    return part * layout.n_cell_columns + layout.column_offsets[name]


def build_loss_probes(layout: Layout, loss: LossGradients) -> tuple[np.ndarray, np.ndarray]:
    """Build the probes that add `loss` to the cells' adjoints, and to the conductances'."""
    cells = [(get_adjoint_offset(layout, name, SPIKE), loss.spikes[name]) for name in loss.spikes]
    cells += [(get_adjoint_offset(layout, name), trace) for name, trace in loss.voltage.items()]
    receptors = [(layout.receptor_offsets[key], trace) for key, trace in loss.conductance.items()]
    return _build_probe_table(cells), _build_probe_table(receptors)


def get_scheduled_spikes(request: Request) -> dict[str, Spikes]:
    """Return the spikes that are known in advance: the inputs, and those of interventions."""
    return request.inputs | {name: sent.added for name, sent in request.transmissions.items()}


def require_spike_memory(n_spikes: int) -> None:
    require_memory(24 * n_spikes, "the recorded spikes", "record fewer presentations")


def build_deletion_table(layout: Layout, request: Request) -> np.ndarray:
    rows = [
        {
            "population": index,
            "key": deletion.key.view(np.int64),
            "first_presentation": transmission.presentations[0],
            "first_step": transmission.first_step,
            "probability": deletion.probability,
        }
        for index, cells in enumerate(layout.populations)
        if (transmission := request.transmissions.get(cells.name))
        for deletion in transmission.deletions
    ]
    return build_records(rows, "population key first_presentation first_step", "probability")


def _build_probe_table(traces: list[tuple[int, Tensor]]) -> np.ndarray:
    """Build probes, each of which links a row offset to a contiguous trace [time, batch, cell]."""
    rows = [
        {"at": offset, "size": t.shape[2], "step_stride": t[0].numel(), "address": t.data_ptr()}
        for offset, t in traces
    ]
    return build_records(rows, "at size step_stride address")
