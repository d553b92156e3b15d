"""A classifier and a task that train in under a second."""

import numpy as np

import pinglab
from pinglab.data import Dataset, split
from pinglab.recipe import Recipe
from pinglab.training import Progress
from pinglab.training.trainer import Trainer

RECIPE = Recipe(
    epochs=2,
    batch_size=16,
    learning_rate=0.01,
    duration_ms=30,
    input_rates_hz=200,
    validation_draws=2,
)


def make_small_spec(n_in=12, n_out=3, n_e=16, **options):
    spec = pinglab.ping_classifier(n_in, n_e, 4, n_out, dt_ms=0.6, **options)
    init = pinglab.Normal(mean=0.9, sd=0.5, zero_fraction=0.3, divide_by_fan_in=True)
    return spec.with_projection("w_in", init=init)


def make_small_task(n_images=40, n_in=12):
    """Each of three classes activates every third channel."""
    labels = np.arange(n_images) % 3
    mask = np.arange(n_in) % 3 == labels[:, None]
    return split(Dataset(mask * np.random.default_rng(0).uniform(0.6, 1, mask.shape), labels))


def train_without_gate(directory, spec=None, data=None, progress=None, options=None, **recipe):
    """Train without the gate, which is tested separately."""
    trainer = Trainer(
        spec or make_small_spec(),
        RECIPE.replace(**recipe),
        data or make_small_task(),
        **(options or {}),
    )
    return trainer.run(directory, dict, progress or Progress())


def read_directory_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def assert_same_training(run, expected):
    for name in ("best.safetensors", "final.safetensors"):
        assert (run.path / name).read_bytes() == (expected.path / name).read_bytes()
    assert [{**row, "seconds": 0} for row in run.rows] == [
        {**row, "seconds": 0} for row in expected.rows
    ]
    for epoch in range(expected.epochs_done + 1):
        assert run.response(epoch) == expected.response(epoch)
