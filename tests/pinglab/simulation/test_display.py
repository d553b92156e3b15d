"""Reprs, and the tables that notebooks display."""

import re
from dataclasses import replace

import numpy as np
import pytest
from general_graph import RECORD_ALL, build_varied_spec, make_input

import pinglab

SPEC = build_varied_spec(21, 5)


def parse_rows(html):
    """The cells of each table row, by the row's first cell."""
    rows = [re.findall(r"<td>(.*?)</td>", row) for row in html.split("<tr")]
    return {cells[0]: cells[1:] for cells in rows if cells}


@pytest.fixture(scope="module")
def result():
    return pinglab.compile(SPEC, engine="eager")(make_input(SPEC, 2, duration_ms=8), RECORD_ALL)


@pytest.fixture(scope="module")
def recording(result, tmp_path_factory):
    path = tmp_path_factory.mktemp("display") / "recording.npz"
    pinglab.save_recording(path, result)
    return pinglab.load_recording(path)


def test_reprs_are_one_short_line(result, recording):
    for value in SPEC, result, recording, result.state, result.spikes["e"]:
        assert re.fullmatch(r"<.{20,120}>", repr(value))
        assert str(value) == repr(value)


def test_a_large_spec_has_a_short_repr_and_table():
    cells = pinglab.ConductanceLIF(name="e", size=1000, initial_mv=np.linspace(-70, -60, 1000))
    projection = pinglab.Projection.from_matrix(
        np.ones((1000, 1000)), name="w", source="e", target="e", receptor="ampa"
    )
    inputs = [pinglab.Input(name=f"input_{index}", size=1) for index in range(500)]
    spec = SPEC.replace(populations=[cells, *inputs], projections=[projection])
    assert len(repr(spec)) < 140 and "e[1000]" in repr(spec)
    html = spec._repr_html_()
    assert len(html) < 10_000 and "1000000" in parse_rows(html)["w"]


def test_the_spec_table_has_a_row_per_component():
    rows = parse_rows(pinglab.ping_classifier()._repr_html_())
    assert list(rows) == ["in", "e", "i", "out", "ampa", "gaba", "w_in", "w_ei", "w_ie", "w_out"]
    assert [float(cell) for cell in rows["gaba"]] == [6, -80]
    assert rows["w_out"][:3] == ["e", "out", ""]
    assert rows["w_out"][-2:] == ["Normal(mean=1.12061, sd=0.834961)", "10240"]


def test_activity_tables_show_rates_and_recorded_shapes(result, recording):
    expected_hz = result.numpy().rate_hz("e").mean()
    assert expected_hz > 0
    for activity in result, recording:
        rate_hz, spikes, voltage, receptors = parse_rows(activity._repr_html_())["e"]
        assert float(rate_hz) == pytest.approx(expected_hz, rel=1e-5)
        assert spikes == voltage == "[40, 2, 21]"
        assert receptors.split(", ") == list(result.conductance["e"])


def test_text_from_a_recording_is_escaped(recording):
    html = replace(recording, engine="<i>", voltage={"<u>": np.zeros((1, 1, 1))})._repr_html_()
    assert "<i>" not in html and "&lt;i&gt;" in html and "&lt;u&gt;" in parse_rows(html)
