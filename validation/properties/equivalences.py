"""Properties that compare two runs, within the tolerances of `compare_results`."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache

import numpy as np

from pinglab.arguments import check_arguments
from pinglab.interventions.transmission import Delete, Insert, Intervention
from pinglab.simulation.request import make_request
from pinglab.simulation.result import Result
from pinglab.simulation.spikes import Spikes
from pinglab.simulation.state import map_arrays
from pinglab.spec import ConductanceLIF, Edges, Spec
from pinglab.spec.random_streams import make_generator
from pinglab.validation.compare import compare_results
from pinglab.validation.engines import ENGINES, EngineRun, check_engine
from pinglab.validation.probe import Probe
from pinglab.validation.properties.subject import (
    CheckBuilder,
    Subject,
    require_precondition,
    select_cells,
)
from pinglab.validation.report import Check

# Permutes an array [..., batch, cell].
_Reorder = Callable[[np.ndarray], np.ndarray]


@check_arguments
def split_run_equals_whole(subject: Subject) -> Check:
    """A run that is split after its middle spike, and continued from its state, is unchanged.

    Raises
    ------
    Inapplicable
        If no cell fires before the last step.
    """
    _require_comparable(subject)
    unsplit, n_steps = subject.result, subject.request.n_steps
    steps = np.concatenate([spikes.steps for spikes in unsplit.spikes.values()])
    steps = np.sort(steps[steps < n_steps - 1])
    require_precondition(steps.size, "no cell fired before the last step")
    split_step = int(steps[len(steps) // 2]) + 1

    interventions = subject.interventions
    interventions = [interventions] if isinstance(interventions, Intervention) else interventions
    # A jitter can move a spike across the split, and a replay contains the whole run's spikes.
    can_continue = all(isinstance(item, Delete | Insert) for item in interventions)
    trains = (
        make_request(subject.spec, subject.x, (), None, 0).inputs
        if can_continue
        else subject.sent_spikes
    )

    def run_segment(start: int, stop: int, **changes: object) -> Result[np.ndarray]:
        sent = {name: spikes.take_steps(start, stop) for name, spikes in trains.items()}
        segment = subject.replace_spikes(sent, stop - start, **changes)
        return (replace(segment, interventions=interventions) if can_continue else segment).result

    first = run_segment(0, split_step)
    last = run_segment(split_step, n_steps, state=first.state)
    joined = _concatenate_results(subject.spec, first, last)
    check = compare_results(subject.spec, joined, unsplit, subject.dtype)
    check = replace(check, name=f"split at step {split_step}")
    return _combine_checks("a run split in two equals the whole", subject, [check])


@check_arguments
def batch_order_does_not_matter(subject: Subject) -> Check:
    """Permuting the presentations permutes the result.

    Raises
    ------
    Inapplicable
        If no cell fires, or all presentations are equal.
    """
    order = _draw_derangement(subject, subject.request.batch)
    return _check_reordering(subject, "batch order", lambda values: values[..., order, :])


@check_arguments
def cell_order_does_not_matter(subject: Subject) -> Check:
    """Permuting cells and channels, with their weights, permutes the result.

    Raises
    ------
    Inapplicable
        If no cell fires, or each population's cells are all equal.
    """
    spec = subject.spec
    order = cache(lambda size: _draw_derangement(subject, size))

    def reorder(values: np.ndarray) -> np.ndarray:
        return values[..., order(values.shape[-1])]

    populations = [
        select_cells(spec, cells, reorder) if isinstance(cells, ConductanceLIF) else cells
        for cells in spec.populations
    ]
    projections, weights = [], dict(subject.all_weights)
    for projection in spec.projections:
        if (pattern := spec.pattern(projection)) is None:
            matrix = weights[projection.name]
            weights[projection.name] = matrix[np.ix_(*map(order, matrix.shape))]
            projections.append(projection)
        else:
            new_source, new_target = (np.argsort(order(size)) for size in pattern.shape)
            edges = Edges(sources=new_source[pattern.sources], targets=new_target[pattern.targets])
            projections.append(projection.replace(connectivity=edges))
    spec = spec.replace(populations=populations, projections=projections)
    return _check_reordering(subject, "cell order", reorder, spec=spec, weights=weights)


@check_arguments
def backends_agree(subject: Subject) -> Check:
    """Both engines, in the subject's dtype and on its device, agree with Brian2 and snnTorch.

    Raises
    ------
    Inapplicable
        If no cell fires, or a float32 subject has interventions on conductance cells.
    """
    _require_comparable(subject)
    reference = subject
    if subject.backend != "brian2":
        reference = replace(subject, backend="brian2", engine="auto", dtype="float64", device="cpu")
    results = (
        subject.result
        if subject.result.engine == engine
        else replace(subject, backend="torch", engine=engine).result
        for engine in ENGINES
    )
    checks = (compare_results(subject.spec, r, reference.result, subject.dtype) for r in results)
    return _combine_checks("all backends agree", subject, checks)


@check_arguments
def fused_gradients_equal_autograd(subject: Subject) -> Check:
    """The fused engine's gradients equal eager's in float64, as `compare_gradients` tests it.

    It runs without interventions on conductance cells, through which no gradient is defined.

    Raises
    ------
    Inapplicable
        If the backend is not "torch", or every gradient is 0.
    """
    spec, request = subject.spec, subject.request
    require_precondition(subject.backend == "torch", "Brian2 has no gradients; use backend='torch'")
    require_precondition(any(p.trainable for p in spec.projections), "no projection is trainable")
    channels = [np.zeros((request.n_steps, request.batch, 0), np.uint8)]
    channels += [spikes.dense() for spikes in request.inputs.values()]
    x = Spikes.from_dense(np.concatenate(channels, axis=2), spec.dt_ms)
    spikes = {name: train.n_spikes for name, train in subject.result.spikes.items()}
    rate_hz = 1000 * x.n_spikes / (x.duration_ms * x.batch * max(x.n_cells, 1))
    probe = Probe(spec, subject.all_weights, x, subject.seed, rate_hz, spikes, (), subject.state)
    reference = EngineRun(probe)
    gradients = reference.get_gradients(np.ones(x.batch, bool))
    require_precondition(
        any(gradient.any() for gradient in gradients.values()),
        "every gradient is 0: no spike passes through a trainable projection",
    )
    run = EngineRun(probe, "fused", subject.tolerances.dtype, str(subject.device))
    checks = check_engine(run, reference)
    return _combine_checks("fused gradients equal autograd's", subject, checks)


def _require_comparable(subject: Subject) -> None:
    require_precondition(
        not (subject.tolerances.spikes_may_move and subject.request.transmissions),
        "in float32 an intervention can hide a spike that rounding moved; use dtype='float64'",
    )
    require_precondition(
        any(spikes.n_spikes for spikes in subject.result.spikes.values()),
        "no cell fired, and silent runs agree despite any fault; raise the input or weights",
    )


def _combine_checks(name: str, subject: Subject, checks: Iterable[Check]) -> Check:
    """Merge `checks` into one, which has the first failure."""
    builder = CheckBuilder(name, subject)
    for check in checks:
        if not check.passed:
            failure = f"{check.name}: {check.failure}"
            return Check(name, check.measured, failure, check.difference, check.notes, check.dtype)
        builder.notes += check.notes
        for key, value in check.measured.items():
            builder.measure(key, value)
    silent = [name for name, spikes in subject.result.spikes.items() if not spikes.n_spikes]
    builder.notes += [f"{name!r} stayed silent" for name in silent]
    return builder.build()


def _draw_derangement(subject: Subject, size: int) -> np.ndarray:
    """A random permutation with no fixed point."""
    cycle = make_generator(subject.seed, f"properties/order/{size}").permutation(size)
    return np.roll(cycle, 1)[np.argsort(cycle)]


def _check_reordering(
    subject: Subject, order_name: str, reorder: _Reorder, **changes: object
) -> Check:
    _require_comparable(subject)
    spec, result = subject.spec, subject.result
    require_precondition(
        any(not np.array_equal(reorder(trace), trace) for trace in result.voltage.values()),
        f"the voltages are the same in any {order_name}, so an indexing fault would have no effect",
    )

    def reorder_spikes(spikes: Spikes) -> Spikes:
        return Spikes.from_dense(reorder(spikes.dense()), spikes.dt_ms)

    state = None if subject.state is None else subject.request.state.map(reorder)
    sent = map_arrays(reorder_spikes, subject.sent_spikes)
    actual = subject.replace_spikes(sent, result.n_steps, state=state, **changes).result
    boundaries = np.cumsum([outputs.size for outputs in spec.outputs])
    by_output = np.split(result.logits, boundaries, axis=1)
    expected = replace(
        result,
        logits=np.concatenate([reorder(logits) for logits in by_output], axis=1),
        counts=map_arrays(reorder, result.counts),
        spikes=map_arrays(reorder_spikes, result.spikes),
        voltage=map_arrays(reorder, result.voltage),
        conductance=map_arrays(reorder, result.conductance),
        state=result.state.map(reorder),
    )
    check = replace(compare_results(spec, actual, expected, subject.dtype), name="reordered")
    return _combine_checks(f"{order_name} does not matter", subject, [check])


def _concatenate_results(
    spec: Spec, first: Result[np.ndarray], last: Result[np.ndarray]
) -> Result[np.ndarray]:
    n_steps = first.n_steps + last.n_steps
    is_count = [cells.readout == "count" for cells in spec.outputs for _ in range(cells.size)]
    mean = (first.logits * first.n_steps + last.logits * last.n_steps) / n_steps
    return replace(
        last,
        n_steps=n_steps,
        logits=np.where(is_count, first.logits + last.logits, mean),
        counts={n: first.counts[n] + last.counts[n] for n in first.counts},
        spikes={n: Spikes.join_in_time([first.spikes[n], last.spikes[n]]) for n in first.spikes},
        voltage={n: np.concatenate([first.voltage[n], last.voltage[n]]) for n in first.voltage},
        conductance={
            name: {r: np.concatenate([g, last.conductance[name][r]]) for r, g in traces.items()}
            for name, traces in first.conductance.items()
        },
    )
