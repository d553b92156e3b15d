"""Time pinglab through its Python API and its command line, and compare it with its peers."""

import json
from importlib import import_module
from pathlib import Path
from typing import Annotated

import psutil
import typer
from rich.console import Console

from machine import describe_hardware, describe_versions
from metrics import Metric, build_table
from pinglab import InputError, PinglabError
from pinglab.errors import require_choice
from pinglab.io.files import write_atomically
from settings import Settings
from simulators import is_installed
from weights import WEIGHTS_HELP, load_weights

# Each is a module here, with a function `collect_metrics`.
SUITES = ("engines", "untuned", "commands", "study", "coba")
SAFE_MEMORY_FRACTION = 0.8

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command(help=__doc__)
def run_benchmark(
    suites: Annotated[
        list[str] | None, typer.Argument(help=f"Any of {', '.join(SUITES)}. All by default.")
    ] = None,
    only: Annotated[str, typer.Option(help="Time the cases whose name has this text.")] = "",
    weights: Annotated[list[Path] | None, typer.Option(help=WEIGHTS_HELP)] = None,
    peers: Annotated[bool, typer.Option(help="Time snnlab and Brian2 too.")] = True,
    memory_gb: Annotated[
        float | None,
        typer.Option(min=0, help="The budget of snnlab's batch; by default, 80% of free memory."),
    ] = None,
    rehearse: Annotated[
        bool, typer.Option(help="Use minimal sizes, to check that everything runs.")
    ] = False,
    output_directory: Annotated[
        Path | None,
        typer.Option("--out", help="A directory for each suite's JSON file, and the chart."),
    ] = None,
) -> None:
    for suite in suites or []:
        require_choice("suite", suite, SUITES)
    if output_directory and (only or rehearse or not peers):
        raise InputError(
            "--out stores only complete suites; omit --only, --rehearse and --no-peers"
        )
    if memory_gb is None:
        memory_gb = SAFE_MEMORY_FRACTION * psutil.virtual_memory().available / 1e9
    settings = Settings(load_weights(weights or []), only, peers, memory_gb, rehearse)
    versions = describe_versions(filter(is_installed, ("snnlab", "brian2")))
    machine = {"hardware": describe_hardware(), "versions": versions}
    console = Console(highlight=False, markup=False)
    console.print(json.dumps(machine), soft_wrap=True)

    for suite in dict.fromkeys(suites or SUITES):
        metrics: list[Metric] = []
        for metric in import_module(suite).collect_metrics(settings):
            typer.echo(f"{suite}: {metric.name}: {metric.value:.4g} {metric.unit}", err=True)
            metrics.append(metric)
        console.print(build_table(f"{suite}, a rehearsal" if rehearse else suite, metrics))
        if output_directory:
            output_directory.mkdir(parents=True, exist_ok=True)
            report = machine | {"figures": [metric._asdict() for metric in metrics]}
            write_atomically(
                output_directory / f"{suite}.json", json.dumps(report, indent=1) + "\n"
            )
            if suite == "engines":
                import_module("chart").draw_chart(metrics, output_directory / "speed.png")


if __name__ == "__main__":
    try:
        app()
    except PinglabError as error:
        raise SystemExit(f"Error: {error}") from None
