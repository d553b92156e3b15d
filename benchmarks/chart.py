"""The README's chart, from the metrics of the `engines` suite."""

from collections.abc import Iterable
from pathlib import Path

import matplotlib.figure

from cases import EXACT, INFER, LOOP_OFF, RANK_ONE
from metrics import Metric
from pinglab import plots

_BAR_HEIGHT = 0.27


def draw_chart(metrics: Iterable[Metric], path: Path) -> None:
    values = {metric.name: metric.value for metric in metrics}
    cases = [case.name for case in (EXACT, RANK_ONE, LOOP_OFF, INFER) if case.name in values]
    series = [
        ("pinglab", "", "black"),
        ("snnlab, always the exact gradient", ": snnlab", "0.7"),
        ("Brian2 standalone", ": Brian2", "white"),
    ]
    with plots.style():
        chart = matplotlib.figure.Figure(figsize=(7, 3))
        axes = chart.subplots()
        for index, (label, suffix, colour) in enumerate(series):
            rates = {
                row + index * _BAR_HEIGHT: values[name + suffix]
                for row, name in enumerate(cases)
                if name + suffix in values
            }
            if rates:
                container = axes.barh(
                    list(rates),
                    list(rates.values()),
                    _BAR_HEIGHT,
                    color=colour,
                    edgecolor="black",
                    linewidth=0.5,
                    label=label,
                )
                axes.bar_label(
                    container,
                    fmt=lambda rate: f"{rate:,.{int(rate < 20)}f}",
                    padding=3,
                    fontsize="small",
                )
        axes.set_yticks([row + _BAR_HEIGHT / 2 for row in range(len(cases))], cases)
        axes.invert_yaxis()
        axes.set_xlabel("Presentations per second")
        axes.margins(x=0.08)
        axes.legend(loc="upper right")
        plots.save(chart, path)
