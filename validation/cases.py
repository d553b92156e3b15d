"""The built-in cases: networks from one cell up to the study's classifier, and interventions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from pinglab.backends import compile
from pinglab.backends.comparison import RECORD
from pinglab.interventions import (
    Delete,
    GroupJitter,
    IndependentJitter,
    Insert,
    InsertProjection,
    Replay,
    ScaleProjection,
    rewire,
    stream,
)
from pinglab.interventions.transmission import Intervention
from pinglab.simulation.result import Result
from pinglab.simulation.spikes import Spikes
from pinglab.spec import (
    ConductanceLIF,
    Constant,
    Edges,
    FixedInDegree,
    FixedProbability,
    Input,
    OutputLIF,
    Projection,
    Receptor,
    Spec,
    Uniform,
    ping_classifier,
)
from pinglab.validation.compare import compare_results
from pinglab.validation.probe import Probe, make_probe
from pinglab.validation.report import Case, Check

FULL_SIZE_DTS_MS = (0.05, 0.1, 0.2, 0.3, 0.6)
_RECEPTORS = (
    Receptor(name="ampa", tau_ms=2.0, reversal_mv=0.0),
    Receptor(name="gaba", tau_ms=6.0, reversal_mv=-80.0),
    Receptor(name="slow", tau_ms=40.0, reversal_mv=-10.0),
)


class ValidationCase(NamedTuple):
    name: str
    spec: Spec
    duration_ms: float = 50.0


def build_validation_cases() -> list[ValidationCase]:
    return build_small_cases() + [
        ValidationCase(f"full size, dt {dt_ms} ms", ping_classifier(dt_ms=dt_ms), 200.0)
        for dt_ms in FULL_SIZE_DTS_MS
    ]


def build_small_cases() -> list[ValidationCase]:
    sizes: dict[str, Any] = {"n_in": 30, "n_e": 37, "n_i": 9, "n_out": 3, "train_loop": True}
    count_readout = ping_classifier(**sizes, readout="count", dt_ms=0.2)
    # The preset's readout weights suit a thousand cells.
    count_readout = count_readout.with_projection("w_out", init=Uniform(high=2.0))
    return [
        ValidationCase("single cells", _build_single_cells()),
        ValidationCase("exactly on threshold", _build_threshold_tie()),
        ValidationCase("single synapses", _build_single_synapses()),
        ValidationCase("small loop, mean readout", ping_classifier(**sizes)),
        ValidationCase("small loop, count readout", count_readout),
        ValidationCase("general graph", build_general_graph()),
        ValidationCase("sparse, adaptive and varied", _build_heterogeneous_graph()),
    ]


def _connect(
    source: str, target: str, receptor: str | None, high: float, **fields: Any
) -> Projection:
    fields = {"init": Uniform(low=high / 2, high=high), "trainable": True, **fields}
    name = "_".join(filter(None, [source, target, receptor]))
    return Projection(name=name, source=source, target=target, receptor=receptor, **fields)


def _build_single_cells() -> Spec:
    """Tonic drive alone: regular firing, firing at the refractory limit, and at every step."""
    return Spec(
        receptors=_RECEPTORS,
        populations=(
            ConductanceLIF(
                name="regular",
                size=3,
                tonic_us={"ampa": 0.08, "gaba": 0.02},
                refractory_ms=2.0,
                reset_mv=-70.0,
                initial_mv=(-75.0, -60.0, -45.0),
            ),
            ConductanceLIF(name="saturated", size=1, tonic_us={"ampa": 50.0}, refractory_ms=1.2),
            ConductanceLIF(name="unheld", size=1, tonic_us={"ampa": 50.0}),
        ),
    )


def _build_threshold_tie() -> Spec:
    """These values are exact in floating point, so `>` in place of `≥` loses spikes."""
    return Spec(
        dt_ms=0.5,
        populations=(
            Input(name="in", size=4),
            ConductanceLIF(
                name="cell",
                size=1,
                leak_reversal_mv=0.0,
                threshold_mv=0.0,
                reset_mv=-100.0,
                leak_us=0.01,
            ),
            # β underflows to 0, so each spike brings the state to exactly 0.5 / dt = 1.
            OutputLIF(name="out", size=4, tau_ms=1e-4, readout="count"),
        ),
        projections=(
            _connect("in", "out", None, 1.0, init=Constant(value=0.5), connectivity="one_to_one"),
        ),
    )


def _build_single_synapses() -> Spec:
    """One channel onto one cell, and onto an output that stays above threshold after a reset."""
    return Spec(
        receptors=_RECEPTORS,
        populations=(
            Input(name="in", size=1),
            ConductanceLIF(name="cell", size=1, refractory_ms=1.2),
            OutputLIF(name="out", size=1),
        ),
        projections=(
            _connect("in", "cell", "ampa", 1.2),
            _connect("in", "cell", "gaba", 0.1, delay_ms=0.7),
            _connect("in", "out", None, 12.0),
            _connect("cell", "out", None, 1.0),
        ),
    )


def build_general_graph() -> Spec:
    """What the study's network lacks: delays, E→E, I→I, and several inputs and outputs."""
    return Spec(
        dt_ms=0.2,
        damping=50.0,
        surrogate_slope=2.0,
        receptors=_RECEPTORS,
        populations=(
            Input(name="sense", size=20),
            Input(name="cue", size=7),
            ConductanceLIF(
                name="e", size=19, refractory_ms=1.2, reset_mv=-60.0, tonic_us={"ampa": 0.01}
            ),
            ConductanceLIF(
                name="i", size=7, capacitance_nf=0.5, leak_us=0.1, leak_reversal_mv=-62.0
            ),
            OutputLIF(name="mean", size=3, tau_ms=5.0, threshold=0.7),
            OutputLIF(name="count", size=7, readout="count"),
        ),
        projections=(
            _connect("sense", "e", "ampa", 0.15, delay_ms=0.4),
            _connect("sense", "mean", None, 1.0, delay_ms=1.0),
            _connect("cue", "i", "ampa", 0.3, connectivity="one_to_one"),
            _connect("e", "e", "ampa", 0.01, delay_ms=1.4),
            _connect("e", "e", "slow", 0.001, connectivity="one_to_one", trainable=False),
            _connect("e", "i", "ampa", 0.05, delay_ms=0.6),
            _connect("i", "e", "gaba", 0.05, delay_ms=0.2),
            _connect("i", "i", "gaba", 0.02),
            _connect("e", "mean", None, 1.0),
            _connect("i", "count", None, 2.5, connectivity="one_to_one", delay_ms=0.8),
        ),
    )


def _build_heterogeneous_graph() -> Spec:
    """The general graph with sparse synapses, adaptation, and heterogeneous cells."""
    spec = build_general_graph().with_population(
        "e",
        capacitance_nf=Uniform(low=0.6, high=1.4),
        threshold_mv=Uniform(low=-53.0, high=-48.0),
        refractory_ms=Uniform(high=3.0),
        current_na=Uniform(low=-0.2, high=0.6),
        adaptation_us={"gaba": Uniform(high=0.1)},
        initial_us={"slow": 0.01},
    )
    for name, connectivity in {
        "sense_e_ampa": FixedInDegree(in_degree=12),
        "e_e_ampa": FixedProbability(probability=0.4),
        "i_e_gaba": FixedProbability(probability=0.6),
        "e_mean": Edges(sources=[18, 3, 3, 0, 7], targets=[0, 2, 1, 1, 2]),
    }.items():
        spec = spec.with_projection(name, connectivity=connectivity)
    return spec


@dataclass(frozen=True)
class InterventionCase:
    """A probe with interventions, rewiring, or a stimulus that is split into a stream.

    It runs in float64 only. In float32 an intervention can delete a spike that rounding moved,
    whose effect is then indistinguishable from a fault.
    """

    name: str
    probe: Probe
    interventions: tuple[Intervention, ...] = ()
    rewiring: tuple[InsertProjection | ScaleProjection, ...] = ()
    boundaries: tuple[int, ...] = ()  # the steps at which a stream's later segments start
    reset_hidden: bool = False

    def check_engines(self, engines: Sequence[str]) -> Case:
        spec, _ = rewire(self.probe.spec, self.probe.weights, *self.rewiring)
        expected = self.simulate(backend="brian2")
        checks = []
        for engine in engines:
            results = self.simulate(engine=engine)
            for index, pair in enumerate(zip(results, expected, strict=True)):
                suffix = f", part {index + 1}" if self.boundaries else ""
                name = f"{engine} float64 against Brian2 and snnTorch{suffix}"
                checks.append(replace(compare_results(spec, *pair), name=name))
        spikes = {
            name: sum(result.spikes[name].n_spikes for result in expected)
            for name in self.probe.spikes
        }
        if spikes == self.probe.spikes:
            # The backends would also agree if all of them ignored the intervention.
            checks.append(Check("its effect", {}, "no population's spike count changed"))
        return replace(self.probe, spikes=spikes).build_case(self.name, checks)

    @torch.no_grad()
    def simulate(self, **compile_options: Any) -> list[Result[Any]]:
        spec, weights = rewire(self.probe.spec, self.probe.weights, *self.rewiring)
        model = compile(spec, weights=weights, dtype="float64", **compile_options)
        edges = pairwise([0, *self.boundaries, self.probe.x.n_steps])
        segments = [self.probe.x.take_steps(start, stop) for start, stop in edges]
        return stream(model, segments, RECORD, self.interventions, self.reset_hidden)


def build_intervention_cases(seed: int = 42) -> list[InterventionCase]:
    """Each kind of intervention, on the general graph, which has delays."""
    probe = make_probe(build_general_graph(), seed=seed, duration_ms=40.0)
    [unperturbed] = InterventionCase("unperturbed", probe).simulate(engine="eager")
    # Each presentation replays another's spikes, since replaying its own has no effect.
    rotated = np.roll(unperturbed.spikes["i"].numpy().dense(), 1, 1)
    replay = Replay(population="i", spikes=Spikes.from_dense(rotated, probe.spec.dt_ms))

    def apply_to(names: str, kind: type[Intervention], **fields: float) -> tuple[Intervention, ...]:
        return tuple(kind(name, seed=seed, **fields) for name in names.split())

    deletion = apply_to("sense e i", Delete, probability=0.4)
    insertion = apply_to("cue e i", Insert, rate_hz=60)
    independent = apply_to("sense i", IndependentJitter, sigma_ms=3)
    group = apply_to("sense i", GroupJitter, sigma_ms=3, window_ms=8)
    inserted = Projection(
        name="cue_e", source="cue", target="e", receptor="slow", init=Uniform(high=0.01)
    )
    rewiring = InsertProjection(inserted, seed=seed), ScaleProjection("i_e_gaba", factor=3)
    return [
        InterventionCase("deletion", probe, deletion),
        InterventionCase("insertion", probe, insertion),
        InterventionCase("replay", probe, (replay,)),
        InterventionCase("independent jitter", probe, (replay, *independent)),
        InterventionCase("group jitter", probe, (replay, *group)),
        InterventionCase("rewired", probe, rewiring=rewiring),
        # Its second segment is shorter than the longest delay.
        InterventionCase("perturbed stream", probe, insertion + deletion, boundaries=(110, 113)),
        InterventionCase("stream, hidden reset", probe, boundaries=(110,), reset_hidden=True),
    ]
