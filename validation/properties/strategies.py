"""Hypothesis strategies for valid specs, and for calls to any spec.

Weights are scaled to each target's leak or threshold, so that most populations fire under
`stimuli`: a fault has no effect in a silent network.
"""

from typing import Any

import numpy as np
from hypothesis import strategies as st

from pinglab.arguments import check_arguments
from pinglab.interventions import Delete, GroupJitter, IndependentJitter, Insert, Replay
from pinglab.interventions.transmission import Intervention
from pinglab.simulation.spikes import Spikes
from pinglab.simulation.state import State
from pinglab.simulation.stimuli import poisson
from pinglab.spec import (
    ConductanceLIF,
    Edges,
    FixedInDegree,
    FixedProbability,
    Input,
    Normal,
    OutputLIF,
    Projection,
    Receptor,
    Spec,
    Uniform,
)
from pinglab.spec.random_streams import make_generator
from pinglab.validation.properties.subject import Subject

_SEEDS = st.integers(0, 2**32)
_DTS_MS = st.sampled_from([0.2, 0.05, 0.1, 0.25, 0.3, 0.6, 1.0])
# The fused engine packs 64 cells into a word, so sizes straddle one word and two.
_SIZES = st.integers(2, 20) | st.sampled_from([1, 63, 64, 65, 67, 128, 131])
# The last choices are longer than the engines' blocks of 32 and 50 steps.
_DELAY_STEPS = st.sampled_from([0, 0, 0, 1, 2, 3, 7, 33, 51])
_TYPICAL_SPIKES_PER_MS = 0.15
_MAX_STEPS = 300


def _grid(low: float, high: float) -> st.SearchStrategy[float]:
    """Values on a grid, since Hypothesis's floats favour values that differ only by rounding."""
    return st.integers(0, 100).map(lambda percent: round(low + (high - low) * percent / 100, 9))


@st.composite
def specs(draw: st.DrawFn) -> Spec:
    """Draw graphs of up to 3 inputs, 3 conductance populations and 2 outputs.

    They have loops, delays, sparse synapses, adaptation and heterogeneous cells.
    """
    dt_ms = draw(_DTS_MS)
    # Few distinct sizes, so that one-to-one projections are often possible.
    sizes = st.sampled_from(draw(st.lists(_SIZES, min_size=2, max_size=3)))
    receptors = [
        Receptor(name=name, tau_ms=draw(_grid(*taus_ms)), reversal_mv=draw(_grid(*range_mv)))
        for name, taus_ms, range_mv in [
            ("fast", (1, 4), (-10, 10)),
            ("inhibitory", (2, 12), (-90, -76)),
            ("other", (0.3, 60), (-75, 20)),
        ]
    ]
    n_inputs = draw(st.sampled_from([1, 2, 1, 2, 3, 0]))
    inputs = [Input(name=f"in{n}", size=draw(sizes)) for n in range(n_inputs)]
    hidden = [
        draw(_draw_cells(f"cells{n}", draw(sizes), dt_ms, is_first=n == 0, needs_drive=not inputs))
        for n in range(draw(st.integers(1, 3)))
    ]
    outputs = [
        OutputLIF(
            name=f"out{n}",
            size=draw(sizes),
            tau_ms=draw(_grid(0.5, 10)),
            threshold=draw(_grid(0.3, 2)),
            readout=draw(st.sampled_from(["mean", "count"])),
        )
        for n in range(draw(st.sampled_from([1, 2, 0])))
    ]
    targets: list[ConductanceLIF | OutputLIF] = [*hidden, *outputs]
    senders: list[Input | ConductanceLIF] = [*inputs, *hidden]
    projections: list[Projection] = []

    def connect(
        source: Any, target: Any, receptor: Receptor, strength: float, **fields: Any
    ) -> None:
        fields["name"] = f"w{len(projections)}"
        projections.append(draw(_draw_projection(source, target, receptor, strength, **fields)))

    for index, target in enumerate(targets):
        earlier = [*inputs, *(cells for cells in hidden[:index] if cells.has_threshold)]
        if earlier:
            source, delay_ms = draw(st.sampled_from(earlier)), dt_ms * draw(st.integers(0, 3))
            strength = draw(_grid(2, 6))
            connect(source, target, receptors[0], strength, delay_ms=delay_ms, trainable=True)
    for _ in range(draw(st.integers(1, 5))):
        connect(
            draw(st.sampled_from(senders[::-1])),
            draw(st.sampled_from(targets)),
            draw(st.sampled_from(receptors)),
            draw(_grid(0.1, 1.5)),
            delay_ms=dt_ms * draw(_DELAY_STEPS),
            trainable=draw(st.booleans()),
        )
    return Spec(
        dt_ms=dt_ms,
        structure_seed=draw(_SEEDS),
        damping=draw(st.sampled_from([1000, 50, 5, 1])),
        surrogate_slope=draw(_grid(0.5, 5)),
        receptors=tuple(receptors),
        populations=tuple(draw(st.permutations([*inputs, *hidden, *outputs]))),
        projections=tuple(draw(st.permutations(projections))),
    )


@st.composite
def _draw_cells(
    draw: st.DrawFn, name: str, size: int, dt_ms: float, is_first: bool, needs_drive: bool
) -> ConductanceLIF:
    leak_us, threshold_mv = draw(_grid(0.02, 0.2)), draw(_grid(-55, -45))
    tonic_us = {"fast": leak_us * draw(_grid(1, 3))} if needs_drive else {}
    for receptor in draw(st.lists(st.sampled_from(["fast", "inhibitory"]), max_size=2)):
        tonic_us.setdefault(receptor, leak_us * draw(_grid(0, 0.5)))
    spread_mv = _SEEDS.map(
        lambda seed: make_generator(seed, "initial").uniform(-75, -44, size).tolist()
    )
    fires = is_first or draw(st.integers(0, 7)) < 7
    cells = ConductanceLIF(
        name=name,
        size=size,
        leak_us=leak_us,
        capacitance_nf=leak_us * draw(_grid(1, 15)),
        leak_reversal_mv=draw(_grid(-72, -58)),
        threshold_mv=threshold_mv if fires else np.inf,
        reset_mv=threshold_mv - draw(_grid(2, 25)),
        refractory_ms=dt_ms * draw(st.sampled_from([3, 2, 6, 12, 40, 1, 0])),
        initial_mv=draw(st.none() | _grid(-75, -56) | spread_mv),
        tonic_us=tuple(tonic_us.items()),
    )

    def make_uniform(value: Any, spread: float) -> Uniform:
        return Uniform(low=value - spread, high=value + spread)

    # Thresholds stay above resets, which are 2 mV or more below them.
    extras = {
        "adaptation_us": {
            draw(st.sampled_from(["inhibitory", "other"])): make_uniform(leak_us, leak_us)
        },
        "current_na": make_uniform(2 * leak_us, 5 * leak_us),
        "initial_us": {"fast": make_uniform(leak_us, leak_us)},
        "refractory_ms": make_uniform(4 * dt_ms, 4 * dt_ms),
        "capacitance_nf": make_uniform(8 * leak_us, 4 * leak_us),
        "leak_us": make_uniform(leak_us, leak_us / 3),
        "leak_reversal_mv": make_uniform(cells.leak_reversal_mv, 2),
        "reset_mv": make_uniform(cells.reset_mv, 0.9),
        **({"threshold_mv": make_uniform(threshold_mv, 0.9)} if fires else {}),
    }
    selected = draw(st.sets(st.sampled_from(list(extras))))
    return cells.replace(**{field: extras[field] for field in selected})


@st.composite
def _draw_projection(
    draw: st.DrawFn,
    source: Input | ConductanceLIF,
    target: ConductanceLIF | OutputLIF,
    receptor: Receptor,
    strength: float,
    **fields: Any,
) -> Projection:
    """`strength` is the mean drive at a typical rate, in units of the leak or the threshold."""
    in_degree = max(source.size // 2, 1)
    rng = make_generator(draw(_SEEDS), "edges")
    pairs = rng.permutation(source.size * target.size)[: in_degree * target.size]
    connectivity, fan_in = draw(
        st.sampled_from(
            [
                *[("all_to_all", source.size)] * 2,
                *[("one_to_one", 1)] * 2 * (source.size == target.size),
                (FixedProbability(probability=0.5), in_degree),
                (FixedInDegree(in_degree=in_degree, self_connections=source.size == 1), in_degree),
                (Edges(sources=pairs // target.size, targets=pairs % target.size), in_degree),
            ]
        )
    )
    spikes_per_ms = _TYPICAL_SPIKES_PER_MS * fan_in
    if isinstance(target, ConductanceLIF):
        fields["receptor"] = receptor.name
        leak: Any = target.leak_us
        leak_us = (leak.low + leak.high) / 2 if isinstance(leak, Uniform) else leak
        mean = strength * leak_us / (spikes_per_ms * receptor.tau_ms)
    else:
        mean = strength * target.threshold / spikes_per_ms
    sparse = Normal(mean=2 * mean, sd=mean / 2, zero_fraction=0.5)
    fields["init"] = draw(st.sampled_from([Uniform(low=mean / 2, high=1.5 * mean), sparse]))
    return Projection(source=source.name, target=target.name, connectivity=connectivity, **fields)


@check_arguments
@st.composite
def stimuli(draw: st.DrawFn, spec: Spec) -> Spikes:
    """Draw Poisson input of up to 30 ms and 300 steps, with peak rates of 150 to 600 Hz."""
    n_steps = int(np.clip(draw(_grid(12, 30)) / spec.dt_ms, 2, _MAX_STEPS))
    # The fused backward pass takes 12 presentations at a time.
    batch = draw(st.sampled_from([2, 3, 2, 3, 5, 1, 13]))
    return draw(_draw_spikes((n_steps, batch, spec.n_channels), spec.dt_ms, _grid(150, 600)))


@st.composite
def _draw_spikes(
    draw: st.DrawFn, shape: tuple[int, int, int], dt_ms: float, rates_hz: st.SearchStrategy[float]
) -> Spikes:
    seed, rate_hz = draw(_SEEDS), min(draw(rates_hz), 1000 / dt_ms)
    intensities = make_generator(seed, "intensities").uniform(0.2, 1, shape[1:])
    return poisson(intensities, rate_hz, shape[0] * dt_ms, dt_ms, seed)


@check_arguments
@st.composite
def interventions(draw: st.DrawFn, spec: Spec, x: Spikes) -> list[Intervention]:
    """Draw up to four interventions, in an order that is valid for a call on `x`."""
    senders = [population.name for population in spec.hidden + spec.inputs]
    scheduled = {population.name for population in spec.inputs}
    rates_hz = _grid(0, min(300, 500 / spec.dt_ms))
    sequence: list[Intervention] = []
    for _ in range(draw(st.integers(0, 4)) if senders else 0):
        name, seed = draw(st.sampled_from(senders)), _SEEDS
        shape = x.n_steps, x.batch, spec.population(name).size
        probability = st.sampled_from([0.3, 0.05, 0.7, 0, 1])
        kinds: list[st.SearchStrategy[Intervention]] = [
            st.builds(Delete, st.just(name), probability=probability, seed=seed),
            st.builds(Insert, st.just(name), rate_hz=rates_hz, seed=seed),
            st.builds(Replay, st.just(name), spikes=_draw_spikes(shape, spec.dt_ms, rates_hz)),
        ]
        if name in scheduled:
            jitter: dict[str, Any] = {"sigma_ms": _grid(0, 20), "seed": seed}
            window_ms = st.integers(1, 100).map(lambda steps: steps * spec.dt_ms)
            kinds += [
                st.builds(IndependentJitter, st.just(name), **jitter),
                st.builds(GroupJitter, st.just(name), window_ms=window_ms, **jitter),
            ]
        sequence.append(draw(st.one_of(kinds)))
        if isinstance(sequence[-1], Replay):
            scheduled.add(name)
    return sequence


@check_arguments
@st.composite
def states(draw: st.DrawFn, spec: Spec, batch: int) -> State[np.ndarray]:
    """Draw a state with refractory cells, nonzero conductances and undelivered spikes."""
    rng, state = make_generator(draw(_SEEDS), "state"), State.initial(spec, batch)
    for cells in spec.hidden:
        name, shape = cells.name, (batch, cells.size)
        values = spec.cells(name)
        can_fire = np.isfinite(values.threshold_mv)
        max_mv = np.where(can_fire, values.threshold_mv, values.leak_reversal_mv)
        period = values.refractory_steps * can_fire
        remaining = rng.integers(0, period + 1, shape) * (rng.random(shape) < 0.3)
        free_mv = values.reset_mv + rng.random(shape) * (max_mv - values.reset_mv)
        state.refractory_steps[name] = remaining.astype(np.int32)
        state.voltage_mv[name] = np.where(remaining > 0, values.reset_mv, free_mv)
        for receptor in state.conductance_us[name]:
            state.conductance_us[name][receptor] = rng.uniform(0, values.leak_us, shape)
    for outputs in spec.outputs:
        state.output[outputs.name] = rng.uniform(0, 2 * outputs.threshold, (batch, outputs.size))
    for name, recent in state.recent_spikes.items():
        state.recent_spikes[name] = rng.random(recent.shape) < _TYPICAL_SPIKES_PER_MS * spec.dt_ms
    return state


@check_arguments
@st.composite
def subjects(draw: st.DrawFn, spec: Spec | None = None, **fields: Any) -> Subject:
    """Draw calls to `spec`, or to random graphs. `fields` fixes attributes of `Subject`."""
    spec = draw(specs()) if spec is None else spec
    x = fields.pop("x") if "x" in fields else draw(stimuli(spec))
    strategies: dict[str, st.SearchStrategy[Any]] = {
        "seed": _SEEDS,
        "state": st.none() | states(spec, x.batch),
        "interventions": st.just([]) | interventions(spec, x),
    }
    fields |= {name: draw(strategy) for name, strategy in strategies.items() if name not in fields}
    return Subject(spec, x, **fields)
