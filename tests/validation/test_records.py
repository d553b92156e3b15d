import json
import subprocess
import sys
from pathlib import Path

import pytest

from pinglab.validation import Case, Check, Report
from pinglab.validation.records import GateRecord, StageRecord

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests/fixtures/release-1"
PRETRAINED = ROOT / "pinglab/runs/pretrained"


@pytest.mark.parametrize(
    ("path", "schema"),
    [
        (RELEASED / "finished/validation.json", GateRecord),
        (RELEASED / "reference.json", StageRecord),
        (PRETRAINED / "trained-loop-off/validation.json", GateRecord),
        (PRETRAINED / "trained-loop-on/validation.json", GateRecord),
    ],
)
def test_released_record_round_trips_with_its_key_order(path, schema):
    record = schema.model_validate_json(path.read_text(), strict=True)
    assert record.all_passed
    assert json.dumps(record.to_dict()) == json.dumps(json.loads(path.read_text()))


def test_record_with_a_failed_check_or_no_stage_is_not_a_pass():
    content = json.loads((RELEASED / "finished/validation.json").read_text())
    content["links"]["engine"]["checks"][0]["passed"] = False
    assert not GateRecord.model_validate(content).all_passed
    assert not GateRecord(passed=True).all_passed


def test_non_finite_measurement_is_stored_as_null():
    check = Check("check", {"a": float("nan"), "b": float("inf"), "c": 2})
    assert json.dumps(check.to_dict()["measured"]) == '{"a": null, "b": null, "c": 2}'
    assert Report(()).to_dict() == {"format_version": 1, "passed": False, "cases": []}


def test_reading_records_does_not_import_torch():
    script = "import sys, pinglab; pinglab.validation.records; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_report_has_a_short_repr_and_an_escaped_table():
    report = Report(
        (Case("<net>", (Check("check", {"gradient": 0.5}, "differs"),), {}, {}, {}, ()),)
    )
    assert repr(report) == "<Report: 1 of 1 checks failed>"
    assert all(
        f"<td>{text}</td>" in report._repr_html_() for text in ("&lt;net&gt;", "differs", 0.5)
    )
