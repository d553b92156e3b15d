"""Labelled spike events, and their assignment to timesteps."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from pinglab.arguments import check_arguments
from pinglab.arguments.arrays import require_all, to_numpy, to_real_array
from pinglab.data.labelled import (
    DEFAULT_DURATION_MS,
    DEFAULT_RATE_HZ,
    Labelled,
    Rows,
    copy_dataset,
    set_attributes,
    validate_labels,
)
from pinglab.data.options import MS_PER_UNIT, Late, Repeats, TimeUnit, format_option
from pinglab.errors import InputError
from pinglab.models.timesteps import to_presentation_steps
from pinglab.models.units import contains_quantity, convert_quantities
from pinglab.simulation.spikes import Spikes
from pinglab.spec.populations import MAX_POPULATION_SIZE


class Tally(NamedTuple):
    """The number of events, and how many of them the assignment to timesteps changes."""

    events: int
    merged: int  # into another event of their channel and step
    deferred: int  # to their channel's next free step
    dropped: int  # past the end


@check_arguments
@dataclass(frozen=True, eq=False, repr=False, init=False)
class EventDataset(Labelled):
    """Labelled spike events, which are presented as they are.

    Parameters
    ----------
    times, channels
        One array of each per presentation, with one element per event. Channels count from 0.
    labels
        [presentation]: class indices, from 0.
    time_unit
        The unit of plain `times`. Brian2 and Neo quantities are converted to it.
    n_channels
        By default one more than the highest channel, or a spec's count if that is larger.
    repeats
        A channel's second event in one step is an error ("refuse"), moves to the next free step
        ("defer"), or is counted once ("merge").
    late
        An event past the end of the presentation is an error ("refuse"), or is dropped ("drop").
    names
        [presentation]: identifiers for error messages.

    Raises
    ------
    InputError
        If a time or a channel is out of range, or the shapes disagree.
    """

    is_random = False

    times: tuple[np.ndarray, ...]
    channels: tuple[np.ndarray, ...]
    labels: np.ndarray
    time_unit: TimeUnit
    n_channels: int
    repeats: Repeats
    late: Late
    names: np.ndarray
    _is_channel_count_inferred = False

    def __init__(
        self,
        times: Collection[ArrayLike],
        channels: Collection[ArrayLike],
        labels: ArrayLike,
        *,
        time_unit: TimeUnit,
        n_channels: int = 0,
        repeats: Repeats = "refuse",
        late: Late = "refuse",
        names: ArrayLike | None = None,
    ) -> None:
        if n_channels < 0:
            raise InputError(f"n_channels = {n_channels}: must be 1 or more, or 0 to infer it")
        if not 0 < len(times) == len(channels):
            raise InputError(
                f"times has {len(times)} presentations and channels {len(channels)}; "
                "give an array of each for every presentation, with one or more"
            )
        names = np.arange(len(times)) if names is None else to_numpy(names, "names")
        if names.shape != (len(times),):
            raise InputError(
                f"names has shape {list(names.shape)}; give {len(times)}, one per presentation"
            )
        times = [_convert_times(t, time_unit, f"times[{row}]") for row, t in enumerate(times)]
        pairs = enumerate(zip(times, channels, strict=True))
        events = [validate_events(*pair, n_channels, f"[{row}]") for row, pair in pairs]
        set_attributes(
            self,
            times=tuple(pair[0] for pair in events),
            channels=tuple(pair[1] for pair in events),
            labels=validate_labels(labels, len(events), "presentation"),
            time_unit=time_unit,
            n_channels=n_channels or 1 + max(int(pair[1].max(initial=0)) for pair in events),
            repeats=repeats,
            late=late,
            names=names,
            _is_channel_count_inferred=not n_channels,
            _tallies={},
        )

    def __repr__(self) -> str:
        return f"<EventDataset of {len(self)} presentations with {self.n_channels} channels>"

    def take(self, rows: Rows) -> Self:
        indices = np.atleast_1d(self.select_rows(rows))
        return copy_dataset(
            self,
            times=tuple(self.times[index] for index in indices),
            channels=tuple(self.channels[index] for index in indices),
            labels=self.labels[indices],
            names=self.names[indices],
            _tallies={},
        )

    @check_arguments
    def widened(self, n_channels: int | None) -> Self:
        if self._is_channel_count_inferred and n_channels and n_channels > self.n_channels:
            return copy_dataset(self, n_channels=n_channels)
        return self

    @check_arguments
    def spikes(self, rows: Rows, duration_ms: float, dt_ms: float) -> Spikes:
        """Return the presentations at `rows` as a model's input, [step, presentation, channel].

        Raises `InputError` for a repeated or late event that `repeats` or `late` does not allow.
        """
        n_steps = to_presentation_steps(duration_ms, dt_ms)
        selected = np.atleast_1d(self.select_rows(rows))
        indices = [np.empty(0, np.int64)]
        for batch_index, row in enumerate(selected):
            steps, channels, _ = self._assign_steps(row, n_steps, dt_ms)
            indices.append(np.sort((batch_index * n_steps + steps) * self.n_channels + channels))
        return Spikes(np.concatenate(indices), n_steps, len(selected), self.n_channels, dt_ms)

    @check_arguments
    def tally(self, duration_ms: float, dt_ms: float) -> Tally:
        """Count the events that `spikes` would merge, defer and drop. Raises as `spikes` does."""
        cache = vars(self)["_tallies"]
        if (duration_ms, dt_ms) not in cache:
            n_steps = to_presentation_steps(duration_ms, dt_ms)
            counts = [self._assign_steps(row, n_steps, dt_ms)[2] for row in range(len(self))]
            cache[duration_ms, dt_ms] = Tally(*np.sum(counts, axis=0).tolist())
        return cache[duration_ms, dt_ms]

    @check_arguments
    def encode(
        self, rows: Rows, rates_hz: Any, duration_ms: float, dt_ms: float, seed: int, **keys: Any
    ) -> Spikes:
        return self.spikes(rows, duration_ms, dt_ms)

    @check_arguments
    def resolve_duration_ms(self, duration_ms: float | None, dt_ms: float) -> float:
        if duration_ms is not None:
            return duration_ms
        # `late="drop"` applies to a duration that the caller chose, and not to the default.
        if (tally := self.tally(DEFAULT_DURATION_MS, dt_ms)).dropped:
            raise InputError(
                f"duration_ms is not given, and the default, {DEFAULT_DURATION_MS:g} ms, would "
                f"drop {tally.dropped:,} of {tally.events:,} events; give duration_ms"
            )
        return DEFAULT_DURATION_MS

    @check_arguments
    def check_encoding(self, rates_hz: ArrayLike, duration_ms: float, dt_ms: float) -> str | None:
        if np.any((rates := np.asarray(rates_hz)) != DEFAULT_RATE_HZ):
            raise InputError(
                f"the input rate, {rates} Hz, does nothing for spike events; remove it"
            )
        events, *counts = self.tally(duration_ms, dt_ms)
        outcomes = ("merged with another", "deferred to a later step", "dropped past the end")
        changes = [f"{n:,} {outcome}" for n, outcome in zip(counts, outcomes, strict=True) if n]
        return f"Of {events:,} events, {', '.join(changes)}" if changes else None

    def defining_arrays(self) -> dict[str, np.ndarray]:
        settings = self.time_unit, self.n_channels, self.repeats, self.late
        digest = hashlib.sha256(repr(settings).encode())
        for times, channels in zip(self.times, self.channels, strict=True):
            digest.update(f"{times.dtype.str} {len(times)}".encode())
            digest.update(times.tobytes() + channels.tobytes())
        return {"events": np.frombuffer(digest.digest(), np.uint8), "labels": self.labels}

    def require_channels(self, n_channels: int) -> None:
        if self.n_channels != n_channels:
            raise InputError(
                f"the events have {self.n_channels} channels, but the spec's inputs have "
                f"{n_channels}; change the inputs' size, or give the events n_channels={n_channels}"
            )

    def _assign_steps(
        self, row: int, n_steps: int, dt_ms: float
    ) -> tuple[np.ndarray, np.ndarray, Tally]:
        """Return one presentation's steps and channels, and its tally."""
        # Imported here because `pinglab.measure` loads SciPy, which reading does not need.
        from pinglab.measure.events import get_bin_index

        times, step_width = self.times[row], dt_ms / MS_PER_UNIT[self.time_unit]
        # Late times are clipped first, so that their steps cannot overflow.
        clipped_times = np.minimum(times, times.dtype.type(2 * n_steps * step_width))
        steps = get_bin_index(clipped_times, step_width)
        is_in_range = steps < n_steps
        if self.late == "refuse" and not is_in_range.all():
            latest = max(float(other.max(initial=0)) for other in self.times)
            raise InputError(
                f"presentation {self.names[row]} has an event at {times.max():.6g} "
                f"{self.time_unit}, but ends at {n_steps * dt_ms:.6g} ms; check the unit, raise "
                f"duration_ms above {latest * MS_PER_UNIT[self.time_unit]:.6g}, or drop late "
                f"events with {format_option('late', 'drop')}"
            )
        channels = self.channels[row][is_in_range].astype(np.int64)
        keys = np.sort(channels * n_steps + steps[is_in_range])
        channels, steps = np.divmod(keys, n_steps)
        keep_mask, deferred_count = np.diff(keys, prepend=-1) > 0, 0
        if self.repeats == "refuse" and not keep_mask.all():
            first = keep_mask.argmin()
            raise InputError(
                f"channel {channels[first]} has two events in the step at "
                f"{steps[first] * dt_ms:.6g} ms of presentation {self.names[row]}; use a dt_ms "
                f"under {dt_ms}, move such events to the next free step with "
                f"{format_option('repeats', 'defer')}, or count them once with repeats=merge"
            )
        merged_count = int((~keep_mask).sum()) if self.repeats == "merge" else 0
        if self.repeats == "defer":
            free_steps = _find_free_steps(steps, channels, n_steps)
            keep_mask = free_steps < n_steps
            if self.late == "refuse" and not keep_mask.all():
                raise InputError(
                    f"deferring pushes an event of presentation {self.names[row]} past the end; "
                    f"raise duration_ms, or drop such events with {format_option('late', 'drop')}"
                )
            deferred_count, steps = int((free_steps != steps)[keep_mask].sum()), free_steps
        dropped_count = len(times) - int(keep_mask.sum()) - merged_count
        tally = Tally(len(times), merged_count, deferred_count, dropped_count)
        return steps[keep_mask], channels[keep_mask], tally


def validate_events(
    time_values: Any, channel_values: Any, n_channels: int, subscript: str = ""
) -> tuple[np.ndarray, np.ndarray]:
    """Return copies of one presentation's events. `n_channels` is 0 if it is not known."""
    times = to_real_array(time_values, f"times{subscript}")
    channels = to_real_array(channel_values, f"channels{subscript}")
    if times.ndim != 1 or times.shape != channels.shape:
        raise InputError(
            f"times{subscript} has shape {list(times.shape)} and channels{subscript} "
            f"{list(channels.shape)}; give flat arrays of one length"
        )
    is_valid = np.isfinite(times) & (times >= 0)
    require_all(is_valid, times, f"times{subscript}", "must be finite, and 0 or more")
    limit = n_channels or MAX_POPULATION_SIZE
    is_valid = (channels >= 0) & (channels < np.float64(limit)) & (channels == np.floor(channels))
    hint = f"must be an integer from 0 to {limit - 1}; number from 0, or enlarge the spec's inputs"
    require_all(is_valid, channels, f"channels{subscript}", hint)
    # float32 is preserved, because `get_bin_index` allows for the rounding error of the dtype.
    is_float32 = times.dtype in (np.float16, np.float32)
    return times.astype(np.float32 if is_float32 else np.float64), channels.astype(np.int32)


def _convert_times(times: Any, time_unit: str, field: str) -> Any:
    """Convert quantities to plain numbers in `time_unit`."""
    if not contains_quantity(times):
        return times
    # In `pinglab.models.units`, "us" is microsiemens.
    if time_unit != "us":
        return convert_quantities(times, field, time_unit)
    if isinstance(times, list | tuple):
        return [_convert_times(time, time_unit, field) for time in times]
    return convert_quantities(times, field, "ms") * 1000


def _find_free_steps(steps: np.ndarray, channels: np.ndarray, n_steps: int) -> np.ndarray:
    """For events in order of channel and step: free[k] = max(steps[k], free[k − 1] + 1)."""
    # Minus the event's rank, that is a running maximum, which the offset restarts at each channel.
    offset = channels * (n_steps + len(steps)) - np.arange(len(steps))
    return np.maximum.accumulate(steps + offset) - offset
