"""Interventions on the spikes that a population sends. None affects resets or refractoriness.

Any sequence of them reduces to a `Transmission`, which is all that a backend implements.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field, InstanceOf

from pinglab.arguments.frozen import Frozen, NonNegative, Positive, Seed
from pinglab.errors import InputError, require_choice
from pinglab.io.kernel_cache import compile_cached
from pinglab.io.memory import require_memory
from pinglab.models.timesteps import MAX_STEPS, floor_to_steps
from pinglab.simulation.spikes import Spikes
from pinglab.simulation.state import InsertionCursors, State
from pinglab.spec import Normal, Spec
from pinglab.spec.populations import Name
from pinglab.spec.random_streams import derive_stream_key
from pinglab.spec.sampling import advance_trains, sample_uniforms

# A step is one 32-bit word of the generator's counter.
MAX_CLOCK_STEPS = 2**32


@dataclass(frozen=True)
class Deletion:
    """Drops a spike whose draw, keyed by presentation, cell and step, is at most `probability`."""

    key: np.uint64
    probability: float

    def compute_keep_mask(
        self, presentations: np.ndarray, cells: np.ndarray, steps: np.ndarray
    ) -> np.ndarray:
        return sample_uniforms(self.key, presentations, cells, steps) > self.probability


@dataclass(frozen=True)
class Transmission:
    """A population sends its fired spikes that no deletion drops, plus `added`."""

    deletions: tuple[Deletion, ...]
    added: Spikes
    presentations: np.ndarray  # the indices that key each row's draws
    first_step: int = 0  # the state's clock at the start of the call
    # The insertion cursors of the call's initial and final state.
    initial_cursors: InsertionCursors = field(default_factory=dict)
    final_cursors: InsertionCursors = field(default_factory=dict)

    @property
    def is_muted(self) -> bool:
        """Whether all of the population's fired spikes are dropped."""
        return any(deletion.probability == 1 for deletion in self.deletions)

    def compute_keep_mask(self, rows: np.ndarray, cells: np.ndarray, step: int) -> np.ndarray:
        """Which spikes fired at `step` are sent. `step` counts from the start of the call."""
        keep_mask = np.ones(len(cells), bool)
        presentations, steps = self.presentations[rows], np.full(len(cells), self.first_step + step)
        for deletion in self.deletions:
            keep_mask &= deletion.compute_keep_mask(presentations, cells.astype(np.int64), steps)
        return keep_mask


_MUTED = (Deletion(np.uint64(0), 1.0),)


class Intervention(Frozen):
    """A change to the spikes that `population` sends, for a call's `interventions`."""

    population: Name = Field(kw_only=False)

    def __init__(self, population: str, **fields: Any) -> None:
        super().__init__(population=population, **fields)

    @abstractmethod
    def apply(self, transmission: Transmission, purpose: str) -> Transmission:
        """Return the modified `transmission`. `purpose` keys this intervention's random stream."""


class Delete(Intervention):
    """Drop each spike of `population` with `probability`, drawn from `seed`."""

    probability: Annotated[NonNegative, Field(le=1)]
    seed: Seed = 0

    def apply(self, transmission: Transmission, purpose: str) -> Transmission:
        deletion = Deletion(np.uint64(derive_stream_key(self.seed, purpose)), self.probability)
        added = transmission.added
        presentations = transmission.presentations[added.presentations]
        steps = transmission.first_step + added.steps
        keep_mask = deletion.compute_keep_mask(presentations, added.cells, steps)
        added = replace(added, indices=added.indices[keep_mask])
        return replace(transmission, deletions=(*transmission.deletions, deletion), added=added)


class Insert(Intervention):
    """Add Poisson spikes at `rate_hz` per cell, drawn from `seed`, up to one spike per step."""

    rate_hz: NonNegative
    seed: Seed = 0

    def apply(self, transmission: Transmission, purpose: str) -> Transmission:
        added = transmission.added
        probability = self.rate_hz * added.dt_ms / 1000
        if probability > 1:
            raise InputError(
                f"Insert: rate_hz = {self.rate_hz}: must be at most {1000 / added.dt_ms:g}, "
                f"which is one spike per step at dt_ms = {added.dt_ms}"
            )
        if probability == 0:
            return transmission
        n_slots, start = added.n_steps * added.n_cells, transmission.first_step
        spike_count = probability * n_slots * added.batch
        require_memory(32 * spike_count, "the inserted spikes", "use a smaller batch")
        # Each presentation has one train over its [time, cell] slots, continued by later calls.
        key, presentations = derive_stream_key(self.seed, purpose), transmission.presentations
        trains = [(key, probability, added.n_cells, index) for index in presentations.tolist()]
        # Each spike consumes one draw and one slot, so no earlier spike has used this draw index.
        new_cursor = start * added.n_cells, -1
        initial_cursors = transmission.initial_cursors
        cursors = np.array([initial_cursors.get((*train, start), new_cursor) for train in trains])
        indices = advance_trains(np.uint64(key), probability, presentations, n_slots, cursors)
        if added.n_spikes:
            indices = np.union1d(indices, added.indices)
        final_cursors = dict(transmission.final_cursors)
        for train, (draw_index, last_slot) in zip(trains, cursors.tolist(), strict=True):
            final_cursors[*train, start + added.n_steps] = draw_index, last_slot
        added = replace(added, indices=indices)
        return replace(transmission, added=added, final_cursors=final_cursors)


class Replay(Intervention):
    """Send `spikes` instead of the population's own. Their shape and `dt_ms` must be the call's."""

    spikes: InstanceOf[Spikes]

    def apply(self, transmission: Transmission, purpose: str) -> Transmission:
        actual, expected = ([*s.shape, s.dt_ms] for s in (self.spikes, transmission.added))
        if actual != expected:
            raise InputError(
                f"Replay of {self.population!r}: spikes has [time, batch, cell, dt_ms] = "
                f"{actual}, where this call needs {expected}; record them from the same input"
            )
        added = replace(transmission.added, indices=self.spikes.indices)
        return replace(transmission, deletions=_MUTED, added=added)


class _Jitter(Intervention):
    """Shifts spikes in time, preserving every cell's spike count in every presentation."""

    sigma_ms: NonNegative
    seed: Seed = 0

    @abstractmethod
    def _propose_steps(self, transmission: Transmission, key: np.uint64) -> np.ndarray:
        """The new step of each added spike, within the call but before collisions are resolved."""

    def apply(self, transmission: Transmission, purpose: str) -> Transmission:
        if not transmission.is_muted:
            raise InputError(
                f"{type(self).__name__} of {self.population!r}: spikes not yet fired cannot be "
                f"moved; record them, and put Replay({self.population!r}, spikes=...) first"
            )
        spikes = transmission.added
        if spikes.n_spikes == 0:
            return transmission
        key = np.uint64(derive_stream_key(self.seed, purpose))
        steps = self._propose_steps(transmission, key)
        return replace(transmission, added=move_spikes(spikes, steps))

    def _compute_shifts(self, draws: np.ndarray, dt_ms: float) -> np.ndarray:
        shift_steps = Normal(mean=0, sd=min(self.sigma_ms / dt_ms, MAX_STEPS))
        return np.rint(shift_steps.quantiles(draws)).astype(np.int64)


class IndependentJitter(_Jitter):
    """Shift each spike of `population` by an independent Gaussian draw with SD `sigma_ms`.

    Shifts are rounded to steps and reflected at the ends of the call. `population` must be an
    input or follow a `Replay`; otherwise the call raises `InputError`.
    """

    def _propose_steps(self, transmission: Transmission, key: np.uint64) -> np.ndarray:
        spikes, steps = transmission.added, transmission.added.steps
        presentations = transmission.presentations[spikes.presentations]
        draws = sample_uniforms(key, presentations, spikes.cells, transmission.first_step + steps)
        shifts = self._compute_shifts(draws, spikes.dt_ms)
        return reflect_into_range(steps + shifts, 0, spikes.n_steps - 1)


class GroupJitter(_Jitter):
    """Shift all spikes in each window of `window_ms` by one Gaussian draw with SD `sigma_ms`.

    Shifts are rounded to steps and reflected so that the group stays within the call. `population`
    must be an input or follow a `Replay`; otherwise the call raises `InputError`.
    """

    window_ms: Positive = 22.8

    def _propose_steps(self, transmission: Transmission, key: np.uint64) -> np.ndarray:
        spikes, dt_ms = transmission.added, transmission.added.dt_ms
        window_steps = floor_to_steps(self.window_ms, dt_ms, "window_ms")
        if window_steps == 0:
            raise InputError(f"window_ms = {self.window_ms}: must be at least dt_ms = {dt_ms}")
        steps, rows = spikes.steps, spikes.presentations
        windows = (transmission.first_step + steps) // window_steps
        # Spikes are sorted by presentation and step, so each group is contiguous.
        starts = np.flatnonzero(np.diff(rows * spikes.n_steps + windows, prepend=-1))
        sizes = np.diff(starts, append=len(steps))
        presentations = transmission.presentations[rows[starts]]
        draws = sample_uniforms(key, presentations, np.zeros_like(starts), windows[starts])
        lowest, highest = -steps[starts], spikes.n_steps - 1 - steps[starts + sizes - 1]
        shifts = reflect_into_range(self._compute_shifts(draws, dt_ms), lowest, highest)
        return steps + np.repeat(shifts, sizes)


def reflect_into_range(
    values: np.ndarray, lowest: np.ndarray | int, highest: np.ndarray | int
) -> np.ndarray:
    """Reflect integers at the bounds until they lie in `lowest`…`highest`."""
    width = np.subtract(highest, lowest)
    return lowest + width - np.abs((values - lowest) % np.maximum(2 * width, 1) - width)


def move_spikes(spikes: Spikes, steps: np.ndarray) -> Spikes:
    """Move each spike to its entry of `steps`, or to the nearest free step if that is occupied."""
    if steps.shape != spikes.indices.shape or ((steps < 0) | (steps >= spikes.n_steps)).any():
        raise InputError(f"steps must give each spike a step from 0 to {spikes.n_steps - 1}")
    indices = _resolve_collisions(
        spikes.presentations, steps, spikes.cells, spikes.n_steps, spikes.n_cells
    )
    indices.sort()
    return replace(spikes, indices=indices)


@compile_cached
def _resolve_collisions(
    rows: np.ndarray, steps: np.ndarray, cells: np.ndarray, n_steps: int, n_cells: int
) -> np.ndarray:
    slots = np.full(len(rows), -1)
    occupied = np.zeros(n_steps * n_cells, np.bool_)
    first = 0
    while first < len(rows):
        stop = np.searchsorted(rows, rows[first], "right")
        # The first pass assigns spikes whose step is free; the second searches for the rest.
        for max_attempts in (1, 2 * n_steps):
            for spike in range(first, stop):
                attempt = 0
                while slots[spike] < 0 and attempt < max_attempts:
                    step = steps[spike] + ((attempt + 1) // 2 if attempt % 2 else -attempt // 2)
                    slot = step * n_cells + cells[spike]
                    if 0 <= step < n_steps and not occupied[slot]:
                        occupied[slot], slots[spike] = True, slot
                    attempt += 1
        occupied[slots[first:stop]] = False
        first = stop
    return rows * (n_steps * n_cells) + slots


def build_transmissions(
    spec: Spec,
    interventions: Iterable[Intervention],
    inputs: Mapping[str, Spikes],
    n_steps: int,
    presentations: np.ndarray,
    state: State[Any],
) -> dict[str, Transmission]:
    """Apply interventions in order, for each population that they name, from `state`'s clock."""
    transmissions: dict[str, Transmission] = {}
    counts = Counter[tuple[str, str]]()
    senders = [p.name for p in spec.populations if p not in spec.outputs]
    for intervention in interventions:
        kind = type(intervention).__name__
        if not isinstance(intervention, Intervention):
            raise InputError(
                f"interventions contains a {kind}; it takes Delete, Insert, Replay and the "
                "jitters. Projections change through `rewire`"
            )
        name = intervention.population
        require_choice(f"{kind}: population", name, senders)
        if state.elapsed_steps + n_steps > MAX_CLOCK_STEPS:
            raise InputError(
                f"state.elapsed_steps = {state.elapsed_steps:,}: a run with interventions must end "
                f"by step {MAX_CLOCK_STEPS:,}; pass dataclasses.replace(state, elapsed_steps=0) "
                "with a new first_presentation"
            )
        if name not in transmissions:
            shape = n_steps, len(presentations), spec.population(name).size
            indices = inputs[name].indices if name in inputs else np.empty(0, np.int64)
            deletions = _MUTED if name in inputs else ()
            added = Spikes(indices, *shape, spec.dt_ms)
            transmissions[name] = Transmission(
                deletions, added, presentations, state.elapsed_steps, state.insertion_cursors
            )
        counts[kind, name] += 1
        purpose = f"{kind}/{name}/{counts[kind, name]}"
        transmissions[name] = intervention.apply(transmissions[name], purpose)
    return transmissions
