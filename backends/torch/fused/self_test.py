"""Compare the Triton kernels with the eager engine at their first use on a device.

Kernels are compiled for each spec's sizes, so this checks the GPU and the compiler, not a spec.
"""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pinglab.backends import comparison
from pinglab.backends.torch.eager import engine
from pinglab.backends.torch.fused.autograd import run_kernels
from pinglab.backends.torch.fused.interface import Kernels
from pinglab.backends.torch.interface import finalize_activity
from pinglab.backends.torch.lowering import LoweredSpec, lower_spec, with_rank_one
from pinglab.errors import PinglabError
from pinglab.interventions.transmission import Delete, Insert, Intervention
from pinglab.io.cache import read_pass, write_pass
from pinglab.io.source_digest import digest_sources, read_sources
from pinglab.simulation.request import Request, make_request
from pinglab.simulation.result import Result
from pinglab.simulation.stimuli import poisson
from pinglab.spec import FixedInDegree, Projection, Spec, Uniform, draw_weights, ping_classifier
from pinglab.spec.spec import find_frozen_loop

# Validation's tolerances, and a limit relative to each array's largest value.
TOLERANCES = {
    dtype: replace(comparison.get_tolerances(dtype), peak_fraction=peak_fraction)
    for dtype, peak_fraction in [(torch.float32, 2e-4), (torch.float64, 1e-9)]
}
_BATCH = 7
_DURATION_MS = 16.0  # three chunks
_CACHE_NAMESPACE = "first-use"

_LOCK = threading.Lock()
_passed: set[tuple[torch.device, torch.dtype]] = set()


class FusedEngineError(PinglabError):
    """The fused engine failed its self-test on this device."""


def load_gpu_kernels(prototype: Tensor) -> Kernels:
    """Import the kernels, and test them once for the dtype and device of `prototype`."""
    device, dtype = prototype.device, prototype.dtype
    with _LOCK:
        try:
            from pinglab.backends.torch.fused import gpu as kernels

            if (device, dtype) not in _passed:
                key = _build_cache_key(device, dtype)
                if read_pass(_CACHE_NAMESPACE, key) is None:
                    with torch.inference_mode(False), torch.enable_grad():
                        _check(kernels, prototype.detach().clone())
                    write_pass(_CACHE_NAMESPACE, key)
                _passed.add((device, dtype))
        # Triton raises many error types, for a missing C compiler, an old driver or an old GPU.
        except Exception as error:
            raise FusedEngineError(
                f"the fused engine failed its self-test on {device} in {dtype}: "
                f"{str(error).strip() or type(error).__name__}\n"
                "Use `--engine eager` (engine='eager' in Python), or `--device cpu`."
            ) from error
    return kernels


def _build_cache_key(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    import triton

    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
        "dtype": str(dtype),
        "source": digest_sources(read_sources()),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "triton": triton.__version__,
        "interpreted": triton.knobs.runtime.interpret,
    }


def _build_spec() -> Spec:
    """The study's circuit, firing from the first step, with every kernel feature."""
    spec = ping_classifier(n_in=37, n_e=1060, n_i=45, n_out=5, dt_ms=0.2, damping=20)
    spec = spec.with_population("e", initial_mv=np.linspace(-95, -47, 1060).tolist())
    spec = spec.with_population(
        "i",
        initial_mv=np.linspace(-70, -47, 45),
        capacitance_nf=np.linspace(0.4, 0.6, 45),
        adaptation_us={"gaba": 0.1},
    )
    spec = spec.with_projection("w_in", init=Uniform(high=0.04), delay_ms=0.2)
    spec = spec.with_projection("w_ei", init=Uniform(high=0.06))
    sparse = Projection(
        name="w_ii",
        source="i",
        target="i",
        receptor="gaba",
        connectivity=FixedInDegree(in_degree=3),
        delay_ms=0.2,
        trainable=True,
        init=Uniform(high=1),
    )
    return spec.replace(projections=(*spec.projections, sparse))


def _check(kernels: Kernels, prototype: Tensor) -> None:
    spec = _build_spec()
    exact, record = lower_spec(spec), comparison.RECORD
    interventions = [Delete(population="e", probability=0.3), Insert(population="i", rate_hz=200)]

    def build_request(
        record: Sequence[str], seed: int = 0, interventions: Sequence[Intervention] = ()
    ) -> Request:
        x = poisson(np.ones((_BATCH, spec.n_channels)), 400, _DURATION_MS, spec.dt_ms, seed)
        return make_request(spec, x, record, None, 8, interventions)

    # Training records no traces, and on a GPU its later batches replay a CUDA graph.
    seeds = range(3 if prototype.is_cuda else 1)
    for name, lowered, request in [
        ("exact", exact, build_request(record)),
        ("rank-one", with_rank_one(exact, find_frozen_loop(spec)), build_request(record)),
        ("interventions", exact, build_request(record, interventions=interventions)),
        *((f"no traces, seed {seed}", exact, build_request(["spikes"], seed)) for seed in seeds),
    ]:
        if failure := _find_failure(kernels, prototype, spec, lowered, request):
            raise PinglabError(f"{failure} ({name})")


def _find_failure(
    kernels: Kernels, prototype: Tensor, spec: Spec, lowered: LoweredSpec, request: Request
) -> str | None:
    """Run `request` on `kernels` and on eager in float64, and describe the first mismatch."""
    arrays, results, parameters = draw_weights(spec, 0), [], []
    trainable = [p.name for p in spec.projections if p.trainable and not request.transmissions]
    for engine_name, run_prototype in [("fused", prototype), ("eager", prototype.double())]:
        run = partial(run_kernels, kernels) if engine_name == "fused" else engine.run
        weights = {name: torch.tensor(values).to(run_prototype) for name, values in arrays.items()}
        parameters.append({name: weights[name].requires_grad_() for name in trainable})
        fields = dict(vars(finalize_activity(run(lowered, weights, request, run_prototype))))
        logits = fields.pop("output_sums")["out"] / request.n_steps
        results.append(
            Result(logits, **fields, engine=engine_name, n_steps=request.n_steps, dt_ms=spec.dt_ms)
        )
    actual, expected = results
    tolerances = TOLERANCES[prototype.dtype]
    # Without traces, or under interventions, a moved spike cannot be traced to rounding. So one
    # presentation with a moved spike is allowed in float32, and is not compared.
    mask = comparison.agreeing_steps(actual, expected) == request.n_steps
    if (n_moved := np.count_nonzero(~mask)) > int(tolerances.spikes_may_move) or not mask.any():
        return f"spikes differ from eager's in {n_moved} of {_BATCH} presentations"
    failure = comparison.ResultComparison(spec, actual, expected, tolerances, mask).run().failure
    if failure or not trainable:
        return failure
    rows = np.flatnonzero(mask).tolist()
    fused, eager = (
        _compute_gradients(*pair, rows) for pair in zip(results, parameters, strict=True)
    )
    return comparison.compare_gradient_arrays(fused, eager, tolerances).failure


def _compute_gradients(
    result: Result[Tensor], parameters: Mapping[str, Tensor], rows: list[int]
) -> dict[str, Tensor]:
    """The gradients of a loss that depends on every array of the presentations `rows`."""
    conductances = [g for by_receptor in result.conductance.values() for g in by_receptor.values()]
    arrays = [result.logits, *result.counts.values(), *result.voltage.values(), *conductances]
    arrays = [array[..., rows, :].double() for array in arrays]
    # Each array is normalised to a mean of 1, so that none dominates the gradient.
    losses = [(array / array.detach().abs().mean()).square().mean() for array in arrays]
    gradients = torch.autograd.grad(torch.stack(losses).sum(), list(parameters.values()))
    return dict(zip(parameters, gradients, strict=True))
