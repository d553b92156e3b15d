"""Weights and per-cell parameters in the form that the eager engine computes with."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pinglab.backends.torch.devices import disable_autocast, upload
from pinglab.backends.torch.lowering import (
    CELL_PARAMETERS,
    LoweredCells,
    LoweredProjection,
    LoweredSpec,
)
from pinglab.spec.connectivity import Grouping

# From spikes [..., source] to their summed weights [..., target].
Synapses = Callable[[Tensor], Tensor]


def make_synapses(lowered: LoweredSpec, weights: Mapping[str, Tensor]) -> dict[str, Synapses]:
    return {
        projection.name: _make_projection(projection, weights[projection.name])
        for projection in lowered.projections
    }


def reorder_weights(weights: Tensor, grouping: Grouping) -> Tensor:
    """Sort a sparse projection's weights in the synapse order of `grouping`."""
    if grouping.order is None:
        return weights
    return weights[upload(grouping.order, weights.device)]


def convert_parameters(lowered: LoweredSpec, prototype: Tensor) -> LoweredSpec:
    """Convert per-cell arrays to the dtype and device of `prototype`. Scalars stay scalars."""

    def to_tensor(values: Any) -> Any:
        return prototype.new_tensor(values) if isinstance(values, np.ndarray) else values

    def convert_cells(cells: LoweredCells) -> LoweredCells:
        receptors = (
            replace(receptor, adaptation_us=to_tensor(receptor.adaptation_us))
            for receptor in cells.receptors
        )
        parameters = {name: to_tensor(getattr(cells, name)) for name in CELL_PARAMETERS}
        return replace(cells, **parameters, receptors=tuple(receptors))

    return replace(lowered, hidden=tuple(map(convert_cells, lowered.hidden)))


def _multiply(left: Tensor, matrix: Tensor) -> Tensor:
    """`left @ matrix`. The built-in's backward pass would obey an enclosing `torch.autocast`."""
    if torch.is_grad_enabled() and (left.requires_grad or matrix.requires_grad):
        return _Product.apply(left, matrix)
    return left @ matrix


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, matrix: Tensor) -> Tensor:
        needs_left, needs_matrix = ctx.needs_input_grad
        ctx.save_for_backward(left if needs_matrix else None, matrix if needs_left else None)
        return left @ matrix

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        left, matrix = ctx.saved_tensors
        with disable_autocast(gradient.device):
            return (
                None if matrix is None else _multiply(gradient, matrix.T),
                None if left is None else _multiply(left.flatten(0, -2).T, gradient.flatten(0, -2)),
            )


def _make_projection(projection: LoweredProjection, weights: Tensor) -> Synapses:
    if projection.pattern is not None:
        return _make_sparse(projection.pattern.by_target, weights)
    if not projection.rank_one:
        return lambda spikes: _multiply(spikes, weights)
    mean_row = weights.detach().mean(0)

    def multiply_rank_one(spikes: Tensor) -> Tensor:
        zero_with_gradient = (spikes - spikes.detach()).sum(-1, keepdim=True)
        return _multiply(spikes.detach(), weights) + zero_with_gradient * mean_row

    return multiply_rank_one


def _make_sparse(by_target: Grouping, weights: Tensor) -> Synapses:
    weights = reorder_weights(weights, by_target)
    sources, starts = (
        torch.tensor(indices, dtype=torch.int64, device=weights.device)
        for indices in (by_target.partners, by_target.starts[:-1])
    )

    def sum_weights(spikes: Tensor) -> Tensor:
        # Each target is a bag of its sources' spikes.
        by_source = spikes.flatten(end_dim=-2).T.contiguous()
        sums = torch.nn.functional.embedding_bag(
            sources, by_source, starts, mode="sum", per_sample_weights=weights
        )
        return sums.T.reshape(*spikes.shape[:-1], -1)

    def sum_with_checkpoint(spikes: Tensor) -> Tensor:
        if not (torch.is_grad_enabled() and (spikes.requires_grad or weights.requires_grad)):
            return sum_weights(spikes)
        # Autograd would keep an index for every synapse at every step.
        return checkpoint(sum_weights, spikes, use_reentrant=False, preserve_rng_state=False)

    return sum_with_checkpoint
