"""A control for Fig 10: the same streams, with the hidden cells reset at each boundary too."""

from typing import Any

from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure

from pinglab import plots
from pinglab.experiments.figures import fig10, panels
from pinglab.experiments.networks import TR06
from pinglab.experiments.records import Measurements, Protocol
from pinglab.experiments.study import Study, Tables, summarize
from pinglab.experiments.trained import TrainedNetwork

TITLE = "Control: streams with the hidden state reset"
CAPTION = (
    "The input spikes of Fig 10, with every hidden cell reset to rest at each boundary. A: "
    "accuracy with the reset minus accuracy without it. B: both accuracies, averaged over the "
    "eleven input rates. Means over networks, with the SEM in B."
)
SIZE_IN = 9.5, 3.5
CONDITIONS = TR06

_COLUMNS = "carried", "reset", "difference"


def get_protocol() -> Protocol:
    return fig10.get_stream_protocol()


def measure(network: TrainedNetwork) -> Measurements:
    return {"reset-streams": fig10.sweep_streams(network, reset_hidden=True)}


def build_tables(study: Study) -> Tables:
    paired = per_network = study.table("streams", TR06)
    if not paired.empty:
        paired["carried"] = paired.pop("accuracy")
        paired["reset"] = study.table("reset-streams", TR06)["accuracy"]
        paired["difference"] = paired["reset"] - paired["carried"]
        # Rates are repeated measurements of a network, so they are averaged before networks are.
        origin = dict.fromkeys(["gradient", "scale", "seeds"], "first")
        groups = paired.groupby(["duration_ms", "seed"], sort=False, as_index=False)
        per_network = groups.agg(dict.fromkeys(_COLUMNS, "mean") | origin)
    tables = summarize("streams", paired, ["duration_ms", "input_hz"], _COLUMNS)
    return tables | summarize("duration", per_network, ["duration_ms"], _COLUMNS)


def draw(figure: Figure, tables: Tables, study: Study) -> None:
    titles = {"A": "Accuracy change with the reset", "B": "Mean over input rates"}
    axes = panels.create_panels(figure, "AB", titles, width_ratios=[1.6, 1])
    streams, durations, ax = tables["streams"], tables["duration"], axes["B"]
    style: dict[str, Any] = {"cmap": "RdGy_r", "norm": CenteredNorm(), "number_format": "+.1f"}
    unit = "Percentage points"
    panels.plot_heat_map(axes["A"], streams, "input_hz", "duration_ms", "difference", unit, **style)
    if panels.check_data(ax, durations):
        reset: dict[str, Any] = {"color": plots.GREY, "marker": "o", "linestyle": "--"}
        panels.plot_curve(ax, durations, "duration_ms", "carried", "sem", label="retained")
        panels.plot_curve(ax, durations, "duration_ms", "reset", "sem", label="reset", **reset)
        panels.set_log_axis(ax, fig10.DURATIONS_MS)
        panels.add_legend(ax, "Hidden state")
    panels.label_axes(ax, "duration_ms", "accuracy")
