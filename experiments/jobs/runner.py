"""What all runners share: `Job` and its execution, the `Runner` protocol, and `run_jobs`."""

import json
import logging
import os
import re
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Protocol, runtime_checkable

from pinglab.arguments import check_arguments
from pinglab.errors import InputError, PinglabError

logger = logging.getLogger(__name__)

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@check_arguments
@dataclass(frozen=True)
class Job:
    """The call `function(**arguments, device=...)` in another process.

    The function writes its results to files, and must resume from them if it is called again.

    Parameters
    ----------
    name
        Identifies the job in messages and in the failures of `run_jobs`.
    function
        "module:function", where the module is importable and is not `__main__`.
    arguments
        JSON-serializable keyword arguments, without "device".

    Raises
    ------
    InputError
        If `name` is empty, or another parameter is not as described.
    """

    name: str
    function: str
    arguments: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.name:
            raise InputError(f"Job: name = {self.name!r}: must not be empty")
        prefix = f"Job {self.name!r}: function = {self.function!r}"
        if not re.fullmatch(r"[\w.]+:[\w.]+", self.function):
            raise InputError(f"{prefix}: write it as 'module:function'")
        if self.function.startswith("__main__:"):
            raise InputError(f"{prefix}: other processes cannot import it; move it to a module")
        prefix = f"Job {self.name!r}: arguments"
        if "device" in self.arguments:
            raise InputError(f"{prefix} has 'device', which the runner chooses; remove it")
        try:
            self.to_json()
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{prefix} must be JSON: {error}; use strings, numbers, lists and dicts"
            ) from None

    def to_json(self) -> str:
        """Serialize the job as one line of JSON."""
        return json.dumps(vars(self))


def execute_job(job_json: str, device: str) -> str | None:
    """Run a job in this process. Return its error message, or None if it succeeded."""
    job = Job(**json.loads(job_json))
    try:
        resolve_name(job.function)(**job.arguments, device=device)
    except PinglabError as error:
        return str(error)
    except Exception as error:
        # A full disk needs no traceback, but a bug does.
        if not isinstance(error, OSError | MemoryError):
            traceback.print_exc()
        return "".join(traceback.format_exception_only(error)).strip()
    return None


def build_job_environment(thread_count: int) -> dict[str, str]:
    """Environment variables that give a job `thread_count` threads and the caller's `sys.path`."""
    python_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    return {"PYTHONPATH": python_path, **dict.fromkeys(_THREAD_VARIABLES, str(thread_count))}


LogCallback = Callable[[str], object]
JobResults = Generator[tuple[Job, str | None], None, None]


@runtime_checkable
class Runner(Protocol):
    """An executor of jobs, such as `Local` or `Slurm`."""

    def run(self, jobs: Sequence[Job], progress: LogCallback) -> JobResults:
        """Yield each job as it ends, with its error or None. Closing this stops the other jobs."""


def require_runner(runner: object) -> None:
    if isinstance(runner, type) or not isinstance(runner, Runner):
        raise InputError(f"runner = {runner!r}: give Local() or Slurm(folder)")


@check_arguments
def run_jobs(
    jobs: Iterable[Job], runner: Runner, progress: LogCallback = logger.info
) -> dict[str, str]:
    """Run every job. A job that fails or is killed stops no other.

    Parameters
    ----------
    jobs
        Jobs with unique names, which start in this order.
    runner
        `Local(...)` or `Slurm(...)`.
    progress
        Called with each message. The default logs it at INFO level.

    Returns
    -------
    dict
        The error message of each failed job, by name.

    Raises
    ------
    PinglabError
        If two jobs have the same name, or the runner cannot start or monitor the jobs.
    """
    jobs = list(jobs)
    require_runner(runner)
    for name, count in Counter(job.name for job in jobs).items():
        if count > 1:
            raise InputError(f"jobs has {count} named {name!r}; give each job a unique name")
    if not jobs:
        return {}

    errors = {}
    with closing(runner.run(jobs, progress)) as results:
        for ended_count, (job, error) in enumerate(results, 1):
            errors[job.name] = error
            status = "finished" if error is None else f"failed: {error}"
            progress(f"[{ended_count}/{len(jobs)}] {job.name} {status}")
    failures = {job.name: error for job in jobs if (error := errors[job.name]) is not None}
    if failures:
        progress(f"{len(failures)} of {len(jobs)} jobs failed: {', '.join(failures)}")
    return failures
