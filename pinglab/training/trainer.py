"""Validate a spec, then train it epoch by epoch in a run directory."""

import math
import platform
import time
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy.typing as npt
import torch

from pinglab import __version__, backends
from pinglab.arguments import check_arguments
from pinglab.arguments.arrays import get_dtype_name
from pinglab.backends.torch.threads import limit_engine_threads
from pinglab.data import Batch, Splits, encode_batches, load_splits
from pinglab.errors import PinglabError
from pinglab.io.safetensors_format import digest_arrays
from pinglab.recipe import Recipe
from pinglab.runs import Run, history, load_run
from pinglab.runs.history import GRADIENT_ERROR, MAX_GRADIENT_ERROR, Row
from pinglab.runs.run import Provenance, Settings
from pinglab.runs.writer import RunWriter, find_finished_run, lock_run_directory
from pinglab.simulation.result import Result
from pinglab.spec import Spec
from pinglab.training.evaluation import DataSource, score_model
from pinglab.training.progress import Progress, ProgressBar
from pinglab.training.step import TrainingStep
from pinglab.validation.gating import gate

_LIBRARIES = ("numba", "numpy", "scikit-learn", "torch")
# The approximate cost of validating a presentation, relative to training on it, for the bar.
_VALIDATION_COST = 0.2
_ENCODING_FIELDS = {"input_rates_hz", "duration_ms", "seed", "batch_size"}
_GRADIENT_CHECK_SIZE = 8  # presentations


@check_arguments
def train(
    spec: Spec,
    out: str | Path,
    recipe: Recipe | None = None,
    data: DataSource | Splits | None = None,
    *,
    engine: str = "auto",
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int = "cpu",
    weights: Mapping[str, npt.ArrayLike] | None = None,
    reference: str | Path | None = None,
    progress: bool | Progress = True,
) -> Run:
    """Pass the validation gate, then train a network and return its `Run`.

    Parameters
    ----------
    spec, recipe
        The network, and the hyperparameters, by default `Recipe()`.
    out
        The run's directory. An unfinished run in it is resumed. A finished one is returned, or
        extended if `recipe` has more epochs.
    data
        Any source that `load_splits` takes. The default is "pool", the included MNIST images.
    engine, dtype, device, weights
        As in `pinglab.compile`. `weights` are the initial ones.
    reference
        A record of the comparison with Brian2 and snnTorch, from another machine.
    progress
        True logs each epoch and draws a bar on a terminal. False is silent.

    Raises
    ------
    InputError
        If the data or the recipe do not fit `spec`, or `out` contains other files or settings.
    PinglabError
        If the gate fails (`ValidationFailure`), another process has locked `out`, or a loss or a
        gradient is not finite.
    """
    reporter = ProgressBar() if progress is True else progress or Progress()
    splits = load_splits("pool" if data is None else data, n_channels=spec.n_channels or None)
    trainer = Trainer(
        spec, recipe or Recipe(), splits, weights=weights, engine=engine, dtype=dtype, device=device
    )
    model = trainer.model

    def run_gate() -> Mapping[str, Any]:
        return gate(
            spec,
            engine=model.engine,
            dtype=model.dtype,
            device=model.device,
            weights=model.numpy_weights() if weights else None,
            reference=reference,
            progress=reporter.note,
        )

    return trainer.run(Path(out).expanduser(), run_gate, reporter)


class Trainer:
    """A checked training request. Only `run` writes files, and it is called once."""

    def __init__(self, spec: Spec, recipe: Recipe, data: Splits, **compile_options: Any) -> None:
        self.recipe, self.data = recipe, data
        self._encoding = recipe.model_dump(include=_ENCODING_FIELDS)
        self.model = backends.compile(spec, seed=recipe.seed, **compile_options)
        self._data_warnings = data.check(spec, recipe.input_rates_hz, recipe.duration_ms)
        recipe.require_fits(spec)
        has_weights = bool(compile_options.get("weights"))
        self.model.loop_gradient = recipe.loop_gradient
        provenance = Provenance(
            engine=self.model.engine,
            dtype=get_dtype_name(self.model.dtype),
            device=str(self.model.device),
            data_source=data.source,
            data_options=data.options,
            data_digest=data.digest(),
            training_images=len(data.training),
            validation_images=len(data.validation),
            weights_digest=digest_arrays(self.model.numpy_weights()) if has_weights else None,
            versions={
                "pinglab": __version__,
                "python": platform.python_version(),
                **{library: version(library) for library in _LIBRARIES},
            },
        )
        self.settings = Settings(spec=spec, recipe=recipe, provenance=provenance)

    def run(
        self, directory: Path, run_gate: Callable[[], Mapping[str, Any]], progress: Progress
    ) -> Run:
        """Start, resume or extend the run in `directory`, or return it if it is finished."""
        if (run := find_finished_run(directory, self.settings)) is None:
            if directory.is_dir():
                with lock_run_directory(directory):
                    pass  # Report a locked directory before the gate, which may be slow.
            gate_record = run_gate()
            with lock_run_directory(directory) as require_lock:
                # Another process may have finished the run during the gate.
                if (run := find_finished_run(directory, self.settings)) is None:
                    writer = RunWriter(directory, self.settings, gate_record, require_lock)
                    self._run_epochs(writer, progress)
                    return load_run(directory)
        progress.note(f"{run.path} already holds this run, finished; nothing was trained")
        return run

    def _run_epochs(self, writer: RunWriter, progress: Progress) -> None:
        training_step = TrainingStep(self.model, self.recipe)
        for message in self._data_warnings:
            progress.warn(message)
        rows = writer.resumed.rows
        if rows:
            progress.note(f"Resuming {writer.directory} after epoch {len(rows)}")
            training_step.restore_snapshot(writer.resumed)
            if history.find_first_exact_epoch(rows):
                self.model.loop_gradient = "exact"
        else:
            progress.note(f"Training in {writer.directory}, on the {self.model.engine} engine")
            writer.save_response(0, self._simulate_reference())
        try:
            with progress.running(len(rows), self.recipe.epochs):
                for epoch in range(len(rows) + 1, self.recipe.epochs + 1):
                    rows = [*rows, self._run_epoch(training_step, epoch, progress)]
                    writer.save_response(epoch, self._simulate_reference())
                    writer.save_epoch(training_step.make_snapshot(rows))
                    progress.epoch_done(rows[-1])
        except (KeyboardInterrupt, OSError) as error:
            error.add_note(
                f"{writer.directory} holds {writer.epochs_done} of {self.recipe.epochs} epochs; "
                "repeat the command to resume."
            )
            raise

    def _run_epoch(self, training_step: TrainingStep, epoch: int, progress: Progress) -> Row:
        start_s = time.perf_counter()
        recipe, training, validation = self.recipe, self.data.training, self.data.validation
        draws = recipe.validation_draws if validation.is_random else 1
        epoch_cost = len(training) + _VALIDATION_COST * draws * len(validation)
        total_loss, stage = 0.0, "batch 1"

        def advance_validation(count: int) -> None:
            progress.advance(_VALIDATION_COST * count / epoch_cost)

        try:
            checks = self._check_gradient(training_step, epoch, progress)
            for index, batch in enumerate(self._encode_epoch(epoch, recipe.batch_size), 1):
                stage = f"batch {index}"
                total_loss += training_step.step(batch) * len(batch.labels)
                progress.advance(len(batch.labels) / epoch_cost)
            stage = "validation"
            scores = score_model(
                self.model, validation, draws, "validation", advance_validation, **self._encoding
            )
            if not math.isfinite(scores.loss):
                raise PinglabError(f"the loss is {scores.loss}; lower learning_rate or the weights")
        except PinglabError as error:
            raise PinglabError(f"training stopped in epoch {epoch}, {stage}: {error}") from None
        return {
            "epoch": epoch,
            "train_loss": total_loss / len(training),
            "val_loss": scores.loss,
            "val_accuracy": scores.accuracy,
            **{history.get_rate_column(name): hz for name, hz in scores.rates_hz.items()},
            "seconds": round(time.perf_counter() - start_s, 3),
            **checks,
        }

    def _encode_epoch(self, epoch: int, batch_size: int) -> Iterator[Batch]:
        options = self._encoding | {"batch_size": batch_size}
        dataset, dt_ms = self.data.training, self.model.spec.dt_ms
        return encode_batches(dataset, dt_ms, purpose=f"training/{epoch}", shuffle=True, **options)

    def _check_gradient(self, training_step: TrainingStep, epoch: int, progress: Progress) -> Row:
        """Measure the rank-one gradient's error, and switch to the exact one if it is too large."""
        if self.recipe.loop_gradient == "exact":
            return {}
        batches = self._encode_epoch(epoch, min(_GRADIENT_CHECK_SIZE, self.recipe.batch_size))
        error = training_step.compute_rank_one_error(next(batches))
        if error > MAX_GRADIENT_ERROR and self.model.loop_gradient == "rank-one":
            self.model.loop_gradient = "exact"
            progress.warn(
                f"The rank-one gradient's error is {error:.2g}, above the limit of "
                f"{MAX_GRADIENT_ERROR:g}; using the exact one from epoch {epoch}"
            )
        return {GRADIENT_ERROR: error}

    def _simulate_reference(self) -> Result[Any]:
        """Simulate the reference input, whose encoding is the same for every epoch and seed."""
        rate_hz, dt_ms = max(self.recipe.input_rates_hz), self.model.spec.dt_ms
        x = self.data.parts["reference"].encode([0], rate_hz, self.recipe.duration_ms, dt_ms, 0)
        with torch.no_grad(), limit_engine_threads(self.model):
            return self.model(x, record="spikes")
