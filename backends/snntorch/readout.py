"""A spec's output populations as `snntorch.Leaky` layers, in float64."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import snntorch
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn

from pinglab.arguments import check_arguments
from pinglab.arguments.arrays import to_numpy
from pinglab.errors import InputError
from pinglab.simulation.autograd import create_input_guard
from pinglab.simulation.request import find_spike_gradients, to_input_spikes
from pinglab.simulation.spikes import Spikes
from pinglab.simulation.state import State
from pinglab.spec import OutputLIF, Projection, Spec
from pinglab.spec.connectivity import Pattern


@dataclass(frozen=True)
class ReadoutActivity:
    """The result of a `Readout`, in float64. Dicts are keyed by output population."""

    logits: Tensor  # [batch, class]
    spikes: dict[str, Tensor]  # [time, batch, cell]
    voltage: dict[str, Tensor]  # before the reset, [time, batch, cell]
    final: dict[str, Tensor]  # after the last reset, [batch, cell]


class Readout(nn.Module):
    """A spec's output populations and the projections onto them, as a trainable module.

    Parameters
    ----------
    spec, weights
        The network, and arrays by projection as `pinglab.draw_weights` returns them.
    """

    @check_arguments
    def __init__(self, spec: Spec, weights: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        self.spec = spec
        self.projections = [
            projection for projection in spec.projections if projection.receptor is None
        ]
        # A list, since a ParameterDict refuses some valid projection names.
        self.matrices = nn.ParameterList(
            nn.Parameter(
                torch.tensor(weights[projection.name], dtype=torch.float64), projection.trainable
            )
            for projection in self.projections
        )

    @property
    def weights(self) -> dict[str, Tensor]:
        """The parameters by projection: [source, target], or [synapse] if it is sparse."""
        names = (projection.name for projection in self.projections)
        return dict(zip(names, self.matrices, strict=True))

    @check_arguments
    def forward(
        self, spikes: Mapping[str, Spikes], state: State[Any] | None = None
    ) -> ReadoutActivity:
        """Simulate the outputs from `state`, given their sources' `spikes` by population."""
        sources = find_spike_gradients({f"spikes[{name!r}]": spikes[name] for name in spikes})
        spikes = {name: spikes[name].numpy() for name in spikes}
        for name in (projection.source for projection in self.projections):
            if name not in spikes:
                raise InputError(f"spikes has the keys {list(spikes)}; add the source {name!r}")
            to_input_spikes(
                self.spec, spikes[name], f"spikes[{name!r}]", self.spec.population(name).size
            )
        n_steps, batch, _ = next(iter(spikes.values())).shape
        initial = (state.validate() if state else State.initial(self.spec, batch)).map(to_numpy)
        logits = [torch.empty(batch, 0, dtype=torch.float64)]
        fired, voltage, final = {}, {}, {}
        for outputs in self.spec.outputs:
            name = outputs.name
            drive = torch.zeros(n_steps, batch, outputs.size, dtype=torch.float64)
            for field, source in sources.items():
                drive = drive + create_input_guard(field, source, drive)
            for projection, weights in zip(self.projections, self.matrices, strict=True):
                if projection.target == name:
                    delayed = self._delay_spikes(projection, spikes[projection.source], initial)
                    drive = drive + _sum_weights(delayed, weights, self.spec.pattern(projection))
            membrane = torch.tensor(initial.output[name], dtype=torch.float64)
            fired[name], voltage[name], final[name] = self._integrate(outputs, drive, membrane)
            logits.append(
                fired[name].sum(0) if outputs.readout == "count" else voltage[name].mean(0)
            )
        return ReadoutActivity(torch.cat(logits, dim=1), fired, voltage, final)

    if TYPE_CHECKING:
        __call__ = forward

    def _delay_spikes(self, projection: Projection, spikes: Spikes, state: State[Any]) -> Spikes:
        history = Spikes.from_dense(state.recent_spikes[projection.source], spikes.dt_ms)
        first = history.n_steps - self.spec.delay_steps(projection)
        return Spikes.join_in_time([history, spikes]).take_steps(first, first + spikes.n_steps)

    def _integrate(
        self, outputs: OutputLIF, drive: Tensor, membrane: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        beta = math.exp(-self.spec.dt_ms / outputs.tau_ms)
        # Neither built-in reset is the model's, and snnTorch stores a plain float as float32.
        lif = snntorch.Leaky(
            beta=torch.tensor(beta, dtype=torch.float64),
            threshold=torch.tensor(outputs.threshold, dtype=torch.float64),
            spike_grad=partial(_fire, slope=self.spec.surrogate_slope),
            reset_mechanism="none",
        )
        # snnTorch's global list would keep the layer, and its graph, alive indefinitely.
        snntorch.SpikingNeuron.instances.remove(lif)
        spike_steps, voltage_steps = [], []
        for current in (1 - beta) / self.spec.dt_ms * drive:
            spikes, membrane = lif(current, membrane)
            spike_steps.append(spikes)
            voltage_steps.append(membrane)
            membrane = membrane - outputs.threshold * spikes
        return torch.stack(spike_steps), torch.stack(voltage_steps), membrane


def _fire(x: Tensor, slope: float) -> Tensor:
    """A step at x ≥ 0, with the derivative of the fast sigmoid k·x / (1 + k·|x|)."""
    # The same sigmoid less a constant on each side, whose derivative autograd finds without
    # cancellation however far x is from 0.
    side = torch.where(x >= 0, 1, -1)
    smooth = -side / (1 + slope * (side * x))
    return (x >= 0).to(x.dtype) + (smooth - smooth.detach())


def _build_incidence(rows: np.ndarray, columns: np.ndarray, *shape: int) -> csr_array:
    return csr_array((np.ones(len(rows)), (rows, columns)), shape)


def _sum_weights(spikes: Spikes, weights: Tensor, pattern: Pattern | None) -> Tensor:
    """Sum the weights of `spikes` to [time, batch, target], without making the spikes dense."""
    if pattern is not None:
        # Each spike and each synapse of its cell make one event.
        rows = spikes.steps * spikes.batch + spikes.presentations
        fired = _build_incidence(rows, spikes.cells, spikes.n_steps * spikes.batch, spikes.n_cells)
        synapses = np.arange(len(pattern))
        outgoing = _build_incidence(pattern.sources, synapses, spikes.n_cells, len(pattern))
        rows, synapses = (indices.astype(np.int64) for indices in (fired @ outgoing).nonzero())
        coordinates = torch.from_numpy(rows), torch.from_numpy(pattern.targets[synapses]).long()
        sums = weights.new_zeros(fired.shape[0], pattern.shape[1])
        sums = sums.index_put(coordinates, weights[torch.from_numpy(synapses)], accumulate=True)
        return sums.reshape(spikes.n_steps, spikes.batch, -1)
    row_offsets = np.arange(spikes.batch * spikes.n_steps) * spikes.n_cells
    starts = torch.from_numpy(np.searchsorted(spikes.indices, row_offsets))
    sums = nn.functional.embedding_bag(torch.from_numpy(spikes.cells), weights, starts, mode="sum")
    return sums.reshape(spikes.batch, spikes.n_steps, -1).transpose(0, 1)
