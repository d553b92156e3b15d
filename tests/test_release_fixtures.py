"""Files that release 1 wrote still open, resume and evaluate, through the documented API."""

import csv
import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from golden_values import build_general_spec, flatten_activity
from release_fixtures import (
    COMPLETED_EPOCH_COUNT,
    DIRECTORY_PLACEHOLDER,
    EPOCH_COUNT,
    FIXTURE_DIRECTORY,
    SIMULATE_COMMAND,
    SWEEP_COMMAND,
    TRAIN_COMMANDS,
    assert_arrays_match,
    evaluate_run,
    flatten_run,
    load_expected,
    run_json_command,
)

import pinglab

RUN_DIRECTORIES = ["finished", *(f"unfinished/{name}" for name in TRAIN_COMMANDS)]
# Relative to each array's largest magnitude; processors round differently.
TOLERANCES = {"float32": 1e-4, "float64": 1e-9}


@pytest.fixture(autouse=True)
def _copy_fixtures(tmp_path, monkeypatch):
    """Work in a copy of the fixtures whose runs name the copy's data files."""
    directory = shutil.copytree(FIXTURE_DIRECTORY, tmp_path.resolve() / "release-1")
    for path in directory.rglob("run.toml"):
        path.write_text(path.read_text().replace(DIRECTORY_PLACEHOLDER, directory.as_posix()))
    monkeypatch.chdir(directory)


def read_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in paths if not path.name.startswith(".")}


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def assert_equals_uninterrupted_run(directory, name):
    run = pinglab.load_run(directory)
    assert run.finished
    expected = load_expected("expected.npz", f"uninterrupted/{name}")
    assert_arrays_match(flatten_run(run), expected, TOLERANCES[run.provenance.dtype])


def test_spec_loads_with_every_field_and_the_same_digest():
    spec = pinglab.Spec.load("general.toml")
    assert spec.digest() == load_expected("expected.npz", "spec")["digest"]
    assert_arrays_match(pinglab.draw_weights(spec), pinglab.draw_weights(build_general_spec()))
    spec.save("saved.toml")
    stored, saved = (tomllib.loads(Path(p).read_text()) for p in ("general.toml", "saved.toml"))
    assert saved == stored


def test_loaded_spec_reproduces_the_stored_recording():
    run_json_command(f"{SIMULATE_COMMAND} --out repeated.npz")
    actual = flatten_activity(pinglab.load_recording("repeated.npz"))
    assert_arrays_match(actual, load_expected("expected.npz", "recording"), TOLERANCES["float64"])


def test_recording_loads_with_every_array():
    recording = pinglab.load_recording("recording.npz")
    assert_arrays_match(flatten_activity(recording), load_expected("expected.npz", "recording"))
    assert (recording.engine, recording.dt_ms) == ("fused", 0.2)
    assert recording.spikes["e"].dense().shape == (60, 2, 17)


@pytest.mark.parametrize("directory", RUN_DIRECTORIES)
def test_run_loads_with_every_setting_and_array(directory):
    stored_files = read_files(directory)
    settings = tomllib.loads(Path(directory, "run.toml").read_text())
    run = pinglab.load_run(directory)

    assert_arrays_match(flatten_run(run), load_expected("expected.npz", directory))
    assert run.finished == (directory == "finished")
    assert run.gradient == "exact"
    assert run.spec == pinglab.Spec.load(f"{directory}/spec.toml")
    assert run.recipe == pinglab.Recipe(**settings["recipe"])
    for field in ("engine", "dtype", "device", "data_source", "data_digest", "versions"):
        assert getattr(run.provenance, field) == settings["provenance"][field]
    assert run.validation == json.loads(Path(directory, "validation.json").read_text())
    assert read_files(directory) == stored_files


@pytest.mark.parametrize("name", TRAIN_COMMANDS)
def test_unfinished_run_evaluates_with_its_stored_settings(name):
    directory = f"unfinished/{name}"
    tolerance = TOLERANCES[pinglab.load_run(directory).provenance.dtype]
    expected = load_expected("expected.npz", f"evaluation/{name}")
    assert_arrays_match(evaluate_run(name, directory), expected, tolerance)


@pytest.mark.parametrize("name", TRAIN_COMMANDS)
def test_unfinished_run_resumes_to_the_uninterrupted_weights(name):
    directory = f"unfinished/{name}"
    stored_seconds = pinglab.load_run(directory).history["seconds"]
    run_json_command(f"{TRAIN_COMMANDS[name]} --epochs {EPOCH_COUNT} --out {directory}")
    assert_equals_uninterrupted_run(directory, name)
    # Equal timings show that the stored epochs were not trained again.
    seconds = pinglab.load_run(directory).history["seconds"]
    np.testing.assert_array_equal(seconds[:COMPLETED_EPOCH_COUNT], stored_seconds)


def test_finished_run_is_returned_without_writing():
    stored_files = read_files("finished")
    recipe = pinglab.load_run("finished").recipe
    spec = pinglab.Spec.load("classifier.toml")
    run = pinglab.train(spec, "finished", recipe, data="data/pixels/train.csv")
    assert_arrays_match(flatten_run(run), load_expected("expected.npz", "finished"))
    assert read_files("finished") == stored_files


def test_finished_run_extends_and_keeps_a_copy():
    run_json_command(f"{TRAIN_COMMANDS['csv-intensities']} --epochs {EPOCH_COUNT} --out finished")
    assert_equals_uninterrupted_run("finished", "csv-intensities")
    copied_run = pinglab.load_run(f"finished/after-epoch-{COMPLETED_EPOCH_COUNT}")
    assert_arrays_match(flatten_run(copied_run), load_expected("expected.npz", "finished"))


def test_repeated_sweep_preserves_stored_results_and_gives_the_same_rates():
    stored_files, stored_rows = read_files("sweep/points"), read_rows("sweep/sweep.csv")
    run_json_command(SWEEP_COMMAND)

    # A stored result may be moved when its point is run again, but never lost.
    assert len(stored_files) == 4
    assert set(stored_files.values()) <= set(read_files("sweep").values())
    for row, stored_row in zip(read_rows("sweep/sweep.csv"), stored_rows, strict=True):
        assert row["status"] == "done"
        for column in ("receptors.gaba.tau_ms", "rate_e_hz", "rate_i_hz", "cv_e"):
            assert float(row[column]) == pytest.approx(float(stored_row[column]), rel=1e-9)


@pytest.mark.parametrize("reference", ["reference.json", "finished"])
def test_validation_record_is_parsed_and_refused_for_its_source_digest(reference):
    """A record applies only to the source that wrote it, and the error must say so."""
    path = Path("reference.json" if reference == "reference.json" else "finished/validation.json")
    record = json.loads(path.read_text())
    source_digest = record.get("links", {}).get("reference", record)["key"]["source"]
    path.write_text(path.read_text().replace(source_digest, source_digest[::-1]))
    spec, recipe = pinglab.Spec.load("classifier.toml"), pinglab.load_run("finished").recipe
    with pytest.raises(pinglab.InputError, match="pinglab's source"):
        pinglab.train(spec, "new-run", recipe, data="data/pixels/train.csv", reference=reference)
