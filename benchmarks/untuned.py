"""Cases that the kernels were not tuned on, each as a multiple of the standard case's cost.

The standard case, run with and without input, gives the time per cell-step and per synaptic event.
Training is predicted at the standard case's multiple of inference.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

import pinglab
from cases import INPUT_RATE_HZ, NETWORKS
from metrics import Metric, measure_min_time_s
from pinglab import interventions, measure
from pinglab.data import mnist_training
from settings import Settings
from weights import Weights

_LOOP_ON = NETWORKS["loop-on"]


@dataclass(frozen=True)
class Variant:
    spec: pinglab.Spec = _LOOP_ON
    batch: int = 96
    duration_ms: float = 200.0
    rate_hz: float = INPUT_RATE_HZ
    dtype: str = "float32"
    record: tuple[str, ...] = ()
    # Called with the I cells' baseline spikes. No gradient is defined through interventions.
    intervene: Callable[[pinglab.Spikes], list[Any]] | None = None
    is_training: bool = True


def _build_sized_variant(n_e: int, n_i: int, **fields: Any) -> Variant:
    return Variant(pinglab.ping_classifier(n_e=n_e, n_i=n_i), **fields)


def _build_recurrent_spec() -> pinglab.Spec:
    init = pinglab.Normal(mean=0.1, sd=0.01, divide_by_fan_in=True)
    recurrent = pinglab.Projection(
        name="w_ee", source="e", target="e", receptor="ampa", init=init, delay_ms=2.0
    )
    spec = _LOOP_ON.replace(projections=(*_LOOP_ON.projections, recurrent))
    return spec.with_projection("w_ei", delay_ms=0.5).with_projection("w_ie", delay_ms=1.0)


def _build_sparse_spec() -> pinglab.Spec:
    spec, connectivity = _LOOP_ON, pinglab.FixedProbability(probability=0.1)
    for name in "w_ei", "w_ie":
        spec = spec.with_projection(name, connectivity=connectivity)
    return spec


def _build_adaptive_spec() -> pinglab.Spec:
    thresholds = pinglab.Uniform(low=-52, high=-48)
    return _LOOP_ON.with_population("e", threshold_mv=thresholds, adaptation_us={"gaba": 0.02})


def _build_intervention_variant(intervene: Callable[[pinglab.Spikes], list[Any]]) -> Variant:
    return Variant(intervene=intervene, is_training=False)


def _build_jitter_variant(jitter_class: Any) -> Variant:
    return _build_intervention_variant(
        lambda i: [interventions.Replay("i", spikes=i), jitter_class("i", sigma_ms=14)]
    )


VARIANTS = {
    "1,001 + 251 cells": _build_sized_variant(1001, 251),
    "100 cells": _build_sized_variant(80, 20),
    "10,000 cells": _build_sized_variant(8000, 2000, batch=12, duration_ms=30.0),
    "A batch of 1": Variant(batch=1),
    "A batch of 1,000": Variant(batch=1000, duration_ms=50.0),
    "10-s trials": Variant(batch=2, duration_ms=10_000.0),
    "dt 0.05 ms": Variant(pinglab.ping_classifier(dt_ms=0.05), duration_ms=100.0),
    "dt 0.6 ms": Variant(pinglab.ping_classifier(dt_ms=0.6), duration_ms=198.0),
    "Dense firing": Variant(_LOOP_ON.with_projection("w_ie", receptor="ampa"), duration_ms=50.0),
    "E→E and delays": Variant(_build_recurrent_spec(), duration_ms=100.0),
    "A sparse loop": Variant(_build_sparse_spec(), duration_ms=100.0),
    "Adaptation, per-cell thresholds": Variant(_build_adaptive_spec(), duration_ms=100.0),
    "float64": Variant(dtype="float64", duration_ms=100.0),
    "Recording spikes": Variant(record=("spikes",)),
    "Recording voltages": Variant(record=("voltage",), batch=24),
    "A trainable loop": Variant(pinglab.ping_classifier(train_loop=True)),
    "The count readout": Variant(pinglab.ping_classifier(readout="count"), duration_ms=100.0),
    "Deletion": _build_intervention_variant(
        lambda _: [interventions.Delete(name, probability=0.5) for name in "ei"]
    ),
    "Insertion": _build_intervention_variant(
        lambda _: [interventions.Insert(name, rate_hz=15) for name in "ei"]
    ),
    "Replay": _build_intervention_variant(lambda i: [interventions.Replay("i", spikes=i)]),
    "Independent jitter": _build_jitter_variant(interventions.IndependentJitter),
    "Group jitter": _build_jitter_variant(interventions.GroupJitter),
}


@dataclass(frozen=True)
class Cost:
    cell_steps: int
    events: int
    inference_s: float
    training_s: float | None


def collect_metrics(settings: Settings) -> Iterator[Metric]:
    standard = _measure_cost(Variant(), settings)
    silent = _measure_cost(Variant(rate_hz=0.0, is_training=False), settings)
    cell_step_s = silent.inference_s / silent.cell_steps
    event_s = max(standard.inference_s - silent.inference_s, 0) / standard.events
    assert standard.training_s is not None
    training_factor = standard.training_s / standard.inference_s
    yield Metric("A cell-step", cell_step_s * 1e9, "ns")
    yield Metric("A synaptic event", event_s * 1e9, "ns")
    yield Metric("Training", training_factor, "× inference")
    for name, variant in VARIANTS.items():
        if not settings.is_selected(name):
            continue
        cost = _measure_cost(variant, settings)
        predicted_s = cost.cell_steps * cell_step_s + cost.events * event_s
        for mode, seconds, factor in [
            ("infer", cost.inference_s, 1.0),
            ("train", cost.training_s, training_factor),
        ]:
            if seconds is not None:
                ratio, note = seconds / (predicted_s * factor), f"{seconds * 1e3:,.1f} ms"
                yield Metric(f"{name}: {mode}", ratio, "× standard", note)


def _tile_weights(spec: pinglab.Spec, trained: Weights) -> Weights:
    """The trained weights, repeated over the E cells. Any other projection is drawn."""
    cells = np.arange(spec.population("e").size) % len(trained["w_out"])
    return {"w_in": trained["w_in"][:, cells], "w_out": trained["w_out"][cells]}


def _measure_cost(variant: Variant, settings: Settings) -> Cost:
    spec = variant.spec
    if settings.is_rehearsal:
        variant = replace(variant, batch=min(variant.batch, 2), duration_ms=6.0)
    weights = _tile_weights(spec, settings.weights["loop-on"])
    model = pinglab.compile(spec, weights=weights, dtype=variant.dtype)
    digits = mnist_training().first(variant.batch)
    labels = torch.tensor(digits.labels).long()

    def encode_digits() -> pinglab.Spikes:
        return pinglab.poisson(
            digits.intensities(), variant.rate_hz, variant.duration_ms, spec.dt_ms
        )

    active_interventions = []
    if variant.intervene:
        active_interventions = variant.intervene(
            model(encode_digits(), "spikes:i").numpy().spikes["i"]
        )

    @torch.no_grad()
    def run_inference() -> pinglab.Result:
        return model(encode_digits(), variant.record, interventions=active_interventions)

    def run_training(x: pinglab.Spikes) -> None:
        torch.nn.functional.cross_entropy(model(x, variant.record).logits, labels).backward()

    operations = measure.synaptic_operations(spec, x := encode_digits(), run_inference())
    run_training(x.take_steps(0, 2))  # Loads the kernel.
    return Cost(
        variant.batch * x.n_steps * sum(cells.size for cells in spec.hidden),
        int(sum(counts.sum() for counts in operations.values())),
        measure_min_time_s(run_inference, settings.get_min_seconds(0.3)),
        measure_min_time_s(lambda: run_training(encode_digits()), settings.get_min_seconds(0.3))
        if variant.is_training
        else None,
    )
