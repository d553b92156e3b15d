"""Run jobs in worker processes on this machine's cores and GPUs.

A worker reads jobs from standard input, one per line. That pipe closes however the parent ends, and
the worker then exits, so no orphan holds a run's lock.

No library pool fits. Busy workers of `concurrent.futures`, loky 3.7 and pebble 5.2 outlive a killed
parent, and none streams a job's output. `concurrent.futures` and pebble import the user's script
again unless they fork, which CUDA forbids. In loky, one killed worker fails the other jobs.
"""

import _thread
import json
import math
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import TYPE_CHECKING, Annotated, TypedDict, Unpack

from pydantic import Field

from pinglab.arguments import check_arguments
from pinglab.arguments.frozen import NOT_BOOL, Frozen
from pinglab.experiments.jobs import runner
from pinglab.experiments.jobs.runner import Job, JobResults, LogCallback
from pinglab.io.cgroups import get_cgroup_cpu_quota
from pinglab.io.memory import get_available_memory

if TYPE_CHECKING:
    import torch

PositiveInt = Annotated[int, Field(ge=1), NOT_BOOL]
_BYTES_PER_PROCESS = 2e9
# The prefix of the output line that holds a job's error as JSON.
_RESULT_MARKER = "\0ended "
_SHUTDOWN_TIMEOUT_S = 1.0
# A worker's output lines, followed by None once it has exited.
_OutputQueue = SimpleQueue[tuple["Worker", str | None]]


class _LocalKeywords(TypedDict, total=False):
    per_gpu: int


class Local(Frozen):
    """Run jobs in worker processes on this machine, which share the caller's torch threads.

    Parameters
    ----------
    processes
        The maximum number of concurrent jobs. The default is one per core, limited to one per 2 GB
        of free memory, and at least one per GPU.
    device
        "auto" (every GPU, or else the CPU), "cpu", "cuda" (every GPU), "cuda:N" or "mps".
    per_gpu
        The maximum number of concurrent jobs on one GPU.

    Raises
    ------
    InputError
        If `processes` or `per_gpu` is not a positive integer.
    """

    processes: PositiveInt | None = None
    device: str = "auto"
    per_gpu: PositiveInt = 4

    def __init__(
        self,
        processes: int | None = None,
        device: "torch.device | str" = "auto",
        **fields: Unpack[_LocalKeywords],
    ) -> None:
        super().__init__(processes=processes, device=str(device), **fields)

    @check_arguments
    def assign_devices(self, job_count: int) -> list[str]:
        """Return the device of each worker. Raises `InputError` if `device` does not exist."""
        from pinglab.backends.torch.devices import list_devices

        devices = list_devices(self.device)
        memory_limit = int(get_available_memory() // _BYTES_PER_PROCESS)
        process_count = self.processes or max(min(_count_cores(), memory_limit), len(devices))
        if devices != ["cpu"]:
            process_count = min(process_count, self.per_gpu * len(devices))
        return [devices[index % len(devices)] for index in range(min(process_count, job_count))]

    def run(self, jobs: Sequence[Job], progress: LogCallback) -> JobResults:
        """Implement `Runner.run`."""
        devices = self.assign_devices(len(jobs))
        thread_counts = allocate_threads(_count_cores(), len(devices), len(jobs))
        pending = deque(zip(jobs, thread_counts, strict=True))
        # A single worker can draw its progress bar on the terminal.
        inherit_stderr = len(devices) == 1 and sys.stderr.isatty()
        output_queue = _OutputQueue()
        active_jobs: dict[Worker, Job] = {}
        workers: list[Worker] = []

        def start_next_job(device: str, worker: Worker | None = None) -> None:
            # Reusing a worker saves importing torch and loading the kernels.
            if worker and not (pending and pending[0][1] == worker.thread_count):
                worker.request_shutdown()
                worker = None
            if pending:
                job, thread_count = pending.popleft()
                if worker is None:
                    worker = Worker(device, thread_count, output_queue, inherit_stderr)
                    workers.append(worker)
                active_jobs[worker] = job
                worker.submit_job(job)
                threads = f"{thread_count} thread{'s' * (thread_count > 1)}"
                progress(f"{job.name} started on {device}, with {threads}")

        try:
            for device in devices:
                start_next_job(device)
            while active_jobs:
                worker, line = output_queue.get()
                if worker not in active_jobs:
                    continue
                if line is None:
                    yield active_jobs.pop(worker), worker.wait_for_exit()
                    start_next_job(worker.device)
                elif line.startswith(_RESULT_MARKER):
                    error = json.loads(line.removeprefix(_RESULT_MARKER))
                    yield active_jobs.pop(worker), error
                    if error is not None:
                        # A failure, such as a CUDA error, may leave the process unusable.
                        worker.request_shutdown()
                    start_next_job(worker.device, worker if error is None else None)
                elif line:
                    progress(f"{active_jobs[worker].name}: {line}")
        finally:
            for worker in workers:
                worker.request_shutdown()
            for worker in workers:
                worker.wait_for_exit()


def allocate_threads(core_count: int, process_count: int, job_count: int) -> list[int]:
    """Each job's thread count. Jobs run in rounds, and a smaller last round gets more threads."""
    remainder = job_count % process_count
    round_sizes = [process_count] * (job_count - remainder) + [remainder] * remainder
    return [math.ceil(core_count / size) for size in round_sizes]


def _count_cores() -> int:
    """The caller's thread count, so that OMP_NUM_THREADS limits all jobs together."""
    import torch

    # torch follows the CPU affinity mask, but not a container's CPU quota.
    return math.ceil(min(torch.get_num_threads(), get_cgroup_cpu_quota()))


class Worker:
    """The parent's handle of a process that runs `serve_jobs`."""

    def __init__(
        self, device: str, thread_count: int, output_queue: _OutputQueue, inherit_stderr: bool
    ) -> None:
        self.device, self.thread_count = device, thread_count
        code = f"from {__name__} import serve_jobs; serve_jobs({device!r})"
        environment = runner.build_job_environment(thread_count) | {"PYTHONIOENCODING": "utf-8"}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", code],
            env=os.environ | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if inherit_stderr else subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        Thread(target=self._forward_output, args=(output_queue,), daemon=True).start()

    def submit_job(self, job: Job) -> None:
        with suppress(BrokenPipeError):  # The output queue reports the exit.
            print(job.to_json(), file=self._input, flush=True)

    def request_shutdown(self) -> None:
        with suppress(BrokenPipeError):
            self._input.close()

    def wait_for_exit(self) -> str:
        """Stop the process, killing it after a timeout, and describe its exit status."""
        self.request_shutdown()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2 * _SHUTDOWN_TIMEOUT_S)
        self._process.kill()
        status = self._process.wait()
        if status >= 0:
            return f"its process exited with status {status}"
        hint = "; if memory ran out, use fewer processes" if -status == signal.SIGKILL else ""
        return f"its process was killed by signal {-status} ({signal.strsignal(-status)}){hint}"

    def _forward_output(self, output_queue: _OutputQueue) -> None:
        with self._output:
            for line in self._output:
                output_queue.put((self, line.rstrip()))
        output_queue.put((self, None))


def serve_jobs(device: str) -> None:
    job_queue: SimpleQueue[str | None] = SimpleQueue()
    # A job that reads standard input must not consume the next job.
    pipe_fd = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with suppress(KeyboardInterrupt, BrokenPipeError):
        Thread(target=_receive_jobs, args=(pipe_fd, job_queue), daemon=True).start()
        for job_json in iter(job_queue.get, None):
            error_json = json.dumps(runner.execute_job(job_json, device))
            # One write, so that output from a job's leftover thread cannot split the line.
            print(f"\n{_RESULT_MARKER}{error_json}\n", end="", file=sys.__stdout__, flush=True)


def _receive_jobs(pipe_fd: int, job_queue: SimpleQueue[str | None]) -> None:
    with os.fdopen(pipe_fd) as lines:
        for line in lines:
            job_queue.put(line)
    # Interrupt first, so that the job can remove its partial files and restore the terminal.
    _thread.interrupt_main()
    job_queue.put(None)
    time.sleep(_SHUTDOWN_TIMEOUT_S)
    os._exit(1)
