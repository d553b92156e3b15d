"""A run's checkpoint files, each verified against the run and the epoch that it must hold.

A header has the run's `run_id` and the losses of its epoch; resume.safetensors has every history
row. Format 1 wrote no `run_id`, and losses only in resume.safetensors.
"""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pinglab.errors import InputError
from pinglab.io.safetensors_format import read_checkpoint, write_checkpoint
from pinglab.runs.history import Row
from pinglab.spec import draw_weights

if TYPE_CHECKING:
    from pinglab.runs.run import Run

type Arrays = dict[str, np.ndarray]

_LOSS_COLUMNS = ("train_loss", "val_loss")
# Covers float32 storage, and a history.csv that a spreadsheet saved with fewer digits.
_RELATIVE_TOLERANCE = 1e-6
# Adam's largest step over the learning rate: (1 - β₁) / √((1 - β₂)(1 - β₁² / β₂)), rounded up.
_MAX_ADAM_STEP_RATIO = 7.3
# In standard errors, 1 / √(weight count). Independent seeds give a correlation of about 1.
_MIN_SIGNIFICANT_CORRELATION = 10.0


@dataclass(frozen=True)
class Snapshot:
    """The state needed to resume. Random draws are keyed by the epoch, so they have no state."""

    rows: list[Row] = field(default_factory=list)
    weights: Arrays = field(default_factory=dict)
    optimiser: Arrays = field(default_factory=dict)


def get_checkpoint_path(directory: Path, checkpoint: str) -> Path:
    return directory / f"{checkpoint}.safetensors"


def write_weights(run: "Run", checkpoint: str, weights: Arrays) -> None:
    """Write `weights`, those of the run's latest epoch, as its "best" or "final" checkpoint."""
    header = {
        "epoch": run.epochs_done,
        "run_id": run.provenance.run_id,
        "losses": {column: run.rows[-1][column] for column in _LOSS_COLUMNS},
    }
    write_checkpoint(get_checkpoint_path(run.path, checkpoint), weights, header)


def read_weights(run: "Run", checkpoint: str, epoch: int) -> Arrays:
    """Read the "best" or "final" checkpoint, which must hold the run's weights at `epoch`."""
    path = get_checkpoint_path(run.path, checkpoint)
    weights, header = read_checkpoint(path)
    _require_run_id(run, path, header)
    if header.get("epoch") != epoch:
        raise InputError(
            f"the checkpoint {path} holds epoch {header.get('epoch')}, but the run's {checkpoint} "
            f"epoch is {epoch}; load the run again if it has trained since, or restore the file"
        )
    if "losses" in header:
        _require_same_losses(run, path, epoch, header["losses"])
    else:
        _require_format_1_weights(run, path, epoch, weights)
    return weights


def write_snapshot(directory: Path, run_id: str | None, snapshot: Snapshot) -> None:
    arrays = {f"weights/{name}": values for name, values in snapshot.weights.items()}
    arrays |= {f"optimiser/{name}": values for name, values in snapshot.optimiser.items()}
    header = {"rows": snapshot.rows, "run_id": run_id}
    write_checkpoint(get_checkpoint_path(directory, "resume"), arrays, header)


def read_snapshot(run: "Run") -> Snapshot:
    """Read resume.safetensors, whose rows must start with all of the run's."""
    path = get_checkpoint_path(run.path, "resume")
    arrays, header = read_checkpoint(path)
    _require_run_id(run, path, header)
    rows: list[Row] = header.get("rows", [])
    for epoch, row in enumerate(rows[: run.epochs_done], 1):
        _require_same_losses(run, path, epoch, row)
    if len(rows) < max(run.epochs_done, 1):
        raise InputError(
            f"the checkpoint {path} holds the optimiser state of {len(rows)} epochs, but the run "
            f"has done {run.epochs_done}; restore the file, or train in another directory"
        )
    snapshot = Snapshot(rows)
    for key, values in arrays.items():
        group, _, name = key.partition("/")
        getattr(snapshot, group)[name] = values
    if run.provenance.run_id is None:
        _require_initial_weights(run, path, len(rows), snapshot.weights)
    return snapshot


def _require_run_id(run: "Run", path: Path, header: dict[str, Any]) -> None:
    actual, expected = header.get("run_id"), run.provenance.run_id
    if expected is not None and actual != expected:
        raise _make_mismatch_error(path, f"its run_id is {actual}, and run.toml has {expected}")


def _require_same_losses(run: "Run", path: Path, epoch: int, losses: Row) -> None:
    for column in _LOSS_COLUMNS:
        actual, expected = losses[column], run.rows[epoch - 1][column]
        if not math.isclose(actual, expected, rel_tol=_RELATIVE_TOLERANCE):
            raise _make_mismatch_error(
                path, f"its {column} at epoch {epoch} is {actual}, and history.csv has {expected}"
            )


def _require_initial_weights(run: "Run", path: Path, epoch: int, weights: Arrays) -> Arrays:
    """Refuse `weights` that `epoch` epochs cannot reach from the seed's, and return the seed's.

    The result is empty if the user supplied the initial weights, since the run does not store them.
    """
    recipe = run.recipe
    drawn = draw_weights(run.spec, recipe.seed)
    if {name: w.shape for name, w in weights.items()} != {n: w.shape for n, w in drawn.items()}:
        raise _make_mismatch_error(path, "its projections are not those of the run's spec")
    if run.provenance.weights_digest is not None:
        return {}
    step_count = epoch * math.ceil(run.provenance.training_images / recipe.batch_size)
    max_change = step_count * _MAX_ADAM_STEP_RATIO * recipe.learning_rate
    for projection in run.spec.projections:
        name, tolerance = projection.name, max_change if projection.trainable else 1e-8
        if not np.allclose(weights[name], drawn[name], rtol=_RELATIVE_TOLERANCE, atol=tolerance):
            raise _make_mismatch_error(path, f"its {name!r} was not drawn from seed {recipe.seed}")
    return drawn


def _require_format_1_weights(run: "Run", path: Path, epoch: int, weights: Arrays) -> None:
    """Compare `weights` with the initial ones, and with a valid resume.safetensors.

    At the same epoch the files are equal. Training only weakens the correlation with the initial
    weights, so an earlier epoch with under half of a later one's started from another seed.
    """
    initial = _require_initial_weights(run, path, epoch, weights)
    try:
        snapshot = read_snapshot(run)
    except InputError:
        return
    if len(snapshot.rows) == epoch and not all(
        np.array_equal(values, snapshot.weights[name]) for name, values in weights.items()
    ):
        raise _make_mismatch_error(path, "its weights differ from those in resume.safetensors")
    seed = run.recipe.seed
    for name, drawn in initial.items():
        later = _compute_correlation(snapshot.weights[name], drawn)
        is_significant = later * math.sqrt(drawn.size) >= _MIN_SIGNIFICANT_CORRELATION
        if is_significant and _compute_correlation(weights[name], drawn) < later / 2:
            raise _make_mismatch_error(path, f"its {name!r} was not drawn from seed {seed}")


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return Pearson's correlation over all elements, or 0 if either array is empty or constant."""
    if not (first.size and np.ptp(first) and np.ptp(second)):
        return 0.0
    return float(np.corrcoef(first.ravel(), second.ravel())[0, 1])


def _make_mismatch_error(path: Path, reason: str) -> InputError:
    return InputError(
        f"the checkpoint {path} belongs to another run: {reason}; restore this run's file, or "
        "train in another directory"
    )
