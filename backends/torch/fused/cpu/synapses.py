"""Dense and sparse projections, in both directions.

Synaptic input costs time in proportion to the presynaptic spike count. The surrogate derivative is
nowhere 0, so the backward pass needs every cell's weighted sum at every step. BLAS would pack the
same weights again at each of those steps; here they are packed once.
"""

from typing import Any, NamedTuple

import numpy as np

from pinglab.backends.torch.fused.cpu.jit import inlined, routine
from pinglab.backends.torch.fused.cpu.simd import (
    address_of,
    fma,
    full,
    get_lane_count,
    lanes,
    load,
    load_first,
    pointer,
    prefetch,
    prefetch_vector,
    store,
)
from pinglab.backends.torch.fused.cpu.spike_log import SpikeLog, sent
from pinglab.backends.torch.fused.layout import Layout, Tables, allocate_aligned, pad_to_word

ROW_BLOCK_SIZE = 6


def pack_panels(weights: np.ndarray) -> np.ndarray:
    """Pack weights [source, target] as panels [source vector, target, lane], in reading order."""
    width = get_lane_count(weights.itemsize)
    panels = allocate_aligned([-(-len(weights) // width), weights.shape[1], width], weights.dtype)
    for panel, start in zip(panels, range(0, len(weights), width), strict=True):
        rows = weights[start : start + width]
        panel[:, : len(rows)] = rows.T
    return panels


@inlined
def _one_row(factors: np.ndarray, panels: np.ndarray, panel: int) -> Any:
    """In four sums, so that none waits for the one before."""
    width, in_fours = lanes(factors), len(factors) // 4 * 4
    a = b = c = d = full(factors, 0.0)
    for target in range(0, in_fours, 4):
        at = panel + target * width
        a = fma(load(panels, at), factors[target], a)
        b = fma(load(panels, at + width), factors[target + 1], b)
        c = fma(load(panels, at + 2 * width), factors[target + 2], c)
        d = fma(load(panels, at + 3 * width), factors[target + 3], d)
    for target in range(in_fours, len(factors)):
        a = fma(load(panels, panel + target * width), factors[target], a)
    return (a + b) + (c + d)


@routine
def add_product(
    totals: np.ndarray,
    column: int,
    size: int,
    factors: np.ndarray,
    at: int,
    depth: int,
    panels: np.ndarray,
    backwards: bool,
) -> None:
    """totals[:, column : column + size] += factors[:, at : at + depth] @ weightsᵀ

    The arrays have one row, or a multiple of six. Going `backwards` at every other step begins
    with the panels that are still in cache.
    """
    width, stride = lanes(totals), totals.shape[1]
    last, direction = (size - 1) // width * width, -1 if backwards else 1
    for passed in range(0, size, width):
        start = last - passed if backwards else passed
        panel = start * depth
        if len(totals) == 1:
            total = _one_row(factors[0, at : at + depth], panels, panel)
            store(totals, column + start, load(totals, column + start) + total)
            continue
        ahead = panel + direction * depth * width
        ahead_step = width * ROW_BLOCK_SIZE // len(totals)
        for row in range(0, len(totals), ROW_BLOCK_SIZE):
            out = row * stride + column + start
            f0, f1, f2 = factors[row], factors[row + 1], factors[row + 2]
            f3, f4, f5 = factors[row + 3], factors[row + 4], factors[row + 5]
            t0, t1 = load(totals, out), load(totals, out + stride)
            t2, t3 = load(totals, out + 2 * stride), load(totals, out + 3 * stride)
            t4, t5 = load(totals, out + 4 * stride), load(totals, out + 5 * stride)
            for target in range(depth):
                weights, k = load(panels, panel + target * width), np.uint64(at + target)
                t0, t1, t2 = (
                    fma(weights, f0[k], t0),
                    fma(weights, f1[k], t1),
                    fma(weights, f2[k], t2),
                )
                t3, t4, t5 = (
                    fma(weights, f3[k], t3),
                    fma(weights, f4[k], t4),
                    fma(weights, f5[k], t5),
                )
                prefetch(panels, ahead)
                prefetch(panels, ahead + width // 4)
                ahead += ahead_step
            store(totals, out, t0)
            store(totals, out + stride, t1)
            store(totals, out + 2 * stride, t2)
            store(totals, out + 3 * stride, t3)
            store(totals, out + 4 * stride, t4)
            store(totals, out + 5 * stride, t5)


@inlined
def _synapses_of(pathway: Any, source: int) -> range:
    starts = pointer(pathway.starts_address, np.int64(0))
    return range(starts[source], starts[source + 1])


@inlined
def _target_column(pathway: Any, synapse: int) -> np.uint64:
    return np.uint64(pathway.target_at + pointer(pathway.targets_address, np.int32(0))[synapse])


@inlined
def scatter_weights(pathway: Any, sources: np.ndarray, totals: np.ndarray) -> None:
    weights = pointer(pathway.address, totals)
    # A large network's synapses are out of cache. Asking for them all first overlaps the waits.
    for source in sources:
        synapses = _synapses_of(pathway, source)
        for synapse in range(synapses.start, synapses.stop, 64 // totals.itemsize):
            prefetch(weights, synapse)
            prefetch(pointer(pathway.targets_address + 4 * synapse, totals), 0)
    # Read once, since for all the compiler knows each sum changes the table.
    targets, own = pointer(pathway.targets_address, np.uint32(0)), totals[pathway.target_at :]
    for source in sources:
        for synapse in _synapses_of(pathway, source):
            own[targets[synapse]] += weights[synapse]


@inlined
def _gather_six(pathway: Any, d_g: np.ndarray, d_spikes: np.ndarray, column: int) -> None:
    """Six presentations share each synapse's loads, and their sums do not wait for each other."""
    weights = pointer(pathway.address, d_g)
    g0, g1, g2, g3, g4, g5 = d_g[0], d_g[1], d_g[2], d_g[3], d_g[4], d_g[5]
    for source in range(pathway.source_size):
        t0 = t1 = t2 = t3 = t4 = t5 = d_g.dtype.type(0)
        for synapse in _synapses_of(pathway, source):
            w, at = weights[synapse], _target_column(pathway, synapse)
            t0, t1, t2 = t0 + w * g0[at], t1 + w * g1[at], t2 + w * g2[at]
            t3, t4, t5 = t3 + w * g3[at], t4 + w * g4[at], t5 + w * g5[at]
        for row, total in enumerate((t0, t1, t2, t3, t4, t5)):
            d_spikes[row, column + source] += total


@routine
def gather_adjoints(pathway: Any, d_g: np.ndarray, d_spikes: np.ndarray, column: int) -> None:
    """The sparse form of `add_product`: one row, or a multiple of six."""
    if len(d_g) > 1:
        for row in range(0, len(d_g), ROW_BLOCK_SIZE):
            _gather_six(pathway, d_g[row:], d_spikes[row:], column)
        return
    weights = pointer(pathway.address, d_g)
    for source in range(pathway.source_size):
        total = d_spikes[0, column + source]
        for synapse in _synapses_of(pathway, source):
            total += weights[synapse] * d_g[0, _target_column(pathway, synapse)]
        d_spikes[0, column + source] = total


@inlined
def add_synapse_gradients(
    pathway: Any, source: int, d_g: np.ndarray, gradients: np.ndarray
) -> None:
    for synapse in _synapses_of(pathway, source):
        gradients[np.uint64(pathway.gradient_at + synapse)] += d_g[_target_column(pathway, synapse)]


class Arrivals(NamedTuple):
    """Weights are summed apart from the conductance, whose size would round small ones away."""

    addresses: np.ndarray  # of the row that reaches each channel: a sum, a row of weights, or zeros
    sums: np.ndarray  # laid out like the conductances
    zeros: np.ndarray
    scratch: np.ndarray  # room for a number for each spike that reaches or leaves a population


def allocate_arrivals(layout: Layout) -> Arrivals:
    max_width = max(map(pad_to_word, layout.sizes.values()))
    max_spikes = max(
        max_width, sum(layout.sizes[projection.source] for projection in layout.projections)
    )
    return Arrivals(
        np.empty(len(layout.receptor_offsets), np.int64),
        allocate_aligned([layout.voltage_offset], layout.dtype),
        allocate_aligned([max_width], layout.dtype),
        np.empty(max_spikes + 4, np.int64),
    )


@routine
def _sum_rows(rows: Any, count: int, before: Any, sums: Any, size: int) -> None:
    """sums = before + some rows, four at a time: caches serve them best when read end to end."""
    left = size % lanes(sums)
    whole = size - left
    for first in range(0, count, 4):
        a, b = pointer(rows[first], sums), pointer(rows[first + 1], sums)
        c, d = pointer(rows[first + 2], sums), pointer(rows[first + 3], sums)
        later = min(first + 4, (count - 1) // 4 * 4)
        e, f = pointer(rows[later], sums), pointer(rows[later + 1], sums)
        g, h = pointer(rows[later + 2], sums), pointer(rows[later + 3], sums)
        for cell in range(0, whole, lanes(sums)):
            for row in e, f, g, h:
                prefetch_vector(row, cell)
            four = (load(a, cell) + load(b, cell)) + (load(c, cell) + load(d, cell))
            store(sums, cell, load(before, cell) + four)
        if left:
            pair = load_first(a, whole, left) + load_first(b, whole, left)
            four = pair + (load_first(c, whole, left) + load_first(d, whole, left))
            store(sums, whole, load(before, whole) + four)
        before = sums


@inlined
def gather(tables: Tables, population: Any, log: SpikeLog, now: int, arrivals: Arrivals) -> None:
    """Set the addresses of a population's channels, for the moment whose first slot is `now`."""
    size, rows, zeros = population.size, arrivals.scratch, address_of(arrivals.zeros)
    itemsize = arrivals.sums.itemsize
    for index in range(population.first_channel, population.stop_channel):
        channel = tables.channels[np.uint64(index)]
        sums_address = address_of(arrivals.sums) + channel.at * itemsize
        sums, address, count = pointer(sums_address, arrivals.sums), zeros, 0
        for number in range(channel.first_pathway, channel.stop_pathway):
            pathway = tables.pathways[np.uint64(number)]
            cells = sent(log, now + pathway.source_slot)
            if not pathway.sparse:
                for cell in cells:
                    rows[np.uint64(count)] = pathway.address + cell * size * itemsize
                    count += 1
            elif len(cells):
                if address == zeros:
                    for cell in range(0, size, lanes(sums)):
                        store(sums, cell, full(sums, 0.0))
                    address = sums_address
                scatter_weights(pathway, cells, arrivals.sums)
        if count == 1 and address == zeros and size % lanes(sums) == 0:
            address = rows[0]
        elif count:
            for padding in range(3):
                rows[np.uint64(count + padding)] = zeros
            _sum_rows(pointer(address_of(rows), rows), count, pointer(address, sums), sums, size)
            address = sums_address
        arrivals.addresses[np.uint64(index)] = address


@inlined
def arriving_row(arrivals: Arrivals, channel: int) -> Any:
    return pointer(arrivals.addresses[np.uint64(channel)], arrivals.sums)
