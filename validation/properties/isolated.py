"""Properties of a spec's cells without the projections between them."""

import math
from itertools import pairwise
from operator import itemgetter

import numpy as np
from scipy.integrate import solve_ivp

from pinglab.arguments import check_arguments
from pinglab.simulation.spikes import Spikes
from pinglab.simulation.stimuli import silence
from pinglab.spec import ConductanceLIF, Constant, Input, Projection, Receptor, Spec
from pinglab.spec.populations import VOLTAGE_FLOOR_MV, HomogeneousCells
from pinglab.validation.properties.invariants import get_reversals_mv
from pinglab.validation.properties.subject import (
    CheckBuilder,
    Subject,
    make_unique_name,
    require_precondition,
    select_cells,
)
from pinglab.validation.report import Check

# How far the added drives put V_inf above threshold, in units of threshold − reset.
_OVERSHOOTS = 0.5, 4.0
_MAX_INTERVAL_STEPS = 2000
_COARSE_STEPS = 40
# Halving dt halves a first-order error once dt ≪ τ. At dt = τ the ratio is about 0.62.
_MAX_ERROR_RATIO = 0.75


@check_arguments
def tonic_rate_is_analytic(subject: Subject) -> Check:
    """Under tonic drive, every interval is refractory + τ·ln((V∞ − reset)/(V∞ − threshold)).

    The rise is rounded up to whole steps, and starts in the last refractory step. It runs each
    population's first cell without adaptation, at its tonic drive and at two stronger ones.

    Raises
    ------
    Inapplicable
        If no cell can be driven to fire at least every 2,000 steps.
    """
    drive_name = make_unique_name("drive", subject.spec.receptors)
    drive = Receptor(name=drive_name, tau_ms=1, reversal_mv=-VOLTAGE_FLOOR_MV)
    spec = subject.spec.replace(receptors=(*subject.spec.receptors, drive))
    cases: list[tuple[str, ConductanceLIF, float, float]] = []
    first_cells = [_select_first_cell(spec, cells) for cells in spec.hidden]
    for cells in (cells for cells in first_cells if cells.has_threshold):
        for drive_us in _compute_drives_us(spec, cells, drive):
            tonic_us = dict(cells.tonic_us) | {drive.name: drive_us}
            cell = cells.replace(
                name=f"cell{len(cases)}", initial_mv=cells.reset_mv, tonic_us=tonic_us
            )
            shortest, longest = (
                _compute_interval_steps(spec, cell, sign * subject.tolerances.voltage_mv)
                for sign in (-1, 1)
            )
            if longest <= _MAX_INTERVAL_STEPS:
                label = f"{cells.name!r}, with {drive_us:.3g} µS of drive added,"
                cases.append((label, cell, shortest, longest))
    require_precondition(
        cases, f"no cell can be driven to fire every {_MAX_INTERVAL_STEPS:,} steps"
    )
    n_steps = 3 * max(longest for *_, longest in cases)
    isolated = spec.replace(populations=[cell for _, cell, *_ in cases], projections=())
    result = subject.replace_network(isolated, silence(n_steps * spec.dt_ms, spec.dt_ms)).result
    builder = CheckBuilder("the rate under tonic drive is the analytic one", subject)
    for label, cell, shortest, longest in cases:
        intervals = np.diff(result.spikes[cell.name].steps)
        if len(intervals) < 2 or intervals.min() < shortest or intervals.max() > longest:
            actual = sorted(set(intervals.tolist()))
            builder.fail(f"{label} has intervals of {actual} steps, not {longest:g}")
    builder.measure("drives", len(cases))
    return builder.build()


@check_arguments
def inhibition_never_advances_first_spike(subject: Subject) -> Check:
    """More inhibition never makes a cell's first spike earlier.

    It runs a feed-forward copy, with and without an added input through the receptor with the
    lowest reversal potential.

    Raises
    ------
    Inapplicable
        If all cells can be below that potential, or the inhibition moves no first spike.
    """
    subject = subject.make_feed_forward()
    spec, request = subject.spec, subject.request
    require_precondition(spec.receptors, "the spec has no receptors")
    receptor = min(spec.receptors, key=lambda receptor: receptor.reversal_mv)
    targets = [
        cells
        for cells in spec.hidden
        if cells.has_threshold
        and receptor.reversal_mv < np.min(spec.cells(cells.name).threshold_mv)
        and receptor.reversal_mv <= get_reversals_mv(spec, cells).min()
        and receptor.reversal_mv <= request.state.voltage_mv[cells.name].min()
    ]
    require_precondition(
        targets, f"no cell that can fire is always at or above {receptor.name!r}'s reversal"
    )
    source = Input(name=make_unique_name("inhibition", spec.populations), size=1)
    synapses = [
        _build_projection(make_unique_name(f"w{n}", spec.projections), source.name, cell, receptor)
        for n, cell in enumerate(_select_first_cell(spec, cells) for cells in targets)
    ]
    spec = spec.replace(
        populations=(*spec.populations, source), projections=(*spec.projections, *synapses)
    )
    # One spike every τ keeps the added conductance near the leak's.
    pulses = np.zeros((request.n_steps, request.batch, 1), bool)
    pulses[:: math.ceil(receptor.tau_ms / spec.dt_ms)] = True
    baseline, inhibited = (
        subject.replace_spikes(
            request.inputs | {source.name: Spikes.from_dense(dense, spec.dt_ms)},
            request.n_steps,
            spec=spec,
        ).result
        for dense in (np.zeros_like(pulses), pulses)
    )
    builder, n_moved = CheckBuilder("more inhibition never advances a first spike", subject), 0
    for cells in targets:
        before, after = (
            _find_first_spikes(result.spikes[cells.name]) for result in (baseline, inhibited)
        )
        n_moved += int((before != after).sum())
        for row, cell in np.argwhere(after < before)[:1]:
            builder.fail(
                f"inhibition advances the first spike of {cells.name!r} cell {cell} in "
                f"presentation {row} to step {after[row, cell]}"
            )
    require_precondition(
        n_moved, "the inhibition moved no first spike; drive the cells from inputs or tonically"
    )
    builder.measure("first_spikes_moved", n_moved)
    return builder.build()


@check_arguments
def error_falls_with_dt(subject: Subject) -> Check:
    """Each of two halvings of dt reduces a synaptic potential's error by a quarter or more.

    It runs an isolated cell with no threshold for each population and receptor, and compares it
    with SciPy's solution of the differential equation.

    Raises
    ------
    Inapplicable
        If dt exceeds every τ, or every error is as small as the rounding error.
    """
    spec = subject.spec
    pairs = [
        (_select_first_cell(spec, cells), receptor)
        for cells in spec.hidden
        for receptor in spec.receptors_on(cells.name)
        if spec.dt_ms <= receptor.tau_ms
    ]
    require_precondition(pairs, "no projection has a receptor whose tau_ms is dt_ms or more")
    passive = {"threshold_mv": None, "refractory_ms": 0, "initial_mv": None}
    copies = [cells.replace(name=f"cell{n}", **passive) for n, (cells, _) in enumerate(pairs)]
    receptors = [receptor for _, receptor in pairs]
    isolated = spec.replace(
        populations=(Input(name="spike", size=1), *copies),
        projections=[
            _build_projection(c.name, "spike", c, r) for c, r in zip(copies, receptors, strict=True)
        ],
    )
    traces_mv = []
    for divisor in (1, 2, 4):
        finer = isolated.replace(dt_ms=spec.dt_ms / divisor)
        x = Spikes(np.zeros(1, int), _COARSE_STEPS * divisor, 1, 1, finer.dt_ms)
        voltage = subject.replace_network(finer, x).result.voltage
        traces_mv.append({name: v[divisor - 1 :: divisor, 0, 0] for name, v in voltage.items()})
    builder = CheckBuilder("error falls with dt", subject)
    for (cells, receptor), copy in zip(pairs, copies, strict=True):
        exact_mv = _solve_synaptic_potential_mv(spec, cells, receptor)
        errors_mv = [float(np.abs(v[copy.name] - exact_mv).max()) for v in traces_mv]
        label = f"the error of {cells.name!r} through {receptor.name!r}"
        # SciPy's solution is itself accurate to about 1e-8 mV.
        if errors_mv[0] <= max(4 * subject.tolerances.voltage_mv, 1e-6):
            builder.notes.append(f"{label} is as small as the rounding error")
            continue
        ratio = np.max([fine / max(coarse, 1e-300) for coarse, fine in pairwise(errors_mv)])
        builder.measure("error_left", ratio)
        builder.measure("voltage_mv", errors_mv[0])
        if not ratio <= _MAX_ERROR_RATIO:
            errors_text = ", ".join(f"{error:.3g}" for error in errors_mv)
            builder.fail(f"{label} is {errors_text} mV at dt, dt/2 and dt/4")
    require_precondition(
        builder.measured,
        "every error is as small as the rounding error; use float64 or a larger dt_ms",
    )
    return builder.build()


def _select_first_cell(spec: Spec, cells: ConductanceLIF) -> HomogeneousCells:
    """A population of its first cell alone, so that each parameter is one number."""
    return select_cells(spec, cells, itemgetter(0), size=1, adaptation_us={}, initial_us={})


def _compute_steady_state(spec: Spec, cells: HomogeneousCells) -> tuple[float, float]:
    """The total conductance (µS) and V∞ (mV) under leak and tonic drive alone."""
    conductances = [(cells.leak_us, cells.leak_reversal_mv)]
    conductances += [(g_us, spec.receptor(name).reversal_mv) for name, g_us in cells.tonic_us]
    total_us = sum(g_us for g_us, _ in conductances)
    current_na = cells.current_na + sum(g_us * reversal_mv for g_us, reversal_mv in conductances)
    return total_us, current_na / total_us


def _compute_drives_us(spec: Spec, cells: HomogeneousCells, drive: Receptor) -> list[float]:
    total_us, steady_mv = _compute_steady_state(spec, cells)
    gap_mv = cells.threshold_mv - cells.reset_mv
    targets_mv = [cells.threshold_mv + overshoot * gap_mv for overshoot in _OVERSHOOTS]
    return [0.0] + [
        total_us * (target_mv - steady_mv) / (drive.reversal_mv - target_mv)
        for target_mv in targets_mv
        if steady_mv < target_mv < drive.reversal_mv
    ]


def _compute_interval_steps(spec: Spec, cell: HomogeneousCells, margin_mv: float) -> float:
    """The interval if the threshold were higher by `margin_mv`; infinite if it is unreachable."""
    total_us, steady_mv = _compute_steady_state(spec, cell)
    above_mv = steady_mv - cell.threshold_mv - margin_mv
    if above_mv <= 0:
        return math.inf
    rise_ms = cell.capacitance_nf / total_us * math.log((steady_mv - cell.reset_mv) / above_mv)
    refractory_steps = round(cell.refractory_ms / spec.dt_ms)
    return max(refractory_steps - 1, 0) + max(math.ceil(rise_ms / spec.dt_ms), 1)


def _build_projection(
    name: str, source: str, cells: HomogeneousCells, receptor: Receptor
) -> Projection:
    """Synapses whose weight is the leak conductance of `cells`."""
    init = Constant(value=cells.leak_us)
    return Projection(
        name=name, source=source, target=cells.name, receptor=receptor.name, init=init
    )


def _find_first_spikes(spikes: Spikes) -> np.ndarray:
    """Each cell's first spike [batch, cell], or the number of steps if it has none."""
    first = np.full((spikes.batch, spikes.n_cells), spikes.n_steps)
    np.minimum.at(first, (spikes.presentations, spikes.cells), spikes.steps)
    return first


def _solve_synaptic_potential_mv(
    spec: Spec, cells: HomogeneousCells, receptor: Receptor
) -> np.ndarray:
    """The voltage at the end of each coarse step, after one spike through `_build_projection`."""
    total_us, steady_mv = _compute_steady_state(spec, cells)

    def compute_slope(t_ms: float, v_mv: np.ndarray) -> np.ndarray:
        g_us = cells.leak_us * math.exp(-t_ms / receptor.tau_ms)
        current_na = total_us * (steady_mv - v_mv) + g_us * (receptor.reversal_mv - v_mv)
        return current_na / cells.capacitance_nf

    times_ms = spec.dt_ms * np.arange(1, _COARSE_STEPS + 1)
    start_mv = [cells.leak_reversal_mv]
    solution = solve_ivp(
        compute_slope, (0, times_ms[-1]), start_mv, "LSODA", times_ms, rtol=1e-12, atol=1e-12
    )
    return solution.y[0]
