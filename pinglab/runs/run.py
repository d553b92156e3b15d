"""Read a training run's directory, and the settings in its run.toml."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pinglab.arguments import check_arguments
from pinglab.arguments.frozen import Frozen
from pinglab.data.labelled import Labelled
from pinglab.data.mnist import NAMED_SOURCES
from pinglab.data.options import TRAINING_FIELDS, ReadOptions, warn_about
from pinglab.data.sources import is_hdf5, is_idx, load_splits
from pinglab.data.stimulus import Stimulus
from pinglab.errors import InputError, require_choice
from pinglab.io.html_tables import format_html_tables
from pinglab.io.toml_format import read_toml
from pinglab.recipe import Recipe
from pinglab.runs import history
from pinglab.runs.checkpoints import get_checkpoint_path, read_snapshot, read_weights
from pinglab.simulation.result import load_recording
from pinglab.simulation.spikes import Spikes
from pinglab.spec import Spec

# Covers the directory's layout, run.toml and history.csv. Format 1 has no `run_id`.
FORMAT_VERSION = 2
CHECKPOINTS = ("best", "final")
SETTINGS_FILE = "run.toml"
SPEC_FILE = "spec.toml"
RESPONSES_DIRECTORY = "responses"
HISTORY_FILE = "history.csv"
VALIDATION_FILE = "validation.json"
FIGURE_FILE = "learning.png"
PRETRAINED = ("trained-loop-on", "trained-loop-off")
_MUTABLE_FIELDS = {
    "recipe": {"epochs"},
    "provenance": {"run_id", "data_source", "data_options", "versions", "later_versions"},
}


class Provenance(Frozen):
    """What a run's weights depend on, besides its spec and recipe.

    Attributes
    ----------
    run_id
        A digest of the initial settings, repeated in each checkpoint. None in format 1.
    engine, dtype, device
        How the model was compiled.
    data_source, data_options, data_digest, training_images, validation_images
        The data's name or path (None for arrays), read options, digest and presentation counts.
    weights_digest
        A digest of the initial weights, or None if they were drawn from the seed.
    versions, later_versions
        Library versions at the start, and any later ones by the first epoch that they trained.
    """

    run_id: str | None = None
    engine: str
    dtype: str
    device: str
    data_source: str | None = None
    data_options: ReadOptions | None = None
    data_digest: str
    training_images: int
    validation_images: int
    weights_digest: str | None = None
    versions: dict[str, str]
    later_versions: dict[str, dict[str, str]] | None = None


class Settings(Frozen):
    """A run's recipe, provenance and spec."""

    recipe: Recipe
    provenance: Provenance
    spec: Spec

    @property
    def history_columns(self) -> list[str]:
        """The columns of history.csv, in order."""
        rates = [history.get_rate_column(population.name) for population in self.spec.hidden]
        checks = [history.GRADIENT_ERROR] if self.recipe.loop_gradient == "rank-one" else []
        return ["epoch", "train_loss", "val_loss", "val_accuracy", *rates, "seconds", *checks]

    def get_fixed_values(self) -> dict[str, Any]:
        """Return the values that must not change when the run resumes, by dotted name."""
        values = _flatten_fields(self.model_dump(exclude=_MUTABLE_FIELDS))
        # A run may resume on a GPU with another index.
        return values | {"provenance.device": self.provenance.device.partition(":")[0]}


@dataclass(frozen=True, repr=False)
class Run:
    """A training run, finished or not, as of the time when it was loaded.

    Attributes
    ----------
    path, settings, rows
        The run's directory, the content of its run.toml, and its history with one row per epoch.
    is_published
        False if training stopped after saving its last epoch to resume.safetensors, but before
        updating the other files.
    """

    path: Path
    settings: Settings
    rows: tuple[dict[str, float], ...]
    is_published: bool = True

    @property
    def spec(self) -> Spec:
        """The network that was trained."""
        return self.settings.spec

    @property
    def recipe(self) -> Recipe:
        """The training hyperparameters."""
        return self.settings.recipe

    @property
    def provenance(self) -> Provenance:
        """The engine, dtype, device, data and library versions."""
        return self.settings.provenance

    @property
    def history(self) -> dict[str, np.ndarray]:
        """The columns of history.csv, each with the axis [epoch]."""
        columns = self.settings.history_columns
        return {column: np.array([row[column] for row in self.rows]) for column in columns}

    @property
    def gradient(self) -> str:
        """The loop gradient: "exact", "rank-one", or "rank-one, exact from epoch N"."""
        epoch = history.find_first_exact_epoch(self.rows)
        return self.recipe.loop_gradient + (f", exact from epoch {epoch}" if epoch else "")

    @property
    def epochs_done(self) -> int:
        """The number of completed epochs."""
        return len(self.rows)

    @property
    def finished(self) -> bool:
        """Whether all of `recipe.epochs` are completed."""
        return self.epochs_done >= self.recipe.epochs

    @property
    def validation(self) -> dict[str, Any]:
        """The record of the gate that the run passed when it last started."""
        path = self.path / VALIDATION_FILE
        try:
            return json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {path}: {error}") from None

    @check_arguments
    def epoch_of(self, checkpoint: str) -> int:
        """Return the epoch of the "best" or "final" checkpoint. `InputError` if there is none."""
        require_choice("checkpoint", checkpoint, CHECKPOINTS)
        if not self.rows or (checkpoint == "final" and not self.finished):
            raise InputError(
                f"{self.path} has no {checkpoint} checkpoint yet, after {self.epochs_done} of "
                f"{self.recipe.epochs} epochs; repeat the training command to resume it"
            )
        return history.find_best_epoch(self.rows) if checkpoint == "best" else self.epochs_done

    @check_arguments
    def weights(self, checkpoint: str = "best") -> dict[str, np.ndarray]:
        """Read the "best" or "final" weights by projection, as `pinglab.compile` takes them.

        Raises
        ------
        InputError
            If the checkpoint is missing, corrupt, or from another run or epoch.
        """
        epoch = self.epoch_of(checkpoint)
        if not self.is_published and epoch == self.epochs_done:
            snapshot = read_snapshot(self)
            if len(snapshot.rows) == epoch:
                return snapshot.weights
        return read_weights(self, checkpoint, epoch)

    def list_files(self) -> list[Path]:
        """List the paths that training writes in `path`, whether or not they exist yet."""
        names = SETTINGS_FILE, SPEC_FILE, HISTORY_FILE, VALIDATION_FILE, FIGURE_FILE
        return [
            *(self.path / name for name in names),
            *(get_checkpoint_path(self.path, name) for name in (*CHECKPOINTS, "resume")),
            *(get_response_path(self.path, epoch) for epoch in range(self.epochs_done + 1)),
        ]

    @check_arguments
    def response(self, epoch: int | None = None) -> dict[str, Spikes]:
        """Read the spikes evoked by the reference input after `epoch`, by population.

        Epoch 0 is before training, and None is the latest. One out of range is an `InputError`.
        """
        epoch = self.epochs_done if epoch is None else epoch
        if not 0 <= epoch <= self.epochs_done:
            raise InputError(f"epoch = {epoch}: must lie between 0 and {self.epochs_done}")
        return load_recording(get_response_path(self.path, epoch)).spikes

    @check_arguments
    def resolve_inputs(
        self, data: object = None, read: Mapping[str, Any] | None = None, **stimulus: Any
    ) -> tuple[Stimulus, dict[str, Any]]:
        """Return the run's stimulus and read options, with the caller's overrides.

        Parameters
        ----------
        data
            The source that will be read, if any.
        read, **stimulus
            Fields of `ReadOptions` and of `Stimulus`. Those of `Stimulus` are ignored if None.

        Returns
        -------
        stimulus : Stimulus
            By default with the recipe's `duration_ms`, and the highest of its `input_rates_hz`.
        read : dict
            Keywords for `load_dataset(data)`, without the run's `n_channels`, which is the spec's.
        """
        defaults = Stimulus(
            duration_ms=self.recipe.duration_ms, input_rate_hz=max(self.recipe.input_rates_hz)
        )
        overrides = {name: value for name, value in stimulus.items() if value is not None}
        return defaults.replace(**overrides), self._get_read_options(data) | dict(read or {})

    def resolve_dtype[Dtype](self, dtype: Dtype, backend: str) -> Dtype | str:
        """Return `dtype`, or for None on torch the run's. Brian2 supports only float64."""
        return self.provenance.dtype if dtype is None and backend == "torch" else dtype

    def _get_read_options(self, data: object) -> dict[str, Any]:
        """Return the stored read options that apply to `data`."""
        stored, source = self.provenance.data_options, self.provenance.data_source
        path = data if isinstance(data, str | Path) else None
        if stored is None or data is None or path in NAMED_SOURCES:
            return {}
        is_other_source = path is None or not self.was_trained_on(path)
        if is_other_source and source is not None and self.provenance.run_id is None:
            # Format 1 stored neither the training split's scale nor its channel names.
            try:
                stored = load_splits(source, **stored.model_dump()).options or stored
            except InputError:
                warn_about(
                    self.path,
                    f"cannot read the training data {source}, and this run stores neither their "
                    "scale nor their column order; check that the test data have the same",
                )
        options = stored.model_dump(exclude_defaults=True, exclude={"n_channels"})
        names = set(options)
        if isinstance(data, Labelled):
            names &= TRAINING_FIELDS
        elif path is not None and is_idx(path):
            names &= {"full_scale", "training_scale"} if source and is_idx(source) else set()
        elif path is not None and is_other_source and is_hdf5(path):
            names &= {"classes", "repeats", "late"}  # The layout defines its columns and unit.
        return {name: value for name, value in options.items() if name in names}

    def was_trained_on(self, source: str | Path) -> bool:
        """Return whether `source` is the path of the run's training data."""
        return str(Path(source).expanduser().resolve()) == self.provenance.data_source

    def __repr__(self) -> str:
        accuracy = f", validation {self.rows[-1]['val_accuracy']:.1f}%" if self.rows else ""
        return f"<Run in {self.path}: {self.epochs_done} of {self.recipe.epochs} epochs{accuracy}>"

    def _repr_html_(self) -> str:
        return format_html_tables(repr(self).strip("<>"), {"History": self.history})


def resolve_run_directory(path: str | Path) -> Path:
    """Return `path` or, if it does not exist, the directory of the pretrained run of that name."""
    directory = Path(path).expanduser()
    is_pretrained = str(path) in PRETRAINED and not directory.exists()
    return Path(__file__).parent / "pretrained" / directory if is_pretrained else directory


@check_arguments
def load_run(path: str | Path) -> Run:
    """Read a training run, without importing torch.

    Parameters
    ----------
    path
        A directory that `pinglab.train` wrote, "trained-loop-on" or "trained-loop-off".

    Raises
    ------
    InputError
        If `path` holds no run, or its run.toml or history.csv is invalid.
    """
    directory = resolve_run_directory(path)
    if not (directory / SETTINGS_FILE).is_file():
        problem = f"has no {SETTINGS_FILE}" if directory.is_dir() else "is not a directory"
        raise InputError(
            f"{directory} {problem}; give a directory that `pinglab train` wrote, "
            f"or {' or '.join(PRETRAINED)}"
        )
    settings = read_toml(directory / SETTINGS_FILE, Settings, FORMAT_VERSION)
    rows = history.read_history(directory / HISTORY_FILE, settings.history_columns)
    run = Run(directory, settings, rows)
    if not run.finished:
        # An invalid resume.safetensors is an error only when resuming, which reads it again.
        with suppress(InputError):
            saved_rows = read_snapshot(run).rows
            if len(saved_rows) > run.epochs_done:
                return Run(directory, settings, tuple(saved_rows), is_published=False)
    return run


def get_response_path(directory: Path, epoch: int) -> Path:
    return directory / RESPONSES_DIRECTORY / f"epoch-{epoch:04d}.npz"


def _flatten_fields(fields: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in fields.items():
        if isinstance(value, tuple) and value and isinstance(value[0], dict):
            flat[f"{prefix}{key}"] = [element["name"] for element in value]
            value = {element["name"]: element for element in value}
        if isinstance(value, dict):
            flat.update(_flatten_fields(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat
