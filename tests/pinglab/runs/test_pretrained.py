from dataclasses import replace
from pathlib import Path

import pytest
from cli_commands import run_command

import pinglab
from pinglab.data import mnist_splits


@pytest.mark.parametrize(
    ("name", "loop_strength", "published_hz"),
    [("trained-loop-on", 1, 16.6), ("trained-loop-off", 0, 88.2)],
)
def test_pretrained_network_matches_study(name, loop_strength, published_hz):
    run = pinglab.load_run(name)
    assert run.finished
    assert (run.spec, run.recipe) == (
        pinglab.ping_classifier(loop_strength=loop_strength),
        pinglab.Recipe(),
    )
    assert run.provenance.data_digest == mnist_splits().digest()
    assert run.response()["e"].n_spikes
    scores = pinglab.evaluate(run, checkpoint="final")
    assert scores.accuracy > 87
    assert scores.rates_hz["e"] == pytest.approx(published_hz, rel=0.1)


@pytest.mark.parametrize("command", ["evaluate --images 20", "simulate --image 3"])
def test_commands_accept_pretrained_name(command):
    assert "Rate (Hz)" in run_command(f"{command} trained-loop-on").stdout


def test_directory_takes_precedence_over_pretrained_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trained-loop-on").mkdir()
    with pytest.raises(pinglab.InputError, match=r"has no run\.toml"):
        pinglab.load_run("trained-loop-on")


def test_repr_is_one_line_and_html_escapes_the_path():
    run = replace(pinglab.load_run("trained-loop-on"), path=Path("<i>run"))
    assert repr(run) == "<Run in <i>run: 50 of 50 epochs, validation 89.5%>"
    html = run._repr_html_()
    assert "&lt;i&gt;run" in html and "<i>" not in html
    assert "<th>val_accuracy</th>" in html and "<td>50</td>" in html
    assert "0 of 50 epochs<" in replace(run, rows=())._repr_html_()
