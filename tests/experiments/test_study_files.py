"""The networks as data, the plan, measurement files, statistics and scoring."""

import math
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from tiny_study import TINY, write_network

import pinglab.experiments
from pinglab import InputError, poisson, silence
from pinglab.experiments.figures import FIGURES, fig6
from pinglab.experiments.networks import (
    CONDITIONS,
    GROUPS,
    LOOP_OFF,
    LOOP_ON,
    PAPER,
    QUICK,
    TR01,
    TR03,
    Network,
)
from pinglab.experiments.plan import make_plan
from pinglab.experiments.records import get_record_path, read_record
from pinglab.experiments.scorecard import (
    build_scorecard,
    is_within_tolerance,
    read_published_values,
)
from pinglab.experiments.study import Study, summarize


def list_job_names(directory, figures=("all",), scale=TINY, **request):
    return [job.name for job in make_plan(figures, directory, scale, **request).jobs]


def test_90_networks_need_81_jobs(tmp_path):
    sizes = [len(group) * len(PAPER.seeds) for group in GROUPS.values()]
    assert sizes == [6, 36, 18, 15, 12, 3]
    distinct = {
        (
            condition.build_spec(PAPER),
            Network(condition, 42).build_recipe(PAPER),
            condition.all_mnist,
        )
        for condition in CONDITIONS.values()
    }
    assert len(distinct) == len(CONDITIONS) == 27
    assert sum("decoder" not in name for name in list_job_names(tmp_path, scale=PAPER)) == 81
    assert (LOOP_ON.build_spec(PAPER), Network(LOOP_ON, 42).build_recipe(PAPER)) == (
        pinglab.ping_classifier(),
        pinglab.Recipe(),
    )


@pytest.mark.parametrize(
    ("name", "network", "recipe"),
    [
        ("loop-off-all-mnist", {"loop_strength": 0}, {}),
        ("loop-off-ceiling-2.5", {"loop_strength": 0}, {"rate_ceiling_hz": 2.5}),
        ("loop-on-tau-27", {"tau_gaba_ms": 27}, {}),
        ("loop-on-dt-0.3", {"dt_ms": 0.3}, {}),
        ("trained-loop-0", {"loop_strength": 0, "train_loop": True}, {}),
        (
            "loop-on-variable-rate",
            {"readout": "count"},
            {"input_rates_hz": (0.5, 0.75, 1, 1.5, 2, 3, 5, 7.5, 10, 15, 25)},
        ),
    ],
)
def test_condition_changes_only_the_named_parameters(name, network, recipe):
    assert CONDITIONS[name].build_spec(PAPER) == pinglab.ping_classifier(**network)
    assert Network(CONDITIONS[name], 43).build_recipe(PAPER) == pinglab.Recipe(seed=43, **recipe)


def test_request_trains_only_required_networks(tmp_path):
    assert list_job_names(tmp_path, ["fig1", "fig2"]) == []
    assert list_job_names(tmp_path, ["fig4"], seeds=[7, 8, 7]) == [
        "loop-off-seed7",
        "loop-off-seed8",
    ]
    assert list_job_names(tmp_path, ["fig5", "fig4"], gradient="rank-one") == [
        "loop-on-seed42-rank-one",
        "loop-off-seed42",
        *(f"trained-loop-{strength}-seed42" for strength in (1, 0.1, 0)),
    ]
    plan = make_plan(["fig1"], tmp_path, backend="brian2")
    assert plan.untrained == ["fig1", "fig1-brian2"]


def test_exact_network_satisfies_a_rank_one_request_but_not_the_reverse(tmp_path):
    write_network(tmp_path, LOOP_ON, {"test": [{"accuracy": 1.0}]}, gradient="rank-one")
    assert list_job_names(tmp_path, ["fig8"]) == ["loop-on-seed42"]
    write_network(tmp_path, LOOP_ON, {"test": [{"accuracy": 2.0}]})
    write_network(tmp_path, LOOP_ON, {"test": [{"accuracy": 4.0}]}, seed=43, gradient="rank-one")
    table = Study(tmp_path).table("test", [LOOP_ON])
    (row,) = summarize("test", table, ["condition"], ["accuracy"])["test"].to_dict("records")
    assert (row["accuracy"], row["seeds"], row["gradient"]) == (3, 2, "exact; rank-one")

    get_record_path(tmp_path, "loop-on-seed42-rank-one").unlink()
    assert list_job_names(tmp_path, ["fig8"], gradient="rank-one") == []
    assert list_job_names(tmp_path, ["fig8"], gradient="rank-one", conditions=["loop-on"])


@pytest.mark.parametrize("other", [QUICK, TINY.replace(test_images=11)])
def test_files_of_two_scales_are_rejected(tmp_path, other):
    write_network(tmp_path, LOOP_ON, {})
    write_network(tmp_path, LOOP_OFF, {}, scale=other)
    with pytest.raises(InputError, match="one --out directory per scale"):
        Study(tmp_path)


@pytest.mark.parametrize(
    ("condition", "scale", "expected"),
    [(LOOP_ON, PAPER, (6300, 700)), (TR01[0], QUICK, (1200, 300))],
)
def test_scale_sets_the_image_counts(condition, scale, expected):
    splits = condition.load_images(scale, "not read")
    assert (len(splits.training), len(splits.validation)) == expected


def test_record_round_trips_and_corruption_is_rejected(tmp_path):
    raster = {"e": poisson(np.ones((1, 300)), 2), "i": silence(200, n_channels=4)}
    write_network(tmp_path, LOOP_ON, {"spikes": raster, "test": [{"a": 0.1, "b": math.nan}]})
    path = get_record_path(tmp_path, "loop-on-seed42")
    record = read_record(path)
    assert record.rasters == {"spikes": raster}
    assert record.tables["test"][0]["a"] == 0.1 and math.isnan(record.tables["test"][0]["b"])

    path = path.rename(path.with_stem("loop-on-seed43"))
    with pytest.raises(InputError, match="contains the measurements of 'loop-on-seed42'"):
        read_record(path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match=r"corrupt.*measured again"):
        read_record(path)


def test_statistics_are_over_networks_and_conditions_weigh_equally(tmp_path):
    def write_cycles(condition, seed, peak_hz, none):
        row = dict.fromkeys(["accuracy", "rate_i_hz", *fig6.COUNT_BINS], 0.0)
        row |= {"peak_hz": peak_hz, "rate_e_hz": 0.3 * peak_hz - 1, "none": none}
        write_network(tmp_path, condition, {"cycles": [row]}, seed)

    for seed, peak_hz in ((42, 60.0), (43, 61.0), (44, 68.0)):
        write_cycles(TR03[0], seed, peak_hz, 90.0)
    write_cycles(TR03[1], 42, 50.0, 60.0)
    write_cycles(TR03[2], 42, 40.0, 60.0)
    study = Study(tmp_path)
    tables = fig6.build_tables(study)
    three_seeds, one_seed, _ = tables["decay"].to_dict("records")
    assert three_seeds["peak_hz"] == 63 and three_seeds["peak_hz_sd"] == pytest.approx(19**0.5)
    assert three_seeds["peak_hz_sem"] == pytest.approx((19 / 3) ** 0.5)
    assert math.isnan(one_seed["peak_hz_sd"])
    assert FIGURES["fig2"].build_tables(study)["classifiers"]["peak_hz"][0] == 61
    (fit,), (cycles,) = (tables[name].to_dict("records") for name in ("fit", "cycles"))
    assert [fit["slope"], fit["intercept_hz"], fit["r_squared"]] == pytest.approx([0.3, -1, 1])
    assert (cycles["none"], cycles["seeds"], cycles["n_conditions"]) == (70, 1, 3)


def test_undefined_value_of_one_network_makes_its_summary_undefined(tmp_path):
    for seed, peak_hz in ((42, 60.0), (43, math.nan), (44, 61.0)):
        write_network(tmp_path, LOOP_ON, {"cycles": [{"peak_hz": peak_hz}]}, seed)
    table = Study(str(tmp_path)).table("cycles", [LOOP_ON])
    for statistic in ("mean", "median"):
        summary = summarize("peak", table, ["condition"], ["peak_hz"], statistic)["peak"]
        assert summary[["peak_hz", "peak_hz_sd", "peak_hz_sem"]].isna().all(axis=None)
        assert summary["seeds"].tolist() == [3]


@pytest.mark.parametrize(
    ("quantity", "hits", "misses"),
    [
        ("Loop-on accuracy, no ceiling (%)", [87.3, 92.3], [87.29, 92.31, math.nan]),
        ("Loop-on E rate, no ceiling (Hz)", [14.95, 18.25], [14.9, 18.3]),
        ("Loop-off E rate, 1-Hz ceiling (Hz)", [1.6, 2.6], [1.59, 2.61]),
        ("Onset current (nA)", [0.5936, 0.5944], [0.5934, 0.5946]),
        ("R² of that line", [0.977, 1], [0.976, math.nan]),
        ("Change of mean E→I, from 1 (nS)", [-0.1], [0, 0.1, math.nan]),
        ("E→I weights positive, from 0 (%)", [0], [1e-4]),
    ],
)
def test_tolerance_limits(quantity, hits, misses):
    (value,) = (entry for entry in read_published_values() if entry["quantity"] == quantity)
    actual = [is_within_tolerance(x, value["published"], value["rule"]) for x in hits + misses]
    assert actual == [True] * len(hits) + [False] * len(misses)


@pytest.mark.parametrize(
    ("accuracy", "at_paper_scale", "status"),
    [
        (43.0, True, "hit"),
        (90.0, True, "miss"),
        (math.nan, True, "miss"),
        (43.0, False, "unscored"),
    ],
)
def test_only_the_papers_scale_is_scored(accuracy, at_paper_scale, status):
    row = {"loop_strength": 1.0, "accuracy": accuracy, "rate_e_hz": 0, "rate_i_hz": 0}
    tables = defaultdict(lambda: defaultdict(pd.DataFrame))
    tables["fig4"]["strength"] = pd.DataFrame(
        [row | {"seeds": 2, "gradient": "exact", "scale": "any"}]
    )
    rows = {row["quantity"]: row for row in build_scorecard(tables, at_paper_scale)}
    actual = rows["Accuracy with the loop added (%)"]
    assert (actual["status"], actual["seeds"], actual["gradient"]) == (status, 2, "exact")
    assert actual["measured"] == (None if math.isnan(accuracy) else accuracy)
    assert rows["Accuracy without the loop (%)"]["status"] == "not run"


def test_only_the_scorecard_reads_the_published_values():
    sources = Path(pinglab.experiments.__file__).parent.rglob("*.py")
    words = "published.toml", "read_published_values"
    readers = [path.name for path in sources if any(w in path.read_text("utf-8") for w in words)]
    assert readers == ["scorecard.py"]
