"""The commands that wrote tests/fixtures/release-1, shared by its generator and its tests.

Paths are relative to the fixture directory. Changing a command invalidates the stored files.
"""

import contextlib
import io
import json
import runpy
import shlex
import sys
from pathlib import Path
from unittest import mock

import numpy as np

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "release-1"
# Replaces the fixture directory's absolute path, which run.toml stores in `data_source`.
DIRECTORY_PLACEHOLDER = "/FIXTURE_DIRECTORY"
EPOCH_COUNT = 4
COMPLETED_EPOCH_COUNT = 2

_RECIPE = "--batch-size 8 --learning-rate 0.01 --duration-ms 30 --validation-draws 2 --device cpu"
TRAIN_COMMANDS = {
    "mnist": f"train mnist.toml {_RECIPE} --dtype float64 --input-rate-hz 50,100 "
    "--training-images 24 --validation-images 10 --rate-ceiling-hz 50 --rate-penalty 1e-5",
    "csv-intensities": f"train classifier.toml {_RECIPE} --input-rate-hz 200 "
    "--data data/pixels/train.csv",
    "csv-events": f"train classifier.toml {_RECIPE} --dtype float64 --data data/events "
    "--read time_unit=s --read repeats=defer --read late=drop --read classes=low,middle,high",
    "hdf5-events": f"train classifier.toml {_RECIPE} --dtype float64 --data data/heidelberg "
    "--read repeats=merge --read late=drop",
}
EVALUATE_OPTIONS = {"mnist": "--images 20", "csv-intensities": "--data data/pixels/test.csv"}
SWEEP_COMMAND = (
    "sweep classifier.toml --set receptors.gaba.tau_ms=4,9 --set stimulus.input_rate_hz=200 "
    "--dtype float64 --device cpu --jobs 1 --out sweep"
)
SIMULATE_COMMAND = (
    "simulate general.toml --input-rate-hz 80 --duration-ms 12 --presentations 2 "
    "--record voltage --record conductance:i --dtype float64 --device cpu"
)


def run_command(command):
    """Run `python -m pinglab COMMAND` in this process, and return its exit status and stdout."""
    stdout = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["pinglab", *shlex.split(command)]),
        contextlib.redirect_stdout(stdout),
    ):
        try:
            runpy.run_module("pinglab", run_name="__main__")
        except SystemExit as system_exit:
            return system_exit.code or 0, stdout.getvalue()
    return 0, stdout.getvalue()


def run_json_command(command):
    exit_status, stdout = run_command(f"{command} --json")
    assert exit_status == 0, f"`pinglab {command}` exited with status {exit_status}"
    return json.loads(stdout)


def evaluate_run(name, run_directory):
    """Return the test accuracy, loss and E rate that `pinglab evaluate` reports."""
    scores = run_json_command(
        f"evaluate {run_directory} --device cpu {EVALUATE_OPTIONS.get(name, '')}"
    )
    return {
        "accuracy": np.array(scores["accuracy"]),
        "loss": np.array(scores["loss"]),
        "rate_e_hz": np.array(scores["rates_hz"]["e"]),
    }


def flatten_run(run):
    """Return a run's weights, history without timings, and E responses, by key."""
    arrays = {
        f"history/{column}": run.history[column] for column in run.history if column != "seconds"
    }
    for checkpoint in ("best", "final") if run.finished else ("best",):
        arrays |= {f"{checkpoint}/{name}": array for name, array in run.weights(checkpoint).items()}
    for epoch in range(len(run.history["epoch"]) + 1):
        spikes = run.response(epoch)["e"]
        arrays[f"response/{epoch}"] = np.stack([spikes.steps, spikes.cells])
    return arrays


def load_expected(filename, group):
    """Return the arrays of one group of a stored `.npz` file, without the group prefix."""
    prefix = f"{group}/"
    with np.load(FIXTURE_DIRECTORY / filename) as archive:
        return {key.removeprefix(prefix): archive[key] for key in archive if key.startswith(prefix)}


def assert_arrays_match(actual, expected, tolerance=0):
    """Compare floats to `tolerance` × the array's largest magnitude, and other dtypes exactly."""
    assert expected
    assert sorted(actual) == sorted(expected)
    for key, expected_array in expected.items():
        assert np.shape(actual[key]) == expected_array.shape, key
        if tolerance and expected_array.dtype.kind == "f":
            atol = tolerance * np.abs(expected_array).max()
            np.testing.assert_allclose(actual[key], expected_array, 0, atol, err_msg=key)
        else:
            np.testing.assert_array_equal(actual[key], expected_array, err_msg=key)
