"""Submit through submitit, and poll with squeue, which needs no accounting database.

A job writes its result to a JSON file, so submitit's pickled results are never loaded.
"""

import hashlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pinglab.errors import InputError, PinglabError
from pinglab.experiments.jobs.runner import Job, LogCallback, build_job_environment, execute_job
from pinglab.io.files import write_atomically

if TYPE_CHECKING:
    from pinglab.experiments.jobs.slurm import Slurm

# Slurm's default MaxArraySize is 1,001.
_MAX_ARRAY_SIZE = 1000
_MAX_SQUEUE_ATTEMPTS = 10
MEMORY_OPTIONS = frozenset({"mem", "mem_per_cpu", "mem_per_gpu"})
_FINAL_STATES = (
    "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED GONE NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT"
)


class JobStatus(NamedTuple):
    """squeue's state and reason. The default stands for a job that squeue does not list."""

    state: str = "GONE"
    reason: str = ""

    @property
    def is_final(self) -> bool:
        return self.state in _FINAL_STATES.split()


class TaskResult(NamedTuple):
    """A node's report. `resumable` means that the job was interrupted and not requeued."""

    error: str | None
    resumable: bool = False

    def write_json(self, path: str) -> None:
        write_atomically(path, json.dumps(self._asdict()))


class _Task:
    """The callable that a node runs. Its `checkpoint` method lets submitit requeue it."""

    def __call__(self, job_json: str, device: str, result_path: str) -> None:
        _catch_requeue_failure(result_path)
        error = execute_job(job_json, device)
        TaskResult(error).write_json(result_path)
        if error is not None:
            sys.exit(error)  # So that Slurm's records show a failure too.

    def checkpoint(self, *arguments: str) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, *arguments)


def _catch_requeue_failure(result_path: str) -> None:
    """Wrap submitit's signal handler, which would raise scontrol's failure inside the job."""
    from submitit import JobEnvironment

    signal_number = signal.Signals[f"SIG{JobEnvironment.USR_SIG}"]
    requeue_job = signal.getsignal(signal_number)
    if not callable(requeue_job):
        return

    def handle_signal(*arguments: Any) -> None:
        try:
            requeue_job(*arguments)
        except (OSError, subprocess.SubprocessError) as error:
            message = "it reached its time limit or was preempted, and `scontrol requeue` failed"
            TaskResult(message, resumable=True).write_json(result_path)
            sys.exit(f"{message}: {error}")

    signal.signal(signal_number, handle_signal)


class SlurmQueue:
    """The Slurm jobs that are recorded in one directory."""

    def __init__(self, settings: "Slurm", progress: LogCallback) -> None:
        try:
            import submitit
        except ImportError:
            raise PinglabError(
                "running on Slurm needs submitit; install it with `pip install submitit`, or "
                "install pinglab with its `slurm` extra"
            ) from None
        for command in ("sbatch", "squeue", "srun"):
            if shutil.which(command) is None:
                raise PinglabError(
                    f"Slurm's {command} is not on the PATH; run this on a cluster's login node"
                )
        self._settings, self._progress = settings, progress
        fields = {"partition": settings.partition, "account": settings.account}
        options: dict[str, Any] = {key: value for key, value in fields.items() if value is not None}
        options |= {name.replace("-", "_"): value for name, value in settings.options.items()}
        self._cluster = _select_cluster(options)
        names = [*options, "array_inx", "clusters", "wait"]
        self._overridden_variables = {f"SBATCH_{name.upper()}" for name in names}
        (settings.folder / "jobs").mkdir(parents=True, exist_ok=True)
        self._executor = submitit.SlurmExecutor(settings.folder, settings.max_timeouts)
        self._executor.update_parameters(**_build_executor_parameters(settings, options))

    def submit_jobs(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, str]]:
        """Yield each job with its Slurm id."""
        for start in range(0, len(jobs), _MAX_ARRAY_SIZE):
            array_jobs = jobs[start : start + _MAX_ARRAY_SIZE]
            submitted = list(zip(array_jobs, self._submit_array(array_jobs), strict=True))
            # Yield first: the caller must learn every id even if a record cannot be written.
            yield from submitted
            for job, slurm_id in submitted:
                write_atomically(self._get_record_path(job, "id"), slurm_id)
            self._progress(
                f"Submitted {len(array_jobs)} to Slurm as job {get_array_id(submitted[0][1])}, "
                f"with logs in {self._settings.folder}"
            )

    def find_active_jobs(self, jobs: Sequence[Job]) -> list[tuple[Job, str, JobStatus]]:
        """The jobs that an earlier caller submitted and Slurm still has, with id and status."""
        paths = [(job, self._get_record_path(job, "id")) for job in jobs]
        recorded = [(job, path.read_text()) for job, path in paths if path.exists()]
        statuses = self.get_statuses([slurm_id for _, slurm_id in recorded])
        return [
            (job, slurm_id, status)
            for job, slurm_id in recorded
            if not (status := statuses.get(slurm_id, JobStatus())).is_final
        ]

    def get_statuses(self, slurm_ids: Collection[str]) -> dict[str, JobStatus]:
        """Statuses by Slurm id. Slurm purges a job some minutes after it ends."""
        arguments = ["--me", "--all", "--states=all", "--array", "--noheader", "--format=%i %T %r"]
        if slurm_ids:  # Selected by id, because an option or a site's plugin may change the name.
            arguments.append(f"--jobs={','.join(sorted(set(map(get_array_id, slurm_ids))))}")
        for _ in range(_MAX_SQUEUE_ATTEMPTS):
            result = self._run_command("squeue", *arguments)
            # Queried for a single purged job, squeue fails instead of listing nothing.
            if result.returncode == 0 or "Invalid job id" in result.stderr:
                rows = (line.split(maxsplit=2) for line in result.stdout.splitlines())
                return {row[0]: JobStatus(*row[1:]) for row in rows if row and row[0][0].isdigit()}
            self._progress(f"squeue failed: {result.stderr.strip()}")
            time.sleep(self._settings.poll_s)
        raise PinglabError(
            f"squeue failed {_MAX_SQUEUE_ATTEMPTS} times in a row. Submitted jobs keep "
            "running; repeat the command once Slurm responds"
        )

    def cancel_jobs(self, slurm_ids: Collection[str]) -> str:
        """Return scancel's error output, which is empty on success."""
        return self._run_command("scancel", *slurm_ids).stderr.strip() if slurm_ids else ""

    def read_result(self, job: Job) -> TaskResult | None:
        try:
            return TaskResult(**json.loads(self._get_record_path(job, "json").read_bytes()))
        except FileNotFoundError:
            return None

    def _run_command(self, program: str, *arguments: str) -> subprocess.CompletedProcess[str]:
        cluster_options = [f"--clusters={self._cluster}"] if self._cluster else []
        command = [program, *cluster_options, *arguments]
        with self._set_environment():
            return subprocess.run(command, capture_output=True, text=True, errors="replace")

    @contextmanager
    def _set_environment(self) -> Iterator[None]:
        """Remove the variables of the caller's own allocation, and those that filter jobs."""
        from submitit.helpers import clean_env

        retained = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(("SLURM_CONF", "SLURM_JWT", "SBATCH_"))
            and name not in self._overridden_variables
        }
        if self._cluster:
            retained["SLURM_CLUSTERS"] = self._cluster
        with clean_env([name for name in os.environ if name.startswith(("SQUEUE_", "SCANCEL_"))]):
            os.environ.update(retained)
            try:
                yield
            finally:
                for name in retained:
                    del os.environ[name]

    def _submit_array(self, jobs: Sequence[Job]) -> list[str]:
        from submitit.core.utils import FailedJobError, FailedSubmissionError

        device = "cuda" if self._settings.gpus else "cpu"
        calls = []
        for job in jobs:
            result_path = self._get_record_path(job, "json")
            result_path.unlink(missing_ok=True)
            calls.append((job.to_json(), device, str(result_path)))
        existing_files = self._find_temporary_files()
        try:
            with self._set_environment():
                submitted = self._executor.map_array(_Task(), *zip(*calls, strict=True))
        except (FailedJobError, FailedSubmissionError) as error:
            # submitit leaves a file for each job, and retries would exhaust an inode quota.
            for path in self._find_temporary_files() - existing_files:
                path.unlink(missing_ok=True)
            raise InputError(
                f"Slurm refused the jobs: {str(error).strip()}\n"
                "Check the partition, account and resources against the cluster's"
            ) from None
        return [slurm_job.job_id for slurm_job in submitted]

    def _find_temporary_files(self) -> set[Path]:
        patterns = "[0-9a-f]" * 32 + ".pkl", ".submission_file_*.sh"
        return {path for pattern in patterns for path in self._settings.folder.glob(pattern)}

    def _get_record_path(self, job: Job, suffix: str) -> Path:
        # A digest, since a name may contain any character, and may be reused with other arguments.
        # A Slurm id is valid on one cluster only.
        digest = _compute_digest(job.to_json() + self._cluster)
        return self._settings.folder / "jobs" / f"{digest}.{suffix}"


def get_array_id(slurm_id: str) -> str:
    return slurm_id.partition("_")[0]


def _select_cluster(options: Mapping[str, object]) -> str:
    """The cluster's name, or "" for the local one."""
    sources = [(f"options.{name}", options.get(name)) for name in ("clusters", "cluster")]
    sources += [(name, os.environ.get(name)) for name in ("SLURM_CLUSTERS", "SBATCH_CLUSTERS")]
    for source, value in sources:
        if value is False:
            break
        if value == "all" or "," in str(value):
            raise InputError(
                f"Slurm: {source} = {value!r} names several clusters, whose job ids can collide; "
                "name one with options={'clusters': NAME}, or --slurm-option clusters=NAME"
            )
        if value:
            return str(value)
    return ""


def _build_executor_parameters(settings: "Slurm", options: dict[str, Any]) -> dict[str, Any]:
    requests_memory = settings.memory_gb is not None and not any(map(options.get, MEMORY_OPTIONS))
    defaults = {
        "job_name": f"pinglab-{_compute_digest(str(settings.folder))}",
        "gres": "gpu:1" if settings.gpus else False,
        "mem": requests_memory and f"{round((settings.memory_gb or 0) * 1024)}M",
        "requeue": not options.get("no_requeue"),
    }
    variables = build_job_environment(settings.cpus).items()
    exports = [f"export {name}={shlex.quote(value)}" for name, value in variables]
    return {
        "time": settings.time_min,
        "cpus_per_task": settings.cpus,
        "array_parallelism": settings.at_once,
        "stderr_to_stdout": True,
        "wckey": None,
        "additional_parameters": {
            name: value for name, value in (defaults | options).items() if value is not False
        },
        "setup": [*settings.setup, *exports],
        # Some versions of srun do not inherit it.
        "srun_args": [f"--cpus-per-task={settings.cpus}"],
    }


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
