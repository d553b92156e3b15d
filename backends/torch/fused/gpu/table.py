"""A tree of records in one tensor: all that a kernel reads at run time, its buffers' addresses too.

Every record has a 64-bit word for each field. Integers are int64, which makes every offset
computed from them 64-bit too. Floats are in the working dtype, since a Python float would reach a
kernel as float32. A list is stored as its length, `n_<field>`, and the distance to its first item.

A sparse projection's *grouping* is an int64 tensor: where each cell's synapses start, then for each
synapse the cell at its other end and the index of its weight.
"""

import math
from collections.abc import Mapping
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from pinglab.backends.torch.devices import upload
from pinglab.backends.torch.fused.interface import build_deletion_table
from pinglab.backends.torch.fused.layout import WORD_BITS, Layout, pad_to_word
from pinglab.simulation.request import Request
from pinglab.spec.connectivity import Grouping, Pattern

_INTEGER_FIELDS = """
    batch n_steps ring_steps values raster by_word rows slots tape d_counts d_sums d_v d_g gradients
    d_spike altered by_source by_target key first_presentation probability_bits at size step_stride
    address first_step
"""
_FLOAT_FIELDS = "damping surrogate_slope decay gain threshold reversal_mv"
_LIST_FIELDS = "populations channels pathways deletions probes cell_probes conductance_probes"
_NAMES = [
    *_INTEGER_FIELDS.split(),
    *_FLOAT_FIELDS.split(),
    *(prefix + name for name in _LIST_FIELDS.split() for prefix in ("", "n_")),
]
# As constants, these are part of the key under which Triton caches a kernel.
_FIELDS = tl.constexpr(tuple(_NAMES))
_RECORD_WIDTH = tl.constexpr(len(_NAMES))
_FIELD_INDICES = {name: index for index, name in enumerate(_NAMES)}
_FLOAT_NAMES = frozenset(_FLOAT_FIELDS.split())


def _to_dicts(records: np.ndarray) -> list[dict[str, Any]]:
    return [dict(zip(records.dtype.names or (), row, strict=True)) for row in records.tolist()]


def _flatten_records(root: Mapping[str, Any], dtype: np.dtype) -> np.ndarray:
    """Build the table [record, field]. Missing fields are 0, and unlisted keys are ignored."""
    queue, rows = [root], []
    for record_index, record in enumerate(queue):
        row = np.zeros(len(_NAMES), np.int64)
        floats = row.view(dtype).reshape(len(row), -1)
        for name in record.keys() & _FIELD_INDICES.keys():
            value, index = record[name], _FIELD_INDICES[name]
            if isinstance(value, list | np.ndarray):
                row[index : index + 2] = (len(queue) - record_index) * len(row), len(value)
                queue += value if isinstance(value, list) else _to_dicts(value)
            elif name in _FLOAT_NAMES:
                floats[index, 0] = value
            else:
                row[index] = value
        rows.append(row)
    return np.stack(rows)


@triton.constexpr_function
def _place(name: str) -> int:
    return list(_FIELDS.value).index(name)


@triton.jit
def whole(record: tl.tensor, name: tl.constexpr) -> tl.tensor:
    return tl.load(record + _place(name))


@triton.jit
def buffer(record: tl.tensor, name: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """A tensor that starts where an allocation does, so the compiler moves 16 bytes at a time."""
    return tl.multiple_of(whole(record, name).to(tl.pointer_type(dtype)), 16)


@triton.jit
def real(record: tl.tensor, name: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    return tl.load((record + _place(name)).to(tl.pointer_type(dtype)))


@triton.jit
def item(record: tl.tensor, name: tl.constexpr, number: tl.tensor) -> tl.tensor:
    """One record of a list."""
    return record + (tl.load(record + _place(name)) + number * _RECORD_WIDTH)


def concatenate_buffers(
    weights: Mapping[str, Tensor], layout: Layout
) -> tuple[Tensor, dict[str, int]]:
    """Concatenate the cells' parameters, their adaptation and `weights`, and return the offsets.

    Every axis is padded with zeros.
    """
    prototype, tables = layout.prototype, layout.tables
    cell_values = np.concatenate([tables.parameters.ravel(), tables.adaptation_us])
    arrays = {"": upload(cell_values, prototype.device), **weights}
    shapes = [[pad_to_word(size) for size in array.shape] for array in arrays.values()]
    *starts, total = accumulate(map(math.prod, shapes), initial=0)
    values = prototype.new_zeros(max(total, WORD_BITS))
    for array, shape, start in zip(arrays.values(), shapes, starts, strict=True):
        padded = values.narrow(0, start, math.prod(shape)).view(shape)
        padded[tuple(map(slice, array.shape))].copy_(array)
    return values, dict(zip(arrays, starts, strict=True))


def build_network_table(
    layout: Layout, request: Request, buffers: Mapping[str, Tensor], **extra_fields: Any
) -> Tensor:
    """Build the kernels' `network` argument, with `extra_fields` in its root record."""
    device = layout.prototype.device
    deletions = [
        deletion | {"probability_bits": np.float64(deletion["probability"]).view(np.int64)}
        for deletion in _to_dicts(build_deletion_table(layout, request))
    ]
    populations = _to_dicts(layout.tables.populations)
    for index, (cells, record) in enumerate(zip(layout.populations, populations, strict=True)):
        record["altered"] = cells.name in request.transmissions
        record["deletions"] = [row for row in deletions if row["population"] == index]
    network: dict[str, Any] = {
        "batch": request.batch,
        "n_steps": request.n_steps,
        "damping": layout.lowered.damping,
        "surrogate_slope": layout.lowered.surrogate_slope,
        "populations": populations,
        "channels": layout.tables.channels,
        "pathways": [
            {} if projection.pattern is None else upload_groupings(projection.pattern, device)
            for projection in layout.projections
        ],
    }
    network |= _get_addresses(buffers) | extra_fields
    return upload(_flatten_records(network, layout.dtype), device)


def _get_addresses(buffers: Mapping[str, Tensor]) -> dict[str, int]:
    return {name: tensor.data_ptr() for name, tensor in buffers.items()}


_Stream = tuple[torch.device, int]  # a device and a stream

_UPLOADED_GROUPINGS: WeakKeyDictionary[Pattern, dict[_Stream, list[Tensor]]] = WeakKeyDictionary()


def upload_groupings(pattern: Pattern, device: torch.device) -> dict[str, int]:
    """Upload a pattern's groupings, which live as long as it does, and return their addresses."""
    by_stream = _UPLOADED_GROUPINGS.setdefault(pattern, {})
    # An upload is ordered only within its own stream.
    stream = device, torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
    if stream not in by_stream:
        by_source, by_target = pattern.by_source, pattern.by_target
        identity = np.arange(len(pattern))
        # The kernels' weights are sorted by source.
        indices = identity if by_source.order is None else np.argsort(by_source.order)
        indices = indices if by_target.order is None else indices[by_target.order]
        groupings = _flatten_grouping(by_source, identity), _flatten_grouping(by_target, indices)
        by_stream.setdefault(stream, [upload(grouping, device) for grouping in groupings])
    addresses = (grouping.data_ptr() for grouping in by_stream[stream])
    return dict(zip(("by_source", "by_target"), addresses, strict=True))


def _flatten_grouping(grouping: Grouping, weight_indices: np.ndarray) -> np.ndarray:
    synapses = np.stack([grouping.partners, weight_indices], axis=1).ravel()
    return np.concatenate([len(grouping.starts) + 2 * grouping.starts, synapses], dtype=np.int64)
