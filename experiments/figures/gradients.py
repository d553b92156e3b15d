"""Networks that were trained with both the exact and the rank-one gradient."""

import pandas as pd
from matplotlib.figure import Figure

from pinglab import plots
from pinglab.experiments.figures import panels
from pinglab.experiments.networks import CONDITIONS, Network
from pinglab.experiments.records import Row
from pinglab.experiments.study import Study, Tables, list_rows, select_rows

TITLE = "The rank-one gradient compared with the exact gradient"
CAPTION = (
    "Each network that has been trained with both gradients, from the same seed. A: validation "
    "accuracy. B: E rate during validation. The other figures use the exact one of each pair."
)
SIZE_IN = 8.0, 3.4

_LINES = {"exact": {}, "rank-one": {"color": plots.RED, "linestyle": "--"}}


def build_tables(study: Study) -> Tables:
    rows: dict[str, list[Row]] = {"history": [], "test": []}
    for record in study.records.values():
        if record.metadata.get("asked_gradient") != "rank-one":
            continue
        network = Network(CONDITIONS[record.metadata["condition"]], record.metadata["seed"])
        if exact_record := study.records.get(network.name):
            for gradient, source in (("exact", exact_record), ("rank-one", record)):
                labels = {"network": network.name, "asked": gradient}
                for name in rows:
                    rows[name] += [labels | row for row in list_rows(source, name)]
    return {name: pd.DataFrame(rows[name]) for name in rows}


def draw(figure: Figure, tables: Tables, study: Study) -> None:
    axes = panels.create_panels(figure, "AB", {"A": "Accuracy", "B": "E rate"})
    history = tables["history"]
    for ax, column in zip(axes.values(), ("val_accuracy", "rate_e_hz"), strict=True):
        if panels.check_data(ax, history):
            for index, network in enumerate(sorted(set(history["network"]))):
                for gradient, line in _LINES.items():
                    rows = select_rows(history, network=network, asked=gradient)
                    label = None if index else gradient
                    panels.plot_curve(ax, rows, "epoch", column, label=label, marker="", **line)
            panels.add_legend(ax)
            ax.locator_params("x", integer=True)
        ax.set(xlabel="Epoch", ylabel=panels.AXIS_LABELS[column])
