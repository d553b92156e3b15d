"""Score a run or a compiled model on labelled data."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from pinglab import backends
from pinglab.arguments import check_arguments
from pinglab.arguments.arrays import to_numpy
from pinglab.arguments.frozen import Frozen
from pinglab.backends.torch.threads import limit_engine_threads
from pinglab.data import Labelled, encode_batches, load_dataset, mnist_test_subset
from pinglab.data.labelled import DEFAULT_RATE_HZ
from pinglab.data.mnist import TEST_SUBSET_SIZE
from pinglab.data.sources import has_test_split, is_idx
from pinglab.errors import InputError, make_non_finite_error
from pinglab.interventions.transmission import Intervention
from pinglab.recipe import MAX_DRAWS, Recipe
from pinglab.runs import Run, load_run
from pinglab.simulation.model import CompiledModel
from pinglab.spec import Spec

_logger = logging.getLogger(__name__)


class _Indexable(Protocol):
    def __getitem__(self, index: int, /) -> Any: ...


# A name, a path or an in-memory data set. The loaders check it at run time.
type DataSource = str | os.PathLike[str] | Labelled | Iterable[Any] | _Indexable


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The scores that `pinglab.evaluate` returns.

    Attributes
    ----------
    loss, accuracy
        The mean cross-entropy in nats, without any penalty, and the accuracy in percent.
    rates_hz
        The mean firing rate of each hidden population.
    logits
        [draw, image, class].
    engine, input_rates_hz, duration_ms, epoch
        The engine, the stimulus and, for a run, the checkpoint's epoch.
    """

    loss: float
    accuracy: float
    rates_hz: dict[str, float]
    engine: str
    logits: np.ndarray = field(compare=False)
    input_rates_hz: tuple[float, ...]
    duration_ms: float
    epoch: int | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        rates = "".join(f", {name} {rate_hz:.2f} Hz" for name, rate_hz in self.rates_hz.items())
        return f"<Evaluation: accuracy {self.accuracy:.1f}%, loss {self.loss:.3f}{rates}>"


@check_arguments
def evaluate(
    model: Run | str | os.PathLike[str] | CompiledModel[Any],
    dataset: DataSource | None = None,
    *,
    checkpoint: str | None = None,
    read: Mapping[str, Any] | None = None,
    images: int | None = None,
    input_rates_hz: float | Sequence[float] | None = None,
    duration_ms: float | None = None,
    draws: int = 1,
    batch_size: int = 256,
    seed: int = 0,
    purpose: str = "test",
    interventions: Intervention | Iterable[Intervention] | None = (),
    backend: str | None = None,
    engine: str | None = None,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int | None = None,
    advance: Callable[[int], None] = lambda presentation_count: None,
    progress: Callable[[str], None] | None = _logger.warning,
) -> Evaluation:
    """Score a run with the settings that it was trained with, or a model of any backend.

    Parameters
    ----------
    model, checkpoint
        A `Run`, its directory or a pretrained network's name, with "best" (the default) or
        "final" weights; or a model from `pinglab.compile`.
    dataset, read
        Any source that `load_dataset` takes, and fields of `ReadOptions` that override a run's.
        The default is the test split of a run's data, or for a model the study's 1,000 images.
    images, batch_size
        The presentations in total (by default all, but for a run 1,000 of MNIST or IDX), and
        per call of the model.
    input_rates_hz, duration_ms
        The stimulus. The default is a run's recipe, and for a model 25 Hz and 200 ms.
    draws, seed, purpose
        Draw k is the encoding that `encode_batches` gives with `seed` and f"{purpose}/{k}". It
        depends neither on the network nor on `batch_size`.
    interventions
        Their random draws are new for each image and encoding, and the same at any batch size.
    backend, engine, dtype, device
        How a run is compiled, as in `pinglab.compile`. On torch the default dtype is the run's.
    advance, progress
        Called with the size of each completed batch, and with each warning, such as a count of
        dropped events. By default warnings are logged.

    Raises
    ------
    InputError
        If a checkpoint is not the run's, if the data do not fit the network, or if a model's
        default `duration_ms` would drop events.
    """
    warn = progress or (lambda message: None)
    requested = {"backend": backend, "engine": engine, "dtype": dtype, "device": device}
    options: dict[str, Any] = {key: value for key, value in requested.items() if value is not None}
    if isinstance(model, Run | str | os.PathLike):
        run = model if isinstance(model, Run) else load_run(os.fspath(model))
        if not run.finished:
            warn(f"{run.path} is unfinished: {run.epochs_done} of {run.recipe.epochs} epochs")
        checkpoint = "best" if checkpoint is None else checkpoint
        recipe, epoch, weights = run.recipe, run.epoch_of(checkpoint), run.weights(checkpoint)
        dataset = _load_run_data(run, dataset, read, images, warn)
        duration_ms = recipe.duration_ms if duration_ms is None else duration_ms
        options["dtype"] = run.resolve_dtype(dtype, backend or "torch")
        model = backends.compile(run.spec, weights=weights, **options)
    elif callable(model) and isinstance(getattr(model, "spec", None), Spec):
        for name in [*options, *(["checkpoint"] if checkpoint is not None else [])]:
            raise InputError(f"{name} applies to a run, and model is already compiled; omit it")
        recipe, epoch = Recipe(), None
        dataset = _load_model_data(model.spec, dataset, read, images)
        duration_ms = dataset.resolve_duration_ms(duration_ms, model.spec.dt_ms)
    else:
        raise InputError(
            f"model is a {type(model).__name__}; use pinglab.compile(spec, weights=…), or give a "
            "run or its directory"
        )

    if input_rates_hz is None:
        input_rates_hz = recipe.input_rates_hz if dataset.is_random else DEFAULT_RATE_HZ
    if changes := dataset.check_encoding(input_rates_hz, duration_ms, model.spec.dt_ms):
        warn(changes)
    rates_hz = tuple(np.ravel(input_rates_hz).astype(float).tolist())
    encoding = {"input_rates_hz": rates_hz, "duration_ms": duration_ms, "seed": seed}
    scores = score_model(
        model, dataset, draws, purpose, advance, interventions, batch_size=batch_size, **encoding
    )
    return replace(scores, epoch=epoch)


def score_model(
    model: CompiledModel[Any],
    dataset: Labelled,
    draws: int,
    purpose: str,
    advance: Callable[[int], None],
    interventions: Intervention | Iterable[Intervention] | None = None,
    **encoding: Any,
) -> Evaluation:
    """Score `model` as `evaluate` describes. `encoding` has the keywords of `encode_batches`."""
    dataset.require_fits(model.spec)
    if not 1 <= draws <= MAX_DRAWS:
        raise InputError(f"draws = {draws}: must lie between 1 and {MAX_DRAWS:,}")
    interventions = [interventions] if isinstance(interventions, Frozen) else interventions
    interventions = tuple(interventions or ())  # The first batch would exhaust an iterator.
    sizes = {population.name: population.size for population in model.spec.hidden}
    batch_logits, spike_counts, offset = [], dict.fromkeys(sizes, 0.0), 0
    for draw in range(draws):
        batches = encode_batches(dataset, model.spec.dt_ms, purpose=f"{purpose}/{draw}", **encoding)
        for batch in batches:
            with torch.no_grad(), limit_engine_threads(model):
                result = model(batch.spikes, interventions=interventions, first_presentation=offset)
            offset += len(batch.labels)
            batch_logits.append(to_numpy(result.logits))
            for name in spike_counts:
                spike_counts[name] += float(to_numpy(result.counts[name]).sum(dtype=np.float64))
            if np.isnan(sum(spike_counts.values())):  # A GPU signals a non-finite state by NaN.
                raise make_non_finite_error("state")
            advance(len(batch.labels))

    logits = np.concatenate(batch_logits).astype(np.float64).reshape(draws, len(dataset), -1)
    label_logits = logits[:, np.arange(len(dataset)), dataset.labels]
    total_s = draws * len(dataset) * result.duration_ms / 1000
    return Evaluation(
        loss=float((np.logaddexp.reduce(logits, axis=2) - label_logits).mean()),
        # argmax gives a tie to the lowest class.
        accuracy=float(100 * (logits.argmax(2) == dataset.labels).mean()),
        rates_hz={name: spike_counts[name] / size / total_s for name, size in sizes.items()},
        engine=result.engine,
        logits=logits,
        input_rates_hz=encoding["input_rates_hz"],
        duration_ms=encoding["duration_ms"],
    )


def _load_model_data(
    spec: Spec, source: object, read: Mapping[str, Any] | None, images: int | None
) -> Labelled:
    if source is None and not read:
        return mnist_test_subset("pool", images)
    options = {"n_channels": spec.n_channels or None, **(read or {})}
    return load_dataset("pool" if source is None else source, images, **options)


def _load_run_data(
    run: Run,
    requested: object,
    read: Mapping[str, Any] | None,
    images: int | None,
    warn: Callable[[str], None],
) -> Labelled:
    """Load `requested`, or the test split of the run's data, with the run's read options."""
    source = run.provenance.data_source if requested is None else requested
    hint = "give test data with --data (in Python, dataset=…)"
    if source is None:
        raise InputError(f"{run.path} was trained on arrays given in Python; {hint}")
    path = source if isinstance(source, str | Path) else None
    if path is not None and run.was_trained_on(path) and not has_test_split(path):
        if requested is None:
            raise InputError(f"{path} has no test split; {hint}")
        warn(f"{path} is the run's training data, so this is not a test score")
    dataset = _load_model_data(run.spec, source, run.resolve_inputs(source, read)[1], images)
    if images is None and path is not None and is_idx(path):
        return load_dataset(dataset, min(len(dataset), TEST_SUBSET_SIZE))
    return dataset
