"""The command line: start-up, complete epochs, peak memory, and the other commands."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from metrics import Metric, measure_min_time_s
from pinglab import PinglabError
from settings import Settings

_DIRECTORY = Path(__file__).resolve().parent
_MINIMAL_DATA = "--training-images 2 --validation-images 2"
_FIRST_CALL = """
import pinglab
x = pinglab.poisson([[1.0] * 784], duration_ms=1)
pinglab.compile(pinglab.ping_classifier())(x, "spikes").logits.sum().backward()
"""
_EPOCHS = {
    "loop-on, exact": "loop-on",
    "loop-on, rank-one": "loop-on --gradient rank-one",
    "loop-off": "loop-off",
}
_COMMANDS = (
    "simulate trained-loop-on --image 0",
    "simulate trained-loop-on --duration-ms 10000 --out long.npz",
    "simulate coba.toml --duration-ms 10000",
    "simulate trained-loop-on --image 0 --engine eager",
    "simulate trained-loop-on --image 0 --backend brian2",
    "evaluate trained-loop-on",
    "validate trained-loop-on",
    "sweep loop-on --set receptors.gaba.tau_ms=4,6,9,12",
    "reproduce fig1",
)


class Shell:
    """Runs Python in a new directory, with no GPU, and with private caches that start empty."""

    def __init__(self, directory: str) -> None:
        self._directory, self._run_count = directory, 0
        caches = {
            "NUMBA_CACHE_DIR": f"{directory}/kernels",
            "PINGLAB_CACHE_DIR": f"{directory}/passes",
        }
        self._environment = os.environ | caches | {"CUDA_VISIBLE_DEVICES": ""}

    def run_python(self, *arguments: str | Path) -> str:
        process = subprocess.run(
            [sys.executable, *arguments],
            cwd=self._directory,
            env=self._environment,
            capture_output=True,
            text=True,
            check=False,
        )
        if process.returncode:
            raise PinglabError(f"{' '.join(map(str, arguments))} failed:\n{process.stderr}")
        return process.stdout

    def measure_time_s(self, *arguments: str, min_seconds: float = 0.0) -> float:
        return measure_min_time_s(lambda: self.run_python(*arguments), min_seconds)

    def profile_training(self, options: str) -> dict[str, Any]:
        self._run_count += 1
        arguments = f"train {options} --epochs 1 --device cpu --out run{self._run_count}".split()
        return json.loads(
            self.run_python(_DIRECTORY / "profile_cli.py", *arguments).splitlines()[-1]
        )


def collect_metrics(settings: Settings) -> Iterator[Metric]:
    with tempfile.TemporaryDirectory() as directory:
        shutil.copy(_DIRECTORY.parent / "examples" / "coba.toml", directory)
        shell = Shell(directory)
        yield from _measure_start_up(shell)
        for command in _COMMANDS:
            if settings.is_selected(name := f"pinglab {command}"):
                yield Metric(name, shell.measure_time_s("-m", *name.split()), "s")
        yield from _measure_training(shell, settings)


def _measure_start_up(shell: Shell) -> Iterator[Metric]:
    yield Metric(
        "pinglab --help", shell.measure_time_s("-m", "pinglab", "--help", min_seconds=0.5), "s"
    )
    import_code = "import pinglab, pinglab.cli, sys; assert 'torch' not in sys.modules"
    yield Metric(
        "import pinglab",
        shell.measure_time_s("-c", import_code, min_seconds=0.5),
        "s",
        "without torch",
    )
    first_s, later_s = (shell.measure_time_s("-c", _FIRST_CALL) for _ in range(2))
    note = f"the first start takes {first_s:.1f} s, and a later one {later_s:.1f} s"
    yield Metric("Compiling the float32 kernels", first_s - later_s, "s", note)


def _measure_training(shell: Shell, settings: Settings) -> Iterator[Metric]:
    batch_options = (
        _MINIMAL_DATA if settings.is_rehearsal else "--training-images 256 --validation-images 2"
    )
    for name, options in [
        ("Peak memory, passing the gate first", "loop-on"),
        ("Peak memory, 2-s presentations", "loop-on --duration-ms 2000"),
    ]:
        if settings.is_selected(name):
            peak_gb = shell.profile_training(f"{options} {batch_options}")["peak_gb"]
            yield Metric(name, peak_gb, "GB")
    for network, options in _EPOCHS.items():
        if not settings.is_selected(name := f"An epoch, {network}"):
            continue
        shell.profile_training(f"{options} {_MINIMAL_DATA}")  # Passes the gate.
        run = shell.profile_training(f"{options} {_MINIMAL_DATA if settings.is_rehearsal else ''}")
        note = f"{run['epoch_s']:.1f} s: the first, with validation and saving"
        yield Metric(name, run["epoch_s"] / run["kernels_s"], "× kernel time", note)
        yield Metric(f"{name}: peak memory", run["peak_gb"], "GB")
        yield Metric(f"{name}: compiled", run["compiled"], "kernels")
