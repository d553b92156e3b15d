"""End-to-end tests of `pinglab reproduce`: Figs 1-2 at full size, and the rest at a tiny scale."""

import csv
import json
import shutil
import socket
from pathlib import Path

import pytest
from idx_files import write_idx_directory
from small_training import read_directory_files
from tiny_study import TINY, make_untrained_network, write_network
from typer.testing import CliRunner

from pinglab import load_run
from pinglab.cli import app
from pinglab.experiments import measuring, networks, trained
from pinglab.experiments.figures import FIGURES, NAMES, decoder, fig1, fig4, fig7
from pinglab.experiments.networks import CONDITIONS, LOOP_OFF, SCALES, Condition
from pinglab.experiments.outputs import build_footnote, write_outputs
from pinglab.experiments.plan import make_plan
from pinglab.experiments.records import read_record
from pinglab.experiments.study import Study
from pinglab.training.step import TrainingStep

# These have three distinct specs, so the gate runs three times.
TRAINED = "loop-on,loop-off,loop-on-variable-rate,loop-off-ceiling-1,loop-on-all-mnist"


def run_command(command, study_directory, exit_code=0):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(SCALES, "tiny", TINY)
        arguments = ["reproduce", *command.split(), "--out", str(study_directory)]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def read_json(study_directory, name):
    return json.loads((study_directory / f"{name}.json").read_text("utf-8"))


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    run_command("decoder --scale tiny --device cpu", directory)
    result = run_command(f"all --conditions {TRAINED} --jobs 1 --device cpu --json", directory)
    assert result.stderr.index("To train") < result.stderr.index("Simulating")
    assert json.loads(result.stdout)["failures"] == {}
    return directory


@pytest.fixture
def measurements_only(study_directory, tmp_path):
    shutil.copytree(study_directory / "measurements", tmp_path / "measurements")
    return tmp_path


def test_every_figure_csv_file_and_the_report_are_written(study_directory):
    study = read_json(study_directory, "study")
    assert [figure["name"] for figure in study["figures"]] == list(NAMES)
    for figure in study["figures"]:
        assert (study_directory / figure["png"]).read_bytes().startswith(b"\x89PNG")
        assert ("TINY SCALE" in figure["caption"]) == (figure["name"] != "fig1")
        assert figure["csv"]
        for path in figure["csv"]:
            assert list(csv.DictReader((study_directory / path).read_text("utf-8").splitlines()))
    assert len(study["networks"]) == len(TRAINED.split(","))
    assert all(network["validation"]["passed"] for network in study["networks"])
    assert (study_directory / "report.html").is_file()


def test_untrained_values_hit_and_reduced_ones_are_never_scored(study_directory):
    for row in read_json(study_directory, "scorecard"):
        if row["figure"] in ("fig1", "fig2") and "Classifiers" not in row["quantity"]:
            assert row["status"] == "hit", row
        else:
            assert row["status"] == ("unscored" if row["seeds"] else "not run"), row


def test_published_files_contain_no_path_or_host_name(study_directory):
    headers = [
        json.dumps(read_record(path).metadata)
        for path in (study_directory / "measurements").iterdir()
    ]
    for text in (*headers, (study_directory / "study.json").read_text("utf-8")):
        assert str(study_directory.parent) not in text and f'"{socket.gethostname()}"' not in text


def test_rerun_trains_nothing_and_redraw_needs_no_checkpoint(study_directory, measurements_only):
    plan = run_command(f"all --conditions {TRAINED} --dry-run --json", measurements_only)
    assert json.loads(plan.stdout)["to_do"] == []
    run_command("fig7 --redraw", measurements_only)
    assert read_json(measurements_only, "scorecard") == read_json(study_directory, "scorecard")
    for name, content in read_directory_files(measurements_only / "figures").items():
        assert content == (study_directory / "figures" / name).read_bytes()


def test_every_published_value_is_found_once_every_condition_exists(measurements_only):
    for name in CONDITIONS.keys() - TRAINED.split(","):
        history = [{"epoch": 2, "val_accuracy": 10.0, "rate_e_hz": 1.0, "rate_i_hz": 1.0}]
        measurements = measuring.measure_network(make_untrained_network(CONDITIONS[name])) | {
            "history": history
        }
        write_network(measurements_only, CONDITIONS[name], measurements)
    rows = write_outputs(measurements_only, ["fig5", "fig6"], "").scorecard
    missing = [row["quantity"] for row in rows if row["status"] == "not run"]
    assert len(missing) == 12
    assert all(any(f"epoch {n} " in quantity for n in (3, 5, 10, 50)) for quantity in missing)


def test_figures_without_data_are_marked_not_run(tmp_path):
    outputs = write_outputs(tmp_path, NAMES, "")
    assert list(outputs.figures) == list(NAMES)
    assert {row["status"] for row in outputs.scorecard} == {"not run"}


def test_interrupted_network_resumes_and_reports_its_gradient(
    study_directory, tmp_path, monkeypatch
):
    request = {"conditions": ["loop-on"], "gradient": "rank-one"}
    (job,) = make_plan(["fig9"], tmp_path, TINY, **request).jobs
    steps, step = [], TrainingStep.step

    def interrupt_in_epoch_2(training_step, batch):
        steps.append(batch)
        if len(steps) == 3:
            raise KeyboardInterrupt
        return step(training_step, batch)

    monkeypatch.setattr(TrainingStep, "step", interrupt_in_epoch_2)
    with pytest.raises(KeyboardInterrupt):
        measuring.run_network_job(**job.arguments, device="cpu")
    assert "resuming after epoch 1" in make_plan(["fig9"], tmp_path, TINY, **request).describe()
    assert "another scale" in run_command("fig9 --gradient rank-one", tmp_path, exit_code=1).stderr
    measuring.run_network_job(**job.arguments, device="cpu")
    assert len(steps) == 5

    shutil.copy(study_directory / "measurements" / "loop-on-seed42.npz", tmp_path / "measurements")
    assert list(write_outputs(tmp_path, [], "").figures) == ["gradients"]
    (tmp_path / "measurements" / "loop-on-seed42.npz").unlink()
    study = Study(tmp_path)
    note = build_footnote("fig7", FIGURES["fig7"].build_tables(study), study)
    assert "Conditions not run: 1 of 2.  Gradient: rank-one" in note


def test_failed_job_is_reported_after_drawing(measurements_only):
    blocked = measurements_only / "runs" / "loop-on-dt-0.6-seed42"
    blocked.mkdir(parents=True)
    (blocked / "notes.txt").touch()
    result = run_command(
        "fig9 --conditions loop-on-dt-0.6 --device cpu", measurements_only, exit_code=1
    )
    assert "loop-on-dt-0.6-seed42: out =" in result.stderr
    assert (measurements_only / "figures" / "fig9.png").is_file()


def test_different_scale_is_rejected(measurements_only):
    result = run_command("fig4 --scale paper", measurements_only, exit_code=1)
    assert "scale 'tiny'" in result.stderr and "--out" in result.stderr


def test_non_mnist_images_are_rejected(tmp_path):
    write_idx_directory(tmp_path / "idx")
    result = run_command(
        f"decoder --scale paper --data {tmp_path / 'idx'}", tmp_path / "output", exit_code=1
    )
    assert "not MNIST's" in result.stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fig11", "did you mean 'fig1'"),
        ("--scale huge", "Choose from: quick, paper"),
        ("--seeds 4,x", "comma-separated integers"),
        ("--seeds -1", "seed = -1"),
        ("--conditions TR07", "condition = 'TR07' is unknown"),
        ("--conditions= --dry-run", "conditions is empty"),
        ("fig4 --conditions TR06", "not among those that fig4 trains"),
        ("--gradient rank-two", "did you mean 'rank-one'"),
        ("fig2 --backend brian2", "only Fig 1"),
        ("--data .", "--scale paper"),
        ("--device tpu", "not on this machine"),
        ("--redraw", "no measurement files"),
        ("--redraw --jobs 2", "--jobs does nothing with --redraw"),
        ("--slurm --device cpu", "--device does nothing with --slurm"),
        ("--slurm-option gpus=1", "without --slurm"),
        ("--slurm --slurm-option gpus", "NAME=VALUE"),
        ("--slurm --slurm-option cpus=none", "cpus = 'none'"),
    ],
)
def test_invalid_request_is_rejected_before_writing(tmp_path, command, message):
    assert message in run_command(command, tmp_path / "output", exit_code=1).stderr
    assert not (tmp_path / "output").exists()


@pytest.mark.parametrize(
    "name", ["figures/fig7.png", "figures/fig7-deletion.csv", "report.html", "study.json"]
)
@pytest.mark.parametrize("command", ["fig1", "fig7 --redraw"])
def test_user_files_are_not_overwritten(tmp_path, name, command):
    (tmp_path / "figures").mkdir()
    (tmp_path / name).write_text("mine")
    write_network(tmp_path, Condition(tau_gaba_ms=1), {})
    expected = read_directory_files(tmp_path)
    result = run_command(command, tmp_path, exit_code=1)
    assert name in result.stderr and "--out" in result.stderr
    assert read_directory_files(tmp_path) == expected


def test_added_file_is_rejected_and_edited_output_is_archived(tmp_path):
    write_outputs(tmp_path, ["fig9"], "")
    (added := tmp_path / "figures" / "fig9-range.csv").write_text("mine")
    assert "fig9-range.csv" in run_command("fig1", tmp_path, exit_code=1).stderr
    added.unlink()
    (tmp_path / "report.html").write_text("edited")
    write_outputs(tmp_path, [], "")
    assert read_directory_files(tmp_path / "superseded") == {"0001/report.html": b"edited"}
    assert "Fig 9" in (tmp_path / "report.html").read_text("utf-8")


RESULTS = Path(__file__).parents[2] / "results"


@pytest.mark.parametrize(
    ("module", "constant", "value", "name", "change"),
    [
        (fig7, "DOSES", [0.0, 1.0], "loop-off-seed42", "fig7 protocol"),
        (fig1, "DURATION_MS", 300.0, "fig1", "protocol"),
        (trained, "INPUT_RATE_HZ", 30.0, "loop-off-seed42", "test protocol"),
        (fig1, "SEED", 1, "fig2-grid", "protocol"),
        (decoder, "N_HIDDEN", 8, "decoder-seed42", "protocol"),
        (networks, "VARIABLE_RATES_HZ", (1.0,), "loop-on-variable-rate-seed42-rank-one", "recipe"),
    ],
)
def test_released_file_is_stale_after_a_constant_changes(
    tmp_path, monkeypatch, module, constant, value, name, change
):
    (tmp_path / "measurements").mkdir()
    shutil.copy(RESULTS / "measurements" / f"{name}.npz", tmp_path / "measurements")
    assert make_plan(["all"], tmp_path, "paper", gradient="rank-one").finished == [name]
    monkeypatch.setattr(module, constant, value)
    plan = make_plan(["all"], tmp_path, "paper", gradient="rank-one")
    assert (plan.finished, plan.stale) == ([], {name: [change]})


@pytest.fixture
def loop_off_study(study_directory, tmp_path):
    """A study of one network, with its run."""
    (tmp_path / "measurements").mkdir()
    shutil.copy(study_directory / "measurements" / "loop-off-seed42.npz", tmp_path / "measurements")
    shutil.copytree(
        study_directory / "runs" / "loop-off-seed42", tmp_path / "runs" / "loop-off-seed42"
    )
    return tmp_path


def test_changed_protocol_is_remeasured_without_training(loop_off_study, monkeypatch):
    path = loop_off_study / "measurements" / "loop-off-seed42.npz"
    old_content, old_run = path.read_bytes(), read_directory_files(loop_off_study / "runs")
    monkeypatch.setattr(fig4, "STRENGTHS", [0.0, 1.0])
    result = run_command("fig4 --redraw --json", loop_off_study)
    assert "loop-off-seed42 is stale (changed: fig4 protocol)" in result.stderr
    assert list(json.loads(result.stdout)["counts"]) == ["not run"]

    plan = make_plan(["fig4"], loop_off_study)
    assert "changed: fig4 protocol" in plan.describe()
    measuring.run_network_job(**plan.jobs[0].arguments, device="cpu")
    assert len(read_record(path).tables["added-loop"]) == 2
    superseded = read_directory_files(loop_off_study / "superseded")
    assert superseded == {"0001/measurements/loop-off-seed42.npz": old_content}
    assert read_directory_files(loop_off_study / "runs") == old_run
    assert not make_plan(["fig4"], loop_off_study).jobs


@pytest.mark.parametrize("change", ["spec", "training data"])
def test_changed_spec_or_dataset_is_retrained(loop_off_study, monkeypatch, change):
    old_run = load_run(loop_off_study / "runs" / "loop-off-seed42")
    if change == "spec":
        build_spec = Condition.build_spec
        monkeypatch.setattr(
            Condition,
            "build_spec",
            lambda *args: build_spec(*args).with_population("e", leak_us=0.06),
        )
    else:
        load_images = Condition.load_images
        monkeypatch.setattr(Condition, "load_images", lambda *args: load_images(*args).limited(10))
    plan = make_plan(["fig4"], loop_off_study)
    assert plan.stale == {"loop-off-seed42": [change]}
    measuring.run_network_job(**plan.jobs[0].arguments, device="cpu")
    new_run = load_run(old_run.path)
    assert new_run.spec == LOOP_OFF.build_spec(TINY) and new_run.settings != old_run.settings
    superseded_run = load_run(loop_off_study / "superseded/0001/runs/loop-off-seed42")
    assert (superseded_run.settings, superseded_run.rows) == (old_run.settings, old_run.rows)
    assert not make_plan(["fig4"], loop_off_study).jobs
