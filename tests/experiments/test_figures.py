"""What the figures draw from several seeds and from silent networks."""

import math

import pytest
from matplotlib.figure import Figure
from tiny_study import make_untrained_network, write_network

from pinglab import plots
from pinglab.experiments import measuring
from pinglab.experiments.figures import FIGURES, panels
from pinglab.experiments.networks import LOOP_OFF, LOOP_ON, TR01, TR02, TR03, TR04, TR05, TR06
from pinglab.experiments.outputs import build_footnote
from pinglab.experiments.study import Study

HISTORY = [{"epoch": 1, "val_accuracy": 10.0, "rate_e_hz": 1.0, "rate_i_hz": 1.0}]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("seeds")
    for condition in (LOOP_ON, LOOP_OFF, *TR06):
        measurements = measuring.measure_network(make_untrained_network(condition)) | {
            "history": HISTORY
        }
        for seed in (42, 43, 44):
            write_network(directory, condition, measurements, seed)
    return Study(directory)


@pytest.mark.parametrize(
    ("name", "spreads"),
    [
        ("fig3", {"sem"}),
        ("fig4", {"sd"}),
        ("fig5", {"sem"}),
        ("fig6", {"sem"}),
        ("fig7", {"sd"}),
        ("fig8", set()),
        ("fig9", {"sem"}),
        ("fig10", {"sem"}),
    ],
)
def test_figure_has_the_studys_error_bars_and_seed_count(study, name, spreads, monkeypatch):
    drawn, get_error_bars = set(), panels.get_error_bars

    def record_spread(table, column, spread="sem"):
        if (errors := get_error_bars(table, column, spread)) is not None:
            drawn.add(spread)
        return errors

    monkeypatch.setattr(panels, "get_error_bars", record_spread)
    tables = FIGURES[name].build_tables(study)
    FIGURES[name].draw(Figure(), tables, study)
    assert drawn == spreads
    assert "Seeds per condition: 3." in build_footnote(name, tables, study)


@pytest.fixture(scope="module")
def silent_study(study, tmp_path_factory):
    """One silent network in conditions of every group, and three seeds of two active ones."""
    directory = tmp_path_factory.mktemp("silent")
    for condition in (LOOP_ON, LOOP_OFF):
        for record in study.list_records(condition.name):
            write_network(
                directory, condition, record.tables | record.rasters, record.metadata["seed"]
            )
    for condition in (TR01[0], TR02[-1], *TR03[-2:], *TR04[-2:], TR05[-1], *TR06):
        network = make_untrained_network(condition)
        network.weights["final"]["w_in"] *= 0
        write_network(
            directory, condition, measuring.measure_network(network) | {"history": HISTORY}
        )
    return Study(directory)


def test_undefined_measurements_of_a_silent_network_are_nan(silent_study):
    (cycles,) = silent_study.table("cycles", TR03[-1:]).to_dict("records")
    assert math.isnan(cycles["peak_hz"]) and math.isnan(cycles["none"])
    assert silent_study.table("rhythm", TR05[-1:])["rhythmicity"].tolist() == [0]
    assert silent_study.table("test", TR04[-2:])["rate_e_hz"].tolist() == [0, 0]
    assert silent_study.table("example", TR06)["predicted"].tolist() == [0] * 5


@pytest.mark.parametrize("name", ["fig3", "fig5", "fig6", "fig10", "hidden-reset", "operations"])
def test_legends_of_silent_networks_overlap_no_panel(silent_study, name):
    with plots.style():
        figure = Figure(figsize=FIGURES[name].size_in)
        FIGURES[name].draw(figure, FIGURES[name].build_tables(silent_study), silent_study)
        figure.draw_without_rendering()
    boxes = [box for ax in figure.axes for box in (ax.bbox, ax.xaxis.label.get_window_extent())]
    for legend in filter(None, (ax.get_legend() for ax in figure.axes)):
        assert not legend.get_window_extent().count_overlaps(boxes)
