"""`evaluate` and `simulate` use a run's recipe, dtype, read options and test data."""

import json
from dataclasses import replace

import numpy as np
import pytest
from small_training import make_small_spec, make_small_task, train_without_gate
from typer.testing import CliRunner

import pinglab
from pinglab import InputError
from pinglab.cli import app
from pinglab.data import ReadOptions, load_dataset, load_splits, mnist_test

EVENT_OPTIONS = {"time_unit": "s", "late": "drop", "classes": "a,b,c"}


@pytest.fixture(scope="module")
def image_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    task = make_small_task()
    for name, split in [("train", task.training), ("test", task.validation)]:
        np.savez(directory / f"{name}.npz", x=16 * split.images, y=split.labels)

    data = load_splits(directory, full_scale=16)
    options = {"dtype": "float64"}
    return train_without_gate(
        directory / "run", data=data, options=options, input_rates_hz=(100, 200)
    )


@pytest.fixture(scope="module")
def event_run(tmp_path_factory):
    """Each trial has events at 10, 250 and 400 ms, and the run's presentations last 300 ms."""
    directory = tmp_path_factory.mktemp("events")
    for name, trial_count in [("train", 12), ("test", 3)]:
        rows = [
            f"{trial},{'abc'[trial % 3]},{time_s},11"
            for trial in range(trial_count)
            for time_s in (0.01, 0.25, 0.4)
        ]
        (directory / f"{name}.csv").write_text("\n".join(["trial,label,time,channel", *rows]))
    data = load_splits(directory, **EVENT_OPTIONS)
    return train_without_gate(
        directory / "run", data=data, epochs=1, duration_ms=300, input_rates_hz=25
    )


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def run_json_command(*arguments):
    return json.loads(run_command(*arguments, "--json").stdout)


def compile_run(run, checkpoint="best"):
    return pinglab.compile(run.spec, weights=run.weights(checkpoint), dtype=run.provenance.dtype)


def test_evaluate_uses_a_runs_settings_unless_they_are_overridden(image_run):
    images = load_dataset(image_run.provenance.data_source, full_scale=16)
    model = compile_run(image_run, "final")
    expected = pinglab.evaluate(model, images, input_rates_hz=[100, 200], duration_ms=30)
    for run in (image_run, image_run.path, str(image_run.path)):
        scores = pinglab.evaluate(run, checkpoint="final")
        assert (scores, scores.epoch) == (expected, 2)
    assert run_json_command("evaluate", run, "--checkpoint", "final")["loss"] == expected.loss

    stimulus = {"input_rates_hz": 300, "duration_ms": 12}
    overridden = pinglab.evaluate(run, checkpoint="final", read={"full_scale": 32}, **stimulus)
    dimmer = load_dataset(image_run.provenance.data_source, full_scale=32)
    assert overridden == pinglab.evaluate(model, dimmer, **stimulus) != expected


def test_evaluate_accepts_a_pretrained_name():
    scores = pinglab.evaluate("trained-loop-off", images=4, interventions=None)
    assert (scores.logits.shape, scores.duration_ms) == ((1, 4, 10), 200)


def test_evaluate_drops_events_only_for_an_explicit_duration(event_run, caplog):
    scores = pinglab.evaluate(event_run)
    assert "Of 9 events, 3 dropped" in caplog.text
    model = compile_run(event_run)
    events = load_dataset(event_run.provenance.data_source, **EVENT_OPTIONS)
    with pytest.raises(InputError, match="would drop 6 of 9 events; give duration_ms"):
        pinglab.evaluate(model, events)
    assert pinglab.evaluate(model, events, duration_ms=300) == scores


def test_evaluate_converts_quantities(image_run):
    from brian2 import kHz, second

    scores = pinglab.evaluate(image_run, duration_ms=0.012 * second, input_rates_hz=0.2 * kHz)
    assert scores == pinglab.evaluate(image_run, duration_ms=12, input_rates_hz=200)


@pytest.mark.parametrize("option", [{"checkpoint": "final"}, {"dtype": "float64"}])
def test_compiled_model_refuses_a_runs_options(option):
    with pytest.raises(InputError, match="applies to a run"):
        pinglab.evaluate(pinglab.compile(make_small_spec()), make_small_task().validation, **option)


def test_simulate_uses_a_runs_settings_unless_they_are_overridden(image_run):
    images = load_dataset(image_run.provenance.data_source, full_scale=16)
    x = pinglab.poisson(images.intensities([1]), 200, 30, 0.6, seed=42)
    summary = run_json_command("simulate", image_run.path, "--image", 1)
    assert summary["logits"] == compile_run(image_run)(x).logits.tolist()
    assert summary["label"] == images.labels[1]

    summary = run_json_command("simulate", image_run.path, "--duration-ms=6", "--input-rate-hz=25")
    assert (summary["duration_ms"], summary["input_rate_hz"]) == (6, 25)


def test_simulate_reads_events_as_the_run_did(event_run):
    result = run_command("simulate", event_run.path, "--data", event_run.path.parent / "test.csv")
    assert "1 × 300 ms" in result.stdout
    assert "Of 3 events, 1 dropped" in result.stderr


def test_simulate_prints_a_label_only_if_the_image_has_one(image_run, tmp_path):
    result = run_command("simulate", "trained-loop-off", "--image", 2)
    assert f"its label is {mnist_test().labels[2]}" in result.stdout
    unlabelled = tmp_path / "unlabelled.npz"
    np.savez(unlabelled, x=np.full((2, 12), 8.0))
    assert (
        "label is"
        not in run_command("simulate", image_run.path, "--image", 0, "--data", unlabelled).stdout
    )


@pytest.mark.parametrize("is_format_1", [False, True])
def test_separate_test_file_follows_the_training_columns(tmp_path, is_format_1):
    images = make_small_task().training
    table = np.column_stack([images.images, images.labels])
    columns = np.array([*"abcdefghijkm", "label"])
    for name, order in [("a.csv", np.arange(13)), ("b.csv", np.roll(np.arange(13), 2))]:
        header = ",".join(columns[order])
        np.savetxt(tmp_path / name, table[:, order], "%g", ",", header=header, comments="")
    run = train_without_gate(tmp_path / "run", data=load_splits(tmp_path / "a.csv"), epochs=1)
    if is_format_1:
        provenance = run.provenance.replace(run_id=None, data_options=ReadOptions())
        run = replace(run, settings=run.settings.replace(provenance=provenance))
    assert pinglab.evaluate(run, tmp_path / "b.csv") == pinglab.evaluate(run, tmp_path / "a.csv")


def test_format_1_run_warns_if_its_training_data_are_missing(image_run, tmp_path):
    provenance = image_run.provenance.replace(run_id=None, data_source=str(tmp_path / "moved"))
    run = replace(image_run, settings=image_run.settings.replace(provenance=provenance))
    with pytest.warns(pinglab.data.DataWarning, match="cannot read the training data"):
        _, options = run.resolve_inputs(image_run.path.parent / "test.npz")
    assert options["full_scale"] == 16


def test_simulate_presents_no_mnist_image_to_a_run_trained_on_arrays(tmp_path):
    run = train_without_gate(
        tmp_path, make_small_spec(n_in=784), make_small_task(n_in=784), epochs=1
    )
    result = CliRunner().invoke(app, ["simulate", str(run.path), "--image", "0"])
    assert result.exit_code == 1
    assert "--data pool for MNIST" in result.stderr
    run_command("simulate", run.path, "--image", 0, "--data", "pool")


def test_simulate_reports_that_an_image_is_training_data(image_run, tmp_path):
    data = load_splits(image_run.path.parent / "train.npz", full_scale=16)
    result = run_command(
        "simulate", train_without_gate(tmp_path, data=data, epochs=1).path, "--image", 0
    )
    assert "a row of the run's training data" in result.stderr
