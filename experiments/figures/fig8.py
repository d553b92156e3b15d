"""Fig 8: recorded inhibition replayed with its spikes shifted, one by one or in groups."""

import numpy as np
from matplotlib.figure import Figure

from pinglab import Spikes, State
from pinglab.experiments.figures import panels
from pinglab.experiments.networks import LOOP_ON
from pinglab.experiments.records import Measurements, Protocol, Row
from pinglab.experiments.study import Study, Tables, select_rows, summarize
from pinglab.experiments.trained import BATCH_SIZE, SCORES, TrainedNetwork, record_raster
from pinglab.interventions import GroupJitter, IndependentJitter, Replay
from pinglab.interventions.transmission import build_transmissions
from pinglab.measure import rate_hz

TITLE = "Fig 8. Shifting inhibitory spikes without changing their count"
CAPTION = (
    "The unpenalised loop-on classifiers at the final epoch, with their recorded I spikes shifted "
    "and replayed. Shifts are independent (A, C, E), or common to each 22.8-ms window (B, D, F). "
    "A, B: the response to a digit 7 at an SD of 14 ms, with the replayed I spikes. C–F: rates and "
    "test accuracy, as means over networks."
)
SIZE_IN = 9.0, 7.6
CONDITIONS = (LOOP_ON,)

CHECKPOINT = "final"
JITTERS = {"independent": IndependentJitter, "group": GroupJitter}
JITTER_OPTIONS: dict[str, dict[str, float]] = {"independent": {}, "group": {"window_ms": 22.8}}
SIGMAS_MS = {
    "independent": (0.0, 0.5, 1.0, 2.0, 5.0, 9.0, 14.0),
    "group": (0.0, 1.0, 3.0, 7.0, 14.0),
}
RASTER_IMAGE, RASTER_SIGMA_MS = 0, 14.0


def get_protocol() -> Protocol:
    options = {kind: list(values.values()) for kind, values in JITTER_OPTIONS.items()}
    return CHECKPOINT, options, SIGMAS_MS, RASTER_IMAGE, RASTER_SIGMA_MS


def sweep_jitter(network: TrainedNetwork) -> list[Row]:
    """`rate_i_hz` is that of the replayed spikes, since the I cells' are not transmitted."""
    model = network.compile_model(CHECKPOINT)
    responses = network.simulate_batches(model, record=["spikes:i"])
    recorded = [result.spikes["i"] for result in responses]

    def score_replay(kind: str, sigma_ms: float) -> Row:
        shifted = [
            _shift_spikes(network, spikes, kind, sigma_ms, index * BATCH_SIZE)
            for index, spikes in enumerate(recorded)
        ]
        replays = [[Replay(population="i", spikes=spikes)] for spikes in shifted]
        scores = network.score(network.simulate_batches(model, lambda index: replays[index]))
        return scores | {"rate_i_hz": rate_hz(Spikes.join_presentations(shifted))}

    control = score_replay("independent", 0.0)
    return [
        {"jitter": kind, "sigma_ms": ms, **(score_replay(kind, ms) if ms else control)}
        for kind in JITTERS
        for ms in SIGMAS_MS[kind]
    ]


def _shift_spikes(
    network: TrainedNetwork, spikes: Spikes, kind: str, sigma_ms: float, first_index: int
) -> Spikes:
    jitter = JITTERS[kind]("i", sigma_ms=sigma_ms, seed=network.seed, **JITTER_OPTIONS[kind])
    chain = Replay(population="i", spikes=spikes), jitter
    indices = first_index + np.arange(spikes.batch)
    state = State.initial(network.spec, spikes.batch)
    return build_transmissions(network.spec, chain, {}, spikes.n_steps, indices, state)["i"].added


def measure(network: TrainedNetwork) -> Measurements:
    model, x = network.compile_model(CHECKPOINT), network.encode_image(RASTER_IMAGE)
    recorded = record_raster(model, x)["i"]
    measurements: Measurements = {"jitter": sweep_jitter(network)}
    for kind in JITTERS:
        shifted = _shift_spikes(network, recorded, kind, RASTER_SIGMA_MS, 0)
        raster = record_raster(model, x, Replay(population="i", spikes=shifted))
        measurements[kind] = raster | {"i": shifted}
    return measurements


def build_tables(study: Study) -> Tables:
    return summarize("jitter", study.table("jitter", CONDITIONS), ["jitter", "sigma_ms"], SCORES)


def draw(figure: Figure, tables: Tables, study: Study) -> None:
    letters = {"independent": "ACE", "group": "BDF"}
    titles = {letter: f"{kind.capitalize()} jitter" for kind in letters for letter in letters[kind]}
    for letter in "AB":
        titles[letter] += f", SD {RASTER_SIGMA_MS:g} ms"
    axes = panels.create_panels(figure, "AB;CD;EF", titles, height_ratios=[1.4, 1, 1])
    for kind in JITTERS:
        raster_ax, rates_ax, accuracy_ax = (axes[letter] for letter in letters[kind])
        table = select_rows(tables["jitter"], jitter=kind)
        panels.plot_raster(raster_ax, study.get_example(LOOP_ON), kind)
        panels.plot_rates(rates_ax, table, "sigma_ms")
        panels.plot_means(accuracy_ax, table, "sigma_ms", "accuracy")
        accuracy_ax.set_ylim(0, 100)
