"""Spikes as bits, 32 cells to a word, and the synaptic input that they cause in a block of cells.

Each spike adds its row of dense weights. Sparse synapses are gathered by the cell that needs the
sum, so that no two threads share one.
"""

import triton
import triton.language as tl

from pinglab.backends.torch.fused.gpu.structure import part
from pinglab.backends.torch.fused.gpu.table import buffer, item, whole

_NO_SPIKE = tl.constexpr(2**30)


@triton.jit
def load_bits(words: tl.tensor, cells: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return ((tl.load(words + (cells >> 5), inside, other=0) >> (cells & 31)) & 1) != 0


@triton.jit
def load_block_bits(words: tl.tensor, start: tl.tensor, POP: tl.constexpr) -> tl.tensor:
    """The bits of a population's block of cells from `start` on."""
    places = start // 32 + tl.arange(0, POP.block // 32)
    some = tl.load(words + POP.column // 32 + places, places < POP.width // 32, other=0)
    return tl.reshape((some[:, None] >> tl.arange(0, 32)[None, :]) & 1, [POP.block]) != 0


@triton.jit
def store_block_bits(
    words: tl.tensor, start: tl.tensor, fired: tl.tensor, POP: tl.constexpr
) -> None:
    bits = tl.reshape(fired.to(tl.int32), [POP.block // 32, 32]) << tl.arange(0, 32)[None, :]
    places = start // 32 + tl.arange(0, POP.block // 32)
    tl.store(words + POP.column // 32 + places, tl.sum(bits, 1), places < POP.width // 32)


@triton.jit
def _first_spike(words: tl.tensor) -> tl.tensor:
    """The lowest bit that is set in 32 words, or _NO_SPIKE."""
    # The lowest bit alone is a power of two, and as a float its exponent says which.
    exponents = ((words & -words).to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 255
    return tl.min(tl.where(words != 0, tl.arange(0, 32) * 32 + (exponents - 127), _NO_SPIKE))


@triton.jit
def add_rows(
    total: tl.tensor,
    words: tl.tensor,
    matrix: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    WORD_STRIDE: tl.constexpr,
    BIT_STRIDE: tl.constexpr,
    ROWS_AT_ONCE: tl.constexpr = 4,
) -> tl.tensor:
    """Each bit that is set in 32 words adds its row of `matrix`, in order.

    A row takes far longer to arrive than the next spike takes to find, so several are asked for.
    """
    spike = _first_spike(words)
    while spike != _NO_SPIKE:
        rows: tl.tuple = ()
        for _ in tl.static_range(ROWS_AT_ONCE):
            word, bit = spike >> 5, spike & 31
            row = matrix + (word.to(tl.int64) * WORD_STRIDE + bit.to(tl.int64) * BIT_STRIDE)
            rows += (tl.load(row + columns, inside & (spike != _NO_SPIKE), other=0.0),)
            words = tl.where(tl.arange(0, 32) == word, words & (words - 1), words)
            spike = _first_spike(words)
        for number in tl.static_range(ROWS_AT_ONCE):
            total += rows[number]
    return total


@triton.jit
def synapses_of(
    network: tl.tensor,
    cells: tl.tensor,
    ROUTE: tl.constexpr,
    GROUPING: tl.constexpr,
    SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The grouping, where the cells' entries start in it, and how many synapses each has."""
    grouping = buffer(item(network, "pathways", ROUTE.number), GROUPING, tl.int64)
    first = tl.load(grouping + cells, cells < SIZE, other=0)
    stop = tl.load(grouping + cells + 1, cells < SIZE, other=0)
    return grouping, first, ((stop - first) >> 1).to(tl.int32)


@triton.jit
def gather_weights(
    total: tl.tensor,
    network: tl.tensor,
    weights: tl.tensor,
    sent: tl.tensor,
    cells: tl.tensor,
    ROUTE: tl.constexpr,
) -> tl.tensor:
    """Add to each target the weights of those of its sources whose bit is set in `sent`."""
    grouping, first, degree = synapses_of(network, cells, ROUTE, "by_target", ROUTE.target_size)
    for number in range(tl.max(degree)):
        entry = grouping + first + 2 * number
        source = tl.load(entry, number < degree, other=0).to(tl.int32)
        fired = load_bits(sent, source, number < degree)
        total += tl.load(weights + tl.load(entry + 1, fired, other=0), fired, other=0.0)
    return total


@triton.jit
def gather_adjoints(
    total: tl.tensor,
    network: tl.tensor,
    weights: tl.tensor,
    d_g: tl.tensor,
    inside: tl.tensor,
    cells: tl.tensor,
    ROUTE: tl.constexpr,
) -> tl.tensor:
    """Add to each source [presentation, cell] its targets' adjoints, weighted."""
    grouping, first, degree = synapses_of(network, cells, ROUTE, "by_source", ROUTE.source_size)
    for number in range(tl.max(degree)):
        entry, there = grouping + first + 2 * number, number < degree
        weight = tl.load(weights + tl.load(entry + 1, there, other=0), there, other=0.0)
        total += weight * tl.load(d_g + tl.load(entry, there, other=0), inside & there, other=0.0)
    return total


# Steps by which the raster is fetched into the cache ahead of its use.
_AHEAD = tl.constexpr(4)


@triton.jit
def first_words(network: tl.tensor, presentation: tl.tensor, NET: tl.constexpr) -> tl.tensor:
    """Where a presentation's step 0 starts in the raster."""
    step = presentation * (NET.history + whole(network, "n_steps")) + NET.history
    return buffer(network, "raster", tl.int32) + step * NET.step_words


@triton.jit
def fetch_ahead(now: tl.tensor, steps_left: tl.tensor, NET: tl.constexpr) -> None:
    places = 8 * tl.arange(0, 32)  # a word of each 32-byte sector
    wanted = (places < NET.step_words) & (steps_left > _AHEAD)
    tl.load(now + _AHEAD * NET.step_words + places, wanted, volatile=True)


@triton.jit
def _sent(now: tl.tensor, NET: tl.constexpr, ROUTE: tl.constexpr) -> tl.tensor:
    return now + (ROUTE.source_column // 32 - ROUTE.lag_steps * NET.step_words)


@triton.jit
def _load_words(
    now: tl.tensor, first_source: tl.tensor, NET: tl.constexpr, ROUTE: tl.constexpr
) -> tl.tensor:
    places = first_source // 32 + tl.arange(0, 32)
    return tl.load(_sent(now, NET, ROUTE) + places, 32 * places < ROUTE.source_size, other=0)


@triton.jit
def _add_route(
    total: tl.tensor,
    network: tl.tensor,
    values: tl.tensor,
    now: tl.tensor,
    words: tl.tensor,
    cells: tl.tensor,
    NET: tl.constexpr,
    ROUTE: tl.constexpr,
    ROWS_AT_ONCE: tl.constexpr,
) -> tl.tensor:
    """`words` are those of the first 1,024 sources."""
    width: tl.constexpr = ROUTE.target_width
    matrix, inside = values + ROUTE.at, cells < width
    if ROUTE.is_sparse:
        total = gather_weights(total, network, matrix, _sent(now, NET, ROUTE), cells, ROUTE)
    else:
        total = add_rows(total, words, matrix, cells, inside, 32 * width, width, ROWS_AT_ONCE)
        if ROUTE.source_size > 1024:
            for first in range(1024, ROUTE.source_size, 1024):
                rows = matrix + tl.cast(first, tl.int64) * width
                more = _load_words(now, first, NET, ROUTE)
                total = add_rows(total, more, rows, cells, inside, 32 * width, width, ROWS_AT_ONCE)
    return total


@triton.jit
def arrivals_at(
    network: tl.tensor,
    values: tl.tensor,
    now: tl.tensor,
    cells: tl.tensor,
    NET: tl.constexpr,
    POP: tl.constexpr,
) -> tl.tuple:
    """The sum for each channel. `now` is this step's words."""
    # Asked for together, the pathways' words arrive in the time of one.
    words: tl.tuple = ()
    arrivals: tl.tuple = ()
    for number in tl.static_range(len(POP.routes)):
        words += (_load_words(now, 0, NET, part(POP.routes, number)),)
    at_once: tl.constexpr = 4 if len(POP.routes) <= 3 else 1  # More would be slow to compile.
    for channel in tl.static_range(len(POP.channels)):
        total = tl.full(cells.shape, 0.0, NET.dtype)
        for number in tl.static_range(len(POP.routes)):
            if part(POP.routes, number).target_at == part(POP.channels, channel).at:
                total = _add_route(
                    total,
                    network,
                    values,
                    now,
                    words[number],
                    cells,
                    NET,
                    part(POP.routes, number),
                    at_once,
                )
        arrivals += (total,)
    return arrivals
