"""Fig 2: the rhythm across coupling strengths, and its onset in the mean-field model."""

from dataclasses import asdict
from itertools import product
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import SymLogNorm
from matplotlib.figure import Figure

from pinglab import Constant, Normal, compile, meanfield, ping_classifier, plots
from pinglab.experiments.figures import fig1, panels
from pinglab.experiments.networks import TR03
from pinglab.experiments.records import Measurements, Protocol, Row
from pinglab.experiments.study import Study, Tables, summarize
from pinglab.measure import rate_hz, rhythmicity
from pinglab.models.timesteps import floor_to_steps

TITLE = "Fig 2. The rhythm needs both directions of the loop, and starts at a Hopf bifurcation"
CAPTION = (
    "A–C: untrained circuits over a grid of summed coupling strengths, one 1-s trial each with "
    "the first 100 ms discarded; white is undefined. D–F: spikes at the three marked points. G: "
    "the mean-field model's eigenvalues near the imaginary axis as the drive rises. H: its "
    "peak-to-peak E rate as the drive is stepped up and down, with the R² of amplitude² against "
    "drive and the first Lyapunov coefficient. I: its frequency at onset, compared with "
    "the median spectral peak of the TR03 classifiers that have been trained."
)
SIZE_IN = 10.0, 8.2

EI_US = [round(0.3 * k, 1) for k in range(11)]
IE_US = [round(0.6 * k, 1) for k in range(11)]
COUPLING_CV = 0.1  # a loop weight's SD, as a fraction of its mean
INPUT_HZ, INPUT_US = 100.0, 0.5
DURATION_MS, BURN_IN_MS, RASTER_MS = 1000.0, 100.0, 200.0
RASTERS = {"D": (0.0, 0.0), "E": (0.6, 1.2), "F": (3.0, 6.0)}  # (E→I, I→E) in µS
NOISE_MV = 4.0
OTHER_NOISE_MV = 1.0, 2.0, 3.0, 4.0, 5.0, 6.0
CURRENTS_NA = np.linspace(0, 4, 401)
AMPLITUDE_OFFSETS_NA, AMPLITUDE_DURATION_MS = np.linspace(-0.1, 0.55, 25), 2000.0
_OPEN_MARKER: dict[str, Any] = {"color": plots.RED, "fillstyle": "none", "markersize": 7}


def get_grid_protocol() -> Protocol:
    stimulus = fig1.SEED, INPUT_HZ, DURATION_MS, BURN_IN_MS
    circuit = fig1.N_CHANNELS, fig1.DT_MS, INPUT_US, EI_US, IE_US, COUPLING_CV
    return circuit, stimulus, RASTERS, RASTER_MS


def get_mean_field_protocol() -> Protocol:
    amplitude = AMPLITUDE_OFFSETS_NA, AMPLITUDE_DURATION_MS
    decays_ms = [condition.tau_gaba_ms for condition in TR03]
    return NOISE_MV, OTHER_NOISE_MV, CURRENTS_NA, amplitude, decays_ms


def simulate_grid(engine: str = "auto") -> Measurements:
    base = fig1.build_circuit(1.0, connectivity="one_to_one", init=Constant(value=INPUT_US))
    x = fig1.draw_input([INPUT_HZ], DURATION_MS)
    start, raster_steps = floor_to_steps(BURN_IN_MS, x.dt_ms), floor_to_steps(RASTER_MS, x.dt_ms)
    measurements: Measurements = {}
    rows: list[Row] = []
    raster_letters = {point: letter for letter, point in RASTERS.items()}
    for ei_us, ie_us in product(EI_US, IE_US):
        spec = base
        for name, total_us in (("w_ei", ei_us), ("w_ie", ie_us)):
            init = Normal(mean=total_us, sd=COUPLING_CV * total_us, divide_by_fan_in=True)
            spec = spec.with_projection(name, init=init)
        spikes = compile(spec, engine=engine, seed=fig1.SEED)(x, "spikes").numpy().spikes
        spikes = {key: spikes[key].take_steps(start, x.n_steps) for key in "ei"}
        row = {f"rate_{key}_hz": rate_hz(spikes[key]) for key in "ei"}
        row["rhythmicity"] = rhythmicity(spikes["e"])
        rows.append({"ei_us": ei_us, "ie_us": ie_us, **row})
        if letter := raster_letters.get((ei_us, ie_us)):
            measurements[letter] = {key: spikes[key].take_steps(0, raster_steps) for key in "ei"}
    return measurements | {"grid": rows}


def analyse_mean_field() -> Measurements:
    model = meanfield.MeanField.from_spec(ping_classifier(), NOISE_MV)
    branch = meanfield.continuation(model, CURRENTS_NA)
    onset = meanfield.find_onset(model, CURRENTS_NA)
    sweep = meanfield.sweep(model, onset, AMPLITUDE_OFFSETS_NA, AMPLITUDE_DURATION_MS)

    def find_onsets(parameter: str, values: list[float]) -> list[Row]:
        onsets = meanfield.onsets_against(model, parameter, values, CURRENTS_NA)
        return [{parameter: x, **asdict(onset)} for x, onset in zip(values, onsets, strict=True)]

    criteria = ("slope", "r_squared", "hysteresis", "supercritical")
    return {
        "eigenvalues": [
            {"current_na": current_na, "real_per_ms": value.real, "imaginary_per_ms": value.imag}
            for current_na, values in zip(branch.currents_na, branch.eigenvalues, strict=True)
            for value in values
        ],
        "onset": [asdict(onset) | {name: getattr(sweep, name) for name in criteria}],
        "amplitude": [
            {"current_na": current_na, "up_per_ms": up, "down_per_ms": down}
            for current_na, up, down in zip(sweep.currents_na, sweep.up, sweep.down, strict=True)
        ],
        "onset-by-decay": find_onsets("tau_gaba_ms", [condition.tau_gaba_ms for condition in TR03]),
        "onset-by-noise": find_onsets("noise_mv", list(OTHER_NOISE_MV)),
    }


def build_tables(study: Study) -> Tables:
    names = "eigenvalues", "onset", "amplitude", "onset-by-decay", "onset-by-noise"
    peaks = study.table("cycles", TR03, "tau_gaba_ms")
    return {
        "grid": study.get_untrained_table("fig2-grid", "grid"),
        **{name: study.get_untrained_table("fig2-mean-field", name) for name in names},
        **summarize("classifiers", peaks, ["tau_gaba_ms"], ["peak_hz"], "median"),
    }


def draw(figure: Figure, tables: Tables, study: Study) -> None:
    titles = {"A": "E rate", "B": "I rate", "C": "Rhythmicity"}
    titles |= {key: f"E→I {ei:g} µS, I→E {ie:g} µS" for key, (ei, ie) in RASTERS.items()}
    titles |= {"G": "Mean-field eigenvalues", "H": "Mean-field amplitude", "I": "Frequency"}
    axes = panels.create_panels(figure, "ABC;DEF;GHI", titles)
    grid = tables["grid"]
    i_norm = SymLogNorm(10, linscale=0.3)
    panels.plot_heat_map(axes["A"], grid, "ei_us", "ie_us", "rate_e_hz", "Hz", norm="log")
    panels.plot_heat_map(axes["B"], grid, "ei_us", "ie_us", "rate_i_hz", "Hz", norm=i_norm)
    panels.plot_heat_map(axes["C"], grid, "ei_us", "ie_us", "rhythmicity", "", vmin=0, vmax=1)
    for letter, (ei_us, ie_us) in RASTERS.items():
        panels.plot_raster(axes[letter], study.records.get("fig2-grid"), letter)
        if not grid.empty:
            box = {"boxstyle": "circle,pad=0.1", "facecolor": "white", "linewidth": 0.5}
            position = EI_US.index(ei_us), IE_US.index(ie_us)
            axes["C"].text(*position, letter, ha="center", va="center", fontsize=7, bbox=box)
    mean_field_panels = {"G": _draw_eigenvalues, "H": _draw_amplitude, "I": _draw_frequency}
    for letter, draw_panel in mean_field_panels.items():
        if panels.check_data(axes[letter], tables["onset"]):
            draw_panel(axes[letter], tables)


def _draw_eigenvalues(ax: Axes, tables: Tables) -> None:
    onset = tables["onset"].iloc[0]
    near_axis = tables["eigenvalues"].query("real_per_ms > -0.2")
    dots = ax.scatter("real_per_ms", "imaginary_per_ms", s=3, c="current_na", data=near_axis)
    ax.figure.colorbar(dots, ax=ax, label="Drive (nA)")
    ax.axvline(0, color=plots.GREY, linewidth=0.6, zorder=0)
    omega = 2 * np.pi * onset["frequency_hz"] / 1000
    ax.plot([0, 0], [omega, -omega], "o", **_OPEN_MARKER)
    label = f"{onset['current_na']:.3f} nA\n{onset['frequency_hz']:.1f} Hz"
    ax.annotate(label, (0, omega), (-6, 5), textcoords="offset points", ha="right", color=plots.RED)
    ax.margins(y=0.15)
    ax.set(xlabel="Real part (1/ms)", ylabel="Imaginary part (rad/ms)")


def _draw_amplitude(ax: Axes, tables: Tables) -> None:
    onset, sweep = tables["onset"].iloc[0], tables["amplitude"]
    ax.plot(sweep["current_na"], 1000 * sweep["up_per_ms"], "^-", color=plots.BLACK, label="up")
    ax.plot(sweep["current_na"], 1000 * sweep["down_per_ms"], "o", label="down", **_OPEN_MARKER)
    ax.axvline(onset["current_na"], color=plots.GREY, linestyle=":", linewidth=0.8)
    note = f"R² = {onset['r_squared']:.3f}, l₁ = {onset['lyapunov_coefficient']:,.0f}"
    panels.add_legend(ax, note.replace("-", "−"))
    ax.set(xlabel="Drive (nA)", ylabel="Peak-to-peak E rate (Hz)")


def _draw_frequency(ax: Axes, tables: Tables) -> None:
    line = {"color": plots.GREY, "marker": "o", "linestyle": "--", "label": "mean field, at onset"}
    panels.plot_curve(ax, tables["onset-by-decay"], "tau_gaba_ms", "frequency_hz", **line)
    classifiers = tables["classifiers"]
    panels.plot_curve(ax, classifiers, "tau_gaba_ms", "peak_hz", label="classifiers, median")
    panels.add_legend(ax, "Classifiers: not run" if classifiers.empty else None, n_columns=1)
    ax.set_ylim(0, 1.2 * ax.get_ylim()[1])
    ax.set(xlabel="GABA decay (ms)", ylabel="Frequency (Hz)")
