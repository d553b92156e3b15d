import subprocess
import sys

import matplotlib
import numpy as np
import pytest
from matplotlib.colors import same_color
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch

import pinglab
from pinglab import InputError, Spikes, measure, plots

SPEC = pinglab.ping_classifier()
E = Spikes.from_events([10, 20, 30], [0, 1, 1], [0, 1, 3], (100, 2, 4), 0.5)
HISTORY = {"epoch": [1, 2, 3], "val_accuracy": [70, 80, 85]}


@pytest.fixture
def ax():
    return Figure().subplots()


def test_raster_stacks_one_presentation_in_bands(ax):
    plots.raster(ax, {"e": E, "i": E}, presentation=1)
    e, i = (line for line in ax.lines if line.get_marker() == "|")
    assert e.get_xydata().tolist() == [[10, 1], [15, 3]]
    assert min(i.get_ydata()) > 4
    assert (e.get_color(), i.get_color()) == (plots.BLACK, plots.RED)
    assert [text.get_text() for text in ax.get_yticklabels()] == ["E (4)", "I (4)"]
    assert (ax.get_xlim(), ax.get_xlabel()) == ((0, 50), "Time (ms)")


def test_raster_of_one_population_numbers_its_cells(ax):
    plots.raster(ax, E)
    assert (ax.lines[0].get_xydata().tolist(), ax.get_ylabel()) == ([[5, 0]], "Cell")


def test_traces_pick_a_cell_and_differ_without_colour(ax):
    values = np.arange(24).reshape(4, 2, 3)
    plots.traces(ax, {"e": values, "i": -values}, 0.5, presentation=1, cell=2)
    e, i = ax.lines
    assert e.get_xydata().tolist() == [[0.5, 5], [1, 11], [1.5, 17], [2, 23]]
    assert e.get_linestyle() != i.get_linestyle()


def test_spectrum_marks_a_peak_only_if_there_is_one(ax):
    plots.spectrum(ax, measure.spectrum(E.take_steps(50, 100)))
    assert not ax.texts
    plots.spectrum(ax, measure.Spectrum(np.arange(0, 100, 20.0), np.array([0, 1, 4, 3, 0.0])))
    assert [text.get_text() for text in ax.texts] == ["45.0 Hz"]
    assert ax.get_ylim()[0] == 0 and ax.get_ylim()[1] > 4


def test_spectrum_marks_the_fundamental_unless_given_a_peak(ax):
    measured = measure.Spectrum(
        10.0 * np.arange(12), np.array([0, 0, 0, 0, 3, 0, 0, 0, 4, 0, 0, 0])
    )
    plots.spectrum(ax, measured)
    plots.spectrum(ax, measured, peak_hz=measured.peak_hz(method="largest_bin"))
    assert [text.get_text() for text in ax.texts] == ["40.0 Hz", "80.0 Hz"]


def test_architectures_keep_their_colour_and_marker(ax):
    for label in ("loop-off", "loop-on"):
        plots.learning_curves(ax, HISTORY, label=label)
    looks = [(line.get_color(), line.get_marker()) for line in ax.lines]
    assert looks == [(plots.RED, "s"), (plots.BLACK, "D")]
    assert ax.get_ylabel() == "Validation accuracy (%)"


def test_names_stay_text(ax):
    plots.learning_curves(ax, HISTORY, label="_first")
    plots.learning_curves(ax, HISTORY, label=r"$\unknown{$")
    ax.figure.draw_without_rendering()
    assert len(ax.get_legend().get_texts()) == 2


def test_wiring_draws_every_population_and_projection_of_any_spec(ax):
    onto_itself = SPEC.projection("w_ie").replace(name="w_ii", target="i")
    repeated = SPEC.projection("w_ei").replace(name="slow", delay_ms=2)
    plots.wiring(ax, SPEC.replace(projections=(*SPEC.projections, onto_itself, repeated)))
    ax.figure.draw_without_rendering()
    edges = [patch for patch in ax.patches if isinstance(patch, FancyArrowPatch)]
    assert [same_color(edge.get_edgecolor(), plots.RED) for edge in edges] == [0, 0, 1, 0, 1, 0]
    assert [edge.get_linestyle() == "--" for edge in edges] == [1, 0, 0, 1, 0, 0]
    assert len({text.get_position() for text in ax.texts}) == 4 + 6


def test_wiring_of_a_lone_population(ax):
    plots.wiring(ax, pinglab.Spec(populations=(pinglab.ConductanceLIF(name="pv", size=1),)))
    ax.figure.draw_without_rendering()
    assert [text.get_text() for text in ax.texts] == ["pv\n1"]


@pytest.mark.parametrize(
    ("suffix", "start"), [("png", b"\x89PNG"), ("pdf", b"%PDF"), ("svg", b"<?")]
)
def test_save_is_reproducible_and_preserves_settings(tmp_path, suffix, start):
    before = matplotlib.rcParams.copy()
    for name in "ab":
        with plots.style():
            figure = Figure(figsize=(2, 2))
            plots.raster(figure.subplots(), E)
        plots.save(figure, tmp_path / f"{name}.{suffix}")
    first, second = (path.read_bytes() for path in tmp_path.iterdir())
    assert first == second and first.startswith(start)
    assert dict.__eq__(matplotlib.rcParams, before)


def test_a_failed_save_keeps_the_old_file(ax, tmp_path):
    path = tmp_path / "figure.png"
    path.write_bytes(b"old")
    ax.set_title(r"$\unknown$")
    with pytest.raises(ValueError, match="unknown"):
        plots.save(ax.figure, path)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ax: plots.raster(ax, {}), r"record=\('spikes',\)"),
        (lambda ax: plots.raster(ax, E, 2), "presentation = 2.*0 to 1"),
        (lambda ax: plots.raster(ax, E.dense()), "spikes_by_population = .*a Spikes"),
        (lambda ax: plots.traces(ax, np.ones(3), 0.1), r"not \[time, batch, cell\]"),
        (lambda ax: plots.traces(ax, E.dense(), 0), "dt_ms = 0"),
        (lambda ax: plots.spectrum(ax, E), r"measure\.spectrum"),
        (lambda ax: plots.learning_curves(ax, HISTORY, "accuracy"), "mean 'val_accuracy'"),
        (lambda ax: plots.wiring(ax, "loop-on"), "must be a Spec"),
        (lambda ax: plots.save(ax.figure, "figure.doc"), "png, pdf, svg"),
    ],
)
def test_invalid_input_names_its_field(ax, call, message):
    with pytest.raises(InputError, match=message):
        call(ax)


def test_analysis_loads_no_simulator_and_no_pyplot():
    script = (
        "import sys; from pinglab.plots import *; from pinglab.measure import *;"
        "from pinglab.meanfield import *;"
        "print({'torch', 'brian2', 'pinglab.backends', 'matplotlib.pyplot'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
