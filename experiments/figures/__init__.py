"""The study's figures, one module each.

A module's `measure` runs in the job of each network in its `CONDITIONS`, and its `get_protocol`
lists the values that `measure` uses. Its `build_tables` and `draw` read only measurement files.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType

from matplotlib.figure import Figure

from pinglab.experiments.figures import (
    convergence,
    decoder,
    fig1,
    fig2,
    fig3,
    fig4,
    fig5,
    fig6,
    fig7,
    fig8,
    fig9,
    fig10,
    gradients,
    hidden_reset,
    operations,
)
from pinglab.experiments.networks import Condition
from pinglab.experiments.records import Measurements, Protocol
from pinglab.experiments.study import Study, Tables
from pinglab.experiments.trained import TrainedNetwork


@dataclass(frozen=True)
class FigureDefinition:
    title: str
    caption: str
    size_in: tuple[float, float]
    build_tables: Callable[[Study], Tables]
    draw: Callable[[Figure, Tables, Study], None]
    conditions: tuple[Condition, ...] = ()  # those that a request for the figure trains
    measure: Callable[[TrainedNetwork], Measurements] | None = None
    get_protocol: Callable[[], Protocol] = tuple


def _define_figure(module: ModuleType, **arguments: str) -> FigureDefinition:
    functions = partial(module.build_tables, **arguments), partial(module.draw, **arguments)
    return FigureDefinition(module.TITLE, module.CAPTION, module.SIZE_IN, *functions)


def _define_measured_figure(module: ModuleType) -> FigureDefinition:
    functions = {"measure": module.measure, "get_protocol": module.get_protocol}
    return replace(_define_figure(module), conditions=module.CONDITIONS, **functions)


FIG1_ON_BRIAN2 = "fig1-brian2"
FIGURES = {
    "fig1": _define_figure(fig1),
    FIG1_ON_BRIAN2: replace(
        _define_figure(fig1, record_name=FIG1_ON_BRIAN2), title="Fig 1, on Brian2"
    ),
    "fig2": _define_figure(fig2),
    "fig3": _define_measured_figure(fig3),
    "fig4": _define_measured_figure(fig4),
    "fig5": _define_measured_figure(fig5),
    "fig6": _define_measured_figure(fig6),
    "fig7": _define_measured_figure(fig7),
    "fig8": _define_measured_figure(fig8),
    "fig9": replace(_define_figure(fig9), conditions=fig9.CONDITIONS),
    "fig10": _define_measured_figure(fig10),
    "decoder": _define_figure(decoder),
    "convergence": _define_measured_figure(convergence),
    "hidden-reset": _define_measured_figure(hidden_reset),
    "operations": _define_measured_figure(operations),
    "gradients": _define_figure(gradients),
}
CONTROLS = "convergence", "hidden-reset", "operations"
# The figures that can be requested by name.
NAMES = tuple(name for name in FIGURES if name not in (FIG1_ON_BRIAN2, "gradients"))
