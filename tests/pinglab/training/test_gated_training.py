"""Training passes the gate first."""

import pytest
from small_training import (
    RECIPE,
    assert_same_training,
    make_small_spec,
    make_small_task,
    train_without_gate,
)

from pinglab import PinglabError
from pinglab.backends.torch.eager import engine
from pinglab.training.trainer import train
from pinglab.validation import save_reference


def test_silent_gated_run_stores_its_record_and_equals_ungated_run(tmp_path, capsys, caplog):
    caplog.set_level("INFO", "pinglab")
    run = train(make_small_spec(), tmp_path / "gated", RECIPE, make_small_task(), progress=False)
    assert make_small_spec().digest() in str(run.validation)
    assert capsys.readouterr() == ("", "")
    assert not caplog.records
    assert_same_training(run, train_without_gate(tmp_path / "ungated"))


def test_faulty_engine_is_refused_before_training(tmp_path, monkeypatch):
    monkeypatch.setenv("PINGLAB_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(engine, "step_conductance", lambda g, decay, new: (g + new) * decay)
    with pytest.raises(PinglabError, match=r"(?i)brian2"):
        train(make_small_spec(), tmp_path / "run", RECIPE, make_small_task(), engine="eager")
    assert not (tmp_path / "run").exists()


def test_reference_record_must_match_spec(tmp_path):
    record = tmp_path / "record.json"
    save_reference(make_small_spec(), record)
    with pytest.raises(PinglabError, match="made for another spec"):
        train(
            make_small_spec(tau_gaba_ms=9),
            tmp_path / "run",
            RECIPE,
            make_small_task(),
            reference=record,
        )
    run = train(make_small_spec(), tmp_path / "run", RECIPE, make_small_task(), reference=record)
    assert run.validation["links"]["reference"]["origin"] == "reference"
