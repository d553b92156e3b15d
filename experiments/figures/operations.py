"""A control for Fig 3D: synaptic operations per presentation, including the I cells'."""

import numpy as np
from matplotlib.figure import Figure

from pinglab import plots
from pinglab.experiments.figures import panels
from pinglab.experiments.networks import TR02
from pinglab.experiments.records import Measurements, Protocol
from pinglab.experiments.study import Study, Tables, summarize
from pinglab.experiments.trained import TrainedNetwork
from pinglab.measure import synaptic_operations

TITLE = "Control: accuracy against synaptic operations"
CAPTION = (
    "TR02 at the final epoch. A spike counts once for each synapse of non-zero weight that it "
    "reaches. A: test accuracy against the operations of all projections in one presentation, "
    "under each rate ceiling (mean and SEM over networks). B: the unpenalised networks' "
    "operations, by projection."
)
SIZE_IN = 9.0, 3.8
CONDITIONS = TR02

CHECKPOINT = "final"
PROJECTIONS = {"w_in": "input→E", "w_ei": "E→I", "w_ie": "I→E", "w_out": "E→output"}
_COLUMNS = "accuracy", "total_millions", *(f"{name}_millions" for name in PROJECTIONS)


def get_protocol() -> Protocol:
    return CHECKPOINT, sorted(PROJECTIONS)


def measure(network: TrainedNetwork) -> Measurements:
    responses = list(network.simulate_batches(network.compile_model(CHECKPOINT)))
    totals, weights = dict.fromkeys(PROJECTIONS, 0), network.weights[CHECKPOINT]
    for batch, result in zip(network.test_batches, responses, strict=True):
        counts = synaptic_operations(network.spec, batch.spikes, result, weights)
        for name, operations in counts.items():
            totals[name] += int(operations.sum())
    row = {f"{name}_millions": n / len(network.test_images) / 1e6 for name, n in totals.items()}
    row["total_millions"] = sum(row.values())
    return {"operations": [{"accuracy": network.score(responses)["accuracy"], **row}]}


def build_tables(study: Study) -> Tables:
    networks = study.table("operations", TR02, "architecture", "ceiling_hz")
    return summarize("ceilings", networks, ["condition", "architecture", "ceiling_hz"], _COLUMNS)


def draw(figure: Figure, tables: Tables, study: Study) -> None:
    axes = panels.create_panels(figure, "AB", {"A": "Rate ceilings", "B": "Without a ceiling"})
    ticks = [0.01, 0.03, 0.1, 0.3, 1, 3, 10]
    panels.plot_ceilings(axes["A"], tables["ceilings"], "total_millions", ticks)
    unpenalised, ax = tables["ceilings"], axes["B"]
    if not unpenalised.empty:
        unpenalised = unpenalised[unpenalised["ceiling_hz"].isna()]
    if panels.check_data(ax, unpenalised):
        positions = np.arange(len(PROJECTIONS))
        for row in unpenalised.to_dict("records"):
            name = row["architecture"]
            offset, hatch = (0.2, "") if name == "loop-on" else (-0.2, "//")
            color = plots.ARCHITECTURES[name]["color"]
            style = {"color": color, "edgecolor": "white", "hatch": hatch}
            millions = [row[f"{projection}_millions"] for projection in PROJECTIONS]
            ax.bar_label(ax.bar(positions + offset, millions, 0.4, label=name, **style), fmt="%.2f")
        ax.set_xticks(positions, list(PROJECTIONS.values()))
        panels.add_legend(ax)
    ax.set_ylabel(panels.AXIS_LABELS["total_millions"])
