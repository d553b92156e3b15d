"""On a real Slurm: `pytest -m slurm`, as root, with the packages that docs/jobs.md lists."""

import csv
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from one_node_slurm import run_command, start_one_node_slurm
from sample_jobs import train_with_pauses, wait_until
from small_training import assert_same_training

from pinglab import InputError, load_run
from pinglab.experiments.jobs import Job, Slurm, run_jobs

pytestmark = pytest.mark.slurm


@pytest.fixture
def runner(tmp_path, monkeypatch):
    with start_one_node_slurm(monkeypatch):
        yield Slurm(tmp_path / "slurm logs", cpus=1, time_min=10, poll_s=0.5)


def test_killed_and_timed_out_training_resumes_to_identical_weights(runner, tmp_path):
    train_with_pauses(tmp_path / "uninterrupted", [], "cpu")
    run_directory, lines = tmp_path / "run", []
    jobs = [
        Job(
            "training",
            "sample_jobs:train_with_pauses",
            {"run_directory": str(run_directory), "pause_after": [1, 2]},
        ),
        Job("failing", "sample_jobs:fail_job", {"mode": "input"}),
        Job("valid", "sample_jobs:record_environment", {"path": str(tmp_path / "valid")}),
    ]

    def send_signals():
        # The second is the signal that Slurm sends shortly before the time limit.
        for epoch, signal_number in [(1, signal.SIGKILL), (2, signal.SIGUSR2)]:
            marker_path = Path(f"{run_directory}.{epoch}")
            wait_until(marker_path.exists)
            os.kill(json.loads(marker_path.read_text())["pid"], signal_number)

    with ThreadPoolExecutor() as pool:
        signal_future = pool.submit(send_signals)
        failures = run_jobs(jobs, runner, lines.append)
        print(*lines, sep="\n")
        signal_future.result()
    assert list(failures) == ["failing"]
    assert failures["failing"].startswith("rate_hz is too high")
    assert json.loads((tmp_path / "valid").read_text())["threads"] == 1
    assert sum("submitting it again" in line for line in lines) == 1
    logs = "".join(path.read_text() for path in runner.folder.glob("*_log.out"))
    assert "Requeued job" in logs
    assert [logs.count(f"Epoch {epoch}/4") for epoch in range(1, 5)] == [1] * 4
    assert_same_training(load_run(run_directory), load_run(tmp_path / "uninterrupted"))


def test_second_caller_adopts_the_job_and_ctrl_c_cancels_it(runner, tmp_path):
    job = Job("long", "sample_jobs:hold_lock", {"path": str(tmp_path / "long")})
    for error_type in (SystemExit, KeyboardInterrupt):

        def stop_once_running(line, error_type=error_type):
            if "is running" in line:
                raise error_type

        with pytest.raises(error_type):
            run_jobs([job], runner, stop_once_running)
    wait_until(lambda: not run_command("squeue", "--noheader"))
    assert run_command("squeue", "--noheader", "--states=all", "--format=%T") == "CANCELLED"
    with pytest.raises(InputError, match="invalid partition"):
        run_jobs([job], runner.replace(partition="absent"))


def test_job_that_cannot_be_requeued_is_resubmitted(runner, tmp_path, monkeypatch):
    monkeypatch.setenv("SQUEUE_PARTITION", "short")
    monkeypatch.setenv("SBATCH_JOB_NAME", "renamed")
    arguments = {"path": str(tmp_path / "calls"), "signal_count": 1}
    job = Job("long", "sample_jobs:signal_time_limit", arguments)
    runner = runner.replace(max_kills=0, options={"no-requeue": True, "mem-per-cpu": "2G"})
    lines = []
    assert run_jobs([job], runner, lines.append) == {}
    assert sum("`scontrol requeue` failed; submitting it again" in line for line in lines) == 1
    assert (tmp_path / "calls").read_text().count("call") == 2


def test_job_that_cannot_start_reports_its_reason(runner):
    def interrupt_on_report(line):
        if "with reason PartitionTimeLimit. It cannot start" in line:
            raise KeyboardInterrupt

    job = Job("long", "sample_jobs:fail_job", {"mode": "input"})
    with pytest.raises(KeyboardInterrupt):
        run_jobs([job], runner.replace(partition="short"), interrupt_on_report)


def test_record_of_a_purged_job_is_ignored(runner, tmp_path):
    job = Job("short", "sample_jobs:record_environment", {"path": str(tmp_path / "short")})
    assert run_jobs([job], runner) == {}
    (record,) = runner.folder.glob("jobs/*.id")
    record.write_text("9999")
    assert run_jobs([job], runner) == {}
    assert record.read_text() == "2"


def test_slurm_sweep_equals_local_sweep(runner, tmp_path):
    def run_sweep(output_directory, *options):
        command = [sys.executable, "-m", "pinglab", "sweep", "loop-on", "--out", output_directory]
        command += ["--set", "receptors.gaba.tau_ms=4,9", *options]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        (table_path,) = (tmp_path / output_directory).glob("*.csv")
        return list(csv.DictReader(table_path.read_text().splitlines()))

    options = ["--slurm", "--slurm-option", "cpus=1", "--slurm-option", "mem-per-cpu=4G"]
    rows = run_sweep("on slurm", *options)
    assert len(rows) == 2
    assert rows == run_sweep("local", "--jobs", "1", "--device", "cpu")
    # A repeated command reuses the nodes' results, and submits nothing.
    assert run_sweep("on slurm", *options) == rows
    states = run_command("squeue", "--noheader", "--states=all", "--format=%T")
    assert states.split() == ["COMPLETED"] * 2
