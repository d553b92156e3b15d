"""Fig 3: accuracy against the E rate, with the loop off and on."""

from matplotlib.figure import Figure

from pinglab import plots
from pinglab.experiments.figures import panels
from pinglab.experiments.networks import LOOP_OFF, LOOP_ON, TR01, TR02
from pinglab.experiments.records import Measurements, Protocol
from pinglab.experiments.study import Study, Tables, select_rows, summarize
from pinglab.experiments.trained import SCORES, TrainedNetwork, record_raster

TITLE = "Fig 3. Accuracy against excitatory rate"
CAPTION = (
    "A, B: the TR01 classifiers' response to a digit 0 over 400 ms. C: their mean validation "
    "accuracy. D: the TR02 classifiers' test accuracy against their E rate, trained under each "
    "rate ceiling (mean and SEM over networks). All use the final weights."
)
SIZE_IN = 9.0, 6.4
CONDITIONS = (*TR01, *TR02)

CHECKPOINT = "final"
RASTER_IMAGE, RASTER_MS = 3, 400.0


def get_protocol() -> Protocol:
    return CHECKPOINT, RASTER_IMAGE, RASTER_MS


def measure(network: TrainedNetwork) -> Measurements:
    if network.condition not in TR01:
        return {}
    x = network.encode_image(RASTER_IMAGE, RASTER_MS)
    return {"zero": record_raster(network.compile_model(CHECKPOINT), x)}


def build_tables(study: Study) -> Tables:
    by_epoch = ["architecture", "epoch"], ["val_accuracy", "rate_e_hz", "rate_i_hz"]
    by_ceiling = ["condition", "architecture", "ceiling_hz"]
    learning = study.table("history", TR01, "architecture")
    last_epoch = max(learning.get("epoch", ()), default=0)
    pool = study.table("history", (LOOP_ON, LOOP_OFF), "architecture")
    return {
        **summarize("learning", learning, *by_epoch),
        **summarize("final", select_rows(learning, epoch=last_epoch), *by_epoch),
        **summarize("pool-learning", pool, *by_epoch),
        **summarize("ceilings", study.table("test", TR02, *by_ceiling[1:]), by_ceiling, SCORES),
    }


def draw(figure: Figure, tables: Tables, study: Study) -> None:
    titles = {"A": "Loop-off", "B": "Loop-on", "C": "Learning (TR01)", "D": "Rate ceilings (TR02)"}
    axes = panels.create_panels(figure, "AB;CD", titles)
    for letter, condition in zip("BA", TR01, strict=True):
        panels.plot_raster(axes[letter], study.get_example(condition), "zero")
    panels.check_data(axes["C"], tables["learning"])
    for name in plots.ARCHITECTURES:
        if len(rows := select_rows(tables["learning"], architecture=name)):
            history = {column: rows[column].to_numpy() for column in ("epoch", "val_accuracy")}
            plots.learning_curves(axes["C"], history, label=name)
            panels.add_legend(axes["C"])
    panels.plot_ceilings(axes["D"], tables["ceilings"], "rate_e_hz", [1, 2, 5, 10, 20, 50, 100])
