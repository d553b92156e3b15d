"""The calibration that chose TR06's input rates: decoding accuracy under sparse encoding."""

import copy
import logging
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from pinglab import Constant, Input, Spec, Spikes, compile, ping_classifier, plots
from pinglab.data import Dataset, encode_batches, mnist_test, mnist_training
from pinglab.experiments.figures import panels
from pinglab.experiments.networks import Scale
from pinglab.experiments.records import Measurements, Protocol, Row
from pinglab.experiments.study import Study, Tables, list_rows, reduce_conditions, summarize
from pinglab.simulation.model import CompiledModel

logger = logging.getLogger(__name__)

TITLE = "Decoder calibration"
CAPTION = (
    "Each pixel's spikes drive one E membrane without a threshold for 200 ms, and a ReLU network "
    "classifies the mean depolarisations. Test accuracy against the input rate, as mean and SEM "
    "over decoders. The floor is the lowest rate at which every decoder reaches 50%."
)
SIZE_IN = 7.0, 3.8

RATES_HZ = 0.1, 0.25, 0.5, 1.0, 2.0, 5.0, 10.0, 25.0
WEIGHT_US, N_HIDDEN, N_CLASSES, LEARNING_RATE = 1.2, 1024, 10, 1e-3
DURATION_MS, BATCH_SIZE, EVALUATION_SEED = 200.0, 256, 0
N_TRAINING_IMAGES, N_VALIDATION_IMAGES = 20_000, 5000
FLOOR_ACCURACY = 50.0
# Pixels are simulated in rows of this many, a few rows at a time, to bound the voltage traces.
_CELLS_PER_ROW, _ROWS_PER_CALL = 256, 8


def get_protocol() -> Protocol:
    training = N_HIDDEN, N_CLASSES, LEARNING_RATE, BATCH_SIZE
    split = N_TRAINING_IMAGES, N_VALIDATION_IMAGES
    return RATES_HZ, DURATION_MS, EVALUATION_SEED, training, split


def build_membrane_spec() -> Spec:
    """Build E cells without a threshold, each with one input channel."""
    spec = ping_classifier(n_e=_CELLS_PER_ROW, loop_strength=0)
    synapse = {"connectivity": "one_to_one", "init": Constant(value=WEIGHT_US), "trainable": False}
    cells = Input(name="in", size=_CELLS_PER_ROW), spec.hidden[0].replace(threshold_mv=None)
    projection = spec.projection("w_in").replace(**synapse)
    return spec.replace(populations=cells, projections=(projection,))


def compute_features_mv(model: CompiledModel, x: Spikes) -> np.ndarray:
    """Compute the mean depolarisation [image, pixel], simulating only pixels that spike."""
    features = np.zeros(x.batch * x.n_cells, np.float32)
    active, slots = np.unique(x.presentations * x.n_cells + x.cells, return_inverse=True)
    n_rows = math.ceil(len(active) / _CELLS_PER_ROW)
    shape = x.n_steps, n_rows, _CELLS_PER_ROW
    packed = Spikes.from_events(x.steps, *np.divmod(slots, _CELLS_PER_ROW), shape, x.dt_ms)
    rest_mv = model.spec.hidden[0].leak_reversal_mv
    for start in range(0, n_rows, _ROWS_PER_CALL):
        stop = min(start + _ROWS_PER_CALL, n_rows)
        means_mv = model(packed.take_presentations(start, stop), "voltage").voltage["e"].mean(0)
        pixels = active[start * _CELLS_PER_ROW : stop * _CELLS_PER_ROW]
        features[pixels] = means_mv.numpy().ravel()[: len(pixels)] - rest_mv
    return features.reshape(x.batch, x.n_cells)


def calibrate(seed: int, scale: Scale, data_source: str, device: str) -> Measurements:
    """Train a decoder, and test the epoch with the lowest validation loss at each rate."""
    import torch
    from torch import nn

    dataset = mnist_training(data_source if scale.needs_all_mnist else "pool")
    n_training = scale.larger_training_images or N_TRAINING_IMAGES
    n_validation = scale.validation_images or N_VALIDATION_IMAGES
    training = dataset.first(n_training)
    validation = dataset.take(slice(n_training, n_training + n_validation))
    model = compile(build_membrane_spec())
    encode = partial(encode_batches, batch_size=BATCH_SIZE, duration_ms=DURATION_MS)

    def encode_features(images: Dataset, rates_hz: Sequence[float], **draw: Any) -> Iterator[Any]:
        for x, labels in encode(images, model.spec.dt_ms, input_rates_hz=rates_hz, **draw):
            features = compute_features_mv(model, x)
            yield torch.tensor(features, device=device), torch.tensor(labels, device=device)

    def encode_all_features(images: Dataset, rates_hz: Sequence[float], purpose: str) -> list[Any]:
        batches = encode_features(images, rates_hz, seed=EVALUATION_SEED, purpose=purpose)
        return [torch.cat(tensors) for tensors in zip(*batches, strict=True)]

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        hidden_layer = nn.Linear(training.images.shape[1], N_HIDDEN)
        decoder = nn.Sequential(hidden_layer, nn.ReLU(), nn.Linear(N_HIDDEN, N_CLASSES)).to(device)
    optimiser = torch.optim.Adam(decoder.parameters(), LEARNING_RATE)
    val_features, val_labels = encode_all_features(validation, RATES_HZ, "decoder/validation")
    best_decoder, lowest_loss = decoder, math.inf
    for epoch in range(1, scale.decoder_epochs + 1):
        draw_options = {"seed": seed, "purpose": f"decoder/{epoch}", "shuffle": True}
        for features, labels in encode_features(training, RATES_HZ, **draw_options):
            optimiser.zero_grad()
            nn.functional.cross_entropy(decoder(features), labels).backward()
            optimiser.step()
        loss = nn.functional.cross_entropy(decoder(val_features), val_labels).item()
        if loss < lowest_loss:
            best_decoder, lowest_loss = copy.deepcopy(decoder), loss
        logger.info(f"Epoch {epoch}/{scale.decoder_epochs}  validation loss {loss:.3f}")

    test, rows = mnist_test().first(scale.decoder_test_images), []
    for input_hz in RATES_HZ:
        features, labels = encode_all_features(test, [input_hz], f"decoder/test/{input_hz}")
        n_correct = int((best_decoder(features).argmax(1) == labels).sum())
        rows.append({"input_hz": input_hz, "accuracy": 100 * n_correct / len(test)})
    return {"decoding": rows}


def build_tables(study: Study) -> Tables:
    records = study.list_records("decoder")
    decoders = pd.DataFrame(row for record in records for row in list_rows(record, "decoding"))

    def find_floor(means: pd.DataFrame) -> Row:
        lowest = decoders.groupby("input_hz")["accuracy"].min()
        return {"floor_hz": min(lowest.index[lowest >= FLOOR_ACCURACY], default=math.nan)}

    tables = summarize("accuracy", decoders, ["input_hz"], ["accuracy"])
    return tables | {"floor": reduce_conditions(tables["accuracy"], find_floor)}


def draw(figure: Figure, tables: Tables, study: Study) -> None:
    ax = figure.subplots()
    panels.plot_means(ax, tables["accuracy"], "input_hz", "accuracy", "sem", RATES_HZ)
    ax.set_ylim(0, 100)
    for floor_hz in tables["floor"].get("floor_hz", ()):
        ax.axhline(FLOOR_ACCURACY, color=plots.GREY, linestyle=":", linewidth=0.8)
        if math.isfinite(floor_hz):
            ax.axvline(floor_hz, color=plots.RED, linestyle="--", label=f"floor: {floor_hz:g} Hz")
            panels.add_legend(ax)
