"""The module and the datasets in a custom torch training loop."""

import copy

import numpy as np
import pytest
import torch
from small_training import RECIPE, make_small_spec, make_small_task
from torch.utils.data import DataLoader, TensorDataset

import pinglab
from pinglab.data import Encoded, EventDataset, collate, encode_batches, load_dataset

STIMULUS = {"input_rates_hz": 200, "duration_ms": 30}


def _train(model, workers):
    optimiser = torch.optim.RMSprop(model.parameters(), lr=0.01)
    encoded = Encoded(make_small_task().training, model.spec.dt_ms, **STIMULUS)
    loader = DataLoader(
        encoded, 12, num_workers=workers, persistent_workers=workers > 0, collate_fn=collate
    )
    losses = []
    for _ in range(8):
        for x, labels in loader:
            loss = torch.nn.functional.multi_margin_loss(model(x).logits, torch.as_tensor(labels))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            model.clamp_weights()
            losses.append(loss.item())
    return losses


def test_custom_loop_learns_identically_with_workers():
    model = pinglab.compile(make_small_spec()).to(torch.float64)
    duplicate = copy.deepcopy(model)
    losses = _train(model, workers=0)
    assert np.mean(losses[-3:]) < np.mean(losses[:3]) / 2
    assert _train(duplicate, workers=2) == losses
    restored = pinglab.compile(make_small_spec(), seed=1, dtype="float64")
    restored.load_state_dict(duplicate.state_dict())
    scores = [
        pinglab.evaluate(m, make_small_task().validation, **STIMULUS) for m in (model, restored)
    ]
    assert scores[0] == scores[1]


def test_datasets_load_in_spawned_workers():
    times_ms = [[row, row + 0.1, 9.0] for row in range(4)]
    events = EventDataset(times_ms, [[0, 0, 1]] * 4, [0, 1, 0, 1], time_unit="ms", repeats="defer")
    datasets = [events, make_small_task().validation]
    concatenated = torch.utils.data.ConcatDataset([Encoded(source, 0.6) for source in datasets])
    loader = DataLoader(
        concatenated, 4, num_workers=1, collate_fn=collate, multiprocessing_context="spawn"
    )
    for batch, dataset in zip(loader, datasets, strict=True):
        expected = next(encode_batches(dataset, 0.6))
        assert batch.spikes == expected.spikes
        assert batch.labels.tolist() == expected.labels.tolist()


def test_a_torch_dataset_trains_and_evaluates(tmp_path):
    task = make_small_task().training
    tensors = TensorDataset(*next(iter(DataLoader(task, len(task)))))
    np.testing.assert_array_equal(load_dataset(tensors).images, task.images)
    run = pinglab.train(
        make_small_spec(), tmp_path, RECIPE.replace(epochs=1), tensors, progress=False
    )
    assert (run.provenance.training_images, run.provenance.validation_images) == (33, 3)
    model = pinglab.compile(run.spec, weights=run.weights())
    assert pinglab.evaluate(model, tensors, **STIMULUS) == pinglab.evaluate(model, task, **STIMULUS)
    with pytest.raises(pinglab.InputError, match="not a DataLoader"):
        load_dataset(DataLoader(tensors, 4))
