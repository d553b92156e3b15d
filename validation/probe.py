"""Find a stimulus and a copy of the weights under which a network's populations fire.

A wrong delay or refractory period has no effect in a silent network, so agreement there proves
little.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from pinglab.arguments import check_arguments
from pinglab.backends import compile
from pinglab.backends.torch.threads import use_one_thread
from pinglab.models.timesteps import floor_to_steps
from pinglab.simulation.spikes import Spikes
from pinglab.simulation.state import State
from pinglab.simulation.stimuli import poisson
from pinglab.spec import ConductanceLIF, OutputLIF, Projection, Spec, draw_weights
from pinglab.spec.random_streams import make_generator
from pinglab.validation.report import Case, Check

_INITIAL_RATE_HZ = 25.0
_SCALE_FACTOR = 4
_MAX_RATE_INCREASES, _MAX_WEIGHT_INCREASES = 2, 10
# An input that fires at every step would hide its delays.
_MAX_SPIKES_PER_STEP = 0.5
_MIN_STEPS, _MAX_STEPS, _MAX_DELAY_STEPS = 200, 2000, 5000
_MIN_BATCH, _MAX_BATCH = 2, 13
_TRACE_VALUE_BUDGET = 12_000_000


@check_arguments
@dataclass(frozen=True)
class Probe:
    """A network with a stimulus, as `make_probe` returns it.

    Attributes
    ----------
    weights, notes
        Every projection's weights, and how they differ from those given.
    x, seed, rate_hz
        The Poisson stimulus, its seed and its peak rate.
    spikes
        The spike count by population, on the eager engine in float64.
    state
        The starting state, or None for the spec's initial state.
    """

    spec: Spec = field(repr=False)
    weights: dict[str, np.ndarray] = field(repr=False)
    x: Spikes
    seed: int
    rate_hz: float
    spikes: dict[str, int]
    notes: tuple[str, ...]
    state: State[Any] | None = field(default=None, repr=False)

    @property
    def silent(self) -> dict[str, str]:
        """The populations that never fired, each with the reason."""
        populations: list[ConductanceLIF | OutputLIF] = [*self.spec.hidden, *self.spec.outputs]
        return {p.name: self._explain_silence(p) for p in populations if not self.spikes[p.name]}

    def build_case(self, name: str, checks: Iterable[Check]) -> Case:
        """Combine `checks` that ran on this probe with its description."""
        stimulus = {
            "rate_hz": self.rate_hz,
            "duration_ms": self.x.duration_ms,
            "presentations": self.x.batch,
            "seed": self.seed,
        }
        notes = self.notes + tuple(
            f"{projection.name!r} delivered no spike: its delay is longer than the stimulus"
            for projection in self.spec.projections
            if self.spec.delay_steps(projection) >= self.x.n_steps - 1
        )
        return Case(name, tuple(checks), stimulus, self.spikes, self.silent, notes)

    def check_activity(self) -> list[Check]:
        """One failed check if cells have thresholds but none fired, and otherwise no check."""
        can_fire = self.spec.outputs or any(cells.has_threshold for cells in self.spec.hidden)
        if any(self.spikes.values()) or not can_fire:
            return []
        failure = (
            "no cell fired, even with the drive and weights raised, so the comparison is not "
            "valid; check the thresholds and reversal potentials, and that inputs reach the cells"
        )
        return [Check("the network fires", {}, failure)]

    def _explain_silence(self, cells: ConductanceLIF | OutputLIF) -> str:
        if isinstance(cells, ConductanceLIF) and not cells.has_threshold:
            return "it has no threshold"
        if any(p.target == cells.name for p in _find_driving_projections(self.spec, self.spikes)):
            return "it stays below threshold even with its drive raised"
        return "nothing that fires can excite it to threshold"


@check_arguments
def make_probe(
    spec: Spec,
    weights: Mapping[str, npt.ArrayLike] | None = None,
    seed: int = 42,
    duration_ms: float = 100.0,
    adjust_weights: bool = True,
) -> Probe:
    """Raise the input rate, then the weights, until each population fires.

    The target is a mean of one spike per cell and presentation. If it is not reached, the probe
    with the fewest silent populations is returned.

    Parameters
    ----------
    weights, seed
        The weights to start from, which are not modified. The rest are drawn from `seed`.
    duration_ms
        The stimulus duration. It is clipped to 200–2,000 steps, and the delays are added.
    adjust_weights
        Whether a copy of the weights may be scaled, and an all-zero matrix replaced.

    Raises
    ------
    InputError
        If a weight is negative, not finite or of the wrong shape.
    """
    arrays = draw_weights(spec, seed, weights)
    nonempty = [p for p in spec.projections if arrays[p.name].size]
    all_zero = [p for p in nonempty if adjust_weights and not arrays[p.name].any()]
    arrays |= {p.name: _draw_substitute_weights(spec, p, seed) for p in all_zero}
    n_steps, batch = _choose_stimulus_shape(spec, duration_ms)
    duration_ms = n_steps * spec.dt_ms
    intensities = make_generator(seed, "validation/intensities").random((batch, spec.n_channels))

    def run_probe(rate_hz: float, factors: Mapping[str, int]) -> Probe:
        rate_hz = min(rate_hz, _MAX_SPIKES_PER_STEP * 1000 / spec.dt_ms)
        x = poisson(intensities, rate_hz, duration_ms, spec.dt_ms, seed, purpose="validation")
        scaled = arrays | {name: arrays[name] * factor for name, factor in factors.items()}
        with torch.no_grad(), use_one_thread():
            counts = compile(spec, engine="eager", weights=scaled, dtype="float64")(x).counts
        notes = (
            *(f"{p.name!r} is all 0, so random weights replaced it" for p in all_zero),
            *(f"a copy of {name!r} was scaled by {factor}" for name, factor in factors.items()),
        )
        spikes = {name: int(values.sum()) for name, values in counts.items()}
        return Probe(spec, scaled, x, seed, rate_hz, spikes, notes)

    def find_weak(probe: Probe) -> list[str]:
        return [
            projection.name
            for projection in _find_driving_projections(spec, probe.spikes)
            if probe.spikes[projection.target] < batch * spec.population(projection.target).size
        ]

    factors: dict[str, int] = {}
    best = probe = run_probe(_INITIAL_RATE_HZ, factors)
    n_rate_increases = _MAX_RATE_INCREASES if spec.inputs else 0
    for attempt in range(n_rate_increases + _MAX_WEIGHT_INCREASES * adjust_weights):
        if not (weak := find_weak(probe)):
            break
        if attempt < n_rate_increases:
            probe = run_probe(probe.rate_hz * _SCALE_FACTOR, factors)
        else:
            factors |= {name: factors.get(name, 1) * _SCALE_FACTOR for name in weak}
            probe = run_probe(probe.rate_hz, factors)
        # A tie keeps the earlier probe, which is closer to the given weights.
        best = min(best, probe, key=lambda probe: (len(probe.silent), len(find_weak(probe))))
    return best


def _choose_stimulus_shape(spec: Spec, duration_ms: float) -> tuple[int, int]:
    """A step count that exceeds the delays, and a batch size, whose traces fit the budget."""
    n_traces = sum(
        cells.size * (1 + len(spec.receptors_on(cells.name)))
        for cells in spec.hidden + spec.outputs
    )
    budget_steps = 3 * _TRACE_VALUE_BUDGET // (_MIN_BATCH * n_traces)
    requested_steps = min(floor_to_steps(duration_ms, spec.dt_ms), _MAX_STEPS, budget_steps)
    delay_steps = sum(map(spec.delay_steps, spec.projections))
    n_steps = max(requested_steps, _MIN_STEPS) + min(delay_steps, _MAX_DELAY_STEPS, budget_steps)
    batch = np.clip(_TRACE_VALUE_BUDGET // (n_steps * n_traces), _MIN_BATCH, _MAX_BATCH)
    return n_steps, int(batch)


def _find_driving_projections(spec: Spec, spikes: Mapping[str, int]) -> list[Projection]:
    """The projections that carry spikes, and can bring their target to threshold."""

    def is_excitatory(projection: Projection) -> bool:
        if projection.receptor is None:
            return True
        threshold_mv = float(np.min(spec.cells(projection.target).threshold_mv))
        return spec.receptor(projection.receptor).reversal_mv > threshold_mv

    return [p for p in spec.projections if spikes.get(p.source, True) and is_excitatory(p)]


def _draw_substitute_weights(spec: Spec, projection: Projection, seed: int) -> np.ndarray:
    """Weights whose sum onto a cell is near its leak conductance, or an output's threshold."""
    target = spec.population(projection.target)
    if isinstance(target, OutputLIF):
        total = target.threshold
    else:
        total = float(np.mean(spec.cells(target.name).leak_us))
    generator = make_generator(seed, f"validation/weights/{projection.name}")
    draws = generator.uniform(0.5, 1.5, spec.weight_shape(projection))
    return draws * total / max(spec.fan_in(projection), 1)
