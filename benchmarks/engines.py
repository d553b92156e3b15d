"""The study's network through the Python API, compared with snnlab and Brian2."""

import math
from collections.abc import Iterator
from functools import cache

import torch

import pinglab
import simulators
from cases import (
    EXACT,
    INFER,
    INPUT_RATE_HZ,
    LOOP_OFF,
    RANK_ONE,
    STUDY_BATCH,
    TRAINABLE_LOOP,
    TRIAL,
    Case,
)
from compare import LOGIT_TOLERANCE, MIN_MATCHING_FRACTION, compute_matching_fraction
from metrics import Metric
from peak import measure_peak_flops
from pinglab.data import mnist_training
from pinglab.spec.spec import find_frozen_loop
from settings import Settings
from standalone import run_standalone
from timing import Measurement, Workload, measure_workloads

# With one long trial there is no majority to match, and a moved spike shifts the rest a little.
_TRIAL_TOLERANCE = 1e-2
_BRIAN2_DIGITS = 32
_BRIAN2_SPIKES_TOLERANCE = 0.02


def collect_metrics(settings: Settings) -> Iterator[Metric]:
    if settings.include_peers and not simulators.is_installed("snnlab"):
        raise pinglab.PinglabError(
            "snnlab is not installed; pip install -r benchmarks/requirements.txt, or use --no-peers"
        )

    @cache
    def measure_case(simulator: str, case: Case) -> Measurement:
        digits = mnist_training().first(1 if case is TRIAL else settings.get_size(STUDY_BATCH))
        weights = settings.weights[case.network]
        return measure_workloads(
            simulator,
            Workload(case, weights, digits, settings.get_min_seconds(5), settings.memory_gb),
        )

    for case in (EXACT, RANK_ONE, LOOP_OFF, INFER, TRIAL, TRAINABLE_LOOP):
        if not settings.is_selected(case.name):
            continue
        result = measure_case("pinglab", case)
        yield Metric(
            case.name, result.presentations_per_second, "per second", _describe_memory(result)
        )
        if case is EXACT:
            yield _compare_with_peak(result)
        if case is TRAINABLE_LOOP:
            slowdown = (
                measure_case("pinglab", EXACT).presentations_per_second
                / result.presentations_per_second
            )
            yield Metric(f"{case.name}: time", slowdown, "× the frozen loop")
        elif settings.include_peers:
            # snnlab has only the exact gradient.
            yield from _compare_with_snnlab(
                case, result, measure_case("snnlab", EXACT if case is RANK_ONE else case)
            )
            if case is INFER:
                yield from _compare_with_brian2(result, settings)


def _describe_memory(measurement: Measurement) -> str:
    return f"a batch of {measurement.batch} adds {measurement.added_gb:.2f} GB"


def _compare_with_snnlab(
    case: Case, result: Measurement, peer_result: Measurement
) -> Iterator[Metric]:
    tolerance = _TRIAL_TOLERANCE if case is TRIAL else LOGIT_TOLERANCE
    matching = compute_matching_fraction(result, peer_result, tolerance)
    agreement = f"{matching:.0%} of logits within {tolerance:g}"
    if matching < MIN_MATCHING_FRACTION:
        raise pinglab.PinglabError(f"{case.name}: snnlab ran a different network, with {agreement}")
    yield Metric(
        f"{case.name}: snnlab",
        peer_result.presentations_per_second,
        "per second",
        _describe_memory(peer_result),
    )
    ratio = result.presentations_per_second / peer_result.presentations_per_second
    yield Metric(f"{case.name}: speed", ratio, "× snnlab", agreement)


def _compare_with_peak(result: Measurement) -> Metric:
    spec = EXACT.spec
    weight_count = sum(
        math.prod(spec.weight_shape(spec.projection(p))) for p in find_frozen_loop(spec)
    )
    flop = 2 * weight_count * EXACT.duration_ms / spec.dt_ms
    peak = measure_peak_flops()
    note = f"{flop / 1e9:.2f} GFLOP per presentation, at a peak of {peak / 1e9:.0f} GFLOP/s"
    percentage = 100 * result.presentations_per_second * flop / peak
    return Metric(f"{EXACT.name}: share", percentage, "% of the products' bound", note)


def _compare_with_brian2(result: Measurement, settings: Settings) -> Iterator[Metric]:
    """Brian2 is fastest with one copy of the network, so its digits are presented sequentially."""
    spec, weights = INFER.spec, settings.weights["loop-on"]
    digit_count = settings.get_size(_BRIAN2_DIGITS)
    digits = mnist_training().first(digit_count).intensities()
    x = pinglab.poisson(digits, INPUT_RATE_HZ, INFER.duration_ms, spec.dt_ms)
    x = pinglab.Spikes.join_in_time(
        [x.take_presentations(row, row + 1) for row in range(digit_count)]
    )
    peer_result = run_standalone(spec, weights, x, "float32", result.threads)
    with torch.no_grad():
        expected = pinglab.compile(spec, weights=weights)(x).counts["e"].sum().item()
    relative_error = abs(peer_result.spikes["e"].n_spikes / expected - 1)
    agreement = f"E spikes within {relative_error:.2%}"
    if relative_error > _BRIAN2_SPIKES_TOLERANCE:
        raise pinglab.PinglabError(f"Brian2 ran a different network, with {agreement}")
    per_second = result.threads * digit_count / peer_result.seconds
    yield Metric(f"{INFER.name}: Brian2", per_second, "per second", f"{result.threads} processes")
    ratio = result.presentations_per_second / per_second
    yield Metric(f"{INFER.name}: speed against Brian2", ratio, "× Brian2", agreement)
