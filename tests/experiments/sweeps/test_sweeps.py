import csv
import json
from pathlib import Path

import brian2
import numpy as np
import pytest
import quantities
from small_training import RECIPE, make_small_spec, make_small_task, train_without_gate
from typer.testing import CliRunner

import pinglab
from pinglab.cli import app
from pinglab.data import load_splits
from pinglab.data.stimulus import Stimulus
from pinglab.experiments.jobs.runner import execute_job
from pinglab.experiments.sweeps import Sweep, inputs, points, running, sweep
from pinglab.experiments.sweeps.table import format_csv
from pinglab.io.source_digest import read_sources
from pinglab.training.progress import ProgressBar

LEAK, MEAN = "populations.e.leak_us", "projections.w_ie.init.mean"
STIMULUS = Stimulus(duration_ms=60, input_rate_hz=200)


class InProcessRunner:
    """Runs jobs in this process, up to an interruption, and fails those named in `failing`."""

    def __init__(self, interrupt_after=None, failing=()):
        self.names, self.interrupt_after, self.failing = [], interrupt_after, failing

    def run(self, jobs, progress):
        for job in jobs:
            if len(self.names) == self.interrupt_after:
                raise KeyboardInterrupt
            self.names.append(job.name)
            yield job, "=failed" if job.name in self.failing else execute_job(job.to_json(), "cpu")


def read_table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC))


def simulate_rate_hz(spec, weights=None):
    x = pinglab.poisson(np.ones((1, 12)), 200, 60, spec.dt_ms, seed=42)
    return pinglab.compile(spec, weights=weights)(x).rate_hz("e").item()


def test_command_reports_the_rates_of_each_combination(tmp_path):
    make_small_spec().save(tmp_path / "small.toml")
    command = (
        f"sweep {tmp_path}/small.toml --out {tmp_path}/s --jobs 1 --device cpu --json "
        f"--set {LEAK}=0.05,0.4 --set receptors.gaba.tau_ms=3,20 "
        "--set stimulus.duration_ms=60 --set stimulus.input_rate_hz=200"
    )
    invocation = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert invocation.exit_code == 0, invocation.output
    expected = [
        simulate_rate_hz(make_small_spec(tau_gaba_ms=tau_ms).with_population("e", leak_us=leak_us))
        for leak_us in (0.05, 0.4)
        for tau_ms in (3, 20)
    ]
    assert len(set(expected)) == 4
    for rows in (read_table(tmp_path / "s" / "sweep.csv"), json.loads(invocation.stdout)["rows"]):
        assert [row[LEAK] for row in rows] == [0.05, 0.05, 0.4, 0.4]
        assert [row["rate_e_hz"] for row in rows] == pytest.approx(expected)


def test_sweep_resumes_and_reports_each_status(tmp_path):
    def run_sweep(runner, leaks_us=(0.05, 0.1, 0.2)):
        return sweep(make_small_spec(), {LEAK: leaks_us}, tmp_path, STIMULUS, runner=runner)

    with pytest.raises(KeyboardInterrupt):
        run_sweep(InProcessRunner(interrupt_after=1))
    statuses = [row["status"] for row in read_table(tmp_path / "sweep.csv")]
    assert statuses == ["done", "not run", "not run"]
    failed = run_sweep(InProcessRunner(failing=[f"{LEAK}=0.1"]))
    assert [row["status"] for row in failed.rows] == ["done", "failed", "done"]
    assert read_table(failed.table)[1]["error"] == "'=failed"
    assert not run_sweep(runner := InProcessRunner(), np.array([0.05, 0.1, 0.2, 0.3])).failures
    assert runner.names == [f"{LEAK}=0.1", f"{LEAK}=0.3"]


def test_given_weights_are_kept_unless_their_draw_is_swept(tmp_path):
    spec = make_small_spec()
    weights = {name: 2 * values for name, values in pinglab.draw_weights(spec).items()}
    rows = sweep(
        spec, {MEAN: [2, 0.5]}, tmp_path, STIMULUS, weights=weights, runner=InProcessRunner()
    ).rows
    weak = spec.with_projection("w_ie", init=spec.projection("w_ie").init.replace(mean=0.5))
    others = {name: values for name, values in weights.items() if name != "w_ie"}
    expected = [simulate_rate_hz(spec, weights), simulate_rate_hz(weak, others)]
    assert [row["rate_e_hz"] for row in rows] == pytest.approx(expected)


def test_training_sweep_matches_train_and_can_be_extended(tmp_path):
    task, data = make_small_task().training, tmp_path / "task.npz"
    np.savez(data, intensities=task.images, labels=task.labels)
    for epochs in (1, 2):
        values = {"recipe.seed": [1, 2], "recipe.epochs": [epochs]}
        rows = sweep(
            make_small_spec(), values, tmp_path / "s", RECIPE, data=data, runner=InProcessRunner()
        ).rows
    expected_run = train_without_gate(tmp_path / "expected_run", data=load_splits(data), seed=2)
    assert rows[1]["val_loss"] == expected_run.rows[-1]["val_loss"] != rows[0]["val_loss"]
    assert (tmp_path / "s" / rows[1]["run"] / "after-epoch-1").is_dir()
    values["recipe.epochs"] = [1]
    row = sweep(
        make_small_spec(), values, tmp_path / "s", RECIPE, data=data, runner=InProcessRunner()
    ).rows[1]
    assert pinglab.load_run(tmp_path / "s" / row["run"]).rows[-1]["val_loss"] == row["val_loss"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "nothing to sweep"),
        ({LEAK: 0.1}, "give a list"),
        ({LEAK: [0.1, -1]}, "leak_us = -1"),
        ({LEAK: [1, 1.0]}, "same point"),
        ({"recipe.seed": [1]}, "--train"),
        ({"stimulus.input_rate_hz": [1, 1e6]}, "one spike per step"),
        ({LEAK: range(1, 102), MEAN: range(100)}, "at most 10,000"),
    ],
)
def test_every_point_is_checked_before_any_runs(tmp_path, values, message):
    with pytest.raises(pinglab.InputError, match=message):
        sweep(make_small_spec(), values, tmp_path / "s", runner=InProcessRunner())
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize("setting", [{"backend": "nest"}, {"engine": "fast"}, {"dtype": "int8"}])
def test_compile_options_are_checked_before_any_point_runs(tmp_path, setting):
    with pytest.raises(pinglab.InputError, match=f"{next(iter(setting))} = "):
        sweep(make_small_spec(), {LEAK: [0.1]}, tmp_path / "s", runner=InProcessRunner(), **setting)
    assert not (tmp_path / "s").exists()


def test_loop_gradient_is_checked_before_any_point_runs(tmp_path):
    spec = make_small_spec(784, 10, loop_strength=0)
    values = {"recipe.loop_gradient": ["exact", "rank-one"]}
    with pytest.raises(pinglab.InputError, match="needs a frozen"):
        sweep(spec, values, tmp_path / "s", RECIPE, runner=InProcessRunner())
    assert not (tmp_path / "s").exists()


def test_nested_numpy_scalars_are_written_as_json(tmp_path):
    values = {"populations.e.tonic_us": [{"ampa": np.float32(0.25)}]}
    result = sweep(make_small_spec(), values, tmp_path, STIMULUS, runner=InProcessRunner())
    assert read_table(result.table)[0]["populations.e.tonic_us"] == '{"ampa": 0.25}'


def test_directory_with_other_files_is_refused(tmp_path):
    (tmp_path / "sweep.csv").write_text("notes")
    with pytest.raises(pinglab.InputError, match="other files"):
        sweep(make_small_spec(), {LEAK: [0.1]}, tmp_path, runner=InProcessRunner())


def test_csv_quotes_text_and_escapes_formulas():
    row = {"=a": "@b", "number": -1.5, "list": [1, 2], "flag": True, "lines": 'x,"y"\nz'}
    assert format_csv([row]) == (
        '"\'=a","number","list","flag","lines"\n"\'@b",-1.5,"[1, 2]","true","x,""y""\nz"\n'
    )


def test_csv_keeps_integers_in_a_column_with_empty_cells():
    rows = [{"seed": 2**60 + 1, "rate_hz": 0.1}, {"seed": None, "rate_hz": None}]
    assert format_csv(rows) == f'"seed","rate_hz"\n{2**60 + 1},0.1\n"",""\n'


def test_result_has_a_dataframe_a_short_repr_and_an_escaped_html_table():
    rows = [{"rate_hz": 2.5, "error": None}, {"rate_hz": None, "error": "=<x>"}]
    result = Sweep(Path("sweep.csv"), rows, {"seed=2": "=<x>"})
    frame = result.to_dataframe()
    assert frame["rate_hz"].mean() == 2.5 and frame["error"][1] == "=<x>"
    assert repr(result) == "Sweep('sweep.csv', 2 points, 1 failed)"
    assert "<td>=&lt;x&gt;</td>" in result._repr_html_()


@pytest.mark.parametrize(
    "name", inputs._UNUSED_BY_ALL + inputs._UNUSED_BY_TORCH + inputs._UNUSED_BY_TRAINING
)
def test_module_excluded_from_the_code_digest_exists(name):
    assert read_sources(name)


def test_training_sweep_uses_the_requested_image_counts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pinglab.cli.experiments.make_runner", lambda *_: InProcessRunner())
    make_small_spec().save("small.toml")
    task = make_small_task().training
    np.savez("task.npz", intensities=task.images, labels=task.labels)

    def get_image_counts(options):
        command = (
            "sweep small.toml --train --data task.npz --out s --json --set recipe.epochs=1 "
            f"--set recipe.duration_ms=30 --set recipe.input_rates_hz=200 {options}"
        )
        invocation = CliRunner().invoke(app, command.split(), catch_exceptions=False)
        assert invocation.exit_code == 0, invocation.output
        (row,) = json.loads(invocation.stdout)["rows"]
        provenance = pinglab.load_run(f"s/{row['run']}").provenance
        return provenance.training_images, provenance.validation_images

    assert get_image_counts("--training-images 8 --validation-images 2") == (8, 2)
    assert get_image_counts("--training-images 9") == (9, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"training_images": 8}, "training_images is only for a sweep that trains"),
        ({"protocol": RECIPE, "validation_images": 701}, "validation_images = 701.* and 700"),
        ({"runner": np.ones(2)}, "runner = array"),
        ({"spec": "loop-on"}, r"spec = .loop-on. \(str\)"),
    ],
)
def test_invalid_arguments_are_refused_before_writing(tmp_path, arguments, message):
    arguments = {
        "spec": make_small_spec(),
        "values": {LEAK: [0.1]},
        "runner": InProcessRunner(),
    } | arguments
    with pytest.raises(pinglab.InputError, match=message):
        sweep(out=tmp_path / "s", **arguments)
    assert not (tmp_path / "s").exists()


def save_intensities(path, intensity):
    np.savez(path, intensities=np.full((1, 12), intensity))


def test_changed_data_are_simulated_again_and_the_old_result_is_kept(tmp_path):
    data, messages = tmp_path / "x.npz", []

    def run_sweep(intensity):
        save_intensities(data, intensity)
        arguments = {"data": data, "runner": InProcessRunner(), "progress": messages.append}
        return sweep(make_small_spec(), {LEAK: [0.05]}, tmp_path / "s", STIMULUS, **arguments).rows[
            0
        ]

    weak, strong = run_sweep(0.1), run_sweep(1.0)
    assert (
        weak["rate_e_hz"]
        != strong["rate_e_hz"]
        == pytest.approx(simulate_rate_hz(make_small_spec()))
    )
    assert "Running 1 point again, because the data changed" in "".join(messages)
    assert read_table(tmp_path / "s/superseded/0001/sweep.csv")[0]["folder"] == weak["folder"]
    assert run_sweep(0.1) == weak and "0 are still to run" in messages[-1]


@pytest.mark.parametrize("changed", ["data", "spec", "code"])
def test_job_refuses_inputs_that_changed_after_submission(tmp_path, monkeypatch, changed):
    save_intensities(data := tmp_path / "x.npz", 1.0)

    class DelayedRunner(InProcessRunner):
        def run(self, jobs, progress):
            if changed == "data":
                save_intensities(data, 0.1)
            elif changed == "spec":
                make_small_spec().save(
                    Path(jobs[0].arguments["result_path"]).with_name("spec.toml")
                )
            else:
                sources = read_sources() | {"pinglab.new_module": b"GAIN = 2"}
                monkeypatch.setattr(points, "read_sources", lambda: sources)
            yield from super().run(jobs, progress)

    result = sweep(
        make_small_spec(),
        {LEAK: [0.1]},
        tmp_path / "s",
        STIMULUS,
        data=data,
        runner=DelayedRunner(),
    )
    assert f"the {changed} changed after the sweep was submitted" in result.rows[0]["error"]
    assert not list(tmp_path.rglob("result*.json"))


def test_point_is_run_again_only_for_code_that_can_change_it(tmp_path, monkeypatch):
    sources, messages = read_sources(), []
    monkeypatch.setattr(running, "read_sources", lambda: sources)
    monkeypatch.setattr(points, "read_sources", lambda: sources)

    def run_sweep():
        arguments = {"runner": (runner := InProcessRunner()), "progress": messages.append}
        result = sweep(make_small_spec(), {LEAK: [0.1]}, tmp_path, STIMULUS, **arguments)
        return len(runner.names), result.rows[0]["error"]

    assert run_sweep() == (1, None)
    for name in (
        "pinglab.cli.experiments",
        "pinglab.plots.charts",
        "pinglab.backends.brian2.model",
    ):
        sources[name] += b"GAIN = 2"
    assert run_sweep() == (0, None)
    sources["pinglab.backends.torch.fused.cpu.step"] += b"GAIN = 2"
    assert "restart Python" in run_sweep()[1]
    monkeypatch.setattr(points, "_IMPORTED_SOURCES", sources)
    assert run_sweep() == (1, None)
    assert "because the code changed" in "".join(messages)


def test_result_without_recorded_inputs_is_kept_but_not_reused(tmp_path):
    (row,) = sweep(
        make_small_spec(), {LEAK: [0.1]}, tmp_path, STIMULUS, runner=InProcessRunner()
    ).rows
    old_directory = (tmp_path / row["folder"]).rename(tmp_path / "points" / "0123456789abcdef")
    (old_directory / "inputs.json").unlink()
    messages = []
    sweep(
        make_small_spec(),
        {LEAK: [0.1]},
        tmp_path,
        STIMULUS,
        runner=InProcessRunner(),
        progress=messages.append,
    )
    assert "do not record which code" in messages[1] and (old_directory / "result.json").exists()


@pytest.mark.parametrize("records_inputs", [True, False])
def test_unfinished_run_of_other_code_is_reported_and_kept(tmp_path, monkeypatch, records_inputs):
    task, messages, output_directory = make_small_task().training, [], tmp_path / "s"
    np.savez(data := tmp_path / "task.npz", intensities=task.images, labels=task.labels)
    arguments = {"data": data, "runner": InProcessRunner(), "progress": messages.append}
    arguments |= {"protocol": RECIPE.replace(epochs=2), "training_images": 8}

    def run_sweep(sources):
        monkeypatch.setattr(running, "read_sources", lambda: sources)
        monkeypatch.setattr(points, "read_sources", lambda: sources)
        monkeypatch.setattr(points, "_IMPORTED_SOURCES", sources)
        return sweep(make_small_spec(), {LEAK: [0.1]}, output_directory, **arguments).rows[0]

    def interrupt_training(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ProgressBar, "epoch_done", interrupt_training)
        run_sweep(read_sources())
    (run_directory,) = output_directory.glob("points/*/run")
    if not records_inputs:
        run_directory.with_name("inputs.json").unlink()

    row = run_sweep(read_sources() | {"pinglab.new_module": b"GAIN = 2"})
    assert f"{run_directory} is kept at epoch 1 of 2" in "".join(messages)
    assert row["status"] == "done" and output_directory / row["run"] != run_directory
    first_rows = pinglab.load_run(run_directory).rows
    assert output_directory / run_sweep(read_sources())["run"] == run_directory
    assert pinglab.load_run(run_directory).rows[:-1] == first_rows


def test_table_saved_again_by_a_spreadsheet_is_kept_and_rewritten(tmp_path):
    path = sweep(
        make_small_spec(), {LEAK: [0.1]}, tmp_path, STIMULUS, runner=InProcessRunner()
    ).table
    original = path.read_bytes()
    path.write_bytes(resaved := original.replace(b'"', b"").replace(b",", b";"))
    sweep(make_small_spec(), {LEAK: [0.1]}, tmp_path, STIMULUS, runner=InProcessRunner())
    assert path.read_bytes() == original
    assert (tmp_path / "superseded/0001/sweep.csv").read_bytes() == resaved


def test_directory_named_as_the_table_is_refused(tmp_path):
    (tmp_path / "points").mkdir()
    (tmp_path / "sweep.csv").mkdir()
    with pytest.raises(pinglab.InputError, match="not a sweep's table"):
        sweep(make_small_spec(), {LEAK: [0.1]}, tmp_path, STIMULUS, runner=InProcessRunner())


def test_users_table_beside_a_points_directory_is_not_replaced(tmp_path):
    (tmp_path / "points").mkdir()
    np.savetxt(data := tmp_path / "sweep.csv", np.full((2, 12), 0.5), delimiter=",")
    content = data.read_bytes()
    with pytest.raises(pinglab.InputError, match="not a sweep's table"):
        sweep(
            make_small_spec(),
            {LEAK: [0.1]},
            tmp_path,
            STIMULUS,
            data=data,
            runner=InProcessRunner(),
        )
    assert data.read_bytes() == content


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    """A run whose duration, input rate, dtype and reading options all differ from the defaults."""
    directory, task = tmp_path_factory.mktemp("run"), make_small_task().training
    np.savez(directory / "task.npz", intensities=16 * task.images, labels=task.labels)
    splits = load_splits(directory / "task.npz", full_scale=32).limited(8, 2)
    recipe = RECIPE.replace(epochs=1, duration_ms=30, input_rates_hz=(300,))
    return pinglab.train(make_small_spec(), directory / "run", recipe, splits, dtype="float64")


@pytest.mark.parametrize("duration_ms", [None, 45])
def test_sweeping_a_run_uses_its_settings_unless_overridden(trained_run, tmp_path, duration_ms):
    data, spec = trained_run.provenance.data_source, trained_run.spec
    protocol = duration_ms and Stimulus(duration_ms=duration_ms)
    result = sweep(
        trained_run, {"stimulus.seed": [3]}, tmp_path, protocol, data=data, runner=InProcessRunner()
    )
    arguments = {
        "protocol": Stimulus(duration_ms=duration_ms or 30, input_rate_hz=300),
        "weights": trained_run.weights(),
        "read": {"full_scale": 32},
        "dtype": "float64",
    }
    explicit = sweep(
        spec, {"stimulus.seed": [3]}, tmp_path, data=data, runner=InProcessRunner(), **arguments
    )
    assert result.rows == explicit.rows and result.rows[0]["rate_e_hz"] > 0


def test_command_trains_a_run_with_its_recipe_and_data(trained_run, tmp_path, monkeypatch):
    monkeypatch.setattr("pinglab.cli.experiments.make_runner", lambda *_: InProcessRunner())
    command = f"sweep {trained_run.path} --train --set recipe.seed=5 --out {tmp_path} --json"
    invocation = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert invocation.exit_code == 0, invocation.output
    run = pinglab.load_run(tmp_path / json.loads(invocation.stdout)["rows"][0]["run"])
    assert run.recipe == trained_run.recipe.replace(seed=5)
    assert run.provenance.dtype == "float64"
    assert run.provenance.data_digest == trained_run.provenance.data_digest


def test_swept_quantities_are_converted_to_each_fields_unit(tmp_path):
    values = {
        LEAK: [50, 100] * brian2.nS,
        MEAN: [500 * brian2.nS],
        "stimulus.duration_ms": np.array([0.03]) * quantities.s,
    }
    rows = sweep(make_small_spec(), values, tmp_path, STIMULUS, runner=InProcessRunner()).rows
    unitless_values = {LEAK: [0.05, 0.1], MEAN: [0.5], "stimulus.duration_ms": [30]}
    assert (
        rows
        == sweep(
            make_small_spec(), unitless_values, tmp_path, STIMULUS, runner=InProcessRunner()
        ).rows
    )
    with pytest.raises(pinglab.InputError, match="must be in µS"):
        sweep(
            make_small_spec(), {LEAK: [1 * brian2.ms]}, tmp_path, STIMULUS, runner=InProcessRunner()
        )


def test_rhythm_of_interneuron_gamma_rises_with_its_drive(tmp_path):
    spec = pinglab.Spec.load(Path(__file__).parents[3] / "examples" / "interneuron_gamma.toml")
    values = {"populations.i.current_na.mean": [2.5, 2.75, 3, 3.25, 3.5, 4]}
    rows = sweep(spec, values, tmp_path, Stimulus(duration_ms=1000), runner=InProcessRunner()).rows
    peaks_hz = [row["peak_i_hz"] for row in rows]
    assert peaks_hz == pytest.approx([43, 46, 48.5, 51, 54, 59], abs=1)


def test_headings_are_not_broken_within_a_word_at_80_columns(tmp_path, monkeypatch):
    monkeypatch.setattr("pinglab.cli.experiments.make_runner", lambda *_: InProcessRunner())
    make_small_spec().save(tmp_path / "small.toml")
    settings = {
        "populations.e.capacitance_nf": 1,
        "populations.e.leak_reversal_mv": -65,
        "populations.i.capacitance_nf": 0.5,
        "receptors.gaba.reversal_mv": -80,
        "stimulus.input_rate_hz": 200,
        "stimulus.duration_ms": 30,
    }
    command = ["sweep", str(tmp_path / "small.toml"), "--out", str(tmp_path / "s")]
    command += [f"--set={key}={value}" for key, value in settings.items()]
    invocation = CliRunner().invoke(app, command, env={"COLUMNS": "80"}, catch_exceptions=False)
    *lines, _ = invocation.stdout.splitlines()
    assert max(map(len, lines)) <= 80
    expected = {key.rpartition(".")[2] for key in settings} | {"rate_e_hz", "rate_out_hz"}
    assert expected <= set(invocation.stdout.split())
