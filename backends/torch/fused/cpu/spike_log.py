"""The spikes that a tile of presentations sends, as lists of cells.

A *moment* is one step of one presentation, counting the remembered steps before step 0. Each has a
*slot* for every population: the inputs first, then the others in the order that they are stepped.
"""

from typing import Any, NamedTuple

import numpy as np

from pinglab.backends.torch.fused.cpu.jit import inlined, kernel, view
from pinglab.backends.torch.fused.cpu.simd import bits, lanes, load, lowest_bit, pointer, rarely
from pinglab.backends.torch.fused.layout import WORD_BITS

# `list_fired` may write this far past the cells that it lists.
OVERRUN_CELLS = 1
_ONE = np.uint64(1)


class SpikeLog(NamedTuple):
    starts: np.ndarray  # int64: where each slot's cells begin, and where the last one's end
    cells: np.ndarray  # int32, increasing within a slot


@view
def sent(log: SpikeLog, slot: int) -> np.ndarray:
    return log.cells[log.starts[np.uint64(slot)] : log.starts[np.uint64(slot + 1)]]


@inlined
def list_fired(values: Any, thresholds: Any, size: int, cells: np.ndarray, stop: int) -> int:
    """Append to `cells[:stop]` those whose value has reached threshold. Returns the new `stop`."""
    for first in range(0, size, WORD_BITS):
        word = np.uint64(0)
        for lane in range(0, WORD_BITS, lanes(values)):
            fired = load(values, first + lane) >= load(thresholds, first + lane)
            word |= bits(fired) << np.uint64(lane)
        if size - first < WORD_BITS:  # Padding lanes step like cells, but never send.
            word &= (_ONE << np.uint64(size - first)) - _ONE
        # Where spikes fall cannot be predicted, so a word's first two are taken without a branch.
        for _ in range(2):
            cells[np.uint64(stop)] = first + lowest_bit(word)
            stop += word != 0
            word &= word - _ONE
        while rarely(word != 0):
            cells[np.uint64(stop)] = first + lowest_bit(word)
            stop += 1
            word &= word - _ONE
    return stop


@inlined
def merge_known(known: Any, step: int, cells: np.ndarray, start: int, stop: int, own: Any) -> int:
    """Unite `cells[start:stop]` with one step of some spikes known ahead. Returns the new `stop`.

    `known` walks once through increasing flat indices into [step, cell].
    """
    indices, first = pointer(known.address, np.int64(0)), step * known.size
    if known.next == known.stop or indices[known.next] >= first + known.size:
        return stop
    n_own, taken = stop - start, 0
    for spike in range(n_own):
        own[spike] = cells[start + spike]
    own[n_own] = known.size
    while True:
        cell = known.size
        if known.next < known.stop:
            cell = min(cell, indices[known.next] - first)
        lowest = min(cell, own[taken])
        if lowest == known.size:
            return start
        cells[start] = lowest
        start += 1
        known.next += cell == lowest
        taken += own[taken] == lowest


@kernel
def read_events(log: SpikeLog, slots: np.ndarray, size: int, indices: np.ndarray) -> None:
    """Fill `indices` with the spikes in some slots, as flat indices into [slot, cell]."""
    count = 0
    for number, slot in enumerate(slots):
        for cell in sent(log, slot):
            indices[count] = number * size + cell
            count += 1
