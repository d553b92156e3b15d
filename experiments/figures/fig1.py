"""Fig 1: an untrained circuit with its loop off and on."""

from typing import Any, Final

import numpy as np
from matplotlib.figure import Figure

from pinglab import Normal, Spec, Spikes, compile, ping_classifier, plots, poisson
from pinglab.experiments.figures import panels
from pinglab.experiments.records import Measurements, Protocol
from pinglab.experiments.study import Study, Tables, select_rows
from pinglab.measure import Spectrum, rate_hz, spectrum

TITLE = "Fig 1. The loop turns Poisson drive into a rhythm at low rates"
CAPTION = (
    "Untrained circuits, one 400-ms trial each. A, B: wiring. C, D: spikes under 5 Hz (loop-off) "
    "and 45 Hz (loop-on) on every input channel. E, G: spectra of the E population in those "
    "trials; a peak is marked only if I cells fire. F, H: mean rates against the input rate."
)
SIZE_IN = 9.0, 7.2

SEED = 42
N_CHANNELS = 1024
DT_MS, DURATION_MS = 0.1, 400.0
LOOP_STRENGTHS = {"loop-off": 0.0, "loop-on": 1.5}
RASTER_INPUT_HZ = {"loop-off": 5.0, "loop-on": 45.0}
SWEEP_INPUT_HZ = 2.0, 5.0, 10.0, 20.0, 40.0, 70.0, 100.0
SPECTRUM_MAX_HZ = 200.0
# The study's definition of a spectral peak, which differs from pinglab's default.
PEAK_BAND_HZ = 5.0, 150.0
PEAK_METHOD: Final = "largest_bin"


def get_protocol() -> Protocol:
    circuits = {name: build_circuit(strength).digest() for name, strength in LOOP_STRENGTHS.items()}
    stimulus = SEED, DURATION_MS, RASTER_INPUT_HZ, SWEEP_INPUT_HZ
    return circuits, stimulus, SPECTRUM_MAX_HZ, get_peak_protocol()


def get_peak_protocol() -> Protocol:
    return PEAK_BAND_HZ, PEAK_METHOD


def find_study_peak_hz(spectrum: Spectrum) -> float:
    """Return the interpolated largest bin within `PEAK_BAND_HZ`, even if it is a harmonic."""
    return spectrum.peak_hz(*PEAK_BAND_HZ, method=PEAK_METHOD)


def build_circuit(loop_strength: float, **input_changes: Any) -> Spec:
    """Build the classifier's E and I cells, with one input channel per E cell and no readout."""
    spec = ping_classifier(n_in=N_CHANNELS, dt_ms=DT_MS, loop_strength=loop_strength)
    init = Normal(mean=1.5, sd=0.3, zero_fraction=0.95, divide_by_fan_in=True)
    return spec.replace(
        populations=(*spec.inputs, *spec.hidden),
        projections=[p for p in spec.projections if p.name != "w_out"],
    ).with_projection("w_in", **{"trainable": False, "init": init, **input_changes})


def draw_input(rates_hz: list[float], duration_ms: float) -> Spikes:
    """Draw one trial per rate, each from the start of the seed's stream."""
    levels, indices = np.ones((len(rates_hz), N_CHANNELS)), np.zeros(len(rates_hz), int)
    return poisson(levels, rates_hz, duration_ms, DT_MS, SEED, presentations=indices)


def simulate(backend: str = "torch", engine: str = "auto") -> Measurements:
    measurements: Measurements = {}
    rates, spectra, peaks = [], [], []
    for name, strength in LOOP_STRENGTHS.items():
        model = compile(build_circuit(strength), backend, engine, SEED)
        x = draw_input([*SWEEP_INPUT_HZ, RASTER_INPUT_HZ[name]], DURATION_MS)
        spikes = model(x, "spikes").numpy().spikes
        *sweep_trials, raster_trial = (
            {key: spikes[key].take_presentations(index, index + 1) for key in "ei"}
            for index in range(x.batch)
        )
        for input_hz, trial in zip(SWEEP_INPUT_HZ, sweep_trials, strict=True):
            rates_hz = {f"rate_{key}_hz": rate_hz(trial[key]) for key in trial}
            rates.append({"architecture": name, "input_hz": input_hz, **rates_hz})
        measurements[name] = raster_trial
        power = spectrum(raster_trial["e"])
        spectra += [
            {"architecture": name, "frequency_hz": hz, "power": density}
            for hz, density in zip(power.frequencies_hz, power.power, strict=True)
            if hz <= SPECTRUM_MAX_HZ
        ]
        if raster_trial["i"].n_spikes:
            peaks.append({"architecture": name, "peak_hz": find_study_peak_hz(power)})
    return measurements | {"rates": rates, "spectra": spectra, "peaks": peaks}


def build_tables(study: Study, record_name: str = "fig1") -> Tables:
    names = "rates", "spectra", "peaks"
    return {name: study.get_untrained_table(record_name, name) for name in names}


def draw(figure: Figure, tables: Tables, study: Study, record_name: str = "fig1") -> None:
    letters = {"loop-off": list("ACEF"), "loop-on": list("BDGH")}
    titles: dict[str, str] = {}
    for name, (wiring, raster, *others) in letters.items():
        titles |= dict.fromkeys([wiring, *others], name.capitalize())
        titles[raster] = f"{name.capitalize()}, {RASTER_INPUT_HZ[name]:g}-Hz input"
    axes = panels.create_panels(figure, "AABB;CCDD;EFGH", titles, height_ratios=[1.15, 1.2, 1])
    for name in letters:
        wiring_ax, raster_ax, spectrum_ax, rates_ax = (axes[letter] for letter in letters[name])
        plots.wiring(wiring_ax, build_circuit(LOOP_STRENGTHS[name]), labels=False)
        panels.plot_raster(raster_ax, study.records.get(record_name), name)
        power = select_rows(tables["spectra"], architecture=name)
        if panels.check_data(spectrum_ax, power):
            has_peak = not select_rows(tables["peaks"], architecture=name).empty
            density = Spectrum(power["frequency_hz"].to_numpy(), power["power"].to_numpy())
            peak_hz = find_study_peak_hz(density)
            plots.spectrum(spectrum_ax, density, SPECTRUM_MAX_HZ, has_peak, peak_hz=peak_hz)
        panels.plot_rates(rates_ax, select_rows(tables["rates"], architecture=name), "input_hz")
