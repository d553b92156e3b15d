"""Spikes in an autograd graph, and guards that raise where a gradient is undefined."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pinglab.errors import InputError
from pinglab.io.memory import require_memory
from pinglab.simulation.spikes import BATCH_AXIS, CELL_AXIS, TIME_AXIS, Spikes


@dataclass(frozen=True, eq=False, repr=False)
class TensorSpikes(Spikes):
    """Spikes whose `dense()` is a tensor that carries the surrogate gradient.

    Slicing and joining preserve the gradient, and `numpy()` drops it.
    """

    # Zeros [time, batch, cell] with the spikes' gradient. An expanded scalar, so no memory.
    carrier: Tensor

    def get_gradient_carrier(self) -> Tensor | None:
        return self.carrier if self.carrier.requires_grad else None

    def numpy(self) -> Spikes:
        return _copy_events(self, Spikes)

    def dense(self) -> Tensor:
        require_memory(self.carrier.nbytes, "dense spikes", "take fewer presentations first")
        return self.carrier + torch.from_numpy(super().dense()).to(self.carrier.device)

    def take_presentations(self, start: int, stop: int) -> Spikes:
        return self._narrow_carrier(super().take_presentations(start, stop), BATCH_AXIS, start)

    def take_steps(self, start: int, stop: int) -> Spikes:
        return self._narrow_carrier(super().take_steps(start, stop), TIME_AXIS, start)

    def take_cells(self, start: int, stop: int) -> Spikes:
        return self._narrow_carrier(super().take_cells(start, stop), CELL_AXIS, start)

    def add_zero(self, zero: Tensor) -> "TensorSpikes":
        """The same spikes, whose gradient also flows to the scalar `zero`."""
        carrier = _ZeroMap.apply(
            self.shape, lambda gradient: [gradient, gradient.sum()], self.carrier, zero
        )
        return attach_carrier(self, carrier)

    def _narrow_carrier(self, sliced: Spikes, axis: int, start: int) -> Spikes:
        return attach_carrier(sliced, self.carrier.narrow(axis, int(start), sliced.shape[axis]))


def attach_carrier(spikes: Spikes, carrier: Tensor) -> TensorSpikes:
    """The events of `spikes`, with the gradient of the zeros `carrier` [time, batch, cell]."""
    return _copy_events(spikes, TensorSpikes, carrier=carrier)


def attach_gradient(spikes: Spikes, dense: Tensor) -> TensorSpikes:
    """The events of `spikes`, with the gradient of their dense form."""
    return attach_carrier(spikes, _ZeroMap.apply(dense.shape, lambda gradient: [gradient], dense))


def join_carriers(joined: Spikes, chunks: Sequence[Spikes], axis: int) -> TensorSpikes:
    """`joined`, which is `chunks` along `axis`, with the gradient of each chunk that has one."""
    sizes = [chunk.shape[axis] for chunk in chunks]
    carriers = {i: c.carrier for i, c in enumerate(chunks) if isinstance(c, TensorSpikes)}
    devices = {index: carrier.device for index, carrier in carriers.items()}

    def split_gradient(gradient: Tensor) -> list[Tensor]:
        gradients = gradient.split(sizes, axis)
        return [gradients[index].to(device) for index, device in devices.items()]

    return attach_carrier(joined, _ZeroMap.apply(joined.shape, split_gradient, *carriers.values()))


def _copy_events[Class: Spikes](spikes: Spikes, cls: type[Class], **fields: Any) -> Class:
    """A copy that shares `indices`, which are read-only and already validated."""
    copy = object.__new__(cls)
    vars(copy).update(
        {name: getattr(spikes, name) for name in Spikes.__dataclass_fields__}, **fields
    )
    return copy


class _ZeroMap(torch.autograd.Function):
    """A linear map of carriers, given by its adjoint. The result, all zeros, takes no memory."""

    @staticmethod
    def forward(
        ctx: Any, shape: Sequence[int], adjoint: Callable[[Tensor], list[Tensor]], *carriers: Tensor
    ) -> Tensor:
        ctx.adjoint = adjoint
        return carriers[0].new_zeros(()).expand(shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.adjoint(gradient)


def create_gradient_guard(message: str, sources: Iterable[Tensor], template: Tensor) -> Tensor:
    """A scalar zero that raises `InputError(message)` if differentiated with respect to `sources`.

    Add it to each value that depends on `sources` without a gradient. It has the dtype and device
    of `template`.
    """

    def raise_error(gradient: Tensor) -> list[Tensor]:
        raise InputError(message)

    return _ZeroMap.apply((), raise_error, template.detach(), *sources)


def create_input_guard(field: str, source: Tensor, template: Tensor) -> Tensor:
    """The guard for a model's argument `field`, which holds the tensor `source`."""
    message = (
        f"{field} carries a gradient, but none flows back into a model's input spikes or state. "
        "To train both networks, make them one spec; to stop the gradient here, pass "
        "spikes.numpy() or tensor.detach()"
    )
    return create_gradient_guard(message, [source], template)
