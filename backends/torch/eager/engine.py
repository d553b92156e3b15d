"""The model as plain tensor code under autograd. This file defines the gradient."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pinglab.arguments.arrays import to_numpy
from pinglab.backends.torch.devices import upload
from pinglab.backends.torch.eager.operands import Synapses, convert_parameters, make_synapses
from pinglab.backends.torch.interface import Activity
from pinglab.backends.torch.lowering import (
    LoweredCells,
    LoweredOutputs,
    LoweredProjection,
    LoweredSpec,
)
from pinglab.backends.torch.precision import split_steps
from pinglab.interventions.transmission import Transmission
from pinglab.simulation.autograd import TensorSpikes, attach_gradient
from pinglab.simulation.request import Request
from pinglab.simulation.spikes import Spikes
from pinglab.simulation.state import State, map_arrays
from pinglab.spec.populations import VOLTAGE_FLOOR_MV

_BLOCK_STEPS = 50
# Autograd keeps about 80 bytes per cell-step. Above this many, it recomputes each block instead.
_RECOMPUTE_ABOVE_CELL_STEPS = 2e7


class Spike(torch.autograd.Function):
    """Fires where x ≥ 0, with the surrogate derivative ψ(x) = k / (1 + k·|x|)²."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, slope: float) -> Tensor:
        ctx.save_for_backward(x)
        ctx.slope = slope
        return (x >= 0).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        return gradient * ctx.slope / (1 + ctx.slope * x.abs()) ** 2, None


def damp(value: Tensor, damping: float) -> Tensor:
    """`value`, exactly, with its gradient divided by `damping`."""
    return value.detach() + (value - value.detach()) / damping


def step_conductance(g_us: Tensor, decay: float, arriving_us: Tensor) -> Tensor:
    return g_us * decay + arriving_us


def step_cells(
    lowered: LoweredSpec,
    cells: LoweredCells,
    v_mv: Tensor,
    refractory: Tensor,
    g_us: Mapping[str, Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    """One exponential-Euler step: the new voltage and refractory count, and the spikes."""
    total_us = torch.zeros_like(v_mv) + cells.rest_us
    current_na = cells.rest_us * (cells.rest_mv - v_mv)
    for conductance in cells.receptors:
        total_us = total_us + g_us[conductance.name]
        current_na = current_na + g_us[conductance.name] * (conductance.reversal_mv - v_mv)
    # current / total is V_inf − V.
    change_mv = current_na / total_us * -torch.expm1(-cells.dt_per_nf * total_us)
    v_mv = (v_mv + damp(change_mv, lowered.damping)).clamp(min=VOLTAGE_FLOOR_MV)

    refractory = (refractory - 1).clamp(min=0)
    free = refractory == 0
    spikes = Spike.apply(v_mv - cells.threshold_mv, lowered.surrogate_slope) * free
    fired = spikes > 0
    v_mv = torch.where(fired | ~free, cells.reset_mv, v_mv)
    return v_mv, torch.where(fired, cells.refractory_steps, refractory), spikes


def step_outputs(
    lowered: LoweredSpec, outputs: LoweredOutputs, u: Tensor, drive: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """One step: the state after and before the subtractive reset, and the spikes."""
    before_reset = outputs.decay * u + outputs.gain * drive
    spikes = Spike.apply(before_reset - outputs.threshold, lowered.surrogate_slope)
    return before_reset - outputs.threshold * spikes, before_reset, spikes


@dataclass(frozen=True)
class _Block:
    """The traces [time, batch, cell] of consecutive steps, and the state after them."""

    spikes: dict[str, Tensor]
    voltage: dict[str, Tensor]
    conductance: dict[tuple[str, str], Tensor]
    state: State[Tensor]
    just_fired: dict[str, Tensor]  # the cells' own spikes in the last step, which adapt them


def _apply_transmission(
    spikes: Tensor, transmission: Transmission, step: int, added: Tensor
) -> Tensor:
    """Return the spikes that a population under an intervention sends, given those it fires."""
    rows, cells = np.nonzero(to_numpy(spikes))
    keep_mask = transmission.compute_keep_mask(rows, cells, step)
    sent = added.clone()
    sent[rows[keep_mask], cells[keep_mask]] = 1
    return sent


def _upload_dense(spikes: Spikes, start: int, n_steps: int, prototype: Tensor) -> Tensor:
    dense = spikes.take_steps(start, start + n_steps).dense()
    return upload(dense, prototype.device).to(prototype.dtype)


def _run_block(
    lowered: LoweredSpec,
    synapses: Mapping[str, Synapses],
    request: Request,
    state: State[Tensor],
    just_fired: dict[str, Tensor],
    start: int,
) -> _Block:
    n_steps = min(_BLOCK_STEPS, request.n_steps - start)
    v_mv, refractory, u = dict(state.voltage_mv), dict(state.refractory_steps), dict(state.output)
    just_fired = dict(just_fired)
    g_us = {name: dict(by_receptor) for name, by_receptor in state.conductance_us.items()}
    # Each population's spikes, step by step, after the state's delay history.
    history = state.recent_spikes
    fired = defaultdict(list, {name: list(spikes) for name, spikes in history.items()})
    history_steps = {name: len(spikes) for name, spikes in history.items()}
    for name in request.inputs.keys() & history.keys():
        fired[name] += _upload_dense(request.inputs[name], start, n_steps, history[name])
    transmissions = request.transmissions
    added = {
        name: _upload_dense(transmission.added, start, n_steps, v_mv[name])
        for name, transmission in transmissions.items()
    }
    from_inputs: dict[str, tuple[Tensor, ...]] = {}

    def compute_input(projection: LoweredProjection, step: int) -> Tensor:
        first = history_steps[projection.source] - projection.lag_steps
        if projection.source not in request.inputs:
            return synapses[projection.name](fired[projection.source][first + step])
        if step == 0:  # Inputs are known in advance, so one product covers the block.
            block_input = torch.stack(fired[projection.source][first : first + n_steps])
            from_inputs[projection.name] = synapses[projection.name](block_input).unbind()
        return from_inputs[projection.name][step]

    def sum_inputs(projections: tuple[LoweredProjection, ...], step: int, target: Tensor) -> Tensor:
        inputs = (compute_input(projection, step) for projection in projections)
        return sum(inputs, torch.zeros_like(target))

    voltage, conductance = defaultdict(list), defaultdict(list)
    for step in range(n_steps):
        for cells in lowered.hidden:
            name, g = cells.name, g_us[cells.name]
            for receptor in cells.receptors:
                arriving_us = sum_inputs(receptor.projections, step, v_mv[name])
                if receptor.adaptation_us is not None:
                    arriving_us = arriving_us + receptor.adaptation_us * just_fired[name]
                g[receptor.name] = step_conductance(g[receptor.name], receptor.decay, arriving_us)
                if name in request.conductance:
                    conductance[name, receptor.name].append(g[receptor.name])
            v_mv[name], refractory[name], spikes = step_cells(
                lowered, cells, v_mv[name], refractory[name], g
            )
            just_fired[name] = spikes
            if name in transmissions:
                spikes = _apply_transmission(
                    spikes, transmissions[name], start + step, added[name][step]
                )
            fired[name].append(spikes)
            if name in request.voltage:
                voltage[name].append(v_mv[name])
        for outputs in lowered.outputs:
            name = outputs.name
            drive = sum_inputs(outputs.projections, step, u[name])
            u[name], before_reset, spikes = step_outputs(lowered, outputs, u[name], drive)
            fired[name].append(spikes)
            voltage[name].append(before_reset)

    recent = {name: torch.stack(fired[name][-length:]) for name, length in history_steps.items()}
    return _Block(
        spikes={name: torch.stack(fired[name][-n_steps:]) for name in (*v_mv, *u)},
        voltage={name: torch.stack(steps) for name, steps in voltage.items()},
        conductance={key: torch.stack(steps) for key, steps in conductance.items()},
        state=State(v_mv, refractory, g_us, u, recent),
        just_fired=just_fired,
    )


def run(
    lowered: LoweredSpec, weights: Mapping[str, Tensor], request: Request, prototype: Tensor
) -> Activity:
    """Simulate `request` in the dtype and on the device of `prototype`, block by block."""
    dtype, device = prototype.dtype, prototype.device
    # The dtype changes first, since MPS has no float64.
    state = request.state.map(lambda values: _to_tensor(values).to(dtype).to(device))
    segment_starts = {steps.start for steps in split_steps(request.n_steps, _BLOCK_STEPS)}
    sum_dtype = torch.float64 if len(segment_starts) > 1 and not prototype.is_mps else dtype
    # Autograd adds the segments' gradients in `sum_dtype`, since each segment casts these back.
    weights = {name: values.to(sum_dtype) for name, values in weights.items()}
    lowered = convert_parameters(lowered, prototype)
    just_fired = {
        cells.name: (state.refractory_steps[cells.name] >= cells.refractory_steps).to(dtype)
        for cells in lowered.hidden
    }
    cell_steps = request.n_steps * request.batch * sum(cells.size for cells in lowered.hidden)
    recompute = torch.is_grad_enabled() and cell_steps > _RECOMPUTE_ABOVE_CELL_STEPS
    counts: dict[str, Any] = defaultdict(int)
    sums: dict[str, Any] = defaultdict(int)
    events, voltage, conductance = (defaultdict[Any, list](list) for _ in range(3))
    for start in range(0, request.n_steps, _BLOCK_STEPS):
        if start in segment_starts:
            synapses = make_synapses(lowered, map_arrays(lambda values: values.to(dtype), weights))
        arguments = lowered, synapses, request, state, just_fired, start
        block = (
            checkpoint(_run_block, *arguments, use_reentrant=False, preserve_rng_state=False)
            if recompute
            else _run_block(*arguments)
        )
        state, just_fired = block.state, block.just_fired
        for name, spikes in block.spikes.items():
            counts[name] = counts[name] + spikes.sum(0).to(sum_dtype)
        for name in state.output:
            sums[name] = sums[name] + block.voltage[name].sum(0).to(sum_dtype)
        for name in request.spikes:
            spikes = block.spikes[name]
            events[name].append(
                attach_gradient(Spikes.from_dense(spikes.detach(), lowered.dt_ms), spikes)
            )
        for name in request.voltage:
            voltage[name].append(block.voltage[name])
        for key, trace in block.conductance.items():
            conductance[key].append(trace)

    return Activity(
        counts={name: total.to(dtype) for name, total in counts.items()},
        output_sums={name: total.to(dtype) for name, total in sums.items()},
        spikes={
            name: cast(TensorSpikes, Spikes.join_in_time(events[name])) for name in request.spikes
        },
        voltage={name: torch.cat(blocks) for name, blocks in voltage.items()},
        conductance={
            name: {key: torch.cat(conductance[name, key]) for key in state.conductance_us[name]}
            for name in request.conductance
        },
        state=state,
    )


def _to_tensor(values: Any) -> Tensor:
    return values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
