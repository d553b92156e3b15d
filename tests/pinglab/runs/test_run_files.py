import numpy as np
import pytest
from small_training import make_small_spec

import pinglab
from pinglab import InputError
from pinglab.io import safetensors_format
from pinglab.recipe import Recipe
from pinglab.runs.history import find_best_epoch
from pinglab.simulation.result import load_recording, save_recording


def test_best_epoch_is_ordered_by_loss_then_accuracy_then_epoch():
    scores = [(0.5, 99), (0.4, 80), (0.4, 90), (0.4, 90)]
    rows = [
        {"epoch": epoch, "val_loss": loss, "val_accuracy": accuracy}
        for epoch, (loss, accuracy) in enumerate(scores, 1)
    ]
    assert [find_best_epoch(rows[:n]) for n in (1, 2, 3, 4)] == [1, 2, 3, 3]


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"",
        lambda content: content[:-1],
        lambda content: content[:-1] + b"\x01",
        lambda content: content.replace(b"1234", b"1235"),
    ],
)
def test_corrupt_checkpoint_is_refused(tmp_path, corrupt):
    path = tmp_path / "best.safetensors"
    safetensors_format.write_checkpoint(path, {"w": np.eye(3)}, {"epoch": 1234})
    assert safetensors_format.read_checkpoint(path)[1] == {"epoch": 1234}
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match="truncated or corrupt"):
        safetensors_format.read_checkpoint(path)


def test_newer_checkpoint_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(safetensors_format, "FORMAT_VERSION", 2)
        safetensors_format.write_checkpoint(tmp_path / "new", {"w": np.eye(3)}, {})
    with pytest.raises(InputError, match="upgrade pinglab"):
        safetensors_format.read_checkpoint(tmp_path / "new")


def test_recording_round_trips(tmp_path):
    x = pinglab.poisson(np.ones((2, 12)), 200, 30, 0.6)
    result = pinglab.compile(make_small_spec())(x, record=("spikes", "voltage", "conductance"))
    path = tmp_path / "recording.npz"
    save_recording(path, result)
    loaded, expected = load_recording(path), result.numpy()
    assert loaded.spikes == expected.spikes
    assert loaded.spikes["i"].n_spikes
    for field in ("logits", "voltage", "conductance", "engine", "dt_ms"):
        np.testing.assert_equal(getattr(loaded, field), getattr(expected, field))

    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="is corrupt"):
        load_recording(path)
    for arrays, message in [({}, "no format_version"), ({"format_version": 2}, "upgrade")]:
        np.savez(path, **arrays)
        with pytest.raises(InputError, match=message):
            load_recording(path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"epochs": 0}, "epochs = 0"),
        ({"learning_rate": float("nan")}, "learning_rate = nan"),
        ({"input_rates_hz": ()}, "input_rates_hz"),
        ({"input_rates_hz": 2000}, "one spike per step"),
        ({"duration_ms": 0.1}, "at least one step"),
        ({"batchsize": 2}, "did you mean 'batch_size'"),
        ({"rate_penalty": 1}, "does nothing without a rate_ceiling_hz"),
        ({"rate_ceiling_hz": 1, "penalised_population": "in"}, "Choose from: e, i, out"),
    ],
)
def test_invalid_recipes_are_refused(fields, message):
    with pytest.raises(InputError, match=message):
        Recipe(**fields).require_fits(make_small_spec())


def test_recipe_needs_trainable_projection_that_reaches_outputs():
    spec = make_small_spec(train_loop=True)
    frozen = [p.replace(trainable=p.name == "w_ei") for p in spec.projections]
    Recipe().require_fits(spec.replace(projections=frozen))
    without_feedback = [projection for projection in frozen if projection.name != "w_ie"]
    with pytest.raises(InputError, match="no trainable projection leads"):
        Recipe().require_fits(spec.replace(projections=without_feedback))
