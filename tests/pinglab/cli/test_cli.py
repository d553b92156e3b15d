import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
from cli_commands import run_command, run_json_command
from idx_files import write_idx_directory
from small_training import make_small_spec, read_directory_files

import pinglab
from pinglab.data import mnist_test_subset
from pinglab.recipe import VARIABLE_RATES_HZ
from pinglab.runs import load_run
from pinglab.simulation.result import load_recording
from pinglab.training import evaluate
from pinglab.training.step import TrainingStep

# Rich must not parse the brackets in a name as markup.
SPEC = "[bold]small.toml"
TRAIN = (
    f"train {SPEC} --epochs 1 --duration-ms 30 --input-rate-hz 100 --training-images 32 "
    "--validation-images 8"
)


@pytest.fixture(autouse=True)
def _create_spec_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_small_spec(784, 10).save(SPEC)


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "pinglab", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "pydantic"}
    for name in ("train", "validate", "simulate", "evaluate", "spec"):
        assert f"  {name} " in process.stdout


def test_spec_writes_preset_but_does_not_overwrite():
    run_command("spec loop-off --out mine.toml")
    assert pinglab.Spec.load("mine.toml") == pinglab.ping_classifier(loop_strength=0)
    assert run_command("spec loop-off").stdout == Path("mine.toml").read_text()
    assert "exists" in run_command("spec loop-on --out mine.toml", 1).stderr
    projections = run_json_command("spec loop-off")["projections"]
    assert [projection["name"] for projection in projections] == ["w_in", "w_out"]


def test_default_directory_depends_on_settings_but_not_epochs():
    first = run_json_command(TRAIN)
    directory = Path(first["run"])
    assert directory.match("runs/*small-seed42-*")
    before = read_directory_files(directory)
    repeated = run_command(TRAIN)
    assert str(directory) in repeated.stdout
    assert "nothing was trained" in repeated.stderr
    assert read_directory_files(directory) == before

    longer = run_json_command(f"{TRAIN} --epochs 2")
    assert (longer["run"], longer["history"][0]) == (first["run"], first["final"])
    other = run_json_command(f"{TRAIN} --rate-ceiling-hz 5 --input-rate-hz variable --batch-size 8")
    assert other["run"] != first["run"]
    recipe = load_run(other["run"]).recipe
    assert (recipe.rate_ceiling_hz, recipe.batch_size) == (5, 8)
    assert recipe.input_rates_hz == VARIABLE_RATES_HZ


def test_evaluate_and_simulate_use_run_data_and_weights(tmp_path):
    write_idx_directory(tmp_path / "digits", n_training=80, suffix=".gz")
    run_command(f"{TRAIN} --data digits --out trained --learning-rate 0.01")
    trained = load_run("trained")
    model = pinglab.compile(trained.spec, weights=trained.weights())
    expected = evaluate(model, mnist_test_subset("digits"), input_rates_hz=100, duration_ms=30)
    scores = run_json_command("evaluate trained")
    assert (scores["images"], scores["loss"]) == (12, expected.loss)
    assert (
        "on 20 images (final"
        in run_command("evaluate trained --data pool --images 20 --checkpoint final").stdout
    )
    assert "between 1 and 12" in run_command("evaluate trained --images 13", 1).stderr
    logits = [
        run_json_command(f"simulate {name} --image 3")["logits"] for name in ("trained", SPEC)
    ]
    assert logits[0] != logits[1]


def test_both_backends_simulate_the_same_spikes():
    for backend in ("torch", "brian2"):
        summary = run_json_command(
            f"simulate {SPEC} --backend {backend} --dtype float64 --duration-ms 30 "
            f"--input-rate-hz 50 --presentations 2 --out {backend}.npz --record voltage:i "
            f"--raster figures/{backend}.png"
        )
        assert Path(summary["raster"]).exists()
    torch_recording, brian2_recording = load_recording("torch.npz"), load_recording("brian2.npz")
    assert (torch_recording.engine, brian2_recording.engine) == ("fused", "brian2")
    assert torch_recording.spikes == brian2_recording.spikes
    assert list(torch_recording.voltage) == ["i"]
    assert summary["rates_hz"]["i"] == pytest.approx(
        torch_recording.spikes["i"].n_spikes / 4 / 2 / 0.03
    )
    assert summary["rates_hz"]["i"] > 0


def test_spec_without_inputs_or_outputs_simulates_but_does_not_train():
    pinglab.Spec(
        receptors=[pinglab.Receptor(name="ampa", tau_ms=2, reversal_mv=0)],
        populations=[pinglab.ConductanceLIF(name="cell", size=2, tonic_us={"ampa": 0.05})],
    ).save("tonic.toml")
    assert run_json_command("simulate tonic.toml")["rates_hz"]["cell"] > 0
    assert "no trainable projection" in run_command("train tonic.toml", 1).stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train loop_on", "did you mean 'loop-on'"),
        ("train [/red]", "'[/red]' is neither"),
        ("train loop-on --epochs 0", "epochs = 0"),
        ("train loop-on --data nowhere", "'nowhere' is not a directory"),
        ("train loop-on --input-rate-hz fast", "give a number"),
        ("train loop-on --training-images 7000", "between 1 and 6300"),
        ("train loop-on --engine fuse", "did you mean 'fused'"),
        ("train loop-on --out .", "is not a run"),
        ("evaluate .", "has no run.toml"),
        ("simulate loop-on --raster a.jpg", ".png"),
        ("simulate loop_on --out new/a.npz", "did you mean 'loop-on'"),
        ("reproduce --redraw --per-gpu 2", "--per-gpu does nothing with --redraw"),
        ("reproduce --redraw --dry-run", "--dry-run does nothing with --redraw"),
        ("sweep loop-on --slurm-option gpus=1", "--slurm-option does nothing without --slurm"),
        ("simulate loop-on --record voltage", "add --out"),
        ("simulate loop-on --image 10000", "between 0 and 9999"),
        ("simulate loop-on --presentations 0", "presentations = 0"),
        ("simulate loop-on --duration-ms 1e12", "duration_ms"),
    ],
)
def test_invalid_input_prints_error_and_writes_nothing(command, message):
    result = run_command(f"{command} --json", 1)
    assert message in result.stderr
    assert result.stdout == ""
    assert [path.name for path in Path().iterdir()] == [SPEC]


def test_directory_is_refused_as_recording_path():
    Path("a.npz").mkdir()
    assert "is a directory; name a file" in run_command(f"simulate {SPEC} --out a.npz", 1).stderr


def _make_raiser(error):
    def fail(*arguments):
        raise error

    return fail


def test_interrupt_reports_saved_epochs(monkeypatch):
    monkeypatch.setattr(TrainingStep, "step", _make_raiser(KeyboardInterrupt()))
    assert (
        "Interrupted. stopped holds 0 of 1 epochs"
        in run_command(f"{TRAIN} --out stopped", 130).stderr
    )


def test_full_disk_error_names_file(monkeypatch):
    monkeypatch.setattr(os, "fsync", _make_raiser(OSError(errno.ENOSPC, "No space left on device")))
    assert "a.npz: No space left on device" in run_command(f"simulate {SPEC} --out a.npz", 1).stderr


def test_gradient_option_is_applied_and_reported():
    assert "'exact' or 'rank-one'" in run_command(f"{TRAIN} --gradient fast", 1).stderr
    trained = run_command(f"{TRAIN} --gradient rank-one --out approximate")
    assert "rank-one error" in trained.stderr
    assert "Gradient: rank-one" in trained.stdout
    assert run_json_command("evaluate approximate --images 10")["gradient"].startswith("rank-one")


def test_log_records_are_plain_lines_and_bypass_root_handlers(caplog):
    caplog.set_level("INFO")
    assert "\nEpoch 1/1  loss " in run_command(TRAIN).stderr
    assert not [record for record in caplog.records if record.name.startswith("pinglab")]
