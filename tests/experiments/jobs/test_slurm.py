"""The Slurm runner against scripted commands. test_real_slurm.py uses a real cluster."""

import os
import signal
import subprocess
import sys

import pytest

from pinglab import InputError, PinglabError
from pinglab.cli.experiments import make_runner
from pinglab.experiments.jobs import Job, Slurm, run_jobs
from pinglab.experiments.jobs.slurm_queue import _Task

# sbatch numbers its jobs from 1, and fails on the calls whose numbers are in `refused`.
# Each call of squeue prints the next line of `listings`.
COMMANDS = {
    "sbatch": """echo >> attempts; grep -qsx $(grep -c '' attempts) refused &&
        { echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1; }
        cat "$1" >> scripts; echo Submitted batch job $(grep -c "^#!" scripts)""",
    "squeue": """echo >> polls; line=$(sed -n "$(grep -c '' polls)p" listings)
        case $line in purged) echo 'error: Invalid job id specified' >&2; exit 1 ;;
        down | '') exit 1 ;; none) ;; *) echo "$line" | tr , '\\n' ;; esac""",
    "scancel": 'echo "$@" > cancelled',
    "srun": "",
}
RECORD_CALL = 'echo "$@" > "$0.arguments"; env | grep -E "^S[JOB_A-Z]+_" > "$0.environment"'
JOB_A, JOB_B = (Job(name, "sample_jobs:fail_job", {"mode": "input"}) for name in "ab")


@pytest.fixture
def run_scripted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for name, body in COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{RECORD_CALL}\n{body}\n")
        (tmp_path / name).chmod(0o755)

    def run_with_listings(jobs, listings, progress=print, **settings):
        (tmp_path / "listings").write_text("\n".join(listings) + "\n")
        (tmp_path / "polls").write_text("")
        return run_jobs(jobs, Slurm("logs", poll_s=0.001, **settings), progress)

    return run_with_listings


def count_submissions(tmp_path):
    return (tmp_path / "scripts").read_text().count("#!")


def read_directives(tmp_path, prefix):
    lines = (tmp_path / "scripts").read_text().splitlines()
    return [line.split()[1] for line in lines if line.startswith(f"#SBATCH --{prefix}")]


def test_settings_are_quoted_in_one_array_script(run_scripted, tmp_path):
    settings = {"gpus": 1, "cpus": 3, "partition": "$(reboot)", "options": {"qos": "long"}}
    assert run_scripted([JOB_A, JOB_B], ["none", "1_0 COMPLETED,1_1 COMPLETED"], **settings) == {}
    lines = (tmp_path / "scripts").read_text().splitlines()
    for option in ("array=0-1%2", "gres=gpu:1", "partition='$(reboot)'", "qos=long", "requeue"):
        assert f"#SBATCH --{option}" in lines
    assert "export OMP_NUM_THREADS=3" in lines


def test_killed_job_is_resubmitted_up_to_max_kills_and_cancelled_job_is_not(run_scripted, tmp_path):
    listings = ["none", *["1_0 OUT_OF_MEMORY,1_1 CANCELLED"] * 2, *["2 FAILED"] * 2]
    failures = run_scripted([JOB_A, JOB_B], listings, max_kills=1)
    assert failures["a"].startswith("Slurm job 2 ended as FAILED (log: ")
    assert "CANCELLED" in failures["b"]
    assert count_submissions(tmp_path) == 2


def test_requeue_and_squeue_failure_cause_no_resubmission(run_scripted, tmp_path):
    listings = ["none", "1 RUNNING", "1 PREEMPTED", "1 PENDING", "down", "1 COMPLETED"]
    assert run_scripted([JOB_A], listings) == {}
    assert count_submissions(tmp_path) == 1


def test_job_error_is_returned_without_resubmission(run_scripted, tmp_path):
    def run_task(line):
        if "is running" in line:
            (record,) = tmp_path.glob("logs/jobs/*.id")
            with pytest.raises(SystemExit):
                _Task()(JOB_A.to_json(), "cpu", str(record.with_suffix(".json")))

    failures = run_scripted([JOB_A], ["none", "1 RUNNING", "none"], run_task)
    assert failures["a"].startswith("rate_hz is too high")
    # The next call must not read this stale result.
    assert run_scripted([JOB_A], ["none", "2 COMPLETED"]) == {}


def test_jobs_survive_a_failed_caller_and_are_cancelled_by_ctrl_c(run_scripted, tmp_path):
    def interrupt(line):
        if "is running" in line:
            raise KeyboardInterrupt

    with pytest.raises(PinglabError, match="Submitted jobs keep running"):
        run_scripted([JOB_A], ["none", "down"])
    assert not (tmp_path / "cancelled").exists()
    with pytest.raises(KeyboardInterrupt):
        run_scripted([JOB_A, JOB_B], ["1 RUNNING", "1 RUNNING,2 PENDING"], interrupt)
    assert (tmp_path / "cancelled").read_text() == "1 2\n"


def test_adopted_job_is_resubmitted_only_if_it_was_already_stopping(run_scripted, tmp_path):
    with pytest.raises(PinglabError, match="Submitted jobs keep running"):
        run_scripted([JOB_A, JOB_B], ["none", "down"])
    listings = ["1_0 RUNNING,1_1 COMPLETING", *["1_0 CANCELLED,1_1 CANCELLED"] * 2, "2 COMPLETED"]
    failures = run_scripted([JOB_A, JOB_B], listings, max_kills=0)
    assert list(failures) == ["a"]
    assert "CANCELLED" in failures["a"]


def test_job_that_squeue_never_lists_is_submitted_once(run_scripted, tmp_path):
    failures = run_scripted([JOB_A], ["none"] * 30)
    assert "has never listed Slurm job 1" in failures["a"]
    assert count_submissions(tmp_path) == 1


def test_job_that_squeue_lists_late_is_monitored(run_scripted, tmp_path):
    lines = []
    assert run_scripted([JOB_A], [*["none"] * 8, "1 PENDING", "1 COMPLETED"], lines.append) == {}
    assert count_submissions(tmp_path) == 1
    assert not any("requeued" in line for line in lines)


@pytest.mark.parametrize("listing", ["none", "purged"])
def test_job_that_disappears_is_cancelled_before_its_resubmission(run_scripted, tmp_path, listing):
    assert run_scripted([JOB_A], ["none", "1 RUNNING", listing, listing, "2 COMPLETED"]) == {}
    assert (tmp_path / "cancelled").read_text() == "1\n"


def test_squeue_selects_by_id_and_ignores_the_users_filters(run_scripted, tmp_path, monkeypatch):
    monkeypatch.setenv("SQUEUE_PARTITION", "other")
    listings = ["none", "1_0 COMPLETED,1_1 COMPLETED"]
    assert run_scripted([JOB_A, JOB_B], listings, options={"job-name": "custom"}) == {}
    assert read_directives(tmp_path, "job-name") == ["--job-name=custom"]
    arguments = (tmp_path / "squeue.arguments").read_text()
    assert {"--jobs=1", "--all"} <= set(arguments.split())
    assert "--name" not in arguments
    assert "SQUEUE_" not in (tmp_path / "squeue.environment").read_text()


@pytest.mark.parametrize(
    ("variables", "options"),
    [
        ({"SLURM_CLUSTERS": "north"}, {}),
        ({"SBATCH_CLUSTERS": "north"}, {}),
        ({}, {"clusters": "north"}),
        ({"SLURM_CLUSTERS": "east,west", "SBATCH_CLUSTERS": "south"}, {"clusters": "north"}),
    ],
)
def test_every_command_gets_the_same_cluster(
    run_scripted, tmp_path, monkeypatch, variables, options
):
    def interrupt(line):
        if "is running" in line:
            raise KeyboardInterrupt

    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    original_environment = dict(os.environ)
    with pytest.raises(KeyboardInterrupt):
        run_scripted(
            [JOB_A], ["CLUSTER: north", "CLUSTER: north,1 RUNNING"], interrupt, options=options
        )
    for command in ("sbatch", "squeue", "scancel"):
        lines = (tmp_path / f"{command}.environment").read_text().splitlines()
        assert [line for line in lines if "CLUSTERS" in line] == ["SLURM_CLUSTERS=north"]
    assert (tmp_path / "cancelled").read_text() == "--clusters=north 1\n"
    assert dict(os.environ) == original_environment


def test_several_clusters_are_refused(run_scripted, monkeypatch):
    monkeypatch.setenv("SLURM_CLUSTERS", "east,west")
    with pytest.raises(InputError, match="SLURM_CLUSTERS = 'east,west' names several"):
        run_scripted([JOB_A], [])


def test_explicit_settings_override_sbatch_variables(run_scripted, tmp_path, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "debug")
    monkeypatch.setenv("SBATCH_ACCOUNT", "lab")
    monkeypatch.setenv("SLURM_JOB_ID", "99")
    run_scripted([JOB_A], ["none", "1 COMPLETED"], partition="gpu")
    environment = (tmp_path / "sbatch.environment").read_text()
    assert "SBATCH_ACCOUNT=lab" in environment
    assert "SBATCH_PARTITION" not in environment
    assert "SLURM_JOB_ID" not in environment


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ["--mem=8192M"]),
        ({"memory_gb": None}, []),
        ({"options": {"mem": False}}, []),
        ({"options": {"mem": 0}}, ["--mem=0"]),
        ({"options": {"mem-per-cpu": "2G"}}, ["--mem-per-cpu=2G"]),
        ({"options": {"mem_per_gpu": "9G"}}, ["--mem-per-gpu=9G"]),
    ],
)
def test_at_most_one_memory_request_is_made(run_scripted, tmp_path, settings, expected):
    run_scripted([JOB_A], ["none", "1 COMPLETED"], **settings)
    assert read_directives(tmp_path, "mem") == expected


def test_command_line_can_omit_memory_and_give_flags(tmp_path):
    settings = ["memory_gb=none", "time-min=30", "exclusive=true", "requeue=false", "qos=long"]
    options = {"exclusive": True, "requeue": False, "qos": "long"}
    expected = Slurm(tmp_path, memory_gb=None, time_min=30, options=options)
    assert make_runner(tmp_path, {}, True, settings) == expected


@pytest.mark.parametrize("error", [OSError(), subprocess.CalledProcessError(1, "scontrol")])
def test_refused_requeue_is_resubmitted_up_to_max_timeouts(run_scripted, tmp_path, error):
    def refuse_requeue(*_):
        raise error

    def run_task(line):
        if "is running" in line:
            (record,) = tmp_path.glob("logs/jobs/*.id")
            original_handler = signal.signal(signal.SIGUSR2, refuse_requeue)
            try:
                with pytest.raises(SystemExit):
                    _Task()(job.to_json(), "cpu", str(record.with_suffix(".json")))
            finally:
                signal.signal(signal.SIGUSR2, original_handler)

    job = Job("a", "sample_jobs:signal_time_limit", {"path": "calls", "signal_count": 9})
    listings = [f"{number} {state}" for number in "123" for state in ("RUNNING", *["FAILED"] * 2)]
    failures = run_scripted([job], ["none", *listings], run_task, max_timeouts=2, max_kills=0)
    assert "`scontrol requeue` failed" in failures["a"]
    assert count_submissions(tmp_path) == 3


@pytest.mark.parametrize("state", ["TIMEOUT", "PREEMPTED"])
def test_timeout_or_preemption_does_not_count_as_a_kill(run_scripted, state):
    assert run_scripted([JOB_A], ["none", *[f"1 {state}"] * 2, "2 COMPLETED"], max_kills=0) == {}


def test_refused_resubmission_is_retried_while_other_jobs_run(run_scripted, tmp_path):
    (tmp_path / "refused").write_text("".join(f"{number}\n" for number in range(2, 14)))
    listings = ["none", *["1_0 NODE_FAIL,1_1 RUNNING"] * 14, "1_1 COMPLETED,2 COMPLETED"]
    lines = []
    assert run_scripted([JOB_A, JOB_B], listings, lines.append) == {}
    assert sum("QOSMaxSubmitJobPerUserLimit" in line for line in lines) == 1
    assert len(list(tmp_path.glob("logs/*.pkl"))) == 3


def test_resubmission_that_is_always_refused_fails_only_its_job(run_scripted, tmp_path):
    (tmp_path / "refused").write_text("".join(f"{number}\n" for number in range(2, 99)))
    failures = run_scripted(
        [JOB_A, JOB_B], ["none", *["1_0 NODE_FAIL,1_1 RUNNING"] * 3, "1_1 COMPLETED"]
    )
    assert list(failures) == ["a"]
    assert "QOSMaxSubmitJobPerUserLimit" in failures["a"]


def test_refused_first_submission_raises(run_scripted, tmp_path):
    (tmp_path / "refused").write_text("1\n")
    with pytest.raises(InputError, match=r"refused the jobs: .*QOSMaxSubmit"):
        run_scripted([JOB_A], ["none"])


def test_each_pending_reason_is_reported_once_for_an_array(run_scripted):
    reasons = ["None", "Priority", "Priority", "launch failed requeued held", "PartitionTimeLimit"]
    listings = [f"1_0 PENDING {reason},1_1 PENDING {reason}" for reason in reasons]
    lines = []
    run_scripted([JOB_A, JOB_B], ["none", *listings, "1_0 COMPLETED,1_1 COMPLETED"], lines.append)
    reports = [line.partition("with reason ")[2] for line in lines if "is pending" in line]
    assert [report.partition(".")[0] for report in reports] == reasons[2:]
    assert ["cannot start" in report for report in reports] == [False, True, True]


def test_missing_dependency_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(PinglabError, match="sbatch is not on the PATH"):
        run_jobs([JOB_A], Slurm(tmp_path))
    monkeypatch.setitem(sys.modules, "submitit", None)
    with pytest.raises(PinglabError, match="pip install submitit"):
        run_jobs([JOB_A], Slurm(tmp_path))


@pytest.mark.parametrize(
    "settings",
    [
        {"folder": "50%j"},
        {"partition": "a\nb"},
        {"options": {"qos": "a\nb"}},
        {"cpus": 0},
        {"options": {"array": "0-3"}},
        {"options": {"test-only": True}},
        {"options": {"mem-per-cpu": "2G", "mem": "4G"}},
        {"options": {"mem-per-cpu": "2G"}, "memory_gb": 16},
    ],
)
def test_invalid_settings_are_named(settings):
    with pytest.raises(InputError, match=f"Slurm: {next(iter(settings))} = "):
        Slurm(**{"folder": "logs", **settings})
