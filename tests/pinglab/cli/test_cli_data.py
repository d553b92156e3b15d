"""`--data`, `--read` and `--set` on the commands that run one network."""

import json
import re
import shutil
from pathlib import Path
from typing import get_args

import h5py
import numpy as np
import pandas as pd
import pytest
from cli_commands import run_command, run_json_command
from small_training import make_small_spec

import pinglab
from pinglab.cli.options import Read
from pinglab.data.options import TRAINING_FIELDS, ReadOptions


@pytest.fixture(autouse=True)
def _create_event_files(tmp_path, monkeypatch):
    """Each of three classes fires every third channel, and each trial has one repeat."""
    monkeypatch.chdir(tmp_path)
    make_small_spec().save("small.toml")
    Path("events").mkdir()
    for name, trial_count in {"train": 30, "test": 6}.items():
        rows = [
            f"{trial},{'abc'[trial % 3]},{time_ms},{channel}"
            for trial in range(trial_count)
            for channel in range(trial % 3, 12, 3)
            for time_ms in [*range(trial % 2, 28, 2), *[trial % 2] * (channel < 3)]
        ]
        Path(f"events/{name}.csv").write_text("\n".join(["trial,label,time_ms,channel", *rows]))


def test_events_are_trained_and_evaluated_with_same_read_options():
    train = (
        "train small.toml --data events --read classes=a,b,c --duration-ms 30 --epochs 6 --out r "
        "--set recipe.learning_rate=0.02 --set populations.e.leak_us=0.04 --batch-size 9"
    )
    assert "two events" in run_command(train, 1).stderr
    assert not Path("r").exists()
    assert "Of 1,539 events, 27 merged" in run_command(f"{train} --read repeats=merge").stderr
    trained = pinglab.load_run("r")
    assert (trained.spec.population("e").leak_us, trained.recipe.learning_rate) == (0.04, 0.02)
    result = run_command("evaluate r --json")
    scores = json.loads(result.stdout)
    assert (scores["images"], scores["accuracy"]) == (6, 100)
    assert "6 merged" in result.stderr
    assert "does nothing for spike events" in run_command("evaluate r --input-rate-hz 5", 1).stderr
    assert "w_ie is redrawn" in run_command("simulate r --set projections.w_ie.init.mean=4").stderr


def write_one_event(path, **datasets):
    """In the Heidelberg layout: channel 3, at 0.5."""
    with h5py.File(path, "w") as file:
        for key, value in {"times": 0.5, "units": 3}.items():
            ragged = file.create_dataset(f"spikes/{key}", (1,), h5py.vlen_dtype(type(value)))
            ragged[0] = np.array([value])
        file.update(datasets)


def test_only_simulate_accepts_a_heidelberg_file_without_labels():
    write_one_event("bare.h5")
    result = run_command("simulate small.toml --data bare.h5 --duration-ms 600")
    assert "the first 1 of 1 in bare.h5" in result.stdout
    assert "no list called labels" in run_command("train small.toml --data bare.h5", 1).stderr


def test_runs_time_unit_is_not_applied_to_a_heidelberg_file():
    run_command(
        "train small.toml --data events --read classes=a,b,c --read repeats=merge "
        "--read time_unit=ms --duration-ms 30 --epochs 1 --out r"
    )
    write_one_event("late.h5", labels=np.array([b"a"]))
    assert "0.5 s" in run_command("evaluate r --data late.h5", 1).stderr
    run_command("evaluate r --data late.h5 --read time_unit=ms")


def test_spec_prints_a_runs_spec():
    run_command("spec trained-loop-off --out off.toml")
    assert pinglab.Spec.load("off.toml") == pinglab.load_run("trained-loop-off").spec


def test_spec_needs_none_of_a_runs_weights():
    pretrained = pinglab.load_run("trained-loop-off")
    shutil.copytree(pretrained.path, "no-weights", ignore=shutil.ignore_patterns("*.safetensors"))
    run_command("spec no-weights --out no-weights.toml")
    assert pinglab.Spec.load("no-weights.toml") == pretrained.spec


def test_simulate_presents_the_files_events():
    run_command(
        "simulate small.toml --data events/test.csv --read classes=a,b,c --read repeats=defer "
        "--presentations 2 --duration-ms 30 --out x.npz"
    )
    events = pinglab.data.load_dataset("events", classes="a,b,c", repeats="defer")
    expected = pinglab.compile(make_small_spec())(events.spikes([0, 1], 30, 0.6), record="spikes")
    assert expected.spikes["e"].n_spikes
    assert pinglab.load_recording("x.npz").spikes["e"] == expected.numpy().spikes["e"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("spec loop-on --set dt_ms=0.1,0.2", "pinglab sweep"),
        ("train trained-loop-on", "is a run"),
        ("simulate loop-on --checkpoint fnal", "did you mean 'final'"),
        ("validate --set dt_ms=0.2", "needs a SPEC"),
        ("validate loop-on --set dt_ms=0.5", "not a multiple of dt_ms"),
        ("train loop-on --epochs 2 --set recipe.epochs=3", "keep one"),
        ("train loop-on --read late=drop", "does nothing for MNIST"),
        ("simulate loop-on --read late=drop", "add --data"),
        ("simulate loop-on --data events --read repeat=merge", "did you mean 'repeats'"),
    ],
)
def test_invalid_options_are_reported(command, message):
    assert message in run_command(command, 1).stderr


def test_run_stores_its_scale_and_column_order_for_another_file():
    pixels = np.random.default_rng(0).integers(0, 256, (20, 12))
    table = pd.DataFrame(pixels).add_prefix("p").assign(label=np.arange(20) % 3)
    table.to_csv("train.csv", index=False)
    table.iloc[:, ::-1].to_csv("reversed.csv", index=False)
    table.rename(columns={"p3": "q3"}).to_csv("renamed.csv", index=False)
    run_command(
        "train small.toml --data train.csv --duration-ms 30 --input-rate-hz 400 --epochs 1 --out r"
    )
    assert pinglab.load_run("r").provenance.data_options.training_scale == 255
    expected, actual = (
        run_json_command(f"evaluate r --data {name}.csv") for name in ("train", "reversed")
    )
    assert any(expected["rates_hz"].values())
    assert actual == expected
    assert "missing: 'p3'" in run_command("evaluate r --data renamed.csv", 1).stderr


def test_read_help_lists_every_key():
    option = get_args(Read)[1]
    assert ReadOptions.model_fields.keys() - TRAINING_FIELDS <= set(re.findall(r"\w+", option.help))
