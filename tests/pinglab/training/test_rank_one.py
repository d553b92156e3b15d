"""The trainer's check of the rank-one gradient in each epoch."""

import numpy as np
import pytest
import torch
from small_training import (
    RECIPE,
    assert_same_training,
    make_small_spec,
    make_small_task,
    read_directory_files,
    train_without_gate,
)

import pinglab
from pinglab import InputError
from pinglab.data import encode_batches
from pinglab.runs import figures
from pinglab.training import Progress
from pinglab.training.step import TrainingStep, _compute_relative_error, compute_loss

RANK_ONE = {"loop_gradient": "rank-one"}


@pytest.fixture(autouse=True)
def _skip_figures(monkeypatch):
    monkeypatch.setattr(figures, "draw_learning", lambda run, path: path.touch())


@pytest.fixture
def step_gradients(monkeypatch):
    """The gradient of each optimiser step. An epoch has two."""
    kinds, step = [], TrainingStep.step

    def record_step(training_step, batch):
        kinds.append(training_step.model.loop_gradient)
        return step(training_step, batch)

    monkeypatch.setattr(TrainingStep, "step", record_step)
    return kinds


def test_small_error_keeps_rank_one_gradient(tmp_path, step_gradients):
    run = train_without_gate(tmp_path, batch_size=20, **RANK_ONE)
    assert run.gradient == "rank-one"
    assert step_gradients == ["rank-one"] * 4
    assert all(0 < error <= 1e-2 for error in run.history["gradient_error"])


@pytest.mark.parametrize("engine", ["fused", "eager"])
def test_error_is_measured_on_full_objective_before_epoch(tmp_path, engine):
    ceiling = {"rate_ceiling_hz": 1.0, "epochs": 1}
    options = {"engine": engine, "dtype": "float64"}
    run = train_without_gate(tmp_path, options=options, **RANK_ONE, **ceiling)
    encoding = {"input_rates_hz": 200, "duration_ms": 30, "seed": 42, "purpose": "training/1"}
    batch = next(
        encode_batches(make_small_task().training, 0.6, batch_size=8, shuffle=True, **encoding)
    )

    def compute_error(recipe):
        gradients = []
        for kind in ("exact", "rank-one"):
            model = pinglab.compile(make_small_spec(), engine="eager", dtype="float64")
            model.loop_gradient = kind
            compute_loss(model(batch.spikes), batch.labels, recipe).backward()
            gradients.append(model.weights["w_in"].grad.numpy())
        return np.linalg.norm(gradients[1] - gradients[0]) / np.linalg.norm(gradients[0])

    recorded = run.rows[0]["gradient_error"]
    assert recorded == pytest.approx(compute_error(RECIPE.replace(**ceiling)), rel=1e-6)
    assert recorded != pytest.approx(compute_error(RECIPE), rel=1e-2)


def test_large_error_gives_same_weights_as_exact_run(tmp_path):
    sparse = pinglab.Normal(mean=0.5, sd=0.5, zero_fraction=0.7)
    spec = make_small_spec(damping=1).with_projection("w_ie", init=sparse)
    run = train_without_gate(tmp_path / "rank-one", spec, **RANK_ONE)
    assert run.gradient == "rank-one, exact from epoch 1"
    exact = train_without_gate(tmp_path / "exact", spec)
    np.testing.assert_equal(run.weights("final"), exact.weights("final"))


@pytest.mark.parametrize("stop_after", [1, 2, 3])
def test_switch_to_exact_is_permanent_and_resumes_bitwise(
    tmp_path, monkeypatch, step_gradients, stop_after
):
    errors = iter([0.01, 0.011, 0.001, 0.001] * 2)
    compute_error = TrainingStep.compute_rank_one_error

    def return_scripted_error(training_step, batch):
        compute_error(training_step, batch)
        return next(errors)

    class InterruptAfterEpoch(Progress):
        def epoch_done(self, row):
            if row["epoch"] == stop_after:
                raise KeyboardInterrupt

    monkeypatch.setattr(TrainingStep, "compute_rank_one_error", return_scripted_error)
    recipe = {"epochs": 4, "batch_size": 20, **RANK_ONE}
    uninterrupted = train_without_gate(tmp_path / "uninterrupted", **recipe)
    with pytest.raises(KeyboardInterrupt):
        train_without_gate(tmp_path / "resumed", progress=InterruptAfterEpoch(), **recipe)
    resumed = train_without_gate(tmp_path / "resumed", **recipe)
    assert step_gradients == (["rank-one"] * 2 + ["exact"] * 6) * 2
    assert resumed.gradient == "rank-one, exact from epoch 2"
    assert_same_training(resumed, uninterrupted)


@pytest.mark.parametrize(
    ("approximate", "exact", "error"), [(0.0, 0.0, 0), (1.0, 0.0, 1), (np.nan, 1.0, 1)]
)
def test_relative_error_of_zero_or_non_finite_gradients(approximate, exact, error):
    assert _compute_relative_error(torch.tensor([approximate]), torch.tensor([exact])) == error


def test_run_without_loop_gradient_field_is_exact(tmp_path):
    run = train_without_gate(tmp_path)
    assert run.gradient == "exact"
    assert list(run.history)[-1] == "seconds"
    settings = tmp_path / "run.toml"
    head, line, tail = settings.read_text().partition('loop_gradient = "exact"\n')
    assert line
    settings.write_text(head + tail)
    before = read_directory_files(tmp_path)
    assert train_without_gate(tmp_path).finished
    with pytest.raises(InputError, match="loop_gradient was 'exact'"):
        train_without_gate(tmp_path, **RANK_ONE)
    assert read_directory_files(tmp_path) == before


@pytest.mark.parametrize("options", [{"loop_strength": 0}, {"train_loop": True}])
def test_rank_one_without_frozen_loop_is_refused_before_writing(tmp_path, options):
    with pytest.raises(InputError, match="needs a frozen"):
        train_without_gate(tmp_path / "run", make_small_spec(**options), **RANK_ONE)
    assert not (tmp_path / "run").exists()
