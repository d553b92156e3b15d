"""Fig 10: consecutive digits, with the hidden state carried over."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import softmax

from pinglab import Spikes, plots, poisson
from pinglab.data import mnist_test
from pinglab.experiments.figures import panels
from pinglab.experiments.networks import TR06
from pinglab.experiments.records import Measurements, Protocol, Record, Row
from pinglab.experiments.study import Study, Tables, list_rows, select_rows, summarize
from pinglab.experiments.trained import TrainedNetwork
from pinglab.interventions import stream
from pinglab.models.timesteps import floor_to_steps
from pinglab.recipe import VARIABLE_RATES_HZ
from pinglab.spec.random_streams import make_generator

TITLE = "Fig 10. Classifying a stream of digits"
CAPTION = (
    "TR06 at its best validation loss. Outputs are reset at each known boundary, and hidden cells "
    "keep their state. A: the first candidate stream with the most correct predictions. B, C: E "
    "and I spikes. D: softmax of the output counts since the boundary, with the true class in red. "
    "E: mean accuracy on one fixed set of five-digit streams. F: its 200-ms row, with the SEM over "
    "networks."
)
SIZE_IN = 9.5, 9.0
CONDITIONS = TR06

CHECKPOINT = "best"
DURATIONS_MS = 25.0, 50.0, 100.0, 200.0
BANK_SEED, STREAM_LENGTH = 82000, 5
EXAMPLE_MS_HZ = (100.0, 5.0), (200.0, 7.5), (50.0, 25.0), (100.0, 15.0), (200.0, 10.0)
EXAMPLE_SEED, N_CANDIDATES = 0, 100


def get_protocol() -> Protocol:
    return get_stream_protocol(), EXAMPLE_MS_HZ, EXAMPLE_SEED, N_CANDIDATES


def get_stream_protocol() -> Protocol:
    return CHECKPOINT, DURATIONS_MS, VARIABLE_RATES_HZ, BANK_SEED, STREAM_LENGTH


def draw_stream_bank(n_images: int, n_streams: int) -> np.ndarray:
    """Draw test image indices [stream, position], the same for every network, duration and rate."""
    rng = np.random.default_rng(BANK_SEED)
    return np.array([rng.choice(n_images, STREAM_LENGTH, replace=False) for _ in range(n_streams)])


def sweep_streams(network: TrainedNetwork, reset_hidden: bool = False) -> list[Row]:
    test, model = mnist_test(), network.compile_model(CHECKPOINT)
    bank = draw_stream_bank(len(test), network.scale.n_streams)
    rows = []
    for duration_ms, input_hz in product(DURATIONS_MS, VARIABLE_RATES_HZ):
        schedule = [(duration_ms, input_hz)] * STREAM_LENGTH
        segments = list(_encode_streams(network, bank, schedule, "bank"))
        results = stream(model, segments, reset_hidden=reset_hidden)
        predicted = np.column_stack([result.numpy().logits.argmax(1) for result in results])
        accuracy = 100 * float(np.mean(predicted == test.labels[bank]))
        rows.append({"duration_ms": duration_ms, "input_hz": input_hz, "accuracy": accuracy})
    return rows


def _encode_streams(
    network: TrainedNetwork, images: np.ndarray, ms_hz: Sequence[tuple[float, float]], purpose: str
) -> Iterator[Spikes]:
    """Encode each stream position, with independent draws per seed, condition and stream."""
    test, dt_ms = mnist_test(), network.spec.dt_ms
    for index, (ms, hz) in enumerate(ms_hz):
        intensities, key = test.intensities(images[:, index]), f"{purpose}/{ms}/{hz}/{index}"
        yield poisson(intensities, hz, ms, dt_ms, network.seed, purpose=key)


def _measure_example(network: TrainedNetwork) -> Measurements:
    """Measure the first candidate stream with the most correct predictions."""
    test, rng = mnist_test(), make_generator(EXAMPLE_SEED, "example stream")
    classes = [rng.permutation(np.unique(test.labels))[:STREAM_LENGTH] for _ in range(N_CANDIDATES)]
    images = np.array([rng.choice(np.flatnonzero(test.labels == c)) for c in np.ravel(classes)])
    images = images.reshape(N_CANDIDATES, STREAM_LENGTH)
    model = network.compile_model(CHECKPOINT)
    segments = list(_encode_streams(network, images, EXAMPLE_MS_HZ, "example"))
    results = [result.numpy() for result in stream(model, segments, "spikes")]
    predicted = np.column_stack([result.logits.argmax(1) for result in results])
    best = int((predicted == classes).sum(1).argmax())
    digits = [
        {
            "candidate": best + 1,
            "test_image": int(images[best, index]),
            "duration_ms": duration_ms,
            "input_hz": input_hz,
            "label": int(classes[best][index]),
            "predicted": int(predicted[best, index]),
        }
        for index, (duration_ms, input_hz) in enumerate(EXAMPLE_MS_HZ)
    ]
    spikes = {
        key: Spikes.join_in_time(
            [r.spikes[key].take_presentations(best, best + 1) for r in results]
        )
        for key in ("e", "i", "out")
    }
    pixels = [{"pixels": test.images[image].tolist()} for image in images[best]]
    return {"example": digits, "example-pixels": pixels, "example-spikes": spikes}


def measure(network: TrainedNetwork) -> Measurements:
    return {"streams": sweep_streams(network), **_measure_example(network)}


def build_tables(study: Study) -> Tables:
    networks = study.table("streams", TR06)
    tables = summarize("streams", networks, ["duration_ms", "input_hz"], ["accuracy"])
    return tables | {"example": pd.DataFrame(list_rows(study.get_example(*TR06), "example"))}


def draw(figure: Figure, tables: Tables, study: Study) -> None:
    digits, record = tables["example"], study.get_example(*TR06)
    titles = {"B": "E cells", "C": "I cells", "D": "Readout", "E": "Accuracy", "F": "At 200 ms"}
    if record:
        n_correct = (digits["label"] == digits["predicted"]).sum()
        candidate = f"candidate {digits['candidate'].iloc[0]} of {N_CANDIDATES}"
        titles["A"] = f"{n_correct} of {STREAM_LENGTH} correct, in {candidate}"
    ratios = {"height_ratios": [0.75, 1.1, 0.6, 0.8, 1.3], "width_ratios": [1.6, 1]}
    axes = panels.create_panels(figure, "AA;BB;CC;DD;EF", titles, **ratios)
    for letter in "ABCD":
        panels.check_data(axes[letter], digits)
    if record:
        _draw_example([axes[letter] for letter in "ABCD"], digits, record)
    streams = tables["streams"]
    style: dict[str, Any] = {"vmin": 0, "vmax": 100, "number_format": ".0f"}
    panels.plot_heat_map(axes["E"], streams, "input_hz", "duration_ms", "accuracy", "%", **style)
    longest, ticks_hz = select_rows(streams, duration_ms=200), [0.5, 1, 2, 5, 10, 25]
    panels.plot_means(axes["F"], longest, "input_hz", "accuracy", "sem", ticks_hz)
    axes["F"].set_ylim(0, 100)


def _draw_example(axes: list[Axes], digits: pd.DataFrame, record: Record) -> None:
    digits_ax, e_ax, i_ax, softmax_ax = axes
    spikes, edges_ms = record.rasters["example-spikes"], np.cumsum([0, *digits["duration_ms"]])
    plots.raster(e_ax, {"e": spikes["e"]})
    plots.raster(i_ax, {"i": spikes["i"]})
    outputs, dt_ms = spikes["out"].dense()[:, 0], spikes["out"].dt_ms
    for index, digit in enumerate(digits.to_dict("records")):
        start_ms, stop_ms = edges_ms[index : index + 2]
        pixels = record.tables["example-pixels"][index]["pixels"]
        middle_ms = (start_ms + stop_ms) / 2
        inset = digits_ax.inset_axes((middle_ms - 25, 0.4, 50, 0.6), transform=digits_ax.transData)
        inset.imshow(np.reshape(pixels, (28, 28)), cmap="gray_r")
        inset.set_axis_off()
        text = "{label}, predicted {predicted}\n{duration_ms:g} ms, {input_hz:g} Hz".format(**digit)
        digits_ax.text(middle_ms, 0.03, text, ha="center", va="bottom", fontsize=6.5)
        steps = np.arange(floor_to_steps(start_ms, dt_ms), floor_to_steps(stop_ms, dt_ms))
        scores = softmax(outputs[steps].cumsum(0, dtype=float), axis=1)
        softmax_ax.plot(steps * dt_ms, scores, color=plots.GREY, linewidth=0.6)
        softmax_ax.plot(steps * dt_ms, scores[:, digit["label"]], color=plots.RED, linewidth=1.6)
    for ax in axes:
        ax.set(xlim=(0, edges_ms[-1]), xlabel="", ylabel="")
        for edge_ms in edges_ms[1:-1]:
            ax.axvline(edge_ms, color=plots.GREY, linestyle=":", linewidth=0.8)
    digits_ax.set_ylim(0, 1)
    digits_ax.set_axis_off()
    softmax_ax.set(xlabel="Time (ms)", ylabel="Softmax", ylim=(-0.03, 1.03))
