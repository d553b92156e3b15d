"""Input spikes, drawn outside the backends so that all get the same values."""

from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt

from pinglab.arguments import check_arguments
from pinglab.arguments.arrays import require_all, require_constant, to_real_array
from pinglab.errors import InputError
from pinglab.io.memory import require_memory
from pinglab.models.timesteps import to_presentation_steps
from pinglab.simulation.spikes import Spikes, require_no_gradient, require_range
from pinglab.spec.random_streams import derive_stream_key
from pinglab.spec.sampling import sample_trains

_BYTES_PER_SPIKE = 24


class PoissonParameters(NamedTuple):
    """The values that determine a batch of Poisson trains."""

    probability: np.ndarray  # of a spike per step, float64 [batch, channel]
    key: np.uint64
    presentations: np.ndarray  # the int64 indices that key each row's draws


class PoissonSpikes(Spikes):
    """Spikes that are drawn when first read. The GPU engine draws the same ones on the device."""

    # None in a copy that `dataclasses.replace` has changed.
    poisson_parameters: PoissonParameters | None = None

    @classmethod
    def from_parameters(cls, parameters: PoissonParameters, n_steps: int, dt_ms: float) -> Self:
        batch, n_channels = parameters.probability.shape
        spikes = cls(np.empty(0, np.int64), n_steps, batch, n_channels, dt_ms)
        del vars(spikes)["indices"]
        vars(spikes)["poisson_parameters"] = parameters
        return spikes

    @cached_property
    def indices(self) -> np.ndarray:
        assert self.poisson_parameters is not None
        probability, key, presentations = self.poisson_parameters
        indices = sample_trains(probability, self.n_steps, key, presentations)
        indices.sort()
        indices.flags.writeable = False
        return indices

    @check_arguments
    def take_presentations(self, start: int, stop: int) -> Spikes:
        if self.poisson_parameters is None or "indices" in vars(self):
            return super().take_presentations(start, stop)
        require_range("presentations", start, stop, self.batch)
        probability, key, presentations = self.poisson_parameters
        parameters = PoissonParameters(probability[start:stop], key, presentations[start:stop])
        return self.from_parameters(parameters, self.n_steps, self.dt_ms)


@check_arguments
def poisson(
    intensities: npt.ArrayLike,
    rate_hz: npt.ArrayLike = 25.0,
    duration_ms: float = 200.0,
    dt_ms: float = 0.1,
    seed: int = 0,
    *,
    purpose: str = "input",
    presentations: npt.ArrayLike | None = None,
) -> Spikes:
    """Encode intensities as spikes, with probability intensity × rate × dt per channel and step.

    Parameters
    ----------
    intensities
        [batch, channel], from 0 to 1.
    rate_hz
        The rate at intensity 1: a scalar, or [batch].
    duration_ms, dt_ms
        The duration is rounded down to whole steps. `dt_ms` must be the spec's.
    seed, purpose, presentations
        A row's draws depend only on `seed`, `purpose` and its integer in `presentations` [batch]
        (by default 0, 1, 2, …), so a data set's encoding does not depend on its batching.

    Raises
    ------
    InputError
        If an array has a wrong shape or range, or the spikes would not fit in memory.
    """
    n_steps = to_presentation_steps(duration_ms, dt_ms)
    require_no_gradient(intensities, "intensities")
    levels = to_real_array(intensities, "intensities")
    if levels.ndim != 2:
        raise InputError(
            f"intensities has shape {list(levels.shape)}; reshape it to [batch, channel]"
        )
    in_range = (levels >= 0) & (levels <= 1)
    require_all(in_range, levels, "intensities", "must lie in 0…1; divide 0–255 pixels by 255")
    batch = len(levels)

    require_constant(rate_hz, "rate_hz")
    rates_hz = to_real_array(rate_hz, "rate_hz").astype(np.float64)
    if rates_hz.shape not in ((), (batch,)):
        raise InputError(f"rate_hz has shape {list(rates_hz.shape)}; give one rate, or {batch}")
    max_hz = 1000 / dt_ms
    hint = f"must lie between 0 and {max_hz:g}, which is one spike per step at dt_ms = {dt_ms}"
    require_all((rates_hz >= 0) & (rates_hz <= max_hz), rates_hz, "rate_hz", hint)
    presentations = np.arange(batch) if presentations is None else presentations
    row_indices = to_real_array(presentations, "presentations")
    if row_indices.shape != (batch,) or row_indices.dtype.kind not in "iu":
        raise InputError(f"presentations must be {batch} integers, one for each row")

    peak = np.minimum(rates_hz * dt_ms / 1000, 1).reshape(-1, 1)
    probability = np.ascontiguousarray(levels * peak, np.float64)
    spike_bytes = probability.sum() * n_steps * _BYTES_PER_SPIKE
    require_memory(spike_bytes, "the input spikes", "use a smaller batch or a shorter duration_ms")
    key = np.uint64(derive_stream_key(seed, purpose))
    parameters = PoissonParameters(probability, key, row_indices.astype(np.int64))
    return PoissonSpikes.from_parameters(parameters, n_steps, dt_ms)


@check_arguments
def silence(duration_ms: float, dt_ms: float = 0.1, n_channels: int = 0, batch: int = 1) -> Spikes:
    """Return spikes [time, batch, channel] with no events, to run a spec on tonic drive alone.

    `dt_ms` and `n_channels` must be the spec's. Raises `InputError` if `duration_ms` < `dt_ms`.
    """
    n_steps = to_presentation_steps(duration_ms, dt_ms)
    return Spikes(np.empty(0, np.int64), n_steps, batch, n_channels, dt_ms)
