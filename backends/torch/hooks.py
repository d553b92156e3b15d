"""Hooks through which torch saves a sparse model and traverses its results."""

import math
import zlib
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from pinglab.errors import InputError
from pinglab.simulation.autograd import TensorSpikes, attach_carrier
from pinglab.simulation.result import Result
from pinglab.spec.connectivity import Pattern

_CHECKSUM_KEY = "synapses_crc"
_FLOAT_TOLERANCE = 1e-6
_DIFFERENTIABLE_FIELDS = ("logits", "counts", "spikes", "voltage", "conductance")


def register_checksum(model: Any, patterns: list[Pattern]) -> None:
    """Make `model` save the checksum of `patterns`, and load only a `state_dict` that has it.

    The checksum is not a buffer, since weight averaging and `Module.type` would round a buffer.
    """
    crc = 0
    for pattern in patterns:
        crc = zlib.crc32(pattern.targets.data, zlib.crc32(pattern.sources.data, crc))
    model._synapses_crc = crc
    model.register_state_dict_post_hook(_save_checksum)
    model.register_load_state_dict_pre_hook(_verify_checksum)


def _save_checksum(model: Any, state_dict: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    state_dict[prefix + _CHECKSUM_KEY] = torch.tensor(model._synapses_crc, device=model.device)


def _verify_checksum(
    model: Any,
    state_dict: dict[str, Tensor],
    prefix: str,
    metadata: Any,
    strict: bool,
    missing_keys: list[str],
    *_: Any,
) -> None:
    """Sparse weights of the right length would otherwise load onto other synapses unnoticed."""
    if (crc := state_dict.pop(prefix + _CHECKSUM_KEY, None)) is None:
        missing_keys.append(prefix + _CHECKSUM_KEY)
        return
    # An average of state_dicts holds the checksum as a float32.
    tolerance = _FLOAT_TOLERANCE if crc.is_floating_point() else 0
    if not math.isclose(crc.item(), model._synapses_crc, rel_tol=tolerance):
        raise InputError(
            "the state_dict was saved with other sparse patterns; compile the spec that it came "
            "from, with its structure_seed"
        )


def register_pytrees() -> None:
    """Register results as pytrees.

    With `static_graph=True`, `DistributedDataParallel` starts its gradient reduction from the
    tensors that it finds in a module's output. If it finds none, the processes diverge silently.
    """
    pytree.register_pytree_node(Result, _flatten_result, _unflatten_result)
    pytree.register_pytree_node(
        TensorSpikes,
        lambda spikes: ([spikes.carrier], spikes.numpy()),
        lambda children, events: attach_carrier(events, *children),
    )


def _flatten_result(result: Result[Any]) -> tuple[list[Any], dict[str, Any]]:
    context = dict(vars(result))
    children = [context.pop(name) for name in _DIFFERENTIABLE_FIELDS]
    # A subclass of dict would be a leaf.
    return [dict(child) if isinstance(child, dict) else child for child in children], context


def _unflatten_result(children: Any, context: dict[str, Any]) -> Result[Any]:
    return Result(**dict(zip(_DIFFERENTIABLE_FIELDS, children, strict=True)), **context)
