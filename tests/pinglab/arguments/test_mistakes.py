"""Each invalid command reports its cause, exits with 1, and changes no file."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from small_training import make_small_spec, read_directory_files
from typer.testing import CliRunner

from pinglab.cli import app
from pinglab.runs.writer import lock_run_directory

TRAIN = "train net.toml --data digits.npz --duration-ms 30 --input-rate-hz 200"
SIMULATE = "simulate net.toml --set"
PIXELS, LABELS = np.random.default_rng(0).random((20, 12)), np.arange(20) % 3


def invoke(command):
    return CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("mistakes"))
        make_small_spec().save("net.toml")
        text = Path("net.toml").read_text()
        Path("misspelt.toml").write_text(text.replace("tau_ms", "tau"))
        Path("units.toml").write_text(text.replace("tau_ms = 2.0", 'tau_ms = "2 ms"'))
        Path("unquoted.toml").write_text(text.replace('"ampa"', "ampa"))
        Path("empty.toml").touch()
        for name, (images, labels) in {
            "digits": (PIXELS, LABELS),
            "from-one": (PIXELS, LABELS + 1),
            "negative": (PIXELS, LABELS - 1),
            "short": (PIXELS, LABELS[1:]),
            "narrow": (PIXELS[:, 1:], LABELS),
            "nan": (np.where(PIXELS > 0.9, np.nan, PIXELS), LABELS),
            "centred": (PIXELS - 0.5, LABELS),
        }.items():
            np.savez(f"{name}.npz", images=images, labels=labels)
        assert invoke(f"{TRAIN} --epochs 2 --out run").exit_code == 0
        for checkpoint in Path(shutil.copytree("run", "truncated")).glob("*.safetensors"):
            checkpoint.write_bytes(checkpoint.read_bytes()[:-40])
        Path("busy").mkdir()
        with lock_run_directory(Path("busy")):
            yield Path.cwd()


CAUSES_BY_COMMAND = {
    "train loop_on": "did you mean 'loop-on'",
    "simulate missing.toml": "neither a file nor a preset",
    "simulate misspelt.toml": "did you mean 'tau_ms'",
    "simulate units.toml": "tau_ms = '2 ms'",
    "simulate unquoted.toml": "not valid TOML",
    "simulate empty.toml": "populations is missing",
    "simulate digits.npz": "not UTF-8",
    f"{SIMULATE} populations.E.leak_us=0.1": "did you mean 'e'",
    f"{SIMULATE} populations.e.leak=0.1": "did you mean 'leak_us'",
    f"{SIMULATE} populations.e.leak_us=0,1": "with a decimal point",
    f"{SIMULATE} populations.e.size=0": "size = 0",
    f"{SIMULATE} populations.e.capacitance_nf=-1": "capacitance_nf = -1",
    f"{SIMULATE} populations.e.threshold_mv=-70": "above reset_mv",
    f"{SIMULATE} populations.e.threshold_mv=[-50,-51]": "has 2 values",
    f"{SIMULATE} populations.e.refractory_ms=1": "not a multiple of dt_ms",
    f"{SIMULATE} populations.e.current_na=-500": "the unit is nA",
    f"{SIMULATE} populations.e.adaptation_us=0.1": "must map receptors",
    f"{SIMULATE} projections.w_in.delay_ms=1": "not a multiple of dt_ms",
    f"{SIMULATE} projections.w_in.target=exc": "target = 'exc' is unknown",
    f"{SIMULATE} projections.w_in.receptor=nmda": "Choose from: ampa, gaba",
    f"{SIMULATE} projections.w_ie.init.mean=-2": "inhibit through a receptor",
    f"{SIMULATE} projections.w_ie.init.mean=nan": "mean = nan",
    f"{SIMULATE} projections.w_in.connectivity=one_to_one": "needs equal sizes",
    f"{SIMULATE} projections.w_in.connectivity=0.1": "fixed_probability",
    f"{SIMULATE} populations.e.size=9000000 --set populations.i.size=9000000": "would take about",
    "simulate net.toml --input-rate-hz 5000": "one spike per step",
    "simulate net.toml --duration-ms 0.2": "at least one step",
    "simulate net.toml --record voltage --duration-ms 1e9 --out huge.npz": "would take about",
    "simulate net.toml --backend brian": "did you mean 'brian2'",
    "simulate net.toml --device gpu": "device = 'gpu'",
    "simulate net.toml --image 3": "784",
    "simulate net.toml --data digits.npz --out busy/../digits.npz": "is an input of this command",
    "train net.toml": "784 channels",
    "train net.toml --data from-one.npz": "the spec has 3 outputs",
    "train net.toml --data negative.npz": "= -1: must be an integer",
    "train net.toml --data short.npz": "give 20 integers",
    "train net.toml --data narrow.npz": "11 channels",
    "train net.toml --data nan.npz": "= nan: must be finite",
    "train net.toml --data centred.npz": "0 or more",
    "train net.toml --data nowhere": "not a directory or a file",
    f"{TRAIN} --epochs 0": "epochs = 0",
    f"{TRAIN} --learning-rate -1": "learning_rate = -1",
    f"{TRAIN} --set populations.e.threshold_mv=50": "no cell fired",
    f"{TRAIN} --out run --epochs 3 --set damping=80": "damping was 1000",
    f"{TRAIN} --out run --epochs 1": "has done 2",
    f"{TRAIN} --out truncated --epochs 3": "resume.safetensors",
    f"{TRAIN} --out busy": "another process",
    f"{TRAIN} --out net.toml": "is a file",
    "evaluate truncated": "best.safetensors",
    "evaluate net.toml": "give a directory that `pinglab train` wrote",
    "evaluate run --checkpoint last": "Choose from: best, final",
    "reproduce fig11": "fig11",
}


@pytest.mark.parametrize(("command", "cause"), CAUSES_BY_COMMAND.items())
def test_invalid_command_reports_its_cause_and_changes_no_file(working_directory, command, cause):
    before = read_directory_files(working_directory)
    result = invoke(command)
    assert result.exit_code == 1, result.output
    assert cause in result.stderr
    assert read_directory_files(working_directory) == before
