import json
import math
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import sample_jobs
import torch
from filelock import FileLock
from sample_jobs import wait_until

from pinglab import InputError
from pinglab.experiments.jobs import Job, Local, local, run_jobs
from pinglab.experiments.jobs.local import allocate_threads

# No `__main__` guard, and the jobs' module is on sys.path alone.
SCRIPT = """
import sys
sys.path.append(sys.argv[1])
from pinglab.experiments.jobs import Job, Local, local, run_jobs
local._count_cores = lambda: 2
Local.assign_devices = lambda self, job_count: ["cpu"] * 2  # Both avoid importing torch.
run_jobs([Job(name, "sample_jobs:hold_lock", {"path": name}) for name in "abc"], Local(2))
"""


@pytest.fixture
def fake_hardware(monkeypatch):
    def set_hardware(core_count, gpu_count=0, memory_gb=1000, cpu_quota=math.inf):
        monkeypatch.setattr(torch, "get_num_threads", lambda: core_count)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu_count > 0)
        monkeypatch.setattr(local, "get_available_memory", lambda: memory_gb * 1e9)
        monkeypatch.setattr(local, "get_cgroup_cpu_quota", lambda: cpu_quota)

    return set_hardware


def build_recording_job(path, wait_for=()):
    arguments = {"path": str(path), "wait_for": list(map(str, wait_for))}
    return Job(path.name, "sample_jobs:record_environment", arguments)


def read_record(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize(
    ("hardware", "runner", "job_count", "expected"),
    [
        ((4,), Local(), 9, ["cpu"] * 4),
        ((4,), Local(), 2, ["cpu"] * 2),
        ((4,), Local(6), 9, ["cpu"] * 6),
        ((64, 0, 7), Local(), 90, ["cpu"] * 3),
        ((64, 0, 1000, 2.5), Local(), 90, ["cpu"] * 3),
        ((4, 0, 1), Local(), 90, ["cpu"]),
        ((16, 2), Local(), 90, ["cuda:0", "cuda:1"] * 4),
        ((16, 3), Local(), 4, ["cuda:0", "cuda:1", "cuda:2", "cuda:0"]),
        ((2, 3), Local(device="cuda"), 9, ["cuda:0", "cuda:1", "cuda:2"]),
        ((16, 2), Local(8, "cuda:1", per_gpu=2), 9, ["cuda:1"] * 2),
        ((2, 2), Local(device="cpu"), 9, ["cpu"] * 2),
    ],
)
def test_process_count_and_devices_follow_the_hardware(
    fake_hardware, hardware, runner, job_count, expected
):
    fake_hardware(*hardware)
    assert runner.assign_devices(job_count) == expected


def test_threads_are_allocated_to_every_core():
    assert allocate_threads(8, 1, 1) == [8]
    assert allocate_threads(8, 4, 6) == [2, 2, 2, 2, 4, 4]
    assert allocate_threads(4, 3, 3) == [2, 2, 2]
    assert allocate_threads(2, 4, 4) == [1, 1, 1, 1]


def test_jobs_run_concurrently_on_their_gpus_and_workers_are_reused(fake_hardware, tmp_path):
    fake_hardware(core_count=8, gpu_count=2)
    paths = [tmp_path / str(index) for index in range(9)]
    jobs = [build_recording_job(path, wait_for=paths[:4]) for path in paths]
    assert run_jobs(jobs, Local(per_gpu=2)) == {}
    records = [read_record(path) for path in paths]
    assert [record["device"] for record in records[:4]] == ["cuda:0", "cuda:1"] * 2
    assert [record["threads"] for record in records] == [2] * 8 + [8]
    assert len({record["pid"] for record in records[:8]}) == 4
    assert not any(psutil.pid_exists(record["pid"]) for record in records)


def test_failed_jobs_stop_no_other_and_are_listed_at_the_end(tmp_path):
    modes = ["kill", "input", "bug", "exit"]
    jobs = [Job(mode, "sample_jobs:fail_job", {"mode": mode}) for mode in modes]
    jobs += [Job("missing", "no_such_module:f"), build_recording_job(tmp_path / "valid")]
    lines = []
    failures = run_jobs(jobs, Local(1, "cpu"), lines.append)
    assert (tmp_path / "valid").exists()
    assert "killed by signal 9" in failures["kill"]
    assert failures["input"] == "rate_hz is too high"
    assert failures["bug"] == "KeyError: 'a bug'"
    assert "status 3" in failures["exit"]
    assert "no_such_module" in failures["missing"]
    assert lines[-1] == "5 of 6 jobs failed: kill, input, bug, exit, missing"
    assert {line.split(":")[0] for line in lines if "Traceback" in line} == {"bug", "missing"}


def test_output_is_streamed_while_the_job_runs(tmp_path):
    lines = []

    def acknowledge_output(line):
        lines.append(line)
        if line == "printer: γ so far":
            (tmp_path / "acknowledged").touch()

    job = Job(
        "printer",
        "sample_jobs:print_and_wait",
        {"acknowledgement_path": str(tmp_path / "acknowledged")},
    )
    assert run_jobs([job], Local(device="cpu"), acknowledge_output) == {}
    assert lines[-2:] == ["printer: no newline", "[1/1] printer finished"]


def test_progress_is_logged_by_default(caplog):
    caplog.set_level("INFO", "pinglab")
    run_jobs([Job("a", "sample_jobs:fail_job", {"mode": "input"})], Local(device="cpu"))
    assert "[1/1] a failed: rate_hz is too high" in caplog.messages


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_stopping_the_caller_releases_all_locks(tmp_path, signal_number):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py", str(Path(sample_jobs.__file__).parent)]
    # A shell's background job would inherit an ignored SIGINT.
    with subprocess.Popen(
        command, cwd=tmp_path, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as script:
        try:
            wait_until(lambda: (tmp_path / "a").exists() and (tmp_path / "b").exists())
        finally:
            script.send_signal(signal_number)
    for name in "ab":
        with FileLock(tmp_path / f"{name}.lock", timeout=120):
            pass
    assert not (tmp_path / "c").exists()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Job("", "m:f"), "name = ''"),
        (lambda: Job("a", "m.f"), "module:function"),
        (lambda: Job("a", print), "function = .* must be a string"),
        (lambda: Job("a", "__main__:f"), "move it to a module"),
        (lambda: Job("a", "m:f", [1]), "arguments = .* must be a mapping"),
        (lambda: Job("a", "m:f", {"out": Path()}), "must be JSON"),
        (lambda: Job("a", "m:f", {"device": "cpu"}), "the runner chooses"),
        (lambda: Local(0), "processes = 0"),
        (lambda: Local(per_gpus=2), r"per_gpu\b"),
        (lambda: Local(device="cuda:99").assign_devices(1), "not on this machine"),
        (lambda: run_jobs([Job("a", "m:f")] * 2, Local()), "2 named 'a'"),
        (lambda: run_jobs(["a"], Local()), "jobs = .* a Job"),
        (lambda: run_jobs(None, Local()), "jobs = None"),
        (lambda: run_jobs([], Local(), None), "progress = None"),
        (lambda: Local().assign_devices("2"), "job_count = '2'"),
        (lambda: run_jobs([], Local), "give Local"),
    ],
)
def test_invalid_arguments_raise_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call()
