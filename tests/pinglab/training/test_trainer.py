"""What the trainer computes."""

import gc
import logging
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from small_training import (
    RECIPE,
    assert_same_training,
    make_small_spec,
    make_small_task,
    train_without_gate,
)

import pinglab
from pinglab import InputError, PinglabError
from pinglab.backends.torch import TorchModel
from pinglab.data import Dataset, Splits, encode_batches
from pinglab.runs import figures, load_run
from pinglab.training import Progress, ProgressBar, evaluate
from pinglab.training.step import TrainingStep
from pinglab.training.trainer import Trainer


@pytest.fixture(autouse=True)
def _skip_figures(monkeypatch):
    """Drawing takes longer than these runs do."""
    monkeypatch.setattr(figures, "draw_learning", lambda run, path: None)


@pytest.mark.parametrize("engine", ["eager", "fused"])
def test_run_equals_handwritten_training_loop(tmp_path, engine):
    spec, data = make_small_spec(), make_small_task()
    options = {"engine": engine, "dtype": "float64"}
    run = train_without_gate(
        tmp_path, options=options, rate_ceiling_hz=10, learning_rate=0.02, max_gradient_norm=0.5
    )

    model = pinglab.compile(spec, engine="eager", dtype="float64")
    trained = [model.weights["w_in"], model.weights["w_out"]]
    optimiser = torch.optim.Adam(trained, 0.02)
    stimulus = {"input_rates_hz": 200, "duration_ms": 30, "batch_size": 16, "seed": 42}
    norms, penalties = [], []
    for row in run.rows:
        total_loss = 0
        purpose = f"training/{row['epoch']}"
        for x, labels in encode_batches(
            data.training, 0.6, purpose=purpose, shuffle=True, **stimulus
        ):
            result = model(x)
            rate_hz = result.counts["e"].sum(1) / 16 / 0.030
            penalties.append(0.041 * (rate_hz - 10).clamp(min=0).pow(2).mean())
            loss = torch.nn.functional.cross_entropy(result.logits, torch.tensor(labels))
            optimiser.zero_grad()
            (loss + penalties[-1]).backward()
            norms.append(torch.nn.utils.clip_grad_norm_(trained, 0.5))
            optimiser.step()
            for weights in trained:
                weights.data.clamp_(min=0)
            total_loss += (loss + penalties[-1]).item() * len(labels)
        scores = evaluate(model, data.validation, draws=2, purpose="validation", **stimulus)
        assert row["train_loss"] == pytest.approx(total_loss / 36, rel=1e-9)
        assert row["val_loss"] == pytest.approx(scores.loss, rel=1e-9)
        assert row["rate_i_hz"] == scores.rates_hz["i"]
    # Clipping, the penalty and clamping were all active.
    assert max(norms) > 0.5 and max(penalties) > 0 and (trained[0] == 0).any()
    assert run.provenance.engine == engine
    for name, weights in run.weights("final").items():
        np.testing.assert_allclose(weights, model.numpy_weights()[name], rtol=1e-7, atol=1e-12)
        assert weights.dtype == np.float64


@pytest.mark.parametrize("options", [{}, {"readout": "count"}, {"train_loop": True}])
def test_training_reaches_high_accuracy_and_updates_only_trainable_weights(tmp_path, options):
    spec, data = make_small_spec(**options), make_small_task(200)
    run = train_without_gate(tmp_path, spec, data, epochs=8)
    assert run.history["val_accuracy"][-1] > 90
    initial = pinglab.compile(spec).numpy_weights()
    for projection in spec.projections:
        unchanged = np.array_equal(run.weights("final")[projection.name], initial[projection.name])
        assert unchanged != projection.trainable


def test_every_recipe_field_changes_the_run(tmp_path):
    changes = {
        "epochs": 3,
        "seed": 1,
        "batch_size": 8,
        "learning_rate": 0.02,
        "max_gradient_norm": 1e-3,
        "duration_ms": 24,
        "input_rates_hz": (100, 200),
        "rate_ceiling_hz": 20,
        "rate_penalty": 1e-5,
        "penalised_population": "i",
        "validation_draws": 1,
        "loop_gradient": "rank-one",
    }
    assert set(changes) == set(dict(RECIPE))
    base = train_without_gate(tmp_path / "base", rate_ceiling_hz=5).rows[-1]
    for field, value in changes.items():
        run = train_without_gate(tmp_path / field, **{"rate_ceiling_hz": 5, field: value})
        assert run.rows[-1]["val_loss"] != base["val_loss"], field


def _record_thread_counts(function, thread_counts):
    def call(*arguments, **options):
        thread_counts.add(torch.get_num_threads())
        return function(*arguments, **options)

    return call


@pytest.mark.parametrize("engine", ["eager", "fused"])
def test_result_does_not_depend_on_thread_count(tmp_path, monkeypatch, engine):
    # Whether torch's sums depend on the thread count varies by machine, so record the counts.
    thread_counts = {"forward": set(), "step": set(), "cross_entropy": set()}
    for owner, name in zip(
        [TorchModel, torch.optim.AdamW, torch.nn.functional], thread_counts, strict=True
    ):
        monkeypatch.setattr(
            owner, name, _record_thread_counts(getattr(owner, name), thread_counts[name])
        )
    spec, data = make_small_spec(n_in=300, n_e=301), make_small_task(n_in=300)
    before, runs = torch.get_num_threads(), []
    try:
        for thread_count in (1, 3):
            torch.set_num_threads(thread_count)
            directory, options = tmp_path / str(thread_count), {"engine": engine}
            runs.append(
                train_without_gate(directory, spec, data, options=options, rate_ceiling_hz=5)
            )
            assert torch.get_num_threads() == thread_count
    finally:
        torch.set_num_threads(before)
    assert_same_training(*runs)
    engine_threads = {1, 3} if engine == "fused" else {1}
    assert thread_counts == {"forward": engine_threads, "step": {1}, "cross_entropy": {1}}


def test_training_preserves_global_generators_and_frees_model(tmp_path):
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()  # noqa: NPY002
    trainer = Trainer(make_small_spec(), RECIPE, make_small_task())
    model = weakref.ref(trainer.model)
    trainer.run(tmp_path, dict, Progress())
    del trainer
    gc.collect()
    assert model() is None
    assert torch.equal(torch.get_rng_state(), torch_state)
    np.testing.assert_equal(np.random.get_state(), numpy_state)  # noqa: NPY002


def test_best_checkpoint_has_lowest_validation_loss(tmp_path):
    task = make_small_task(100)
    mislabelled = Dataset(task.validation.images, (task.validation.labels + 1) % 3)
    data = Splits(task.training, mislabelled)
    run = train_without_gate(tmp_path / "long", data=data, epochs=5)
    best = run.epoch_of("best")
    assert best == run.history["val_loss"].argmin() + 1 < 5
    stopped = train_without_gate(tmp_path / "short", data=data, epochs=best)
    np.testing.assert_equal(run.weights("best"), stopped.weights("final"))
    assert run.response(0) != run.response(5)


def test_spec_and_model_are_not_interchangeable():
    with pytest.raises(pinglab.InputError, match=r"model is a Spec; use pinglab\.compile"):
        pinglab.evaluate(make_small_spec())
    with pytest.raises(pinglab.InputError, match=r"spec = <TorchModel.*must be a Spec"):
        pinglab.draw_weights(pinglab.compile(make_small_spec()))


def test_evaluation_does_not_depend_on_batch_size():
    model, images = pinglab.compile(make_small_spec()), make_small_task().training
    stimulus = {"input_rates_hz": 200, "duration_ms": 30}
    scores = evaluate(model, images, **stimulus)
    assert evaluate(model, images, batch_size=7, **stimulus) == scores
    ((x, labels),) = encode_batches(images, 0.6, purpose="test/0", **stimulus)
    result = model(x)
    loss = torch.nn.functional.cross_entropy(result.logits, torch.tensor(labels))
    assert scores.loss == pytest.approx(loss.item())
    assert scores.accuracy == pytest.approx(
        100 * np.mean(result.logits.argmax(1).numpy() == labels)
    )
    assert scores.rates_hz["e"] == pytest.approx(result.rate_hz("e").mean().item())


def test_silent_network_scores_published_fraction_of_zeros():
    model = pinglab.compile(make_small_spec(784, 10), weights={"w_in": np.zeros((784, 16))})
    assert evaluate(model, duration_ms=6).accuracy == pytest.approx(10.6)


def test_non_finite_loss_stops_run(tmp_path):
    with pytest.raises(PinglabError, match="epoch 1, batch 1: the loss is inf; lower rate_penalty"):
        train_without_gate(tmp_path, rate_ceiling_hz=0, rate_penalty=1e38)
    assert load_run(tmp_path).epochs_done == 0


def test_non_finite_gradient_raises_before_weight_update():
    model = pinglab.compile(make_small_spec())
    before = model.numpy_weights()
    model.weights["w_out"].register_hook(lambda gradient: gradient * np.nan)
    with pytest.raises(PinglabError, match=r"norm is nan.*'w_out'"):
        TrainingStep(model, RECIPE).step(next(encode_batches(make_small_task().training, 0.6)))
    np.testing.assert_equal(model.numpy_weights(), before)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (make_small_spec(n_in=5), "12 channels, but .* 5"),
        (make_small_spec(n_out=2), "has 2 outputs"),
    ],
)
def test_spec_that_does_not_fit_data_is_refused(tmp_path, spec, message):
    with pytest.raises(InputError, match=message):
        train_without_gate(tmp_path / "run", spec)
    assert not (tmp_path / "run").exists()


def test_progress_bar_logs_each_epoch(tmp_path, caplog):
    caplog.set_level("INFO")
    train_without_gate(tmp_path, progress=ProgressBar())
    assert {record.levelno for record in caplog.records} == {logging.INFO}
    assert [message[:9] for message in caplog.messages] == ["Training ", "Epoch 1/2", "Epoch 2/2"]


def test_evaluation_repr_shows_the_scores():
    scores = evaluate(
        pinglab.compile(make_small_spec()), make_small_task().validation, duration_ms=6
    )
    scores = replace(scores, accuracy=50, loss=1.23456, rates_hz={"e": 4.567})
    assert repr(scores) == "<Evaluation: accuracy 50.0%, loss 1.235, e 4.57 Hz>"
