"""Overlaid traces at the first difference between two results."""

import re
from itertools import count
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from pinglab.backends.comparison import Difference
from pinglab.plots import BLACK, GREY, RED, style
from pinglab.plots.figures import VALIDATION_CREATOR, has_creator, write_figure
from pinglab.validation.report import Report

_ZOOM_STEPS = 20


def save_plots(report: Report, directory: Path) -> list[Path]:
    paths = []
    for case, check in report.failures:
        if check.difference is not None:
            title = f"{case.name}: {check.name}"
            directory.mkdir(parents=True, exist_ok=True)
            paths.append(_choose_plot_path(directory, title))
            with style():
                figure = _plot_difference(check.difference, title)
                write_figure(figure, paths[-1], VALIDATION_CREATOR)
    return paths


def _choose_plot_path(directory: Path, title: str) -> Path:
    """The first of TITLE.png, TITLE-2.png, … that is unused or is an earlier validation plot."""
    stem = re.sub(r"[^a-z0-9]+", "-", title.lower()).strip("-")
    paths = (directory / (f"{stem}-{n}.png" if n > 1 else f"{stem}.png") for n in count(1))
    return next(p for p in paths if not p.exists() or has_creator(p, VALIDATION_CREATOR))


def _plot_difference(difference: Difference, title: str) -> Figure:
    """Plot both traces in full and around the difference, and their residual."""
    actual, expected = difference.traces
    times_ms = np.arange(len(actual)) * difference.dt_ms
    window = slice(max(0, difference.step - _ZOOM_STEPS), difference.step + _ZOOM_STEPS)
    figure = Figure(figsize=(7, 4.5))
    axes = figure.subplot_mosaic([["full", "full"], ["zoom", "residual"]])
    for key, steps, marker in [("full", slice(None), ""), ("zoom", window, ".")]:
        for index, colour, dash in [(1, BLACK, "-"), (0, RED, "--")]:
            line = difference.traces[index][steps]
            label = difference.engines[index]
            axes[key].plot(times_ms[steps], line, marker + dash, color=colour, label=label)
        axes[key].set_ylabel(difference.quantity)
    axes["residual"].plot(times_ms[window], (actual - expected)[window], ".-", color=BLACK)
    axes["residual"].set_ylabel(f"{difference.quantity},\n{' − '.join(difference.engines)}")
    for ax in axes.values():
        ax.axvline(times_ms[difference.step], color=GREY, linestyle=":", zorder=0)
        ax.set_xlabel("Time (ms)")
    axes["full"].set_title(
        f"{title}\n{difference.population!r} cell {difference.cell}, presentation "
        f"{difference.presentation}: first difference at step {difference.step}"
    )
    axes["full"].legend(loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0)
    return figure
