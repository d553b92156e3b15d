"""The interface between the model and its engines."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from pinglab.arguments.arrays import to_numpy
from pinglab.backends.torch.lowering import LoweredSpec
from pinglab.errors import make_non_finite_error
from pinglab.simulation.autograd import TensorSpikes
from pinglab.simulation.request import Request
from pinglab.simulation.state import State, map_arrays


@dataclass(frozen=True)
class Activity:
    counts: dict[str, Tensor]  # [batch, cell]
    output_sums: dict[str, Tensor]  # the pre-reset state, summed over steps, [batch, cell]
    spikes: dict[str, TensorSpikes]
    voltage: dict[str, Tensor]
    conductance: dict[str, dict[str, Tensor]]
    state: State[Tensor]


class Engine(Protocol):
    """An implementation of the equations: `eager.engine` or `fused.engine`."""

    def run(
        self,
        lowered: LoweredSpec,
        weights: Mapping[str, Tensor],
        request: Request,
        prototype: Tensor,
        /,
    ) -> Activity:
        """Simulate `request` in the dtype and on the device of `prototype`."""


def finalize_activity(activity: Activity) -> Activity:
    """Check that the final state is finite, detach it, and cast its integer and Boolean fields."""
    state = activity.state.map(Tensor.detach)
    # A cell whose voltage is NaN only stops firing, so the logits would not show it.
    values = replace(state, recent_spikes={}).arrays()
    if next(iter(values.values())).is_cuda:
        activity = _mark_non_finite(activity, values.values())
    else:
        for path, array in values.items():
            if not np.isfinite(to_numpy(array)).all():
                raise make_non_finite_error(path)
    state = replace(
        state,
        refractory_steps={name: steps.int() for name, steps in state.refractory_steps.items()},
        recent_spikes={name: fired.bool() for name, fired in state.recent_spikes.items()},
    )
    return replace(activity, state=state)


def _mark_non_finite(activity: Activity, state: Iterable[Tensor]) -> Activity:
    """Set counts and sums to NaN where `state` is not finite. Raising would synchronise."""
    nan_or_zero = (torch.cat(list(state), 1) * 0).sum(1, keepdim=True)
    return replace(
        activity,
        counts=map_arrays(nan_or_zero.add, activity.counts),
        output_sums=map_arrays(nan_or_zero.add, activity.output_sums),
    )


def add_gradient_guard(activity: Activity, guard: Tensor) -> Activity:
    """Add `guard`, a zero that raises in the backward pass, to every differentiable tensor."""
    fields = ("counts", "output_sums", "voltage", "conductance")
    tensors = {field: map_arrays(guard.add, getattr(activity, field)) for field in fields}
    spikes = {name: recorded.add_zero(guard) for name, recorded in activity.spikes.items()}
    return replace(activity, **tensors, spikes=spikes)
