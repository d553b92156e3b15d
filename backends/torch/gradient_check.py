"""Raise on a weight gradient that is not finite, before an optimiser can apply it."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pinglab.arguments.arrays import to_numpy
from pinglab.errors import PinglabError


class GradientCheck:
    """Checks one model's gradients: immediately on a CPU, and on CUDA without a synchronisation."""

    def __init__(self) -> None:
        # For each CUDA backward pass: its event, the projections, and whether each was finite.
        self._pending: deque[tuple[Any, list[str], Tensor]] = deque()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # CUDA events cannot be copied, so a copy of the model starts with no pending checks.
        return GradientCheck, ()

    def wrap_weights(self, weights: Mapping[str, Tensor], enabled: bool) -> dict[str, Tensor]:
        """Return aliases of `weights`, whose gradients are checked if `enabled`."""
        trainable = {name: values for name, values in weights.items() if values.requires_grad}
        if not trainable or not torch.is_grad_enabled():
            return dict(weights)
        aliases = _Aliases.apply(self if enabled else None, list(trainable), *trainable.values())
        return {**weights, **dict(zip(trainable, aliases, strict=True))}

    def check_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        first = next(iter(gradients.values()))
        if first.is_cuda:
            flags = torch.stack([gradient.isfinite().all() for gradient in gradients.values()])
            flags = flags.to("cpu", non_blocking=True)
            event = torch.cuda.current_stream(first.device).record_event()
            self._pending.append((event, list(gradients), flags))
        else:
            # torch would wake its threads for this, which then busy-wait on the kernels' cores.
            is_finite = [np.isfinite(to_numpy(gradient)).all() for gradient in gradients.values()]
            _require_finite(list(gradients), is_finite)

    def poll_pending(self) -> None:
        """Raise for any CUDA backward pass that has finished with a non-finite gradient."""
        for _ in range(len(self._pending)):
            try:
                event, names, flags = pending = self._pending.popleft()
            except IndexError:  # Another thread took the last one.
                return
            if event.query():
                _require_finite(names, flags.tolist())
            else:
                self._pending.append(pending)


def _require_finite(names: list[str], is_finite: list[Any]) -> None:
    if failed := [repr(name) for name, flag in zip(names, is_finite, strict=True) if not flag]:
        raise PinglabError(
            f"the gradient of {', '.join(failed)} is not finite; if the loss is finite, the "
            "gradient has overflowed: raise the spec's damping, or shorten the presentation"
        )


class _Aliases(torch.autograd.Function):
    """The identity on all trainable weights, as one autograd node.

    A loss on any output then reaches every weight's hook, used or not. `DistributedDataParallel`
    with `static_graph=True` sees that in its first iteration, and waits for it in later ones.
    """

    @staticmethod
    def forward(
        ctx: Any, check: GradientCheck | None, names: list[str], *weights: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.check, ctx.names = check, names
        ctx.set_materialize_grads(False)
        return tuple(values.detach() for values in weights)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.names, gradients, strict=True)
        defined = {name: gradient for name, gradient in pairs if gradient is not None}
        if ctx.check and defined:
            ctx.check.check_gradients(defined)
        return None, None, *gradients
