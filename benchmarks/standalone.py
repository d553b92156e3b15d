"""Brian2's cpp_standalone, in one or several concurrent processes."""

import multiprocessing
import tempfile
from collections.abc import Mapping
from typing import Any, NamedTuple

import pinglab

_BUILD_TIMEOUT_S = 900
_RUN_COUNT = 2


class StandaloneResult(NamedTuple):
    seconds: float  # as Brian2 reports it, without building and loading
    spikes: dict[str, pinglab.Spikes]


def run_standalone(
    spec: pinglab.Spec,
    weights: Mapping[str, Any] | None,
    x: pinglab.Spikes,
    dtype: str,
    process_count: int = 1,
) -> StandaloneResult:
    """Run the same simulation in every process, and return the fastest."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(process_count) as pool:
        arguments = spec, weights, x, dtype, manager.Barrier(process_count)
        return min(
            pool.starmap(_build_and_run, [arguments] * process_count, 1),
            key=lambda run: run.seconds,
        )


def _build_and_run(
    spec: Any, weights: Any, x: pinglab.Spikes, dtype: str, build_barrier: Any
) -> StandaloneResult:
    import brian2
    import numpy as np

    np.seterr(over="ignore")  # Brian2 compares its float32 state with 1e50.
    brian2.prefs.core.default_float_dtype = np.dtype(dtype).type
    brian2.set_device("cpp_standalone", build_on_run=False)
    circuit = pinglab.compile(spec, backend="brian2", weights=weights).build(x)
    circuit.run()
    with tempfile.TemporaryDirectory() as directory:
        brian2.device.build(directory, run=False)
        build_barrier.wait(_BUILD_TIMEOUT_S)
        times_s = []
        for _ in range(_RUN_COUNT):
            brian2.device.run(directory, with_output=False)
            times_s.append(brian2.device._last_run_time)
        spikes = {name: circuit.spikes(name) for name in circuit.spike_monitors}
    return StandaloneResult(min(times_s), spikes)
