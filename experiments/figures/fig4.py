"""Fig 4: the loop added to a classifier that was trained without it."""

from dataclasses import replace

from matplotlib.figure import Figure

from pinglab.experiments.figures import panels
from pinglab.experiments.networks import LOOP_OFF
from pinglab.experiments.records import Measurements, Protocol, Row
from pinglab.experiments.study import Study, Tables, summarize
from pinglab.experiments.trained import SCORES, TrainedNetwork, record_raster

TITLE = "Fig 4. Adding the loop after training"
CAPTION = (
    "The unpenalised loop-off classifiers at their best validation loss, with a newly drawn loop "
    "and no further training. A, B: the response to a digit 7 without the loop and at its standard "
    "strength. C, D: rates and test accuracy against strength (mean and SD over networks)."
)
SIZE_IN = 9.0, 6.0
CONDITIONS = (LOOP_OFF,)

CHECKPOINT = "best"
STRENGTHS = [k / 10 for k in range(11)]
RASTER_IMAGE, RASTER_STRENGTHS = 0, (0.0, 1.0)


def get_protocol() -> Protocol:
    return CHECKPOINT, STRENGTHS, RASTER_IMAGE, RASTER_STRENGTHS


def measure(network: TrainedNetwork) -> Measurements:
    measurements: Measurements = {}
    rows: list[Row] = []
    for strength in STRENGTHS:
        spec = replace(network.condition, loop_strength=strength).build_spec(network.scale)
        model = network.compile_model(CHECKPOINT, spec)
        rows.append({"loop_strength": strength, **network.score(network.simulate_batches(model))})
        if strength in RASTER_STRENGTHS:
            x = network.encode_image(RASTER_IMAGE)
            measurements[f"loop-{strength:g}"] = record_raster(model, x)
    return measurements | {"added-loop": rows}


def build_tables(study: Study) -> Tables:
    return summarize("strength", study.table("added-loop", CONDITIONS), ["loop_strength"], SCORES)


def draw(figure: Figure, tables: Tables, study: Study) -> None:
    titles = {"A": "Loop strength 0", "B": "Loop strength 1", "C": "Rates", "D": "Accuracy"}
    axes = panels.create_panels(figure, "AB;CD", titles)
    for letter, strength in zip("AB", RASTER_STRENGTHS, strict=True):
        panels.plot_raster(axes[letter], study.get_example(LOOP_OFF), f"loop-{strength:g}")
    panels.plot_rates(axes["C"], tables["strength"], "loop_strength", "sd")
    panels.plot_means(axes["D"], tables["strength"], "loop_strength", "accuracy", "sd")
    axes["D"].set_ylim(0, 100)
