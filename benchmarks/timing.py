"""Time one simulator on one case, in a separate process to isolate its memory use."""

import contextlib
import gc
import multiprocessing
import os
import resource
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low
from time import perf_counter

import numpy as np
import psutil

import pinglab
import simulators
from cases import INPUT_RATE_HZ, Case
from pinglab.data import Dataset
from weights import Weights

# Long enough to compile every kernel, and too short to leave a batch's memory in the baseline.
WARM_UP_MS = 8.0
MIN_BATCHES = 2


@dataclass(frozen=True)
class Workload:
    case: Case
    weights: Weights
    digits: Dataset  # one batch
    min_seconds: float
    budget_gb: float


@dataclass(frozen=True)
class Measurement:
    engine: str
    threads: int
    batch_seconds: list[float]
    warm_up_seconds: float
    added_gb: float
    peak_gb: float
    logits: np.ndarray  # [batch, class]

    @property
    def batch(self) -> int:
        return len(self.logits)

    @property
    def presentations_per_second(self) -> float:
        """From the median batch, or the faster of two. A minimum would favour short batches."""
        return self.batch / median_low(self.batch_seconds)


def measure_workloads(
    simulator: str, *workloads: Workload, timeout_s: float | None = None
) -> Measurement:
    """Run `workloads` concurrently as one batch. Raises `TimeoutError` after `timeout_s`."""
    case_name = workloads[0].case.name
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pid = pool.submit(os.getpid)
        future = pool.submit(_measure_with_picklable_errors, simulator, workloads)
        try:
            return future.result(timeout_s)
        except TimeoutError:
            worker = psutil.Process(pid.result())
            for process in [*worker.children(recursive=True), worker]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            raise
        except BrokenProcessPool:
            raise pinglab.PinglabError(
                f"{simulator} died in {case_name}; if memory ran out, lower --memory-gb"
            ) from None


def _prepare_workload(
    name: str, workload: Workload
) -> tuple[simulators.Runner, Callable[[float], np.ndarray]]:
    """A runner, and a call that encodes and runs one batch of a given duration."""
    import torch

    simulator = simulators.load_simulator(name)
    digits = workload.digits.first(
        simulator.get_max_batch_size(workload.case, len(workload.digits), workload.budget_gb)
    )
    # Separate streams let networks run concurrently on one GPU.
    stream = None if workload.case.device == "cpu" else torch.cuda.Stream(workload.case.device)
    with torch.cuda.stream(stream):
        runner = simulator.build_runner(workload.case, workload.weights)

    def run_batch(duration_ms: float) -> np.ndarray:
        spikes = pinglab.poisson(
            digits.intensities(), INPUT_RATE_HZ, duration_ms, workload.case.spec.dt_ms
        )
        with torch.cuda.stream(stream):
            return runner(spikes, digits.labels)

    return runner, run_batch


def _measure_with_picklable_errors(name: str, workloads: Sequence[Workload]) -> Measurement:
    try:
        return _measure_in_process(name, workloads)
    except pinglab.PinglabError:
        raise
    # torch's compiler errors hold frames, which cannot be pickled.
    except Exception as error:
        raise RuntimeError(f"{name} raised {type(error).__name__}: {error}") from error


def _measure_in_process(name: str, workloads: Sequence[Workload]) -> Measurement:
    import torch

    # Reserve standard output for the report, whatever a compiler prints.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    workload, thread_pool = workloads[0], ThreadPoolExecutor(len(workloads))
    runners, batch_functions = zip(
        *(_prepare_workload(name, item) for item in workloads), strict=True
    )
    run_all = thread_pool.map if len(workloads) > 1 else map

    def time_batch(duration_ms: float) -> tuple[float, np.ndarray]:
        start = perf_counter()
        logits = list(run_all(lambda run_batch: run_batch(duration_ms), batch_functions))
        return perf_counter() - start, np.concatenate(logits)

    warm_up_seconds, _ = time_batch(WARM_UP_MS)
    if workload.case.device != "cpu":
        # CUDA graphs are captured for a duration, at its first or second batch.
        warm_up_seconds += sum(time_batch(workload.case.duration_ms)[0] for _ in range(2))
    gc.collect()
    baseline_gb = psutil.Process().memory_info().rss / 1e9
    batch_seconds: list[float] = []
    while len(batch_seconds) < MIN_BATCHES or sum(batch_seconds) < workload.min_seconds:
        seconds, logits = time_batch(workload.case.duration_ms)
        batch_seconds.append(seconds)
    peak_gb = get_peak_memory_gb()
    if workload.case.device != "cpu":
        baseline_gb, peak_gb = 0.0, torch.cuda.max_memory_allocated(workload.case.device) / 1e9
    return Measurement(
        engine=runners[0].engine,
        threads=torch.get_num_threads(),
        batch_seconds=batch_seconds,
        warm_up_seconds=warm_up_seconds,
        added_gb=max(peak_gb - baseline_gb, 0.0),
        peak_gb=peak_gb,
        logits=logits,
    )


def get_peak_memory_gb() -> float:
    """The peak resident memory of this process."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9
    # On Linux, `ru_maxrss` starts at the parent's peak.
    kibibytes = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return int(kibibytes) * 1024 / 1e9
