"""Invariants of every run of a whole network."""

from dataclasses import replace

import numpy as np

from pinglab.arguments import check_arguments
from pinglab.backends.comparison import get_conductance_tolerance
from pinglab.simulation.spikes import Spikes
from pinglab.simulation.stimuli import silence
from pinglab.spec import ConductanceLIF, Projection, Spec
from pinglab.validation.properties.subject import CheckBuilder, Subject, require_precondition
from pinglab.validation.report import Check

_BLOCK_STEPS = 256


def get_reversals_mv(spec: Spec, cells: ConductanceLIF) -> np.ndarray:
    """The reversal potentials [conductance, cell] of the leak and of each receptor on `cells`."""
    values = spec.cells(cells.name)
    synaptic = [receptor.reversal_mv for receptor in spec.receptors_on(cells.name)]
    tonic = [spec.receptor(name).reversal_mv for name, g in values.tonic_us.items() if np.any(g)]
    # A tonic current acts like a shift of the leak's reversal.
    leak = values.leak_reversal_mv + values.current_na / values.leak_us
    return np.stack([np.broadcast_to(mv, cells.size) for mv in (leak, *synaptic, *tonic)])


@check_arguments
def voltage_stays_within_reversals(subject: Subject) -> Check:
    """Each voltage stays between its reversal, reset and initial potentials, to rounding.

    Raises
    ------
    Inapplicable
        If no conductance cell's voltage changes.
    """
    builder, moved = CheckBuilder("voltage stays within the reversal potentials", subject), False
    for cells in subject.spec.hidden:
        v_mv = subject.result.voltage[cells.name]
        start_mv = subject.request.state.voltage_mv[cells.name]
        reversals_mv = get_reversals_mv(subject.spec, cells)
        reset_mv = subject.spec.cells(cells.name).reset_mv if cells.has_threshold else start_mv
        low_mv = np.minimum(np.minimum(reversals_mv.min(0), reset_mv), start_mv)
        high_mv = np.maximum(np.maximum(reversals_mv.max(0), reset_mv), start_mv)
        outside_mv = np.maximum(low_mv - v_mv, v_mv - high_mv)
        label = f"the voltage (mV) of {cells.name!r} leaves its range"
        builder.check_errors("voltage_mv", outside_mv, subject.tolerances.voltage_mv, label)
        moved |= not np.abs(v_mv - start_mv).max() <= subject.tolerances.voltage_mv
    require_precondition(moved, "no conductance cell's voltage moved; give it input or tonic drive")
    return builder.build()


@check_arguments
def intervals_respect_refractory_period(subject: Subject) -> Check:
    """No cell fires twice within its refractory period.

    It runs without interventions on conductance cells, since a result contains the spikes sent and
    not those fired.

    Raises
    ------
    Inapplicable
        If no cell with a refractory period of over one step fires twice.
    """
    if subject.request.transmissions:
        subject = subject.replace_spikes(subject.request.inputs, subject.request.n_steps)
    builder = CheckBuilder("no interval is under the refractory period", subject)
    spec, n_intervals = subject.spec, 0
    for cells in spec.hidden:
        spikes = subject.result.spikes[cells.name]
        trains = spikes.presentations * cells.size + spikes.cells
        order = np.argsort(trains, kind="stable")
        periods = np.broadcast_to(spec.cells(cells.name).refractory_steps, cells.size)
        periods = periods[spikes.cells[order][1:]]
        is_interval = (np.diff(trains[order]) == 0) & (periods > 1)
        intervals, periods = np.diff(spikes.steps[order])[is_interval], periods[is_interval]
        if not intervals.size:
            continue
        n_intervals += intervals.size
        shortest = np.argmin(intervals - periods)
        if intervals[shortest] < periods[shortest]:
            builder.fail(
                f"{cells.name!r} has an interval of {intervals[shortest]} steps, and a refractory "
                f"period of {periods[shortest]}"
            )
        elif intervals[shortest] > periods[shortest]:
            builder.notes.append(f"{cells.name!r} never fired at its refractory limit")
    require_precondition(
        n_intervals, "no cell with a refractory period of over one step fired twice"
    )
    builder.measure("intervals", n_intervals)
    return builder.build()


@check_arguments
def rest_stays_at_rest(subject: Subject) -> Check:
    """With no input, tonic drive or interventions, cells stay at their leak reversal potentials.

    Raises
    ------
    Inapplicable
        If there is no conductance cell, or one does not rest below threshold.
    """
    spec, request, tolerances = subject.spec, subject.request, subject.tolerances
    require_precondition(spec.hidden, "the spec has no conductance cells")
    for cells in spec.hidden:
        values = spec.cells(cells.name)
        require_precondition(
            np.all(values.leak_reversal_mv < values.threshold_mv - tolerances.voltage_mv),
            f"{cells.name!r} has no rest: its leak reversal is not below its threshold",
        )
        spec = spec.with_population(
            cells.name, tonic_us={}, current_na=0, initial_mv=None, initial_us={}
        )
    x = silence(request.n_steps * spec.dt_ms, spec.dt_ms, spec.n_channels)
    result = replace(subject.replace_network(spec, x), weights=subject.all_weights).result
    builder = CheckBuilder("rest stays at rest", subject)
    rest = {cells.name: spec.cells(cells.name).leak_reversal_mv for cells in spec.hidden}
    for name, trace in result.voltage.items():
        drift, label = np.abs(trace - rest.get(name, 0)), f"{name!r} drifts from rest"
        builder.check_errors("voltage_mv", drift, tolerances.voltage_mv, label)
        if result.spikes[name].n_spikes:
            builder.fail(f"{name!r} fired with no drive")
    return builder.build()


@check_arguments
def conductances_equal_closed_form(subject: Subject) -> Check:
    """g(t) = Σ w·exp(−(t − arrival)/τ) plus the decayed initial value, to rounding.

    If cells adapt, it runs without interventions on conductance cells.

    Raises
    ------
    Inapplicable
        If every conductance is always 0.
    """
    if any(subject.spec.cells(name).adaptation_us for name in subject.request.transmissions):
        subject = subject.replace_spikes(subject.request.inputs, subject.request.n_steps)
    spec, result, tolerances = subject.spec, subject.result, subject.tolerances
    builder, is_active = CheckBuilder("conductances equal the closed form", subject), False
    for cells in spec.hidden:
        for receptor in spec.receptors_on(cells.name):
            name, rate = cells.name, spec.dt_ms / receptor.tau_ms
            g_us = result.conductance[name][receptor.name]
            jumps_us = np.zeros(g_us.shape)
            jumps_us[0] = subject.request.state.conductance_us[name][receptor.name] * np.exp(-rate)
            for projection in spec.projections:
                if (projection.target, projection.receptor) == (name, receptor.name):
                    jumps_us += _compute_arrivals_us(subject, projection)
            jumps_us += _compute_adaptation_us(subject, name, receptor.name)
            is_active |= bool(jumps_us.any())
            builder.check_errors(
                "conductance_us",
                np.abs(g_us - _sum_exponentials(jumps_us, rate)),
                get_conductance_tolerance(spec, result, tolerances, name, receptor.name),
                f"the {receptor.name} conductance (µS) of {name!r} differs from the closed form",
            )
    require_precondition(is_active, "no spike reached a conductance cell")
    return builder.build()


@check_arguments
def conductances_superpose(subject: Subject) -> Check:
    """An input's conductances are the sum of those of its odd and its even spikes, to rounding.

    It runs a feed-forward copy without adaptation or initial conductances, which are not linear.

    Raises
    ------
    Inapplicable
        If no cell receives spikes from both halves.
    """
    subject = subject.make_feed_forward()
    linear = [cells.replace(adaptation_us={}, initial_us={}) for cells in subject.spec.hidden]
    spec = subject.spec.replace(populations=(*subject.spec.inputs, *linear))
    subject = replace(subject, spec=spec)
    inputs, n_steps = subject.request.inputs, subject.request.n_steps
    require_precondition(spec.projections, "no input projects onto conductance cells")
    halves = [
        subject.replace_spikes(
            {name: replace(x, indices=x.indices[first::2]) for name, x in inputs.items()}, n_steps
        ).result.conductance
        for first in (0, 1)
    ]
    builder, has_overlap = CheckBuilder("conductances superpose", subject), False
    for name, by_receptor in subject.result.conductance.items():
        for receptor, g_us in by_receptor.items():
            even_us, odd_us = (half[name][receptor] for half in halves)
            has_overlap |= bool(np.any((even_us != 0) & (odd_us != 0)))
            builder.check_errors(
                "conductance_us",
                np.abs(g_us - even_us - odd_us),
                get_conductance_tolerance(spec, subject.result, subject.tolerances, name, receptor),
                f"the {receptor} conductance (µS) of {name!r} differs from the sum of its halves",
            )
    require_precondition(has_overlap, "no cell received spikes from both halves of the input")
    return builder.build()


def _compute_arrivals_us(subject: Subject, projection: Projection) -> np.ndarray:
    """The weights [time, batch, cell] that arrive at each step."""
    request, source = subject.request, projection.source
    sent: Spikes = (request.inputs | subject.result.spikes)[source]
    history = request.state.recent_spikes[source]
    first = len(history) - subject.spec.delay_steps(projection) - (source not in request.inputs)
    spikes = np.concatenate([history, sent.dense()])[first : first + request.n_steps]
    weights = subject.all_weights[projection.name].astype(subject.tolerances.dtype).astype(float)
    pattern = subject.spec.pattern(projection)
    matrix = weights if pattern is None else pattern.matrix(weights)
    return (spikes.reshape(-1, sent.n_cells) @ matrix).reshape(*spikes.shape[:2], -1)


def _compute_adaptation_us(subject: Subject, population: str, receptor: str) -> np.ndarray | float:
    """The jumps [time, batch, cell] that adaptation adds after each cell's spikes."""
    cells = subject.spec.cells(population)
    if receptor not in cells.adaptation_us:
        return 0.0
    just_fired = subject.request.state.refractory_steps[population] == cells.refractory_steps
    fired = np.concatenate([[just_fired], subject.result.spikes[population].dense()[:-1]])
    return fired * cells.adaptation_us[receptor]


def _sum_exponentials(jumps: np.ndarray, rate: float) -> np.ndarray:
    """Sum each jump's exponential directly, without the recursion that the backends use."""
    blocks = []
    for start in range(0, len(jumps), _BLOCK_STEPS):
        stop = min(start + _BLOCK_STEPS, len(jumps))
        ages = np.arange(start, stop)[:, None] - np.arange(stop)
        blocks.append(np.tensordot(np.exp(-rate * np.abs(ages)) * (ages >= 0), jumps[:stop], 1))
    return np.concatenate(blocks)
