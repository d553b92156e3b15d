"""Spikes as int32 words [presentation, step, word] on the device. No rate overflows them.

Poisson input and deletions are drawn on the device, with the same draws as `pinglab.spec.sampling`.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from pinglab.backends.torch.devices import upload
from pinglab.backends.torch.fused.gpu.launch import launch
from pinglab.backends.torch.fused.gpu.structure import BITS
from pinglab.backends.torch.fused.gpu.table import item, whole
from pinglab.backends.torch.fused.interface import get_scheduled_spikes, require_spike_memory
from pinglab.backends.torch.fused.layout import Layout, pad_to_word
from pinglab.simulation.request import Request
from pinglab.simulation.spikes import Spikes
from pinglab.simulation.stimuli import PoissonParameters, PoissonSpikes


@triton.jit
def _uniform(
    key: tl.tensor, presentation: tl.tensor, channels: tl.tensor, index: tl.tensor
) -> tl.tensor:
    """Float64 draws in (0, 1], one for each channel."""
    zeros = tl.full(channels.shape, 0, tl.uint32)
    low, high, _, _ = tl.philox(
        key,
        zeros + tl.cast(index, tl.uint32),
        channels.to(tl.uint32),
        zeros + presentation.to(tl.uint32),
        zeros + (presentation >> 32).to(tl.uint32),
    )
    top_bits = (high.to(tl.uint64) << 21) | (low >> 11).to(tl.uint64)
    return (top_bits + 1).to(tl.float64) * 2.0**-53


@triton.jit
def spare(
    population: tl.tensor, fired: tl.tensor, row: tl.tensor, cells: tl.tensor, step: tl.tensor
) -> tl.tensor:
    """Those of `fired` that every deletion on the population spares."""
    for number in range(whole(population, "n_deletions")):
        deletion = item(population, "deletions", number)
        presentation = whole(deletion, "first_presentation") + row
        probability = whole(deletion, "probability_bits").to(tl.float64, bitcast=True)
        index = whole(deletion, "first_step") + step
        fired &= _uniform(whole(deletion, "key"), presentation, cells, index) > probability
    return fired


@triton.jit(do_not_specialize=["n_channels", "n_steps", "at", "step_words", "presentation_words"])
def draw_trains(
    log_miss: tl.tensor,
    key_and_presentations: tl.tensor,
    raster: tl.tensor,
    n_channels: tl.int64,
    n_steps: tl.int64,
    at: tl.int64,
    step_words: tl.int64,
    presentation_words: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Set the bits of Bernoulli trains, given log(1 − probability) [presentation, channel]."""
    row = tl.program_id(0).to(tl.int64)
    key, presentation = tl.load(key_and_presentations), tl.load(key_and_presentations + 1 + row)
    words = raster + (row * presentation_words + at)
    for start in range(0, n_channels, BLOCK):
        channels = start + tl.arange(0, BLOCK)
        logs = tl.load(log_miss + row * n_channels + channels, channels < n_channels, other=0.0)
        running = logs < 0
        logs = tl.where(running, logs, -1.0)
        bits = (1 << (channels & 31)).to(tl.int32)
        steps = tl.full([BLOCK], -1.0, tl.float64)
        index = tl.full([], 0, tl.int32)
        while tl.max(running.to(tl.int32)) > 0:
            # The gap to the next spike is geometric.
            steps += 1 + tl.floor(tl.log(_uniform(key, presentation, channels, index)) / logs)
            running &= steps < n_steps
            places = tl.where(running, steps, 0.0).to(tl.int64) * step_words + (channels >> 5)
            tl.atomic_or(words + places, bits, running, sem="relaxed")
            index += 1


def create_raster(layout: Layout, request: Request, recent: dict[str, Tensor]) -> Tensor:
    """Create a raster that holds the scheduled spikes and the delay history `recent`."""
    shape = request.batch, layout.history_steps + request.n_steps, layout.n_columns // BITS
    raster = torch.zeros(shape, dtype=torch.int32, device=layout.prototype.device)
    for name, spikes in get_scheduled_spikes(request).items():
        if isinstance(spikes, PoissonSpikes) and spikes.poisson_parameters is not None:
            _draw_poisson(layout, raster, name, spikes.poisson_parameters)
        elif spikes.n_spikes:
            _write_events(layout, raster, name, spikes)
    for name, history in recent.items():
        if n_steps := min(len(history), layout.history_steps):
            words = _get_words(layout, raster, name)[:, : layout.history_steps][:, -n_steps:]
            words.copy_(_pack_bits(history[-n_steps:].transpose(0, 1)))
    return raster


def advance_history(layout: Layout, raster: Tensor, name: str, history: Tensor) -> Tensor:
    """Advance `history` [time, batch, cell] to the raster's last step."""
    words = _get_words(layout, raster, name)[:, layout.history_steps :][:, -len(history) :]
    latest = _unpack_bits(words).flatten(2)[:, :, : layout.sizes[name]]
    return torch.cat([history, latest.transpose(0, 1)])[-len(history) :]


def read_spikes(layout: Layout, raster: Tensor, name: str, n_spikes: int) -> Spikes:
    """Copy a population's spikes to the host as events, which synchronises."""
    require_spike_memory(n_spikes)
    words = _get_words(layout, raster, name)[:, layout.history_steps :]
    batch, n_steps, n_words = words.shape
    words = words.flatten()
    (offsets,) = words.nonzero(as_tuple=True)
    word_indices, bits = _unpack_bits(words[offsets]).nonzero(as_tuple=True)
    offsets = offsets[word_indices]
    indices = offsets // n_words * layout.sizes[name] + offsets % n_words * BITS + bits
    return Spikes(indices.cpu().numpy(), n_steps, batch, layout.sizes[name], layout.lowered.dt_ms)


def _get_words(layout: Layout, raster: Tensor, name: str) -> Tensor:
    first_word = layout.column_offsets[name] // BITS
    return raster.narrow(2, first_word, pad_to_word(layout.sizes[name]) // BITS)


def _get_shifts(words: Tensor) -> Tensor:
    return torch.arange(BITS, dtype=torch.int32, device=words.device)


def _pack_bits(spikes: Tensor) -> Tensor:
    padding = pad_to_word(spikes.shape[-1]) - spikes.shape[-1]
    bits = torch.nn.functional.pad(spikes.int(), (0, padding)).unflatten(-1, (-1, BITS))
    return (bits << _get_shifts(bits)).sum(-1, dtype=torch.int32)


def _unpack_bits(words: Tensor) -> Tensor:
    return (words[..., None] >> _get_shifts(words)) & 1 != 0


def _write_events(layout: Layout, raster: Tensor, name: str, spikes: Spikes) -> None:
    indices = upload(spikes.indices, raster.device)
    rows, cells = indices // spikes.n_cells, indices % spikes.n_cells
    rows += (rows // spikes.n_steps + 1) * layout.history_steps
    offsets = rows * raster.shape[2] + (layout.column_offsets[name] + cells) // BITS
    # No spike is repeated, so adding its bit sets it.
    raster.view(-1).index_add_(0, offsets, (1 << cells % BITS).int())


def _draw_poisson(layout: Layout, raster: Tensor, name: str, parameters: PoissonParameters) -> None:
    probability, key, presentations = parameters
    key_and_presentations = np.concatenate([[key.view(np.int64)], presentations])
    launch(
        draw_trains,
        (len(raster),),
        torch.log1p(-upload(probability, raster.device)),
        upload(key_and_presentations, raster.device),
        raster,
        layout.sizes[name],
        raster.shape[1] - layout.history_steps,
        layout.history_steps * raster.stride(1) + layout.column_offsets[name] // BITS,
        raster.stride(1),
        raster.stride(0),
        256,
        n_warps=8,
    )
