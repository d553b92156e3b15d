"""Digests of a point's inputs, and messages that say why a stored result is not reused."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from pinglab.data import Labelled, Splits
from pinglab.errors import InputError
from pinglab.io.files import write_atomically
from pinglab.io.safetensors_format import digest_arrays
from pinglab.io.source_digest import digest_sources
from pinglab.runs import load_run
from pinglab.spec import Spec

FORMAT_VERSION = 1
INPUTS_FILE = "inputs.json"
SPEC_FILE = "spec.toml"
# A digest for each of "spec", "settings", "weights", "data" and "code".
InputDigests = dict[str, str]

# Exclusion lists, so that a new or renamed module invalidates results until it is listed here.
_UNUSED_BY_ALL = (
    "pinglab.cli",
    "pinglab.experiments.figures",
    "pinglab.experiments.jobs",
    "pinglab.experiments.report",
    "pinglab.meanfield",
    "pinglab.plots",
    "pinglab.runs.figures",
    "pinglab.validation.properties",
)
# The gate runs these before training, but cannot change a result.
_UNUSED_BY_TORCH = ("pinglab.backends.brian2", "pinglab.backends.snntorch")
_UNUSED_BY_TRAINING = tuple(
    f"pinglab.measure.{name}" for name in ("rhythm", "spectra", "train_statistics")
)


def digest_code(sources: Mapping[str, bytes], is_training: bool, backend: str) -> str:
    """A digest of those `sources` that can change a point's result."""
    excluded = _UNUSED_BY_ALL + _UNUSED_BY_TORCH * (backend == "torch")
    return digest_sources(sources, excluded + _UNUSED_BY_TRAINING * is_training)


def digest_data(data: Splits | Labelled | None) -> str:
    """A digest of the splits that a point trains on, or of the rows that are presented to it."""
    if data is None:
        return ""
    return data.digest() if isinstance(data, Splits) else digest_arrays(data.defining_arrays())


def digest_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def digest_weights(weights: Mapping[str, np.ndarray]) -> dict[str, str]:
    """A digest of each projection's weights."""
    return {name: digest_arrays({name: values}) for name, values in weights.items()}


def list_changes(before: InputDigests, after: InputDigests) -> list[str]:
    """The names of the inputs in `after` that differ from those in `before`."""
    return [name for name, digest in after.items() if before.get(name) != digest]


def write_inputs(directory: Path, title: str, inputs: InputDigests) -> None:
    content = {"format_version": FORMAT_VERSION, "title": title, "inputs": inputs}
    write_atomically(directory / INPUTS_FILE, json.dumps(content, indent=2) + "\n")


def explain_reruns(points_directory: Path, pending: Mapping[str, InputDigests]) -> Iterator[str]:
    """Messages that say why pending points, given by title, run again, and what is not resumed."""
    by_title, by_spec = _read_stored_inputs(points_directory) if pending else ({}, {})
    reasons: Counter[str] = Counter()
    unused_directories: set[Path] = set()
    for title, inputs in pending.items():
        if title in by_title:
            changes = {path: list_changes(old, inputs) for path, old in by_title[title].items()}
            if fewest_changes := min(changes.values(), key=len):
                reasons[describe_changes(fewest_changes)] += 1
                unused_directories.update(changes)
        elif inputs["spec"] in by_spec:
            reasons["the stored results do not record which code computed them"] += 1
            unused_directories.update(by_spec[inputs["spec"]])
    for reason, point_count in reasons.items():
        yield (
            f"Running {point_count} point{'s' * (point_count > 1)} again, because {reason}; "
            f"the earlier results stay in {points_directory}"
        )
    for directory in sorted(unused_directories):
        with suppress(InputError):  # A point without a readable run has nothing to resume.
            run = load_run(directory / "run")
            if 0 < run.epochs_done < run.recipe.epochs:
                yield (
                    f"The unfinished run {run.path} is kept at epoch {run.epochs_done} of "
                    f"{run.recipe.epochs}. It resumes only with the inputs and code that started it"
                )


def describe_changes(names: Iterable[str]) -> str:
    *others, last = names
    return f"the {', '.join(others)} and {last} changed" if others else f"the {last} changed"


def _read_stored_inputs(
    points_directory: Path,
) -> tuple[dict[str, dict[Path, InputDigests]], dict[str, list[Path]]]:
    """The started points: their inputs by title or, if they store none, their paths by spec."""
    by_title: dict[str, dict[Path, InputDigests]] = defaultdict(dict)
    by_spec = defaultdict(list)
    outputs = [*points_directory.glob("*/result*.json"), *points_directory.glob("*/run")]
    for directory in {path.parent for path in outputs}:
        # These files only affect a message, so a corrupt one is skipped.
        with suppress(InputError, KeyError, TypeError, ValueError):
            if (directory / INPUTS_FILE).exists():
                stored = json.loads((directory / INPUTS_FILE).read_bytes())
                by_title[stored["title"]][directory] = dict(stored["inputs"])
            else:
                by_spec[Spec.load(directory / SPEC_FILE).digest()].append(directory)
    return by_title, by_spec
