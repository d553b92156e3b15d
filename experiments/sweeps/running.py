"""`sweep`: run the points that have no stored result, and write one table."""

import logging
from collections.abc import Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy.typing as npt

from pinglab import backends
from pinglab.arguments import check_arguments
from pinglab.arguments.arrays import get_dtype_name
from pinglab.data.mnist import NAMED_SOURCES
from pinglab.data.stimulus import Stimulus
from pinglab.errors import InputError, require_choice
from pinglab.experiments.jobs import Job, Local, Runner, run_jobs
from pinglab.experiments.jobs.runner import LogCallback, require_runner
from pinglab.experiments.sweeps import inputs, points
from pinglab.experiments.sweeps.table import Sweep, build_rows, require_sweep_table, write_table
from pinglab.io.files import require_directory_path
from pinglab.io.locks import lock_directory
from pinglab.io.safetensors_format import digest_arrays, write_checkpoint
from pinglab.io.source_digest import read_sources
from pinglab.overrides import select_unchanged_weights
from pinglab.recipe import Recipe
from pinglab.runs.run import CHECKPOINTS, Run
from pinglab.spec import Spec, draw_weights, ping_classifier

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)


@check_arguments
def sweep(
    spec: Spec | Run,
    values: Mapping[str, Any],
    out: str | Path,
    protocol: Recipe | Stimulus | None = None,
    *,
    data: str | Path | None = None,
    read: Mapping[str, Any] | None = None,
    training_images: int | None = None,
    validation_images: int | None = None,
    weights: Mapping[str, npt.ArrayLike] | None = None,
    checkpoint: str = "best",
    backend: str = "torch",
    engine: str = "auto",
    dtype: "torch.dtype | str | None" = None,
    runner: Runner | None = None,
    progress: LogCallback = logger.info,
) -> Sweep:
    """Simulate or train `spec` at every combination of `values`.

    A stored point is reused only if its spec, settings, weights, data and code are unchanged.

    Parameters
    ----------
    spec
        A spec, or a run. A run supplies its weights, dtype and reading options, and every field
        that `protocol` does not set. In training it also supplies its data, unless `data` is given.
    values
        A list for each dotted field of the spec, "recipe.FIELD" or "stimulus.FIELD". Brian2 and
        Neo quantities are converted to the field's unit.
    out
        The output directory.
    protocol
        A `Stimulus` to simulate, which is the default, or a `Recipe` to train.
    data, read
        The path of the data, and the keywords of `load_dataset` to read it with.
    training_images, validation_images
        Limit each split to its first rows.
    weights, checkpoint
        Weights by projection, [source, target] in µS. For a run, by default those of `checkpoint`.
    backend, engine, dtype
        As in `pinglab.compile`.
    runner, progress
        As in `run_jobs`. The default runner is `Local()`.

    Returns
    -------
    Sweep
        One row per point. A failed point is listed in `failures`, and stops no other.

    Raises
    ------
    InputError
        If any point is invalid, or `out` contains files other than a sweep's. Nothing is written.
    PinglabError
        If another sweep is running in `out`.
    """
    require_choice("checkpoint", checkpoint, CHECKPOINTS)
    require_runner(runner := Local() if runner is None else runner)
    protocol = Stimulus() if protocol is None else protocol
    if isinstance(spec, Run):
        run, spec = spec, spec.spec
        weights = run.weights(checkpoint) if weights is None else weights
        dtype = run.resolve_dtype(dtype, backend)
        overrides = {field: getattr(protocol, field) for field in protocol.model_fields_set}
        if isinstance(protocol, Stimulus):
            protocol, read = run.resolve_inputs(data, read, **overrides)
        else:
            if data is None:
                data = _get_training_source(run)
                training_images = training_images or run.provenance.training_images
                validation_images = validation_images or run.provenance.validation_images
            protocol, read = run.recipe.replace(**overrides), run.resolve_inputs(data, read)[1]
    is_training = isinstance(protocol, Recipe)
    if is_training and backend != "torch":
        raise InputError(f"backend = {backend!r} cannot train; use 'torch'")
    sizes = {"training_images": training_images, "validation_images": validation_images}
    limits = {field: size for field, size in sizes.items() if size is not None}
    if limits and not is_training:
        raise InputError(
            f"{next(iter(limits))} is only for a sweep that trains (--train); leave it out"
        )
    grid = points.build_grid(spec, protocol, values)
    # Validates the options as every job would, without drawing a large network's weights.
    backends.compile(ping_classifier(n_in=1, n_e=1, n_i=1), backend, engine, dtype=dtype)
    if dtype is None and backend == "torch":
        dtype = "float32"  # An explicit default must give the same digest.
    dtype_name = None if dtype is None else get_dtype_name(dtype)
    compile_options = {"backend": backend, "engine": engine, "dtype": dtype_name}

    directory = Path(out).expanduser().resolve()
    points_directory, table_path = directory / "points", directory / "sweep.csv"
    require_directory_path("out", directory)
    if directory.is_dir() and not points_directory.is_dir() and any(directory.iterdir()):
        raise InputError(f"{directory} has other files than a sweep's; choose another with --out")
    require_sweep_table(table_path)

    if read and data is None:
        raise InputError(f"{next(iter(read))} is for reading data; give data too")
    if data is not None and data not in NAMED_SOURCES:
        data = str(Path(data).expanduser().resolve())
    data_options = {"path": data, "read": dict(read or {}), "limits": limits}
    all_weights = draw_weights(spec, given=weights) if weights else {}
    arrays = {name: all_weights[name] for name in weights or ()}
    weights_path = points_directory / f"weights-{digest_arrays(arrays)[:16]}.safetensors"
    weight_digests = inputs.digest_weights(arrays)
    code_digest = inputs.digest_code(read_sources(), is_training, backend)
    # More epochs extend a run, unless runs of several lengths must exist at the same time.
    can_extend = len({point.values.get("recipe.epochs") for point in grid}) == 1

    def build_job(point: points.Point, data_digest: str) -> Job:
        weight_names = select_unchanged_weights(arrays, spec, point.spec)
        settings = point.protocol.model_dump()
        suffix = f"-{settings.pop('epochs')}" if is_training and can_extend else ""
        digests = {
            "spec": point.spec.digest(),
            "settings": inputs.digest_json([settings, compile_options]),
            "weights": inputs.digest_json({name: weight_digests[name] for name in weight_names}),
            "data": data_digest,
            "code": code_digest,
        }
        point_directory = points_directory / inputs.digest_json(digests)[:16]
        arguments = {
            "result_path": str(point_directory / f"result{suffix}.json"),
            "digests": digests,
            "is_training": is_training,
            "protocol": point.protocol.model_dump(),
            "weight_paths": dict.fromkeys(weight_names, str(weights_path)),
            "data_options": data_options,
            "compile_options": compile_options,
        }
        title = " ".join(f"{key}={value}" for key, value in point.values.items())
        return Job(title, f"{points.__name__}:run_point", arguments)

    jobs: dict[Path, Job] = {}  # by result path
    for job in map(build_job, grid, _validate_data(grid, is_training, data_options, progress)):
        if (first := jobs.setdefault(Path(job.arguments["result_path"]), job)) is not job:
            raise InputError(f"{first.name} and {job.name} are the same point; remove one value")
    for name in arrays:
        if any(name not in job.arguments["weight_paths"] for job in jobs.values()):
            progress(f"{name} is redrawn where the sweep changes its init or connectivity")

    failures: dict[str, str] = {}
    points_directory.mkdir(parents=True, exist_ok=True)
    with lock_directory(directory, f"another sweep is running in {directory}; wait for it"):
        if arrays:
            write_checkpoint(weights_path, arrays, {})
        pending = {path: job for path, job in jobs.items() if not path.exists()}
        progress(f"{len(grid)} points in {directory}, of which {len(pending)} are still to run")
        pending_digests = {job.name: job.arguments["digests"] for job in pending.values()}
        for message in inputs.explain_reruns(points_directory, pending_digests):
            progress(message)
        for point, (path, job) in zip(grid, jobs.items(), strict=True):
            if path in pending:
                path.parent.mkdir(exist_ok=True)
                point.spec.save(path.with_name(inputs.SPEC_FILE))
                inputs.write_inputs(path.parent, job.name, job.arguments["digests"])
        try:
            failures = run_jobs(pending.values(), runner, progress)
        except KeyboardInterrupt as error:
            error.add_note(f"{directory} keeps the finished points; repeat the command to resume.")
            raise
        finally:
            rows = build_rows(grid, list(jobs), [failures.get(job.name) for job in jobs.values()])
            write_table(table_path, rows)
    return Sweep(table_path, rows, failures)


def _get_training_source(run: Run) -> str:
    if run.provenance.data_source is None:
        raise InputError(
            f"{run.path} was trained on arrays given in Python; save them, and give the file as "
            "data (--data)"
        )
    return run.provenance.data_source


def _validate_data(
    grid: list[points.Point], is_training: bool, data_options: dict[str, Any], progress: LogCallback
) -> Iterator[str]:
    """Check that the data fit each point, and yield the digest of the rows that it reads."""
    report_once = cache(progress)
    load_data = cache(partial(points.load_data, is_training, **data_options))
    digest_splits = cache(lambda n_channels: inputs.digest_data(load_data(n_channels)))
    for point in grid:
        spec, protocol, data = point.spec, point.protocol, load_data(point.spec.n_channels)
        if isinstance(protocol, Recipe):
            protocol.require_fits(spec)
            notes = data.check(spec, protocol.input_rates_hz, protocol.duration_ms)
            digest = digest_splits(spec.n_channels)
        else:
            dataset, note = protocol.select(spec, data)
            protocol.spikes(spec, dataset)
            digest, notes = inputs.digest_data(dataset), [note] if note else []
        for note in notes:
            report_once(note)
        yield digest
