"""On a GPU: run the device tests, time the engines, and write the metrics with the GPU's name."""

import json
import re
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic
from typing import Annotated, Any

import torch
import typer

from cases import EXACT, INFER, LOOP_OFF, STUDY_BATCH, Case
from compare import MIN_MATCHING_FRACTION, compute_matching_fraction
from machine import describe_hardware, describe_versions
from pinglab import InputError, PinglabError
from pinglab.data import mnist_training
from pinglab.io.files import write_atomically
from simulators import is_installed
from timing import Measurement, Workload, measure_workloads
from weights import WEIGHTS_HELP, load_weights

_ROOT = Path(__file__).parent.parent
_SECONDS_PER_ROW = 1.0


@dataclass(frozen=True)
class Row:
    name: str
    cases: tuple[Case, ...]  # run concurrently
    simulator: str = "pinglab"
    reference: str | None = None  # the fused row that does the same work


def _build_rows() -> list[Row]:
    """In order of priority, since the time limit may skip the last."""
    exact, loop_off, infer = (replace(case, engine="fused") for case in (EXACT, LOOP_OFF, INFER))
    rank_one = replace(exact, loop_gradient="rank-one")
    # Of the study's 90 networks, 9 train their loop, 60 have a frozen one and 21 have none.
    mix = exact, *[rank_one] * 5, loop_off, loop_off
    return [
        Row("train", (exact,)),
        Row("infer", (infer,)),
        Row("train, 8 mixed networks", mix),
        Row("train, snnlab", (exact,), "snnlab", reference="train"),
        Row("infer, snnlab", (infer,), "snnlab", reference="infer"),
        Row("train, eager", (replace(exact, engine="eager"),), reference="train"),
        Row("train, rank-one", (rank_one,)),
        Row("train, loop-off", (loop_off,)),
        Row("train, 4 networks", (exact,) * 4),
    ]


app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command(help=__doc__)
def run_benchmark(
    weights: Annotated[list[Path] | None, typer.Option(help=WEIGHTS_HELP)] = None,
    output_directory: Annotated[
        Path, typer.Option("--out", help="The directory for the metrics.")
    ] = Path("results"),
    device: Annotated[str, typer.Option(help="cuda, or cpu to rehearse.")] = "cuda",
    batch: Annotated[int, typer.Option(min=1, help="Presentations per batch.")] = STUDY_BATCH,
    limit_s: Annotated[float, typer.Option(min=0, help="Stop after this long.")] = 460.0,
    only: Annotated[str, typer.Option(help="Time the rows whose name has this text.")] = "",
) -> None:
    deadline_s, on_gpu = monotonic() + limit_s, device != "cpu"
    if on_gpu and not (device == "cuda" and torch.cuda.is_available()):
        raise InputError(
            f"--device {device}: torch finds no such CUDA GPU; choose one with "
            "CUDA_VISIBLE_DEVICES, or rehearse with --device cpu --batch 2"
        )
    trained, digits = load_weights(weights or []), mnist_training().first(batch, "--batch")
    gpu_name = torch.cuda.get_device_name() if on_gpu else "CPU rehearsal"
    budget_gb = 0.8 * torch.cuda.get_device_properties(0).total_memory / 1e9 if on_gpu else 2.0
    peers = [name for name in ("snnlab", "triton") if is_installed(name)]
    report: dict[str, Any] = {
        "card": gpu_name,
        "hardware": describe_hardware(),
        "versions": describe_versions(peers),
        "device_tests": _run_device_tests(limit_s / 2) if on_gpu else "not run",
        "rows": {},
    }
    output_directory.mkdir(parents=True, exist_ok=True)
    path = output_directory / f"gpu-{re.sub('[^a-z0-9]+', '-', gpu_name.lower())}.json"
    typer.echo(f"{gpu_name}; device tests: {report['device_tests']}")
    write_atomically(path, json.dumps(report, indent=2) + "\n")

    measurements: dict[str, Measurement] = {}
    for row in _build_rows():
        if only not in row.name:
            continue
        metrics: dict[str, Any]
        if not is_installed(row.simulator):
            metrics = {"not_run": "pip install -r benchmarks/requirements.txt"}
        elif (remaining_s := deadline_s - monotonic()) <= 0:
            metrics = {"not_run": "no time was left; raise --limit-s"}
        else:
            cases = [replace(case, device=device) for case in row.cases]
            workloads = [
                Workload(case, trained[case.network], digits, _SECONDS_PER_ROW, budget_gb)
                for case in cases
            ]
            try:
                # A slow compiler must leave some time for the rows after it.
                timeout_s = min(remaining_s, limit_s / 3)
                measurements[row.name] = measure_workloads(
                    row.simulator, *workloads, timeout_s=timeout_s
                )
                metrics = _collect_metrics(row, measurements)
            except TimeoutError:
                metrics = {"not_run": "it timed out; raise --limit-s"}
            except Exception as error:  # One row's failure must not stop the others.
                metrics = {"failed": f"{type(error).__name__}: {error}"}
        report["rows"][row.name] = metrics
        write_atomically(path, json.dumps(report, indent=2) + "\n")
        typer.echo(f"{row.name:<24}{_format_summary(metrics)}")
    typer.echo(f"Written to {path}")
    failed = any(
        "failed" in entry or entry.get("same_network") is False for entry in report["rows"].values()
    )
    raise typer.Exit(int(failed or (on_gpu and report["device_tests"] != "passed")))


def _run_device_tests(timeout_s: float) -> str:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short"]
    command += map(str, sorted(_ROOT.glob("tests/**/test_gpu*.py")))
    try:
        tests = subprocess.run(command, cwd=_ROOT, stdout=sys.stderr, timeout=timeout_s)
    except subprocess.TimeoutExpired:
        return "timed out"
    return "FAILED" if tests.returncode else "passed"


def _collect_metrics(row: Row, measurements: Mapping[str, Measurement]) -> dict[str, Any]:
    measurement = measurements[row.name]
    metrics = {
        "engine": measurement.engine,
        "presentations_per_second": measurement.presentations_per_second,
        "presentations_at_once": measurement.batch,
        "batch_seconds": measurement.batch_seconds,
        "peak_gb": measurement.peak_gb,
    }
    if row.reference in measurements:
        fused = measurements[row.reference]
        metrics["matching_fraction"] = matching = compute_matching_fraction(fused, measurement)
        metrics["same_network"] = matching >= MIN_MATCHING_FRACTION
        if metrics["same_network"]:
            metrics["ratio"] = fused.presentations_per_second / measurement.presentations_per_second
    return metrics


def _format_summary(metrics: Mapping[str, Any]) -> str:
    if "engine" not in metrics:
        return "; ".join(f"{key.replace('_', ' ')}: {reason}" for key, reason in metrics.items())
    summary = "{presentations_per_second:>10,.1f} per second, {peak_gb:.1f} GB, {engine}"
    if "ratio" in metrics:
        summary += "; fused is {ratio:.1f}× as fast"
    if metrics.get("same_network") is False:
        summary += "; its logits DIFFER from the fused engine's"
    return summary.format(**metrics)


if __name__ == "__main__":
    try:
        app()
    except PinglabError as error:
        raise SystemExit(f"Error: {error}") from None
