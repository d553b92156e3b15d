"""The CPU or GPU kernels as one `autograd.Function`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pinglab.backends.torch.eager.operands import reorder_weights
from pinglab.backends.torch.fused.interface import Kernels, LossGradients, Simulation
from pinglab.backends.torch.fused.layout import Layout
from pinglab.backends.torch.interface import Activity
from pinglab.backends.torch.lowering import LoweredSpec
from pinglab.simulation.autograd import attach_carrier, create_gradient_guard
from pinglab.simulation.request import Request

_NO_SECOND_DERIVATIVE = "the fused engine has no second derivatives; compile with engine='eager'"


class _Adjoint(torch.autograd.Function):
    """Makes a finished simulation's arrays differentiable with respect to the weights."""

    @staticmethod
    def forward(
        ctx: Any,
        kernels: Kernels,
        layout: Layout,
        request: Request,
        simulation: Simulation,
        *weights: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.kernels, ctx.layout, ctx.request = kernels, layout, request
        recordings = simulation.spikes, simulation.voltage, simulation.conductance
        ctx.recorded = [list(recording) for recording in recordings]
        ctx.set_materialize_grads(False)
        if layout.gradient_offsets:
            # Saved as tensors, these are freed by the backward pass. The weights are saved so that
            # torch refuses that pass if they have changed in between.
            ctx.save_for_backward(*weights, *simulation.saved_tensors)
        new_zeros = layout.prototype.new_zeros
        return (
            simulation.counts,
            simulation.output_sums,
            *(new_zeros(()).expand(spikes.shape) for spikes in simulation.spikes.values()),
            *simulation.voltage.values(),
            *simulation.conductance.values(),
        )

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        layout, request = ctx.layout, ctx.request
        saved, n_weights = ctx.saved_tensors, len(layout.weights)
        arrays = (None if grad is None else grad.detach().contiguous() for grad in upstream)
        zeros = layout.prototype.new_zeros(request.batch, layout.n_cell_columns)
        counts, sums = (zeros if grad is None else grad for grad in (next(arrays), next(arrays)))
        traces = [
            {key: trace for key in keys if (trace := next(arrays)) is not None}
            for keys in ctx.recorded
        ]
        loss = LossGradients(counts, sums, *traces)
        gradients = ctx.kernels.compute_weight_gradients(layout, request, saved[n_weights:], loss)
        if torch.is_grad_enabled():  # The caller passed create_graph=True.
            sources = [*saved[:n_weights], *(grad for grad in upstream if grad is not None)]
            gradients = gradients + create_gradient_guard(_NO_SECOND_DERIVATIVE, sources, gradients)
        by_name = {name: layout.get_gradient(gradients, name) for name in layout.gradient_offsets}
        return None, None, None, None, *(by_name.get(name) for name in layout.weights)


def run_kernels(
    kernels: Kernels,
    lowered: LoweredSpec,
    weights: Mapping[str, Tensor],
    request: Request,
    prototype: Tensor,
) -> Activity:
    """Run `request` on `kernels`, in the dtype and on the device of `prototype`."""
    weights = dict(weights)
    for projection in lowered.projections:
        if (pattern := projection.pattern) is not None:
            # The kernels read a sparse projection's weights source by source.
            weights[projection.name] = reorder_weights(weights[projection.name], pattern.by_source)
    detached = {name: values.detach().contiguous() for name, values in weights.items()}
    trained = [name for name, values in weights.items() if values.requires_grad]
    layout = Layout(lowered, detached, trained if torch.is_grad_enabled() else [], prototype)
    simulation = kernels.simulate(layout, request)
    tensors = iter(_Adjoint.apply(kernels, layout, request, simulation, *weights.values()))
    counts, sums = next(tensors), next(tensors)
    spikes = {name: attach_carrier(x, next(tensors)) for name, x in simulation.spikes.items()}
    voltage = {name: next(tensors) for name in simulation.voltage}
    conductance: dict[str, dict[str, Tensor]] = {name: {} for name in request.conductance}
    for name, receptor in simulation.conductance:
        conductance[name][receptor] = next(tensors)
    columns = {cells.name: layout.get_columns(cells.name) for cells in layout.populations}
    return Activity(
        counts={name: counts[:, columns[name]] for name in columns},
        output_sums={outputs.name: sums[:, columns[outputs.name]] for outputs in lowered.outputs},
        spikes=spikes,
        voltage=voltage,
        conductance=conductance,
        state=simulation.state,
    )
