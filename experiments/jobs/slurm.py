"""The Slurm runner, which polls until every job has ended, and resubmits interrupted jobs."""

import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypedDict, Unpack

from pydantic import Field, ValidationInfo, field_validator

from pinglab.arguments.frozen import NOT_BOOL, Frozen, Positive
from pinglab.errors import PinglabError
from pinglab.experiments.jobs.local import PositiveInt
from pinglab.experiments.jobs.runner import Job, JobResults, LogCallback
from pinglab.experiments.jobs.slurm_queue import MEMORY_OPTIONS, JobStatus, SlurmQueue, get_array_id

_DEFAULT_MEMORY_GB = 8.0
# These change the job ids, or prevent sbatch from printing them immediately.
_UNSUPPORTED_OPTIONS = {"array", "parsable", "quiet", "test_only", "wait", "wrap"}
_MAX_SBATCH_FAILURES = 10
_MAX_UNLISTED_POLLS = 20
# Pending reasons that do not clear when other jobs end.
_BLOCKING_REASON = re.compile(
    r"PerJob|PerNode|Partition(Config|Inactive|NodeLimit|TimeLimit)|BadConstraints|Invalid"
    r"|NotAllowed|NeverSatisfied|QOSMin|[Hh]eld"
)


class _SlurmKeywords(TypedDict, total=False):
    partition: str | None
    account: str | None
    cpus: int
    gpus: int
    memory_gb: float | None
    time_min: int
    at_once: int
    max_timeouts: int
    max_kills: int
    poll_s: float
    options: Mapping[str, bool | int | str]
    setup: Sequence[str]


class Slurm(Frozen):
    """Run jobs as Slurm arrays, and restart those that are preempted, timed out or killed.

    Parameters
    ----------
    folder
        The directory for logs and submission records. Every node must be able to access it.
    partition, account
        By default, the cluster's.
    cpus, gpus, memory_gb, time_min
        The resources of each job; `gpus` is 0 or 1. `--mem` is omitted if `memory_gb` is None, or
        if `options` has `mem-per-cpu` or `mem-per-gpu`.
    at_once
        The maximum number of concurrent jobs in an array.
    max_timeouts, max_kills
        The maximum restarts of a job after a timeout or preemption, and after being killed.
    poll_s
        The interval between calls of `squeue`.
    options, setup
        Further sbatch options, and shell lines to run before each job.

    Raises
    ------
    InputError
        If a value is out of range, or `options` would prevent monitoring or request memory twice.
    """

    folder: Path
    partition: str | None = None
    account: str | None = None
    cpus: PositiveInt = 4
    gpus: Annotated[int, Field(ge=0, le=1), NOT_BOOL] = 0
    memory_gb: Positive | None = _DEFAULT_MEMORY_GB
    time_min: Annotated[int, Field(ge=3), NOT_BOOL] = 240
    at_once: PositiveInt = 256
    max_timeouts: Annotated[int, Field(ge=0), NOT_BOOL] = 20
    max_kills: Annotated[int, Field(ge=0), NOT_BOOL] = 2
    poll_s: Positive = 30.0
    options: dict[str, bool | int | str] = Field(default_factory=dict)
    setup: tuple[str, ...] = ()

    def __init__(self, folder: str | Path, **fields: Unpack[_SlurmKeywords]) -> None:
        super().__init__(folder=folder, **fields)

    @field_validator("folder")
    @classmethod
    def _resolve_directory(cls, directory: Path) -> Path:
        directory = directory.expanduser().resolve()
        if set(str(directory)) & set("%\\'"):
            raise ValueError("Slurm misreads %, \\ and ' in a path; choose another directory")
        return directory

    @field_validator("folder", "partition", "account", "options")
    @classmethod
    def _require_single_line(cls, value: Any) -> Any:
        # A second line would end the #SBATCH comment, and run as a command.
        texts = [*value, *value.values()] if isinstance(value, dict) else [value]
        if not all(str(text).isprintable() for text in texts):
            raise ValueError("must be printable text on one line")
        return value

    @field_validator("options")
    @classmethod
    def _check_options(cls, options: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        names = {name.replace("-", "_") for name, value in options.items() if value is not False}
        if unsupported := sorted(names & _UNSUPPORTED_OPTIONS):
            raise ValueError(f"with {unsupported[0]}, the jobs cannot be monitored; remove it")
        memory_requests = sorted(names & MEMORY_OPTIONS)
        if info.data.get("memory_gb") not in (None, _DEFAULT_MEMORY_GB) and "mem" not in names:
            memory_requests.append("memory_gb")
        if len(memory_requests) > 1:
            raise ValueError(f"{' and '.join(memory_requests)} exclude each other; give only one")
        return options

    def run(self, jobs: Sequence[Job], progress: LogCallback) -> JobResults:
        """Implement `Runner.run`."""
        return _SlurmMonitor(self, progress).run_jobs(jobs)


@dataclass
class _Submission:
    job: Job
    slurm_id: str
    # It was stopping before this call began, after an earlier caller's Ctrl-C for example.
    was_stopping: bool = False
    was_listed: bool = False
    state: str = "PENDING"
    final_poll_count: int = 0


class _SlurmMonitor:
    """The state of one call of `Slurm.run`."""

    def __init__(self, settings: Slurm, progress: LogCallback) -> None:
        self._settings, self._progress = settings, progress
        self._queue = SlurmQueue(settings, progress)
        self._active: dict[str, _Submission] = {}  # by job name
        self._unsubmitted: dict[str, Job] = {}
        self._restart_counts: Counter[tuple[str, str]] = Counter()  # by job name and limit
        self._sbatch_failure_count = 0
        self._has_submitted = False
        self._report_once = cache(progress)

    def run_jobs(self, jobs: Sequence[Job]) -> JobResults:
        for job, slurm_id, status in self._queue.find_active_jobs(jobs):
            is_stopping = status.state == "COMPLETING"
            self._active[job.name] = _Submission(job, slurm_id, is_stopping, was_listed=True)
        if self._active:
            self._has_submitted = True
            self._progress(
                f"{len(self._active)} of these jobs are in Slurm's queue already; waiting for them"
            )
        self._unsubmitted = {job.name: job for job in jobs if job.name not in self._active}
        try:
            while True:
                yield from self._submit_jobs()
                # The first poll directly follows sbatch, before Slurm can purge a short job.
                yield from self._poll_jobs()
                if not (self._active or self._unsubmitted):
                    return
                time.sleep(self._settings.poll_s)
        except (KeyboardInterrupt, GeneratorExit) as error:
            slurm_ids = [submission.slurm_id for submission in self._active.values()]
            error.add_note(
                self._queue.cancel_jobs(slurm_ids)
                or "The Slurm jobs were cancelled; repeat the command to resume them."
            )
            raise

    def _submit_jobs(self) -> JobResults:
        try:
            for job, slurm_id in self._queue.submit_jobs(list(self._unsubmitted.values())):
                self._active[job.name] = _Submission(job, slurm_id)
                del self._unsubmitted[job.name]
                self._has_submitted, self._sbatch_failure_count = True, 0
        except (PinglabError, OSError) as error:
            if not self._has_submitted:
                raise
            self._report_once(f"{error}\nThe submission is retried at each poll")
            # While jobs are active, the cause may be a per-user limit on queued jobs.
            self._sbatch_failure_count += not self._active
            if self._sbatch_failure_count >= _MAX_SBATCH_FAILURES:
                for name in list(self._unsubmitted):
                    yield self._unsubmitted.pop(name), str(error)

    def _poll_jobs(self) -> JobResults:
        submissions = list(self._active.values())
        if not submissions:
            return
        statuses = self._queue.get_statuses([submission.slurm_id for submission in submissions])
        for submission in submissions:
            status = statuses.get(submission.slurm_id, JobStatus())
            self._update_status(submission, status)
            if status.is_final:
                yield from self._handle_final_status(submission)
            elif status.state == "PENDING" and status.reason not in ("", "None"):
                self._report_pending_reason(get_array_id(submission.slurm_id), status.reason)

    def _update_status(self, submission: _Submission, status: JobStatus) -> None:
        if status.state != submission.state and status.state in ("PENDING", "RUNNING"):
            change = "was requeued" if status.state == "PENDING" else "is running"
            self._progress(f"{submission.job.name} {change}, as Slurm job {submission.slurm_id}")
        submission.was_listed |= status.state != "GONE"
        if submission.was_listed:
            submission.state = status.state
        submission.final_poll_count = submission.final_poll_count + 1 if status.is_final else 0

    def _handle_final_status(self, submission: _Submission) -> JobResults:
        job, slurm_id, state = submission.job, submission.slurm_id, submission.state
        result = self._queue.read_result(job)
        if result and not result.resumable:
            error = result.error
        elif state == "COMPLETED" and not result:
            error = None
        elif not (submission.was_listed or result):
            # It may be running, so a resubmission could run it twice.
            if submission.final_poll_count < _MAX_UNLISTED_POLLS:
                return
            error = (
                f"squeue has never listed Slurm job {slurm_id}, which may still be running; "
                "check its log before you submit it again"
            )
        elif submission.final_poll_count < 2:
            return  # A requeue passes through final states, and shared file systems lag.
        else:
            error = result.error if result else f"Slurm job {slurm_id} ended as {state}"
            if state == "GONE":  # In case squeue's listing was incomplete.
                self._queue.cancel_jobs([slurm_id])
            if self._claim_restart(submission, bool(result) or state in ("TIMEOUT", "PREEMPTED")):
                self._progress(f"{job.name}: {error}; submitting it again")
                self._unsubmitted[job.name] = self._active.pop(job.name).job
                return
        del self._active[job.name]
        yield job, error and f"{error} (log: {self._settings.folder}/{slurm_id}_0_log.out)"

    def _claim_restart(self, submission: _Submission, timed_out: bool) -> bool:
        """Count a restart against `max_timeouts` or `max_kills`, and return whether to restart."""
        if submission.was_stopping:
            return True
        if submission.state == "CANCELLED":
            return False
        limit = "max_timeouts" if timed_out else "max_kills"
        self._restart_counts[submission.job.name, limit] += 1
        return self._restart_counts[submission.job.name, limit] <= getattr(self._settings, limit)

    def _report_pending_reason(self, array_id: str, reason: str) -> None:
        message = f"Slurm job {array_id} is pending, with reason {reason}"
        if _BLOCKING_REASON.search(reason):
            message += (
                f". It cannot start as submitted: see `scontrol show job {array_id}`, or "
                "cancel it with Ctrl-C and change the partition, account or resources"
            )
        self._report_once(message)
