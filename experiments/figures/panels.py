"""Drawing functions that the figures share."""

from collections.abc import Mapping, Sequence, Sized
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from pinglab import plots
from pinglab.experiments.records import Record
from pinglab.experiments.study import select_rows

AXIS_LABELS = {
    "accuracy": "Test accuracy (%)",
    "dose": "Inserted rate / unperturbed E rate",
    "dt_ms": "Timestep (ms)",
    "duration_ms": "Duration (ms)",
    "ei_us": "E→I (µS)",
    "ie_us": "I→E (µS)",
    "input_hz": "Input rate (Hz)",
    "loop_strength": "Loop strength",
    "peak_hz": "Spectral peak (Hz)",
    "probability": "Probability of deletion",
    "rate_e_change": "Change of E rate (%)",
    "rate_e_hz": "E rate (Hz)",
    "reclassified": "Images reclassified (%)",
    "sigma_ms": "SD of the shifts (ms)",
    "total_millions": "Operations per presentation (millions)",
    "val_accuracy": "Validation accuracy (%)",
}
_X_LABELS_EM = 4.0  # the height of an x axis's ticks and label


def create_panels(
    figure: Figure, layout: str, titles: Mapping[str, str], **options: Any
) -> dict[str, Axes]:
    """Create axes by letter from a `layout` such as "AB;CD", each titled with its letter."""
    axes = figure.subplot_mosaic(layout, **options)
    for letter, ax in axes.items():
        ax.set_title(rf"$\bf{{{letter}}}$  {titles.get(letter, '')}")
    return axes


def check_data(ax: Axes, table: Sized) -> bool:
    """Return whether `table` has rows, and mark the panel as not run if it has none."""
    if not len(table):
        ax.text(0.5, 0.5, "not run", color=plots.GREY, ha="center", transform=ax.transAxes)
        ax.set(xticks=[], yticks=[])
    return len(table) > 0


def label_axes(ax: Axes, x: str, y: str) -> None:
    ax.set(xlabel=AXIS_LABELS[x], ylabel=AXIS_LABELS[y])


def add_legend(ax: Axes, title: str | None = None, n_columns: int = 2) -> None:
    """Add the legend below the x label, where it cannot overlap data."""
    position = {"bbox_to_anchor": (0.5, 0), "borderaxespad": _X_LABELS_EM}
    ax.legend(loc="upper center", title=title, ncols=n_columns, borderpad=0, **position)


def plot_raster(ax: Axes, record: Record | None, name: str) -> None:
    raster = record.rasters[name] if record else {}
    if check_data(ax, raster):
        plots.raster(ax, {key: raster[key] for key in ("e", "i")})
        ax.set_ylabel("")  # The ticks name the populations, and space is limited.


def get_error_bars(table: pd.DataFrame, column: str, spread: str = "sem") -> pd.Series | None:
    """Return a summary's "sd" or "sem" column, or None if every row has one seed."""
    return table[f"{column}_{spread}"] if spread and table["seeds"].max() > 1 else None


def plot_curve(
    ax: Axes, table: pd.DataFrame, x: str, y: str, spread: str = "", **line: Any
) -> None:
    if not table.empty:
        errors = get_error_bars(table, y, spread)
        line = {**plots.ARCHITECTURES["loop-on"], "markersize": 3.5, **line}
        ax.errorbar(table[x], table[y], errors, **line)


def plot_means(
    ax: Axes, table: pd.DataFrame, x: str, y: str, spread: str = "", log_ticks: Sequence[float] = ()
) -> None:
    """Draw a labelled panel of a summary, with a curve per architecture if it has that column."""
    label_axes(ax, x, y)
    if not check_data(ax, table):
        return
    if "architecture" in table:
        for name, line in plots.ARCHITECTURES.items():
            plot_curve(ax, select_rows(table, architecture=name), x, y, spread, label=name, **line)
        add_legend(ax)
    else:
        plot_curve(ax, table, x, y, spread)
    if log_ticks:
        set_log_axis(ax, log_ticks)


def plot_rates(ax: Axes, table: pd.DataFrame, x: str, spread: str = "") -> None:
    """Plot the E and I rates against column `x`."""
    if check_data(ax, table):
        for name, marker in (("e", "o"), ("i", "^")):
            line = {**plots.population_line(name), "marker": marker, "label": name.upper()}
            plot_curve(ax, table, x, f"rate_{name}_hz", spread, **line)
        add_legend(ax)
        ax.update_datalim([(table[x].iloc[0], 0)])
    ax.set(xlabel=AXIS_LABELS[x], ylabel="Rate (Hz)")


def set_log_axis(ax: Axes, ticks: Sequence[float]) -> None:
    """Make the x axis logarithmic, with decimal tick labels."""
    ax.set_xscale("log")
    ax.set_xlim(min(ticks) / 1.2, max(ticks) * 1.2)
    ax.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    ax.xaxis.set_minor_locator(NullLocator())


def plot_heat_map(
    ax: Axes, table: pd.DataFrame, x: str, y: str, value: str, unit: str, **style: Any
) -> None:
    """Plot a row per (x, y). `style` is for `imshow`, but its `number_format` labels each cell."""
    number_format = style.pop("number_format", "")
    label_axes(ax, x, y)
    if not check_data(ax, table):
        return
    (xs, columns), (ys, rows) = (np.unique(table[key], return_inverse=True) for key in (x, y))
    grid = np.full((len(ys), len(xs)), np.nan)
    grid[rows, columns] = table[value]
    image = ax.imshow(grid, origin="lower", aspect="auto", **style)
    ax.figure.colorbar(image, ax=ax, label=unit, format="%g")
    stride = 1 if number_format else 2
    for axis, ticks in ((ax.xaxis, xs), (ax.yaxis, ys)):
        axis.set_ticks(range(0, len(ticks), stride), [f"{tick:g}" for tick in ticks[::stride]])
    for (row, column), cell_value in np.ndenumerate(grid) if number_format else ():
        color = "black" if image.to_rgba(np.asarray([cell_value]))[0, :3].mean() > 0.5 else "white"
        text = format(cell_value, number_format)
        ax.text(column, row, text, color=color, ha="center", va="center", fontsize=7)


def annotate_points(
    ax: Axes, table: pd.DataFrame, x: str, y: str, labels: Sequence[str], **text: Any
) -> None:
    """Add a small label beside each row's point."""
    style = {"xytext": (4, -9), "textcoords": "offset points", "fontsize": 6.5, **text}
    for label, x_value, y_value in zip(labels, table[x], table[y], strict=True):
        ax.annotate(label, (x_value, y_value), **style)


def plot_ceilings(ax: Axes, table: pd.DataFrame, x: str, log_ticks: Sequence[float]) -> None:
    """Plot both architectures' accuracy against `x`, labelling each point's rate ceiling."""
    label_axes(ax, x, "accuracy")
    if not check_data(ax, table):
        return
    for name, line in plots.ARCHITECTURES.items():
        if len(rows := select_rows(table, architecture=name)):
            x_errors = get_error_bars(rows, x)
            plot_curve(ax, rows, x, "accuracy", "sem", xerr=x_errors, label=name, **line)
            # Both curves rise to the right, so above left and below right are clear of them.
            style = {"xytext": (-3, 4), "ha": "right"} if name == "loop-on" else {}
            labels = _format_ceiling_labels(rows, x)
            annotate_points(ax, rows, x, "accuracy", labels, color=line["color"], **style)
    add_legend(ax, "Labels: ceiling (Hz)")
    ax.margins(0.1)
    set_log_axis(ax, log_ticks)
    ax.autoscale(axis="x")


def _format_ceiling_labels(table: pd.DataFrame, x: str) -> list[str]:
    """Label each point. Nearly coincident ones, as under an unreached ceiling, share a label."""
    labels = ["none" if pd.isna(hz) else f"{hz:g}" for hz in table["ceiling_hz"]]
    points = zip(table[x], table["accuracy"], strict=True)
    for index, ((cost, accuracy), (next_cost, next_accuracy)) in enumerate(pairwise(points)):
        if abs(cost - next_cost) <= 0.1 * cost and abs(accuracy - next_accuracy) < 1:
            labels[index : index + 2] = "", f"{labels[index]}\n{labels[index + 1]}"
    return labels
