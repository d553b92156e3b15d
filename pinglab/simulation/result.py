"""The return value of a model's call, on every backend, and its recording as an .npz file."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pinglab.arguments import check_arguments
from pinglab.arguments.arrays import to_numpy
from pinglab.errors import InputError, make_non_finite_error, require_choice
from pinglab.io.files import require_replaceable
from pinglab.io.html_tables import format_html_tables
from pinglab.io.npz_format import list_npz, read_npz, write_npz
from pinglab.simulation.spikes import Spikes
from pinglab.simulation.state import State, format_names, map_arrays

FORMAT_VERSION = 1
_REQUIRED_KEYS = {"format_version", "logits", "engine", "dt_ms"}
_POPULATION_PREFIXES = ("spikes/", "shape/", "voltage/", "conductance/")


class _RecordingDict[Value](dict[str, Value]):
    """Recordings by population. The `KeyError` for a missing one says how to record it."""

    def __init__(self, quantity: str, recordings: Mapping[str, Value]) -> None:
        super().__init__(recordings)
        self.quantity = quantity

    def __missing__(self, name: str) -> Value:
        raise KeyError(
            f"no {self.quantity} recorded for {name!r} (recorded: {', '.join(self) or 'none'}); "
            f"call the model with record=({self.quantity!r},)"
        )


@dataclass(frozen=True, repr=False)
class Result[Array]:
    """The outcome of a model's call: tensors on the torch backend, NumPy arrays on Brian2.

    The dicts are by population. `spikes`, `voltage` and `conductance` contain only what the call's
    `record` selected.

    Attributes
    ----------
    logits
        [batch, class].
    counts
        The spike counts [batch, cell] of every conductance and output population.
    spikes
        The spikes that each population sent.
    voltage
        [time, batch, cell]: in mV after the step's reset, or an output's state before its reset.
    conductance
        By receptor, [time, batch, cell] in µS, as the step used it and without `tonic_us`.
    state
        The final state. Pass it as `state=` to continue the run.
    engine
        "fused", "eager" or "brian2".
    n_steps, dt_ms
        The number and length of the simulated steps.
    """

    logits: Array
    counts: dict[str, Array]
    spikes: dict[str, Spikes]
    voltage: dict[str, Array]
    conductance: dict[str, dict[str, Array]]
    state: State[Array]
    engine: str
    n_steps: int
    dt_ms: float

    def __post_init__(self) -> None:
        for quantity in ("spikes", "voltage", "conductance"):
            object.__setattr__(self, quantity, _RecordingDict(quantity, getattr(self, quantity)))

    @property
    def duration_ms(self) -> float:
        """The simulated time."""
        return self.n_steps * self.dt_ms

    @check_arguments
    def rate_hz(self, population: str) -> Array:
        """The mean firing rate [batch] of `population`. On torch it is differentiable.

        Raises `InputError` if `population` is not a conductance or output population.
        """
        require_choice("population", population, self.counts)
        counts: Any = self.counts[population]
        return counts.mean(1) * (1000 / self.duration_ms)

    def numpy(self) -> "Result[np.ndarray]":
        """The result as NumPy arrays. Raises `PinglabError` if the state is not finite."""
        arrays = {
            field: map_arrays(to_numpy, getattr(self, field))
            for field in ("logits", "counts", "voltage", "conductance")
        }
        # The GPU engine signals a non-finite state with NaN counts, to avoid a host sync.
        if any(np.isnan(counts).any() for counts in arrays["counts"].values()):
            raise make_non_finite_error("state")
        spikes = {name: events.numpy() for name, events in self.spikes.items()}
        converted: Any = replace(self, **arrays, spikes=spikes, state=self.state.map(to_numpy))
        return converted

    def __repr__(self) -> str:
        return f"<Result of {self.engine}: {self.duration_ms:g} ms of {format_names(self.counts)}>"

    def _repr_html_(self) -> str:
        counts = map_arrays(to_numpy, self.counts)
        rates_hz = {name: 1000 * counts[name].mean() / self.duration_ms for name in counts}
        return _format_activity(self, rates_hz)


@dataclass(frozen=True, repr=False)
class Recording:
    """The saved fields of a `Result`, as NumPy arrays with the same axes and units."""

    logits: np.ndarray
    spikes: dict[str, Spikes]
    voltage: dict[str, np.ndarray]
    conductance: dict[str, dict[str, np.ndarray]]
    engine: str
    dt_ms: float

    def __repr__(self) -> str:
        names = format_names({**self.spikes, **self.voltage, **self.conductance})
        return f"<Recording of {self.engine} at dt_ms = {self.dt_ms}: {names or 'logits only'}>"

    def _repr_html_(self) -> str:
        rates_hz = {
            name: 1000 * spikes.counts().mean() / spikes.duration_ms
            for name, spikes in self.spikes.items()
        }
        return _format_activity(self, rates_hz)


def _format_activity(activity: Result[Any] | Recording, rates_hz: dict[str, Any]) -> str:
    """An HTML table of each population's rate and recorded shapes."""
    rows: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, rate_hz in rates_hz.items():
        rows[name]["mean rate (Hz)"] = float(rate_hz)
    for quantity in ("spikes", "voltage"):
        for name, values in getattr(activity, quantity).items():
            rows[name][quantity] = str(list(values.shape))
    for name, by_receptor in activity.conductance.items():
        rows[name]["conductance"] = ", ".join(by_receptor)
    table = [{"population": name, **row} for name, row in rows.items()]
    title = f"{repr(activity)[1:-1]}; logits {list(activity.logits.shape)}"
    return format_html_tables(title, {"Recorded arrays are [time, batch, cell]": table})


def is_recording(path: Path) -> bool:
    """Whether the file at `path` holds a recording's arrays, and no others."""
    try:
        keys = list_npz(path)
    except InputError:
        return False
    return {key for key in keys if not key.startswith(_POPULATION_PREFIXES)} == _REQUIRED_KEYS


@check_arguments
def save_recording(path: str | Path, result: Result[Any], *, overwrite: bool = False) -> None:
    """Write the logits of `result`, and whatever it recorded, to an .npz file.

    Parameters
    ----------
    path
        The file to write. An earlier recording there is replaced.
    result
        The return value of a model's call.
    overwrite
        Whether to replace a file that is not a recording.

    Raises
    ------
    InputError
        If `path` is a file of another kind, and `overwrite` is false.
    """
    require_replaceable(
        "path",
        Path(path),
        "a pinglab recording",
        is_recording,
        overwrite=overwrite,
        overwrite_option="overwrite=True",
    )
    result = result.numpy()
    arrays = {"logits": result.logits, "engine": result.engine, "dt_ms": result.dt_ms}
    for name, spikes in result.spikes.items():
        arrays[f"spikes/{name}"] = np.stack([spikes.steps, spikes.presentations, spikes.cells])
        arrays[f"shape/{name}"] = spikes.shape
    for name, trace in result.voltage.items():
        arrays[f"voltage/{name}"] = trace
    for name, by_receptor in result.conductance.items():
        for receptor, trace in by_receptor.items():
            arrays[f"conductance/{name}/{receptor}"] = trace
    write_npz(path, arrays, FORMAT_VERSION)


@check_arguments
def load_recording(path: str | Path) -> Recording:
    """Read a file of `save_recording`. Raises `InputError` if it is corrupt or of another kind."""
    arrays = read_npz(path, FORMAT_VERSION)
    spikes, voltage = {}, {}
    conductance: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    try:
        logits, engine, dt_ms = arrays["logits"], str(arrays["engine"]), float(arrays["dt_ms"])
        for key, values in arrays.items():
            match key.split("/"):
                case ["spikes", name]:
                    shape = tuple(arrays[f"shape/{name}"].tolist())
                    steps, presentations, cells = values
                    spikes[name] = Spikes.from_events(steps, presentations, cells, shape, dt_ms)
                case ["voltage", name]:
                    voltage[name] = values
                case ["conductance", name, receptor]:
                    conductance[name][receptor] = values
    except KeyError as error:
        raise InputError(f"{path} has no {error}, so it is not a pinglab recording") from None
    return Recording(logits, spikes, voltage, dict(conductance), engine, dt_ms)
