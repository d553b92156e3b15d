"""Functions for the job runners' tests to call in other processes."""

import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path

from filelock import FileLock

from pinglab.errors import InputError
from pinglab.io.files import write_atomically


def wait_until(condition, timeout_s=300):
    """The timeout only prevents a broken test from hanging."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout_s} s"
        time.sleep(0.02)
    return value


def record_environment(path, device, wait_for=()):
    """Write the device, thread count and pid to `path`, and wait until `wait_for` all exist."""
    thread_count = int(os.environ["OMP_NUM_THREADS"])
    record = {"device": device, "threads": thread_count, "pid": os.getpid()}
    write_atomically(path, json.dumps(record))
    wait_until(lambda: all(Path(other).exists() for other in wait_for))


def print_and_wait(acknowledgement_path, device):
    print("γ so far", file=sys.stderr)
    wait_until(Path(acknowledgement_path).exists)
    assert sys.stdin.read() == ""
    print("no newline", end="")


def fail_job(mode, device):
    if mode == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if mode == "exit":
        sys.exit(3)
    raise InputError("rate_hz is too high") if mode == "input" else KeyError("a bug")


def hold_lock(path, device):
    """Ignore interrupts, as a long kernel does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with FileLock(f"{path}.lock"):
        record_environment(path, device)
        time.sleep(600)


def signal_time_limit(path, signal_count, device):
    """In the first `signal_count` calls, receive the signal that precedes Slurm's time limit."""
    with Path(path).open("a") as calls:
        calls.write("call\n")
    if Path(path).read_text().count("call") <= signal_count:
        with contextlib.suppress(Exception):  # A job's own handler must not hide the signal.
            signal.raise_signal(signal.SIGUSR2)
        raise AssertionError("the job continued after SIGUSR2")


def train_with_pauses(run_directory, pause_after, device):
    """Train, and block after each epoch in `pause_after` until the test stops the process."""
    from small_training import RECIPE, make_small_spec, make_small_task

    import pinglab
    from pinglab.training import ProgressBar

    class PausingProgress(ProgressBar):
        def epoch_done(self, row):
            super().epoch_done(row)
            if row["epoch"] in pause_after:
                marker_path = f"{run_directory}.{row['epoch']}"
                record_environment(marker_path, device, wait_for=[f"{run_directory}.resume"])

    recipe = RECIPE.replace(epochs=4)
    pinglab.train(
        make_small_spec(),
        run_directory,
        recipe,
        make_small_task(),
        device=device,
        progress=PausingProgress(),
    )
