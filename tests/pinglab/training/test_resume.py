"""Resuming, extending and refusing run directories."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
import small_training
from small_training import (
    assert_same_training,
    make_small_spec,
    make_small_task,
    read_directory_files,
    train_without_gate,
)

import pinglab
from pinglab import InputError, PinglabError
from pinglab.runs import figures, load_run
from pinglab.training import Progress, trainer

# Waits to be killed with the second epoch's checkpoint written but not yet renamed.
WAIT_MID_WRITE = """
import sys
from pathlib import Path
from small_training import train_without_gate

replace = Path.replace
def wait_then_replace(partial, path):
    if path.name == "resume.safetensors" and path.exists():
        print("writing", flush=True)
        sys.stdin.read()
    return replace(partial, path)
Path.replace = wait_then_replace
train_without_gate(Path(sys.argv[1]), epochs=3)
"""


class InterruptAfterFirstEpoch(Progress):
    def epoch_done(self, row):
        raise KeyboardInterrupt


@pytest.fixture(scope="module")
def complete_run(tmp_path_factory):
    return train_without_gate(tmp_path_factory.mktemp("complete_run"), epochs=3)


@pytest.fixture
def unfinished_directory(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train_without_gate(tmp_path, progress=InterruptAfterFirstEpoch(), epochs=3)
    return tmp_path


def test_running_run_is_locked_and_killed_run_resumes_bitwise(tmp_path, complete_run):
    environment = {**os.environ, "PYTHONPATH": str(Path(small_training.__file__).parent)}
    command = [sys.executable, "-c", WAIT_MID_WRITE, str(tmp_path)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, cwd=tmp_path, **pipes) as process:
        try:
            assert process.stdout.readline() == b"writing\n"
            with pytest.raises(PinglabError, match="another process is training"):
                train_without_gate(tmp_path, epochs=3)
        finally:
            process.kill()
            process.wait()
    assert process.returncode == -signal.SIGKILL
    assert load_run(tmp_path).epochs_done == 1
    assert_same_training(train_without_gate(tmp_path, epochs=3), complete_run)
    assert read_directory_files(tmp_path).keys() == read_directory_files(complete_run.path).keys()


def test_full_disk_at_any_write_loses_no_data(tmp_path, complete_run, monkeypatch):
    monkeypatch.setattr(figures, "draw_learning", lambda run, path: path.touch())
    short_run = train_without_gate(tmp_path / "short_run", epochs=2)
    for failing_index in count():
        directory, write_indices = tmp_path / str(failing_index), count()

        def fsync_or_fail(descriptor, write_indices=write_indices, failing_index=failing_index):
            if next(write_indices) == failing_index:
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync_or_fail)
            try:
                train_without_gate(directory, epochs=2)
                train_without_gate(directory, epochs=3)
                break
            except OSError:
                pass
        assert_same_training(train_without_gate(directory, epochs=2), short_run)
        assert_same_training(train_without_gate(directory, epochs=3), complete_run)
        assert_same_training(load_run(directory / "after-epoch-2"), short_run)
    assert failing_index > 15


def test_finished_run_is_returned_unmodified(complete_run):
    before = read_directory_files(complete_run.path)
    assert train_without_gate(complete_run.path, epochs=3) == complete_run
    with pytest.raises(InputError, match="has done 3; request 3 or more"):
        train_without_gate(complete_run.path, epochs=2)
    assert read_directory_files(complete_run.path) == before
    assert (complete_run.path / "learning.png").read_bytes().startswith(b"\x89PNG")
    header = (complete_run.path / "history.csv").read_text().splitlines()[0]
    assert header == "epoch,train_loss,val_loss,val_accuracy,rate_e_hz,rate_i_hz,seconds"


def test_extending_archives_finished_run_and_records_new_versions(
    tmp_path, complete_run, monkeypatch
):
    original = train_without_gate(tmp_path, epochs=1)
    before = read_directory_files(tmp_path)
    monkeypatch.setattr(trainer, "__version__", "99")
    extended = train_without_gate(tmp_path, epochs=3)
    assert_same_training(extended, complete_run)
    assert read_directory_files(train_without_gate(tmp_path, epochs=1).path) == before
    assert extended.provenance.versions == original.provenance.versions
    assert extended.provenance.later_versions["2"]["pinglab"] == "99"


def test_unfinished_run_has_no_final_weights_until_epochs_are_reduced(unfinished_directory):
    run = load_run(unfinished_directory)
    assert not run.finished
    with pytest.raises(InputError, match="no final checkpoint yet, after 1 of 3"):
        run.weights("final")
    final = train_without_gate(unfinished_directory, epochs=1).weights("final")
    assert (final["w_in"] == run.weights("best")["w_in"]).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"spec": make_small_spec(tau_gaba_ms=9)},
            "spec.receptors.gaba.tau_ms was 6.0 and is now 9.0",
        ),
        ({"seed": 1}, "recipe.seed was 42 and is now 1"),
        ({"data": make_small_task(41)}, "data_digest"),
        ({"options": {"dtype": "float64"}}, "dtype"),
        ({"options": {"engine": "eager"}}, "engine"),
        ({"options": {"weights": pinglab.draw_weights(make_small_spec(), 1)}}, "weights_digest"),
    ],
)
def test_changed_settings_are_refused(unfinished_directory, change, message):
    before = read_directory_files(unfinished_directory)
    with pytest.raises(InputError, match=message):
        train_without_gate(unfinished_directory, epochs=3, **change)
    assert read_directory_files(unfinished_directory) == before


def test_truncated_checkpoint_is_refused(unfinished_directory):
    os.truncate(unfinished_directory / "resume.safetensors", 1000)
    before = read_directory_files(unfinished_directory)
    with pytest.raises(InputError, match=r"resume\.safetensors is truncated"):
        train_without_gate(unfinished_directory, epochs=3)
    assert read_directory_files(unfinished_directory) == before


def test_corrupt_history_is_restored_after_removal(tmp_path, complete_run):
    shutil.copytree(complete_run.path, tmp_path, dirs_exist_ok=True)
    os.truncate(tmp_path / "history.csv", 80)
    with pytest.raises(InputError, match="remove it and repeat"):
        load_run(tmp_path)
    (tmp_path / "history.csv").unlink()
    assert train_without_gate(tmp_path, epochs=3).rows == complete_run.rows


def test_directory_with_other_files_is_refused(tmp_path):
    (tmp_path / "history.csv").write_text("mine")
    for directory, message in [(tmp_path, "is not a run"), (tmp_path / "history.csv", "is a file")]:
        with pytest.raises(InputError, match=message):
            train_without_gate(directory)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_run_is_loaded_without_torch_or_pandas(complete_run):
    code = (
        "import sys; from pinglab.runs import load_run; run = load_run('.'); "
        "run.weights(), run.response(), run.history; "
        "assert not {'torch', 'pandas', 'matplotlib'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], cwd=complete_run.path, check=True)


def test_trained_weights_without_history_are_not_overwritten(tmp_path, complete_run):
    directory = shutil.copytree(complete_run.path, tmp_path / "run")
    (directory / "history.csv").unlink()
    (directory / "resume.safetensors").unlink()
    before = read_directory_files(directory)
    with pytest.raises(InputError, match="holds trained weights"):
        train_without_gate(directory, epochs=1)
    assert read_directory_files(directory) == before


def test_run_that_failed_in_first_epoch_can_restart_with_other_settings(tmp_path):
    with pytest.raises(PinglabError, match="stopped in epoch 1"):
        train_without_gate(tmp_path, rate_ceiling_hz=0, rate_penalty=1e38)
    assert train_without_gate(tmp_path, rate_ceiling_hz=0, rate_penalty=1e-3).finished
