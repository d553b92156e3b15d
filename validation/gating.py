"""The gate before training: eager against Brian2, then the training engine against eager."""

import json
import logging
import platform
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy.typing as npt
import torch
from pydantic import ValidationError

from pinglab.arguments import check_arguments
from pinglab.arguments.arrays import get_dtype_name
from pinglab.backends import compile
from pinglab.errors import InputError
from pinglab.io.cache import get_cache_directory, read_pass, write_pass
from pinglab.io.files import require_replaceable, write_atomically
from pinglab.io.source_digest import digest_sources, read_sources
from pinglab.spec import Spec
from pinglab.validation import records
from pinglab.validation.engines import EngineRun, ReferenceSimulators, check_training_engine
from pinglab.validation.probe import make_probe
from pinglab.validation.records import REFERENCE_HINT, GateRecord, StageRecord
from pinglab.validation.report import Check, Report, ValidationFailure

logger = logging.getLogger(__name__)
_CACHE_NAMESPACE = "validation"


@check_arguments
def gate(
    spec: Spec,
    *,
    engine: str = "auto",
    dtype: torch.dtype | str | None = "float32",
    device: torch.device | str | int = "cpu",
    weights: Mapping[str, npt.ArrayLike] | None = None,
    reference: str | Path | None = None,
    progress: Callable[[str], None] | None = None,
) -> dict[str, Any]:
    """Run the two stages that must pass before training, unless they are cached.

    The "reference" stage compares the eager engine in float64 with Brian2 and snnTorch. The
    "engine" stage compares the training engine with that eager run.

    Parameters
    ----------
    engine, dtype, device
        The training engine, as for `pinglab.compile`.
    weights
        The weights that the probe starts from. A pass is cached for the spec, whatever they are.
    reference
        A file from `save_reference`, or a run directory, to use as the reference stage.
    progress
        Receives each progress message and caveat. By default they are logged at DEBUG.

    Returns
    -------
    dict
        A `records.GateRecord` as JSON values, which a run stores as `validation.json`.

    Raises
    ------
    ValidationFailure
        On a mismatch.
    InputError
        If `reference` is unreadable, or is for another spec or source.
    """
    model = compile(spec, engine=engine, weights=weights, dtype=dtype, device=device)
    engine, dtype = model.engine, get_dtype_name(model.dtype)
    options = engine, dtype, str(model.device)
    runner = _StageRunner(spec, weights, progress or logger.debug)
    if reference is None:
        reference_stage = runner.run_reference_stage()
    else:
        reference_stage = _load_reference_stage(Path(reference), spec)
    key = _build_cache_key(spec, ["llvmlite", "numba", "numpy", "torch", "triton"])
    key |= {"engine": engine, "dtype": dtype, "device": _get_device_name(model.device)}
    if options == ("eager", "float64", "cpu"):
        # The reference stage ran this engine, and comparing it with itself would prove nothing.
        engine_stage = reference_stage.model_copy(update={"key": key, "origin": "first link"})
    else:
        engine_stage = runner.run_stage(
            key,
            f"{engine} {dtype} on {model.device} against eager",
            lambda eager: check_training_engine(EngineRun(eager.probe, *options), eager),
        )
    for caveat in dict.fromkeys(reference_stage.caveats + engine_stage.caveats):
        runner.progress(f"Validation note: {caveat}")
    record = GateRecord(passed=True, links={"reference": reference_stage, "engine": engine_stage})
    return record.to_dict()


@check_arguments
def save_reference(
    spec: Spec, path: str | Path, weights: Mapping[str, npt.ArrayLike] | None = None
) -> None:
    """Run the gate's reference stage, and write its record for a machine without Brian2.

    Raises
    ------
    ValidationFailure
        On a mismatch.
    InputError
        If `path` is an existing file of another kind.
    """
    require_replaceable("path", Path(path), "a validation record", records.is_reference)
    stage = _StageRunner(spec, weights, logger.debug).run_reference_stage()
    write_atomically(path, json.dumps(stage.to_dict(), indent=2) + "\n")


@dataclass
class _StageRunner:
    """Runs the stages that are not cached, sharing one probe and one eager run between them."""

    spec: Spec
    weights: Mapping[str, npt.ArrayLike] | None
    progress: Callable[[str], None]

    @cached_property
    def eager_run(self) -> EngineRun:
        probe = make_probe(self.spec, self.weights)
        if self.weights and probe.silent:
            # The pass is cached for all weights, so it must not rely on ones that silence cells.
            probe = min(probe, make_probe(self.spec), key=lambda probe: len(probe.silent))
        return EngineRun(probe)

    def run_reference_stage(self) -> StageRecord:
        return self.run_stage(
            _build_cache_key(self.spec, ["brian2", "numpy", "snntorch", "torch"]),
            "eager against Brian2 and snnTorch",
            lambda eager: ReferenceSimulators(eager.probe).check_engine(eager),
        )

    def run_stage(
        self, key: dict[str, Any], name: str, run_checks: Callable[[EngineRun], list[Check]]
    ) -> StageRecord:
        with suppress(ValidationError):  # The entry is absent or corrupt.
            stage = StageRecord.model_validate(read_pass(_CACHE_NAMESPACE, key), strict=True)
            if stage.all_passed:
                return stage.model_copy(update={"origin": "cache"})
        self.progress(f"Validating {name}")
        probe = self.eager_run.probe
        case = probe.build_case("the network", run_checks(self.eager_run) + probe.check_activity())
        if not case.passed:
            raise _build_failure(Report((case,)), key["spec"])
        stage = StageRecord(
            **case.to_dict() | {"name": name},
            format_version=1,
            key=key,
            checked_at=datetime.now(UTC).isoformat(timespec="seconds"),
            caveats=case.caveats,
            origin="checked",
        )
        write_pass(_CACHE_NAMESPACE, key, stage.to_dict())
        return stage


def _load_reference_stage(path: Path, spec: Spec) -> StageRecord:
    stage = records.read_reference(path)
    for field, expected, description in [
        ("spec", spec.digest(), "another spec"),
        ("source", _get_source_digest(), "another version of pinglab's source"),
    ]:
        if stage.key.get(field) != expected:
            raise InputError(f"reference {path} was made for {description}; {REFERENCE_HINT}")
    return stage.model_copy(update={"origin": "reference"})


@cache
def _get_source_digest() -> str:
    return digest_sources(read_sources(), ("pinglab.cli", "pinglab.experiments"))


def _build_cache_key(spec: Spec, libraries: Iterable[str]) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for name in libraries:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)  # This does not import the library.
    return {"spec": spec.digest(), "source": _get_source_digest(), "versions": versions}


def _get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"cuda: {torch.cuda.get_device_name(device)}"
    from llvmlite.binding import get_host_cpu_name

    # The CPU kernels are compiled for the host's processor model.
    return f"{device.type}: {platform.machine()} {get_host_cpu_name()}"


def _build_failure(report: Report, spec_digest: str) -> ValidationFailure:
    lines = [str(report)]
    directory = get_cache_directory() / _CACHE_NAMESPACE / f"failed-{spec_digest[:12]}"
    with suppress(OSError):  # An unwritable cache must not hide the mismatch.
        lines += [f"The traces are plotted in {path}" for path in report.save_plots(directory)]
    lines.append("Training is refused. If only the fused engine fails, use `--engine eager`.")
    return ValidationFailure("\n".join(lines), report)
