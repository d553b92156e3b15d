"""The Vogels–Abbott COBA network against Brian2's cpp_standalone: spikes, time and scaling."""

import multiprocessing
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import pinglab
from metrics import Metric, measure_min_time_s
from pinglab import measure
from settings import Settings
from standalone import run_standalone
from timing import get_peak_memory_gb

EXAMPLE = Path(__file__).parents[1] / "examples" / "coba.toml"


class Simulation(NamedTuple):
    seconds: float
    added_gb: float
    spikes: dict[str, pinglab.Spikes]


def build_coba(scale: int) -> pinglab.Spec:
    """The example with `scale` times the cells, and the same in-degree."""
    spec = pinglab.Spec.load(EXAMPLE)
    populations = [cells.replace(size=scale * cells.size) for cells in spec.hidden]
    connectivity = pinglab.FixedProbability(probability=0.02 / scale)
    projections = [projection.replace(connectivity=connectivity) for projection in spec.projections]
    return spec.replace(populations=populations, projections=projections)


def simulate_in_process(scale: int, duration_ms: float, dtype: str) -> Simulation:
    """Memory includes the connectivity and weights. Time covers one call that records spikes."""
    pinglab.compile(build_coba(1), dtype=dtype)(pinglab.silence(1), "spikes")  # Loads the kernels.
    before_gb = get_peak_memory_gb()
    model, spikes = pinglab.compile(build_coba(scale), dtype=dtype), {}

    def simulate() -> None:
        spikes.clear()
        spikes.update(model(pinglab.silence(duration_ms), "spikes").numpy().spikes)

    return Simulation(
        measure_min_time_s(simulate, duration_ms / 5000), get_peak_memory_gb() - before_gb, spikes
    )


def simulate_in_subprocess(scale: int, duration_ms: float, dtype: str) -> Simulation:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(simulate_in_process, (scale, duration_ms, dtype))


def find_divergence_ms(actual: pinglab.Spikes, expected: pinglab.Spikes) -> float:
    """The time of the first differing spike, or the duration if there is none."""
    differences = np.setxor1d(actual.indices, expected.indices)
    first_index = differences.min(initial=actual.n_steps * actual.n_cells)
    return float(first_index // actual.n_cells * actual.dt_ms)


def describe_activity(spikes: dict[str, pinglab.Spikes]) -> str:
    e = spikes["e"]
    return f"E at {measure.rate_hz(e):.2f} Hz, CV {float(measure.interval_statistics(e).cv):.3f}"


def collect_metrics(settings: Settings) -> Iterator[Metric]:
    duration_ms = settings.get_size(10_000, 100)
    for dtype in filter(settings.is_selected, ("float64", "float32")):
        small = simulate_in_subprocess(1, duration_ms, dtype)
        yield Metric(f"{dtype}: 4,000 cells", small.seconds, "s", describe_activity(small.spikes))
        if settings.include_peers:
            brian2 = run_standalone(build_coba(1), None, pinglab.silence(duration_ms), dtype)
            yield Metric(f"{dtype}: Brian2", brian2.seconds, "s", describe_activity(brian2.spikes))
            yield Metric(f"{dtype}: speed", brian2.seconds / small.seconds, "× Brian2")
            divergence_ms = min(
                find_divergence_ms(small.spikes[name], brian2.spikes[name]) for name in small.spikes
            )
            yield Metric(f"{dtype}: the same spikes for", divergence_ms, "ms")
        large = simulate_in_subprocess(10, duration_ms, dtype)
        name = f"{dtype}: 40,000 cells"
        yield Metric(f"{name}, time", large.seconds / small.seconds, "×", f"{large.seconds:.1f} s")
        if small.added_gb:
            growth = large.added_gb / small.added_gb
            yield Metric(f"{name}, memory", growth, "×", f"{large.added_gb:.2f} GB added")
