"""Fig 6: the decay of inhibition sets the rhythm, and the rhythm sets the E rate."""

import math

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import linregress

from pinglab import Spikes, plots
from pinglab.experiments.figures import panels
from pinglab.experiments.figures.fig1 import find_study_peak_hz, get_peak_protocol
from pinglab.experiments.networks import TR03
from pinglab.experiments.records import Measurements, Protocol, Row
from pinglab.experiments.study import Study, Tables, reduce_conditions, select_rows, summarize
from pinglab.experiments.trained import SCORES, TrainedNetwork
from pinglab.measure import spectrum, spikes_per_cycle

TITLE = "Fig 6. Excitatory rate against the frequency of the rhythm"
CAPTION = (
    "TR03 at the final epoch, trained and tested at six GABA decay times. A, B: E rate and test "
    "accuracy against the spectral peak (mean and SEM over networks), with a least-squares line "
    "through the means. C–H: the spike count of an E cell per cycle between inhibitory "
    "bursts, with every network weighted equally."
)
SIZE_IN = 9.5, 5.8
CONDITIONS = TR03

CHECKPOINT = "final"
# The columns for the percentage of (E cell, cycle) pairs with each spike count, and their labels.
COUNT_BINS = {"none": "0", "one": "1", "two": "2", "three_or_more": "≥3"}
_MIN_FIT_POINTS = 3


def get_protocol() -> Protocol:
    return CHECKPOINT, get_peak_protocol()


def measure(network: TrainedNetwork) -> Measurements:
    model = network.compile_model(CHECKPOINT)
    responses = list(network.simulate_batches(model, record=("spikes:e", "spikes:i")))
    e, i = (Spikes.join_presentations([r.spikes[key] for r in responses]) for key in "ei")
    cycles = spikes_per_cycle(e, i, find_study_peak_hz(spectrum(e)))
    row = network.score(responses) | {"peak_hz": cycles.frequency_hz}
    row |= {name: 100 * value for name, value in zip(COUNT_BINS, cycles.fractions, strict=True)}
    return {"cycles": [row | {"n_cycles": cycles.n_cycles, "n_left_out": cycles.n_left_out}]}


def build_tables(study: Study) -> Tables:
    networks = study.table("cycles", TR03, "tau_gaba_ms")
    tables = summarize("decay", networks, ["tau_gaba_ms"], ["peak_hz", *SCORES, *COUNT_BINS])
    tables["fit"] = reduce_conditions(tables["decay"], _fit_line)
    return tables | {"cycles": reduce_conditions(tables["decay"], _average_bins)}


def _fit_line(means: pd.DataFrame) -> Row:
    line = math.nan, math.nan, math.nan
    if means["peak_hz"].nunique() >= _MIN_FIT_POINTS:
        fit = linregress(means["peak_hz"], means["rate_e_hz"])
        line = fit.slope, fit.intercept, fit.rvalue**2
    return dict(zip(("slope", "intercept_hz", "r_squared"), map(float, line), strict=True))


def _average_bins(means: pd.DataFrame) -> Row:
    percentages = {name: float(means[name].mean(skipna=False)) for name in COUNT_BINS}
    return percentages | {"two_or_more": percentages["two"] + percentages["three_or_more"]}


def draw(figure: Figure, tables: Tables, study: Study) -> None:
    decays_ms = dict(zip("CDEFGH", (condition.tau_gaba_ms for condition in TR03), strict=True))
    titles = {"A": "E rate, labelled with the GABA decay", "B": "Accuracy"}
    titles |= {letter: f"{ms:g} ms" for letter, ms in decays_ms.items()}
    axes = panels.create_panels(figure, "AAABBB;CDEFGH", titles, height_ratios=[1.4, 1])
    means = tables["decay"]
    for ax, column in ((axes["A"], "rate_e_hz"), (axes["B"], "accuracy")):
        if panels.check_data(ax, means):
            errors = panels.get_error_bars(means, "peak_hz")
            panels.plot_curve(ax, means, "peak_hz", column, "sem", xerr=errors, linestyle="none")
            labels = [f"{ms:g} ms" for ms in means["tau_gaba_ms"]]
            panels.annotate_points(ax, means, "peak_hz", column, labels)
            ax.margins(0.12)
        panels.label_axes(ax, "peak_hz", column)
    for fit in tables["fit"].to_dict("records"):
        if math.isfinite(fit["slope"]):
            ends_hz = np.array([means["peak_hz"].min(), means["peak_hz"].max()])
            label = "slope {slope:.3f}, intercept {intercept_hz:.2f} Hz, R² {r_squared:.3f}"
            line_hz = fit["intercept_hz"] + fit["slope"] * ends_hz
            axes["A"].plot(ends_hz, line_hz, "--", color=plots.GREY, label=label.format(**fit))
            panels.add_legend(axes["A"])
    for letter, decay_ms in decays_ms.items():
        ax, mean = axes[letter], select_rows(means, tau_gaba_ms=decay_ms)
        if panels.check_data(ax, mean):
            bars = ax.bar(
                list(COUNT_BINS.values()), mean[list(COUNT_BINS)].iloc[0], color=plots.GREY
            )
            ax.bar_label(bars, fmt="%.1f", fontsize=6.5)
            ax.set(xlabel="Spikes per cycle", ylim=(0, 105))
    axes["C"].set_ylabel("Cell–cycle pairs (%)")
