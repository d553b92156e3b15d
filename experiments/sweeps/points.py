"""A sweep's points: their expansion from the swept values, and the job that runs one."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pinglab import backends, measure
from pinglab.arguments.frozen import Frozen
from pinglab.backends.torch.threads import limit_engine_threads
from pinglab.data import Labelled, load_dataset, load_splits
from pinglab.data.stimulus import Stimulus
from pinglab.errors import InputError, PinglabError
from pinglab.experiments.sweeps import inputs
from pinglab.io.files import write_atomically
from pinglab.io.safetensors_format import read_checkpoint
from pinglab.io.source_digest import read_sources
from pinglab.models.units import contains_quantity, is_quantity
from pinglab.overrides import override, pop_section
from pinglab.recipe import Recipe
from pinglab.runs import Run
from pinglab.runs.history import get_rate_column
from pinglab.spec import Spec
from pinglab.training.trainer import train

MAX_POINTS = 10_000
_SECTIONS = {"recipe": "a sweep that trains (--train)", "stimulus": "a sweep that simulates"}
# The source as this process imported it, which a later edit of the files does not change.
_IMPORTED_SOURCES = read_sources()


@dataclass(frozen=True)
class Point:
    values: dict[str, Any]
    spec: Spec
    protocol: Recipe | Stimulus


def build_grid(spec: Spec, protocol: Recipe | Stimulus, values: Mapping[str, Any]) -> list[Point]:
    """Every combination of `values`, with the last key changing fastest."""
    if not values:
        raise InputError("there is nothing to sweep; give --set KEY=VALUE,VALUE")
    axes = {key: _to_builtin(axis) for key, axis in values.items()}
    for key, axis in axes.items():
        if not isinstance(axis, list) or not axis:
            raise InputError(f"{key} = {axis!r}: give a list of one or more values")
    if (point_count := math.prod(map(len, axes.values()))) > MAX_POINTS:
        raise InputError(f"the sweep has {point_count:,} points; give at most {MAX_POINTS:,}")
    protocol_section = "recipe" if isinstance(protocol, Recipe) else "stimulus"
    points = []
    for combination in product(*axes.values()):
        point_values = dict(zip(axes, combination, strict=True))
        spec_changes = dict(point_values)
        protocol_changes = pop_section(spec_changes, protocol_section)
        for section, sweep_kind in _SECTIONS.items():
            for key in pop_section(spec_changes, section):
                raise InputError(f"{section}.{key} is only for {sweep_kind}; leave it out")
        point = Point(
            point_values, override(spec, spec_changes), override(protocol, protocol_changes)
        )
        # The table shows a quantity in its field's unit.
        for key, value in point_values.items():
            if contains_quantity(value):
                point_values[key] = _get_field(point, key)
        points.append(point)
    return points


def _get_field(point: Point, key: str) -> Any:
    node: Any = point.spec.model_dump() | dict.fromkeys(_SECTIONS, point.protocol.model_dump())
    for name in key.split("."):
        node = (node if isinstance(node, dict) else {item["name"]: item for item in node})[name]
    return _to_builtin(node)


def _to_builtin(value: Any) -> Any:
    """Convert `value` to JSON types, except for quantities, which keep their units."""
    if is_quantity(value):
        return [_to_builtin(item) for item in value[:]] if np.ndim(value) else value
    if isinstance(value, Frozen):
        return value.model_dump()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: _to_builtin(item) for key, item in value.items()}
    return list(map(_to_builtin, value)) if isinstance(value, list | tuple | range) else value


def run_point(
    result_path: str,
    digests: inputs.InputDigests,
    is_training: bool,
    protocol: dict[str, Any],
    weight_paths: dict[str, str],
    data_options: dict[str, Any],
    compile_options: dict[str, Any],
    device: str,
) -> None:
    """Verify the inputs against `digests`, then simulate or train, and write the result."""
    directory, backend = Path(result_path).parent, compile_options["backend"]
    spec = Spec.load(directory / inputs.SPEC_FILE)
    weights = {name: read_checkpoint(Path(path))[0][name] for name, path in weight_paths.items()}
    data = load_data(is_training, spec.n_channels, **data_options)
    if not is_training:
        data, _ = Stimulus(**protocol).select(spec, data)
    actual_digests = {
        "spec": spec.digest(),
        "weights": inputs.digest_json(inputs.digest_weights(weights)),
        "data": inputs.digest_data(data),
        "code": inputs.digest_code(read_sources(), is_training, backend),
    }
    if changes := inputs.list_changes(digests, actual_digests):
        raise PinglabError(
            f"{inputs.describe_changes(changes)} after the sweep was submitted, so this point was "
            "not run; repeat the command"
        )
    if inputs.digest_code(_IMPORTED_SOURCES, is_training, backend) != digests["code"]:
        raise PinglabError("pinglab's code changed after this process imported it; restart Python")
    device = "cpu" if backend == "brian2" else device
    options: dict[str, Any] = compile_options | {"weights": weights or None, "device": device}
    if is_training:
        del options["backend"]
        run = train(spec, directory / "run", Recipe(**protocol), data, **options)
        row = _summarize_run(run) | {"run": f"{directory.parent.name}/{directory.name}/run"}
    else:
        row = _simulate_point(spec, Stimulus(**protocol), data, options)
    nan_keys = [key for key, value in row.items() if isinstance(value, float) and math.isnan(value)]
    write_atomically(result_path, json.dumps(row | dict.fromkeys(nan_keys), indent=2) + "\n")


def load_data(
    is_training: bool, n_channels: int, path: str | None, read: dict, limits: dict[str, int]
) -> Any:
    """Load the `Splits` to train on, or the dataset to present if there is one."""
    read = {"n_channels": n_channels or None} | read
    if is_training:
        return load_splits(path or "pool", **read).limited(**limits)
    return None if path is None else load_dataset(path, need_labels=False, **read)


def _simulate_point(
    spec: Spec, stimulus: Stimulus, dataset: Labelled | None, options: dict[str, Any]
) -> dict[str, Any]:
    x = stimulus.spikes(spec, dataset)
    model = backends.compile(spec, seed=stimulus.seed, **options)
    with torch.no_grad(), limit_engine_threads(model):
        result = model(x, record="spikes").numpy()
    row: dict[str, Any] = {"engine": result.engine}
    for name, spikes in result.spikes.items():
        row[get_rate_column(name)] = measure.rate_hz(spikes)
        row[f"cv_{name}"] = measure.interval_statistics(spikes).cv
        row[f"peak_{name}_hz"] = measure.spectrum(spikes).peak_hz()
    return row


def _summarize_run(run: Run) -> dict[str, Any]:
    best_row = run.rows[run.epoch_of("best") - 1]
    return {
        "engine": run.provenance.engine,
        "gradient": run.gradient,
        **run.rows[-1],
        "seconds": round(float(run.history["seconds"].sum()), 3),
        **{f"best_{column}": best_row[column] for column in ("epoch", "val_loss", "val_accuracy")},
    }
