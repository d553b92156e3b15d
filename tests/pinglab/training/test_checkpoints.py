"""A checkpoint is used only for the run and the epoch that wrote it."""

import shutil
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from release_fixtures import FIXTURE_DIRECTORY
from small_training import (
    assert_same_training,
    make_small_spec,
    make_small_task,
    read_directory_files,
    train_without_gate,
)

import pinglab
from pinglab import InputError
from pinglab.io.safetensors_format import read_checkpoint, write_checkpoint
from pinglab.io.toml_format import write_toml
from pinglab.runs import figures, load_run


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Finished runs by (seed, epochs)."""
    directory = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(figures, "draw_learning", lambda run, path: None)
        yield {
            (seed, epochs): train_without_gate(
                directory / f"{seed}-{epochs}", seed=seed, epochs=epochs
            )
            for seed, epochs in [(42, 1), (42, 2), (1, 2)]
        }


def copy_with_file(run, other_directory, name, directory):
    shutil.copytree(run.path, directory, dirs_exist_ok=True)
    shutil.copy(other_directory / f"{name}.safetensors", directory)
    return load_run(directory)


@pytest.mark.parametrize("name", ["best", "final"])
@pytest.mark.parametrize(
    ("other", "message"), [((1, 2), "another run"), ((42, 1), "holds epoch 1")]
)
def test_weights_of_another_seed_or_epoch_are_refused(tmp_path, runs, name, other, message):
    run = copy_with_file(runs[42, 2], runs[other].path, name, tmp_path)
    with pytest.raises(InputError, match=message):
        pinglab.evaluate(run, make_small_task().validation, checkpoint=name)
    with pytest.raises(InputError, match=message):
        train_without_gate(tmp_path)


@pytest.mark.parametrize(("other", "message"), [((1, 2), "another run"), ((42, 1), "of 1 epochs")])
def test_snapshot_of_another_seed_or_earlier_epoch_is_not_resumed(tmp_path, runs, other, message):
    copy_with_file(runs[42, 2], runs[other].path, "resume", tmp_path)
    before = read_directory_files(tmp_path)
    with pytest.raises(InputError, match=message):
        train_without_gate(tmp_path, epochs=3)
    assert read_directory_files(tmp_path) == before


def test_snapshot_of_another_seed_does_not_restore_history(tmp_path, runs):
    copy_with_file(runs[42, 2], runs[1, 2].path, "resume", tmp_path)
    (tmp_path / "history.csv").unlink()
    assert load_run(tmp_path).epochs_done == 0
    with pytest.raises(InputError, match="its run_id is"):
        train_without_gate(tmp_path)


def test_history_of_another_seed_is_refused(tmp_path, runs):
    shutil.copytree(runs[42, 2].path, tmp_path, dirs_exist_ok=True)
    shutil.copy(runs[1, 2].path / "history.csv", tmp_path)
    with pytest.raises(InputError, match=r"history\.csv has"):
        load_run(tmp_path).weights("final")


def test_archive_of_another_run_is_refused(tmp_path, runs):
    shutil.copytree(runs[42, 2].path, tmp_path, dirs_exist_ok=True)
    shutil.copytree(runs[1, 2].path, tmp_path / "after-epoch-2")
    for epochs in (2, 3):
        with pytest.raises(InputError, match="is not the run in"):
            train_without_gate(tmp_path, epochs=epochs)
    assert_same_training(load_run(tmp_path), runs[42, 2])


def test_reported_epoch_matches_weights_after_interrupt_at_any_write(tmp_path, runs, monkeypatch):
    images = make_small_task().validation
    expected = {epoch: pinglab.evaluate(runs[42, epoch], images) for epoch in (1, 2)}
    assert [scores.epoch for scores in expected.values()] == [1, 2]
    replace, unpublished_epochs = Path.replace, set()
    for interrupted_index in count():
        directory, write_indices = tmp_path / str(interrupted_index), count()

        def replace_or_interrupt(*paths, indices=write_indices, target=interrupted_index):
            if next(indices) == target:
                raise KeyboardInterrupt
            return replace(*paths)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", replace_or_interrupt)
            try:
                train_without_gate(directory)
                break
            except KeyboardInterrupt:
                pass
        if (directory / "resume.safetensors").exists():
            run = load_run(directory)
            scores = pinglab.evaluate(run, images)
            np.testing.assert_array_equal(scores.logits, expected[scores.epoch].logits)
            unpublished_epochs |= set() if run.is_published else {scores.epoch}
        assert_same_training(train_without_gate(directory), runs[42, 2])
    assert unpublished_epochs == {1, 2}


@pytest.fixture
def format_1_directory(tmp_path):
    return shutil.copytree(FIXTURE_DIRECTORY / "finished", tmp_path / "release-1")


def test_format_1_checkpoint_of_another_seed_is_refused(format_1_directory):
    run = load_run(format_1_directory)
    (run.path / "resume.safetensors").unlink()
    write_checkpoint(
        run.path / "final.safetensors", pinglab.draw_weights(run.spec, 1), {"epoch": 2}
    )
    with pytest.raises(InputError, match="was not drawn from seed"):
        run.weights("final")


def test_format_1_checkpoint_must_equal_snapshot(format_1_directory):
    run = load_run(format_1_directory)
    weights = run.weights("final")
    write_checkpoint(
        run.path / "final.safetensors", weights | {"w_in": 2 * weights["w_in"]}, {"epoch": 2}
    )
    with pytest.raises(InputError, match="differ from those in resume"):
        run.weights("final")


def train_format_1_loop_off(directory, seed, learning_rate):
    """A run in format 1 with no frozen weights, whose best epoch is not its last."""
    task = make_small_task(100, n_in=48)
    mislabelled = pinglab.Dataset(task.validation.images, (task.validation.labels + 1) % 3)
    spec, data = (
        make_small_spec(n_in=48, loop_strength=0),
        pinglab.Splits(task.training, mislabelled),
    )
    run = train_without_gate(
        directory, spec, data, seed=seed, epochs=4, learning_rate=learning_rate
    )
    assert all(projection.trainable for projection in spec.projections) and run.epoch_of("best") < 4
    settings = run.settings.replace(provenance=run.provenance.replace(run_id=None))
    write_toml(directory / "run.toml", settings, 1)
    for path in directory.glob("*.safetensors"):
        arrays, header = read_checkpoint(path)
        write_checkpoint(
            path, arrays, {key: header[key] for key in header.keys() & {"epoch", "rows"}}
        )
    return load_run(directory)


@pytest.mark.parametrize(("learning_rate", "has_snapshot"), [(4e-3, True), (4e-5, False)])
def test_format_1_loop_off_checkpoint_of_another_seed_is_refused(
    tmp_path, monkeypatch, learning_rate, has_snapshot
):
    monkeypatch.setattr(figures, "draw_learning", lambda run, path: None)
    run, other = (train_format_1_loop_off(tmp_path / str(s), s, learning_rate) for s in (42, 1))
    if not has_snapshot:
        (run.path / "resume.safetensors").unlink()
    assert run.weights("best").keys() == run.weights("final").keys()
    header = {"epoch": run.epoch_of("best")}
    write_checkpoint(run.path / "best.safetensors", other.weights("best"), header)
    with pytest.raises(InputError, match="was not drawn from seed 42"):
        run.weights("best")


def test_format_1_snapshot_must_match_history(format_1_directory):
    run = load_run(format_1_directory)
    arrays, header = read_checkpoint(run.path / "resume.safetensors")
    header["rows"][0]["val_loss"] += 0.01
    write_checkpoint(run.path / "resume.safetensors", arrays, header)
    data = pinglab.data.load_splits(FIXTURE_DIRECTORY / "data/pixels/train.csv")
    with pytest.raises(InputError, match="another run: its val_loss at epoch 1"):
        pinglab.train(run.spec, run.path, run.recipe.replace(epochs=3), data)


def test_format_1_checkpoint_is_refused_in_format_2_run(tmp_path, runs):
    shutil.copytree(runs[42, 2].path, tmp_path, dirs_exist_ok=True)
    write_checkpoint(tmp_path / "final.safetensors", runs[1, 2].weights("final"), {"epoch": 2})
    with pytest.raises(InputError, match="its run_id is None"):
        load_run(tmp_path).weights("final")
