"""The published results follow from the published measurement files."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from pinglab.experiments.inputs import CurrentInputs, remove_stale_records
from pinglab.experiments.outputs import build_all_tables, write_outputs
from pinglab.experiments.plan import make_plan
from pinglab.experiments.scorecard import build_scorecard
from pinglab.experiments.study import Study

ROOT = Path(__file__).parents[2]
PUBLISHED = json.loads((ROOT / "results" / "scorecard.json").read_text(encoding="utf-8"))


def test_measurement_files_reproduce_the_scorecard():
    study = Study(ROOT / "results")
    rows = build_scorecard(build_all_tables(study), at_paper_scale=True)
    assert rows == [pytest.approx(row) for row in PUBLISHED]


def test_measurement_files_reproduce_the_csv_files(tmp_path):
    """These figures have undefined values, absent ceilings and absent gradients."""
    shutil.copytree(ROOT / "results" / "measurements", tmp_path / "measurements")
    write_outputs(tmp_path, ["decoder", "operations", "hidden-reset"], "")
    paths = list((tmp_path / "figures").glob("*.csv"))
    assert len(paths) == 11
    for path in paths:
        expected = (ROOT / "results" / "figures" / path.name).read_text("utf-8")
        assert path.read_text("utf-8") == expected, path.name


def test_no_measurement_file_is_stale():
    study = Study(ROOT / "results")
    assert remove_stale_records(study, CurrentInputs()) == {}
    plan = make_plan(["all"], study.out, "paper", gradient="rank-one")
    assert plan.finished and not plan.untrained and not plan.stale
    assert not study.records.keys() & {job.name for job in plan.jobs}


def test_readme_counts_match_the_scorecard():
    counts = Counter(row["status"] for row in PUBLISHED)
    readme = " ".join((ROOT / "README.md").read_text(encoding="utf-8").split())
    claim = f"{len(PUBLISHED)} published values, pinglab hits {counts['hit']} and misses"
    assert f"{claim} {counts['miss']}." in readme
