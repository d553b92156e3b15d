"""No output replaces an input, or by default a file of another kind."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from cli_commands import run_command
from release_fixtures import FIXTURE_DIRECTORY
from small_training import make_small_spec, read_directory_files, train_without_gate

import pinglab
from pinglab import InputError
from pinglab.plots.figures import RASTER_CREATOR, has_creator
from pinglab.validation import Case, Check, Difference, Report, records, save_reference

SIMULATE = "simulate small.toml --duration-ms 6"
OTHER_FILES = {
    "notes.npz": b"not an archive",
    "photo.png": b"\x89PNG pinglab simulate --raster",
    "paper.pdf": b"%PDF-1.4",
    "pyproject.toml": b"[project]\nname = 'mine'\n",
    "settings.json": b"{}",
}


@pytest.fixture(autouse=True)
def _create_user_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_small_spec().save("small.toml")
    for name, content in OTHER_FILES.items():
        Path(name).write_bytes(content)
    Path("data").mkdir()
    for path in ("data/train.npz", "data/test.npz", "arrays.npz"):
        np.savez(path, x=np.full((3, 12), 0.5), y=np.arange(3))
    np.savez("measurement.npz", format_version=1, logits=np.ones(3))
    Path("symlink.npz").symlink_to("data/test.npz")
    os.link("arrays.npz", "hardlink.npz")
    shutil.copytree(FIXTURE_DIRECTORY / "finished", "run")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{SIMULATE} --data data --out data/test.npz", "is an input"),
        (f"{SIMULATE} --data data --out data/train.npz --overwrite", "is an input"),
        (f"{SIMULATE} --data data --out symlink.npz --overwrite", "is an input"),
        (f"{SIMULATE} --data arrays.npz --out hardlink.npz --overwrite", "is an input"),
        ("simulate run --out run/responses/epoch-0001.npz --overwrite", "is an input"),
        ("simulate run --raster run/learning.png --overwrite", "is an input"),
        (f"{SIMULATE} --out arrays.npz", "not a pinglab recording"),
        (f"{SIMULATE} --out measurement.npz", "not a pinglab recording"),
        (f"{SIMULATE} --out notes.npz", "--overwrite"),
        (f"{SIMULATE} --out notes.npz/new.npz", "notes.npz is a file"),
        (f"{SIMULATE} --out new.npz --raster photo.png", "not a raster"),
        (f"{SIMULATE} --raster paper.pdf", "not a raster"),
        ("spec loop-on --out small.toml", "--overwrite"),
        ("spec small.toml --set dt_ms=0.3 --out small.toml --overwrite", "is an input"),
        ("spec run --out run/run.toml --overwrite", "is an input"),
        ("validate small.toml --record settings.json", "not a validation record"),
        ("validate run --record run/validation.json", "not a validation record"),
        ("validate small.toml --plots photo.png", "photo.png is a file"),
    ],
)
def test_command_refuses_before_it_compiles(command, message, monkeypatch):
    for name in ("compile", "validate"):
        monkeypatch.setattr(pinglab, name, None)  # A call would raise a TypeError.
    before = read_directory_files(Path())
    assert message in run_command(command, 1).stderr
    assert read_directory_files(Path()) == before


@pytest.mark.parametrize("suffix", ["png", "pdf", "svg"])
def test_repeated_command_replaces_its_own_outputs(suffix):
    command = f"{SIMULATE} --data data --out data/recording.npz --raster data/raster.{suffix}"
    run_command(command)
    run_command(f"{command} --presentations 2")
    assert len(pinglab.load_recording("data/recording.npz").logits) == 2


def test_overwrite_replaces_files_of_other_kinds():
    run_command(f"{SIMULATE} --out notes.npz --raster photo.png --overwrite")
    assert pinglab.load_recording("notes.npz").spikes
    assert has_creator(Path("photo.png"), RASTER_CREATOR)
    run_command("spec loop-on --out small.toml --overwrite")
    run_command("spec loop-on --out small.toml")  # The content is equal, so nothing is lost.
    assert pinglab.Spec.load("small.toml") == pinglab.ping_classifier()


def test_python_writers_replace_only_their_own_kind_or_an_empty_file():
    spec = make_small_spec(n_e=8)
    result = pinglab.compile(spec)(pinglab.poisson(np.ones((1, 12)), 200, 6, 0.6))
    before = read_directory_files(Path())
    with pytest.raises(InputError, match="overwrite=True"):
        pinglab.save_recording("arrays.npz", result)
    for path in ("pyproject.toml", "run/run.toml", "arrays.npz"):
        with pytest.raises(InputError, match="not a Spec file"):
            spec.save(path)
    with pytest.raises(InputError, match="not a validation record"):
        save_reference(spec, "settings.json")
    assert read_directory_files(Path()) == before
    assert records.is_reference(FIXTURE_DIRECTORY / "reference.json")

    Path("empty.toml").touch()
    for path in ("small.toml", "empty.toml"):
        spec.save(path)
        assert pinglab.Spec.load(path) == spec
    pinglab.save_recording("arrays.npz", result, overwrite=True)
    assert pinglab.load_recording("arrays.npz").logits.shape == (1, 3)


def test_failure_plot_does_not_replace_a_users_file():
    difference = Difference("voltage", "e", 0, 1, 0, 0.1, ("a", "b"), (np.zeros(3), np.ones(3)))
    report = Report((Case("net", (Check("check", {}, "differs", difference),), {}, {}, {}, ()),))
    Path("net-check.png").write_bytes(b"mine")
    assert report.save_plots(".") == report.save_plots(".") == [Path("net-check-2.png")]
    assert Path("net-check.png").read_bytes() == b"mine"


def test_training_keeps_an_edited_spec_and_a_users_partial_file():
    directory = train_without_gate(Path("trained"), epochs=1).path
    user_files = [directory / "spec.toml", directory / ".download.partial"]
    for path in user_files:
        path.write_text("# edited")
    train_without_gate(directory, epochs=2)
    assert [path.read_text() for path in user_files] == ["# edited"] * 2
