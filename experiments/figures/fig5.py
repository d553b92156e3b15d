"""Fig 5: the rhythm when the loop's weights are trained too."""

import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pinglab import draw_weights, plots
from pinglab.experiments.figures import panels
from pinglab.experiments.networks import TR05
from pinglab.experiments.records import Measurements, Protocol, Row
from pinglab.experiments.study import Study, Tables, select_rows, summarize
from pinglab.experiments.trained import SCORES, TrainedNetwork, record_raster
from pinglab.measure import rhythmicity

TITLE = "Fig 5. Training the loop"
CAPTION = (
    "TR05 at the final epoch: the loop frozen, or trained from strength 1, 0.1 or 0. A, B: test "
    "accuracy and rates. C: rhythmicity of the response to one fixed encoding of a digit 0, or 0 "
    "where it is undefined. D–G: each loop matrix's percentage of positive weights and its mean "
    "over all entries, before and after training. Mean and SEM over networks."
)
SIZE_IN = 10.0, 5.8
CONDITIONS = TR05

CHECKPOINT = "final"
REFERENCE_IMAGE = 3
MATRICES = {"w_ei": "E→I", "w_ie": "I→E"}
_WEIGHT_COLUMNS = "positive_before", "positive_after", "mean_before_ns", "mean_after_ns"
_BEFORE_STYLE = {"color": "white", "edgecolor": plots.BLACK, "label": "before"}
_AFTER_STYLE = {"color": plots.GREY, "edgecolor": plots.BLACK, "label": "after"}


def get_protocol() -> Protocol:
    return CHECKPOINT, REFERENCE_IMAGE, sorted(MATRICES)


def measure(network: TrainedNetwork) -> Measurements:
    model, x = network.compile_model(CHECKPOINT), network.encode_image(REFERENCE_IMAGE)
    contrast = rhythmicity(record_raster(model, x)["e"])
    initial_weights = draw_weights(network.spec, network.seed)
    rows: list[Row] = []
    for matrix in MATRICES:
        row: Row = {"matrix": matrix}
        for stage, weights in (("before", initial_weights), ("after", network.weights[CHECKPOINT])):
            # Both in the trainer's precision, so that a frozen matrix changes by exactly 0.
            values_us = weights[matrix].astype(np.float32)
            row[f"positive_{stage}"] = 100 * float(np.mean(values_us > 0))
            row[f"mean_{stage}_ns"] = 1000 * float(values_us.mean(dtype=np.float64))
        rows.append(row | {"mean_change_ns": row["mean_after_ns"] - row["mean_before_ns"]})
    return {"rhythm": [{"rhythmicity": 0.0 if math.isnan(contrast) else contrast}], "loop": rows}


def build_tables(study: Study) -> Tables:
    columns = [*_WEIGHT_COLUMNS, "mean_change_ns"]
    return {
        **summarize("test", study.table("test", TR05), ["condition"], SCORES),
        **summarize("rhythm", study.table("rhythm", TR05), ["condition"], ["rhythmicity"]),
        **summarize("weights", study.table("loop", TR05), ["condition", "matrix"], columns),
    }


def draw(figure: Figure, tables: Tables, study: Study) -> None:
    titles = {"A": "Accuracy", "B": "Rates", "C": "Rhythmicity"}
    titles |= {"D": "E→I, positive", "E": "I→E, positive", "F": "E→I, mean", "G": "I→E, mean"}
    axes = panels.create_panels(figure, "AAAABBBBCCCC;DDDEEEFFFGGG", titles)
    grey = {"color": plots.GREY}
    _draw_bars(axes["A"], tables["test"], panels.AXIS_LABELS["accuracy"], {"accuracy": grey})
    populations = {
        "rate_e_hz": {"color": plots.BLACK, "label": "E"},
        "rate_i_hz": {"color": plots.RED, "label": "I", "hatch": "//", "edgecolor": "white"},
    }
    _draw_bars(axes["B"], tables["test"], "Rate (Hz)", populations)
    _draw_bars(axes["C"], tables["rhythm"], "Lobe–trough contrast", {"rhythmicity": grey})
    for matrix, positive_letter, mean_letter in zip(MATRICES, "DE", "FG", strict=True):
        weights = select_rows(tables["weights"], matrix=matrix)
        styles = list(zip(_WEIGHT_COLUMNS, [_BEFORE_STYLE, _AFTER_STYLE] * 2, strict=True))
        _draw_bars(axes[positive_letter], weights, "Weights above 0 (%)", dict(styles[:2]))
        _draw_bars(axes[mean_letter], weights, "Mean weight (nS)", dict(styles[2:]))


def _draw_bars(ax: Axes, table: pd.DataFrame, label: str, styles: dict[str, Any]) -> None:
    """Draw a group of bars per condition, with one bar per column in `styles`."""
    if not panels.check_data(ax, table):
        return
    names = [condition.name for condition in TR05]
    positions, width = table["condition"].map(names.index).to_numpy(), 0.8 / len(styles)
    for index, (column, style) in enumerate(styles.items()):
        errors = panels.get_error_bars(table, column)
        x = positions - 0.4 + (index + 0.5) * width
        bars = ax.bar(x, table[column], width, yerr=errors, **style)
        values = [f"{value:.3g}" for value in table[column].round(3)]
        ax.bar_label(bars, values, fontsize=6, padding=2, rotation=90 * (len(styles) > 1))
    for position in set(range(len(names))) - set(positions):
        ax.text(position, 0, " not run", rotation=90, color=plots.GREY, ha="center", va="bottom")
    ticks = [f"from\n{c.loop_strength:g}" if c.train_loop else "frozen" for c in TR05]
    ax.set_xticks(range(len(names)), ticks)
    ax.margins(y=0.25 if len(styles) > 1 else 0.1)
    ax.set(xlim=(-0.6, len(names) - 0.4), ylim=(0, None), ylabel=label)
    if len(styles) > 1:
        panels.add_legend(ax)
