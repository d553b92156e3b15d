"""Write a run's directory so that a process killed at any moment loses at most one epoch.

An epoch is committed once resume.safetensors holds it. The other files are published from it,
history.csv last, and again on resuming in case the process was killed in between.
"""

import hashlib
import json
import reprlib
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from pinglab.errors import InputError
from pinglab.io.files import is_partial_file, require_directory_path, write_atomically
from pinglab.io.locks import is_lock_file, lock_directory
from pinglab.io.toml_format import write_toml
from pinglab.runs import checkpoints
from pinglab.runs import run as runs
from pinglab.runs.checkpoints import Snapshot, get_checkpoint_path
from pinglab.runs.history import find_best_epoch, write_history
from pinglab.runs.run import Run, Settings, get_response_path, load_run
from pinglab.simulation.result import Result, save_recording
from pinglab.spec import Spec

_MAX_LISTED_CHANGES = 5
_REDRAW_INTERVAL_S = 120.0
_OUT_HINT = "choose another directory with --out"


def find_finished_run(directory: Path, settings: Settings) -> Run | None:
    """Return the finished run with `settings`, if any. Refuse a directory with other content."""
    run = _load_existing_run(directory, settings)
    if run is None:
        return None
    epochs = settings.recipe.epochs
    if _get_archive_path(directory, epochs).is_dir():
        run = _load_archived_run(run, epochs)
    if run.is_published and run.finished and run.recipe.epochs == epochs:
        for checkpoint in runs.CHECKPOINTS:
            run.weights(checkpoint)  # Raises if it is corrupt, or from another run.
        return run
    _require_enough_epochs(directory, run.epochs_done, epochs)
    _read_resumable_snapshot(run)  # Refuse invalid checkpoints before the gate, which may be slow.
    return None


def lock_run_directory(directory: Path) -> AbstractContextManager[Callable[[], None]]:
    """Lock a run's directory, as `lock_directory` does."""
    return lock_directory(
        directory, f"another process is training in {directory}; wait for it, or {_OUT_HINT}"
    )


class RunWriter:
    """Starts, resumes or extends the run in a directory that the caller has locked."""

    def __init__(
        self,
        directory: Path,
        settings: Settings,
        validation: Mapping[str, Any],
        require_lock: Callable[[], None],
    ) -> None:
        self.directory, self._require_lock = directory, require_lock
        self._last_drawn_s = time.monotonic()
        existing = _load_existing_run(directory, settings)
        self.resumed = Snapshot() if existing is None else _read_resumable_snapshot(existing)
        self.epochs_done = epochs_done = len(self.resumed.rows)
        _require_enough_epochs(directory, epochs_done, settings.recipe.epochs)
        if existing is None:
            self.settings = _add_run_id(settings)
            _remove_unedited_spec(directory)
        else:
            self.settings = existing.settings
            self._publish(self.resumed)
            if epochs_done == existing.recipe.epochs < settings.recipe.epochs:
                _archive_run(existing)
            self.settings = _merge_settings(existing.settings, settings, epochs_done)
            if epochs_done == settings.recipe.epochs != existing.recipe.epochs:
                # Shortened to the completed epochs: run.toml will need final.safetensors.
                self._publish(self.resumed)
        for path in [*directory.glob("*"), *(directory / runs.RESPONSES_DIRECTORY).glob("*")]:
            if is_partial_file(path):
                path.unlink()
        # First, because it marks the directory as a run.
        write_toml(directory / runs.SETTINGS_FILE, self.settings, runs.FORMAT_VERSION)
        if not (directory / runs.SPEC_FILE).exists():  # The user may have edited this copy.
            settings.spec.save(directory / runs.SPEC_FILE)
        write_atomically(directory / runs.VALIDATION_FILE, json.dumps(validation, indent=2) + "\n")
        if epochs_done < settings.recipe.epochs:
            get_checkpoint_path(directory, "final").unlink(missing_ok=True)

    def save_response(self, epoch: int, response: Result[Any]) -> None:
        self._require_lock()
        path = get_response_path(self.directory, epoch)
        path.parent.mkdir(exist_ok=True)
        save_recording(path, response, overwrite=True)

    def save_epoch(self, snapshot: Snapshot) -> None:
        self._require_lock()
        checkpoints.write_snapshot(self.directory, self.settings.provenance.run_id, snapshot)
        self.epochs_done = len(snapshot.rows)
        self._publish(snapshot)

    def _publish(self, snapshot: Snapshot) -> None:
        run = Run(self.directory, self.settings, tuple(snapshot.rows))
        if find_best_epoch(run.rows) == run.epochs_done:
            checkpoints.write_weights(run, "best", snapshot.weights)
        if run.finished:
            checkpoints.write_weights(run, "final", snapshot.weights)
        if run.finished or time.monotonic() - self._last_drawn_s > _REDRAW_INTERVAL_S:
            from pinglab.runs.figures import draw_learning

            draw_learning(run, self.directory / runs.FIGURE_FILE)
            self._last_drawn_s = time.monotonic()
        write_history(self.directory / runs.HISTORY_FILE, self.settings.history_columns, run.rows)


def _load_existing_run(directory: Path, settings: Settings) -> Run | None:
    require_directory_path("out", directory)
    if not (directory / runs.SETTINGS_FILE).exists():
        for path in directory.glob("*"):
            if not (is_lock_file(path) or is_partial_file(path) or path.name == ".DS_Store"):
                raise InputError(f"out = {directory} has {path.name} and is not a run; {_OUT_HINT}")
        return None
    run = load_run(directory)
    if not run.rows and not get_checkpoint_path(directory, "resume").exists():
        if any(get_checkpoint_path(directory, name).exists() for name in runs.CHECKPOINTS):
            raise InputError(
                f"{directory} holds trained weights, but neither {runs.HISTORY_FILE} nor "
                f"resume.safetensors; restore one of them, or {_OUT_HINT}"
            )
        return None  # It stopped in its first epoch, so there is nothing to keep.
    old, new = run.settings.get_fixed_values(), settings.get_fixed_values()
    changes = [
        f"  {name} was {reprlib.repr(old.get(name))} and is now {reprlib.repr(new.get(name))}"
        for name in old | new
        if old.get(name) != new.get(name)
    ]
    if changes:
        lines = [f"{directory} holds a run with other settings:", *changes[:_MAX_LISTED_CHANGES]]
        raise InputError("\n".join([*lines, f"Repeat its settings, or {_OUT_HINT}"]))
    return run


def _require_enough_epochs(directory: Path, epochs_done: int, epochs: int) -> None:
    if epochs_done > epochs:
        raise InputError(
            f"epochs = {epochs}, but the run in {directory} has done {epochs_done}; "
            f"request {epochs_done} or more, or {_OUT_HINT}"
        )


def _read_resumable_snapshot(run: Run) -> Snapshot:
    snapshot = checkpoints.read_snapshot(run)
    if find_best_epoch(run.rows) < run.epochs_done:
        run.weights("best")  # It has no other copy.
    return snapshot


def _add_run_id(settings: Settings) -> Settings:
    """Set `run_id` to a digest of `settings`, so that equal runs have equal checkpoints."""
    content = json.dumps(settings.get_fixed_values(), sort_keys=True)
    run_id = hashlib.sha256(content.encode()).hexdigest()[:16]
    return settings.replace(provenance=settings.provenance.replace(run_id=run_id))


def _remove_unedited_spec(directory: Path) -> None:
    """Remove the copy of the spec that a run left if it stopped in its first epoch."""
    with suppress(InputError):
        if Spec.load(directory / runs.SPEC_FILE) == load_run(directory).spec:
            (directory / runs.SPEC_FILE).unlink()


def _merge_settings(existing: Settings, requested: Settings, epochs_done: int) -> Settings:
    """Update `existing` with the requested epochs, data source and library versions."""
    provenance = existing.provenance
    if requested.provenance.data_source is not None:
        provenance = provenance.replace(
            data_source=requested.provenance.data_source,
            data_options=requested.provenance.data_options,
        )
    later_versions = provenance.later_versions or {}
    if requested.provenance.versions != [provenance.versions, *later_versions.values()][-1]:
        later_versions = {**later_versions, str(epochs_done + 1): requested.provenance.versions}
    return requested.replace(provenance=provenance.replace(later_versions=later_versions or None))


def _get_archive_path(directory: Path, epochs: int) -> Path:
    return directory / f"after-epoch-{epochs}"


def _load_archived_run(run: Run, epochs: int) -> Run:
    """Load the copy that `_archive_run` made of `run` after `epochs`."""
    archive = load_run(_get_archive_path(run.path, epochs))
    is_same_run = archive.settings.get_fixed_values() == run.settings.get_fixed_values()
    if not is_same_run or archive.epochs_done != epochs:
        raise InputError(
            f"{archive.path} is not the run in {run.path} after {epochs} epochs; move it elsewhere"
        )
    return archive


def _archive_run(run: Run) -> None:
    """Copy a finished run into a subdirectory before more epochs are added."""
    archive = _get_archive_path(run.path, run.epochs_done)
    if archive.exists():
        _load_archived_run(run, run.epochs_done).weights("final")  # The original will be removed.
        return
    partial_copy = run.path / f".{archive.name}"
    ignore = shutil.ignore_patterns(".*", "after-epoch-*")
    shutil.copytree(run.path, partial_copy, ignore=ignore, dirs_exist_ok=True)
    partial_copy.rename(archive)
