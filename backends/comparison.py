"""Compare results and gradients with a reference, for validation and for the GPU self-test."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pinglab.arguments import check_arguments
from pinglab.arguments.arrays import get_dtype_name, to_real_array
from pinglab.errors import require_choice
from pinglab.simulation.result import Result
from pinglab.spec import ConductanceLIF, OutputLIF, Spec

RECORD = ("spikes", "voltage", "conductance")
# No membrane voltage exceeds this. An output's state can, and its tolerance then grows with it.
_FULL_SCALE = 200.0


@dataclass(frozen=True)
class Tolerances:
    dtype: str
    voltage_mv: float  # also for the outputs' dimensionless state and the logits
    conductance_us: float
    gradient: float  # ‖a − b‖ / ‖b‖ of each matrix
    spikes_may_move: bool
    # An additional limit on every error, as a fraction of its array's largest absolute value.
    peak_fraction: float | None = None

    def limit_to_peak(self, tolerance: float, expected: np.ndarray, mask: np.ndarray) -> float:
        if self.peak_fraction is None:
            return tolerance
        return min(tolerance, self.peak_fraction * _get_peak(expected * mask))


TOLERANCES = {
    "float64": Tolerances("float64", 1e-9, 1e-12, 1e-9, spikes_may_move=False),
    "float32": Tolerances("float32", 1e-2, 1e-3, 1e-3, spikes_may_move=True),
}


@dataclass(frozen=True, eq=False)
class Difference:
    """The first value at which a result differs from its reference.

    Attributes
    ----------
    quantity
        The name of the trace, with its unit.
    population, presentation, step, cell, dt_ms
        The position of the value.
    engines, traces
        The engine names, and that cell's traces [time]: the result's, then the reference's.
    only_fired
        The engine that has a spike at that step, if the other has none.
    """

    quantity: str
    population: str
    presentation: int
    step: int
    cell: int
    dt_ms: float
    engines: tuple[str, str]
    traces: tuple[np.ndarray, np.ndarray] = field(repr=False)
    only_fired: str | None = None

    @property
    def values(self) -> tuple[float, float]:
        """The result's value and the reference's."""
        return float(self.traces[0][self.step]), float(self.traces[1][self.step])

    def __str__(self) -> str:
        return (
            f"{self.quantity} of {self.population!r} cell {self.cell} first differs at step "
            f"{self.step} ({self.step * self.dt_ms:g} ms) of presentation {self.presentation}: "
            f"{self.engines[0]} has {self.values[0]!r}, {self.engines[1]} has {self.values[1]!r}"
        ) + (f", and only {self.only_fired} has a spike" if self.only_fired else "")


class Outcome(NamedTuple):
    """The fields of a `pinglab.validation.Check` that a comparison determines."""

    measured: dict[str, float]
    failure: str | None = None
    difference: Difference | None = None
    notes: tuple[str, ...] = ()


def get_tolerances(dtype: object) -> Tolerances:
    name = get_dtype_name(dtype)
    require_choice("dtype", name, TOLERANCES)
    return TOLERANCES[name]


def get_conductance_tolerance(
    spec: Spec, reference: Result[Any], tolerances: Tolerances, population: str, receptor: str
) -> float:
    """`tolerances.conductance_us`, or the rounding error if that is larger, as at hundreds of µS.

    Simulators add a step's spikes in different orders. Each addition rounds by up to ε·g, and the
    error persists for τ/dt steps.
    """
    n_steps = reference.n_steps
    memory_steps = min(spec.receptor(receptor).tau_ms / spec.dt_ms, n_steps)
    additions = memory_steps
    for projection in spec.projections:
        if (projection.target, projection.receptor) != (population, receptor):
            continue
        if projection.source in reference.spikes:
            spikes = reference.spikes[projection.source]
            density = spec.fan_in(projection) / spikes.n_cells
            max_per_step = np.bincount(spikes.indices // spikes.n_cells).max(initial=0)
            mean_per_step = spikes.n_spikes / spikes.batch / n_steps
            additions += density * (max_per_step + memory_steps * mean_per_step)
        else:  # A result does not contain its input, so assume that 1% of the channels fire.
            additions += memory_steps * max(spec.fan_in(projection) / 100, 1)
    final_us = reference.state.conductance_us[population][receptor]
    peak_us = _get_peak(reference.conductance.get(population, {}).get(receptor, final_us))
    epsilon = float(np.finfo(tolerances.dtype).eps)
    return max(tolerances.conductance_us, float(epsilon * peak_us * additions))


@check_arguments
def agreeing_steps(result: Result[Any], reference: Result[Any]) -> np.ndarray:
    """Count the steps [batch] before each presentation's first differing spike."""
    step_counts = np.full(len(reference.logits), reference.n_steps)
    for name in reference.spikes:
        presentations, steps, _ = _find_differing_spikes(result, reference, name)
        np.minimum.at(step_counts, presentations, steps)
    return step_counts


def compare_gradient_arrays(
    gradients: Mapping[str, Any], reference: Mapping[str, Any], tolerances: Tolerances
) -> Outcome:
    """Compare each matrix of `reference` with the one of the same name in `gradients`."""
    limits = np.finfo(tolerances.dtype)
    # A smaller gradient partly underflows, so the other is only required to be as small.
    negligible = float(limits.smallest_normal) / float(limits.eps) ** 2
    errors, failures, notes = [], [], []
    for key, values in reference.items():
        expected = to_real_array(values, f"reference[{key!r}]").astype(np.float64)
        value = gradients.get(key)
        actual = None if value is None else to_real_array(value, f"gradients[{key!r}]")
        if actual is None or actual.shape != expected.shape:
            return Outcome({}, f"the gradient of {key} is missing or has the wrong shape")
        # Scale first, since the squares of an exploding gradient overflow.
        peak = np.abs(expected).max(initial=negligible)
        with np.errstate(over="ignore", invalid="ignore"):
            residual = (actual.astype(np.float64) - expected) / peak
            errors.append(np.linalg.norm(residual) / max(float(np.linalg.norm(expected / peak)), 1))
        failures += [
            f"the gradient of {key} differs by {error:.3g} of its {scale} (tolerance {tolerance:g})"
            for scale, error, tolerance in [
                ("norm", errors[-1], tolerances.gradient),
                ("largest value", np.abs(residual).max(initial=0), tolerances.peak_fraction),
            ]
            if tolerance is not None and not error <= tolerance
        ]
        if peak == negligible:
            notes.append(f"the gradient of {key} is 0, so it is only checked to be 0")
    measured = {"gradient": float(np.max(errors))}
    return Outcome(measured, next(iter(failures), None), notes=tuple(notes))


class ResultComparison:
    """Compares the recorded traces, spikes, logits, counts and final states of two results.

    A presentation is compared up to its first differing spike, which fails unless `tolerances`
    allows spikes to move and the voltage is within tolerance of the threshold. Presentations that
    are False in `presentation_mask` are not compared.
    """

    def __init__(
        self,
        spec: Spec,
        result: Result[Any],
        reference: Result[Any],
        tolerances: Tolerances,
        presentation_mask: np.ndarray | bool = True,
    ) -> None:
        self.spec, self.tolerances = spec, tolerances
        self.result, self.reference = self.pair = result.numpy(), reference.numpy()
        self.populations: list[ConductanceLIF | OutputLIF] = [*spec.hidden, *spec.outputs]
        is_same_engine = result.engine == reference.engine
        self.engines = result.engine, "the reference" if is_same_engine else reference.engine
        self.step_counts = np.where(presentation_mask, agreeing_steps(*self.pair), -1)
        self._get_conductance_tolerance = partial(
            get_conductance_tolerance, spec, self.reference, tolerances
        )
        self.notes: list[str] = []
        self.measured: dict[str, float] = {
            "spikes": sum(spikes.n_spikes for spikes in self.reference.spikes.values()),
            "differing_spikes": sum(
                len(_find_differing_spikes(*self.pair, cells.name)[0]) for cells in self.populations
            ),
        }

    def run(self) -> Outcome:
        if differences := [*self._compare_traces(), *self._compare_spikes()]:
            first = min(differences, key=lambda difference: difference.step)
            return Outcome(self.measured, str(first), first)
        failure = next(self._compare_final_values(), None)
        return Outcome(self.measured, failure, notes=tuple(self.notes))

    def _iterate_traces(self) -> Iterator[tuple[str, str, str, float, list[np.ndarray]]]:
        """Each trace's population, label, `measured` key, tolerance and arrays, causes first."""
        for cells in self.populations:
            name = cells.name
            if all(name in result.conductance for result in self.pair):
                for receptor in self.reference.conductance[name]:
                    arrays = [result.conductance[name][receptor] for result in self.pair]
                    tolerance = self._get_conductance_tolerance(name, receptor)
                    yield name, f"{receptor} conductance (µS)", "conductance_us", tolerance, arrays
            if name in self.reference.voltage:
                arrays = [result.voltage[name] for result in self.pair]
                tolerance = self._get_voltage_tolerance(arrays[1])
                yield name, _get_voltage_label(cells), "voltage_mv", tolerance, arrays

    def _get_voltage_tolerance(self, expected: np.ndarray) -> float:
        return self.tolerances.voltage_mv * max(1, _get_peak(expected) / _FULL_SCALE)

    def _compare_traces(self) -> Iterator[Difference]:
        is_compared = np.arange(self.reference.n_steps)[:, None] < self.step_counts
        for name, label, key, tolerance, (actual, expected) in self._iterate_traces():
            errors = np.abs(actual - expected)
            errors[~is_compared] = 0
            self.measured[key] = float(errors.max(initial=self.measured.get(key, 0)))
            if errors.max() > getattr(self.tolerances, key):
                self.notes.append(
                    f"the {label} of {name!r} reaches {_get_peak(expected):.3g}, so its tolerance "
                    f"was the rounding error at that size, {tolerance:.1g}"
                )
            tolerance = self.tolerances.limit_to_peak(tolerance, expected, is_compared[..., None])
            exceeds = ~(errors <= tolerance)
            if exceeds.any():
                index = np.unravel_index(np.argmax(exceeds), exceeds.shape)
                yield self._build_difference(label, name, index, [actual, expected])

    def _compare_spikes(self) -> Iterator[Difference]:
        """Each population's earliest differing spike that rounding does not explain."""
        hidden_moved = np.zeros(len(self.step_counts), bool)
        for cells in self.populations:
            name, is_hidden = cells.name, isinstance(cells, ConductanceLIF)
            rows, steps, cell_indices = _find_differing_spikes(*self.pair, name)
            # Outputs receive a hidden cell's spike within the step in which it is fired.
            is_first = (steps == self.step_counts[rows]) & (is_hidden | ~hidden_moved[rows])
            if not is_first.any():
                continue
            rows, steps, cell_indices = rows[is_first], steps[is_first], cell_indices[is_first]
            hidden_moved[rows] |= is_hidden
            indices = (rows * self.reference.n_steps + steps) * cells.size + cell_indices
            fired = np.isin(indices, self.result.spikes[name].indices)
            voltages = [result.voltage[name] for result in self.pair]
            actual, expected = (trace[steps, rows, cell_indices] for trace in voltages)
            threshold = np.broadcast_to(
                cells.threshold
                if isinstance(cells, OutputLIF)
                else self.spec.cells(name).threshold_mv,
                cells.size,
            )[cell_indices]
            distances = np.abs(np.where(fired, expected, actual) - threshold)
            if not is_hidden:  # An output's state is recorded before its reset, in both results.
                distances = np.maximum(distances, np.abs(actual - expected))
            is_near = distances <= self._get_voltage_tolerance(threshold)
            failed = np.flatnonzero(~(is_near & self.tolerances.spikes_may_move))
            if failed.size:
                first = failed[np.argmin(steps[failed])]
                index = steps[first], rows[first], cell_indices[first]
                label = _get_voltage_label(cells)
                difference = self._build_difference(label, name, index, voltages)
                yield replace(difference, only_fired=self.engines[0 if fired[first] else 1])

    def _build_difference(
        self, quantity: str, population: str, index: tuple[Any, ...], arrays: list[np.ndarray]
    ) -> Difference:
        step, row, cell = map(int, index)
        traces = arrays[0][:, row, cell].copy(), arrays[1][:, row, cell].copy()
        dt_ms = self.spec.dt_ms
        return Difference(quantity, population, row, step, cell, dt_ms, self.engines, traces)

    def _compare_final_values(self) -> Iterator[str]:
        """Logits, counts and final states of the presentations in which no spike moved."""
        actual, expected = (
            {"logits": result.logits}
            | {f"counts.{name}": counts for name, counts in result.counts.items()}
            | {f"state.{path}": values for path, values in result.state.arrays().items()}
            for result in self.pair
        )
        is_compared = (self.step_counts == self.reference.n_steps)[:, None]
        for path, values in expected.items():
            if path not in actual or actual[path].shape != values.shape:
                yield f"{path} is missing or has the wrong shape"
                continue
            values = values.astype(np.float64)
            if path.startswith("state.conductance_us"):
                tolerance = self._get_conductance_tolerance(*path.split(".")[2:])
            elif path.startswith(("logits", "state.voltage_mv", "state.output")):
                tolerance = self._get_voltage_tolerance(values)
            else:
                tolerance = 0
            tolerance = self.tolerances.limit_to_peak(tolerance, values, is_compared)
            exceeds = ~(np.abs(actual[path] - values) <= tolerance) & is_compared
            if exceeds.any():
                index = tuple(np.argwhere(exceeds)[0].tolist())
                yield (
                    f"{path}{list(index)} differs: "
                    f"{self.engines[0]} has {float(actual[path][index])!r}, "
                    f"{self.engines[1]} has {float(values[index])!r}"
                )


def _find_differing_spikes(
    result: Result[Any], reference: Result[Any], population: str
) -> tuple[np.ndarray, ...]:
    """The presentations, steps and cells of the spikes that only one of the results has."""
    spikes = reference.spikes[population]
    indices = np.setxor1d(result.spikes[population].indices, spikes.indices, assume_unique=True)
    return np.unravel_index(indices, (spikes.batch, spikes.n_steps, spikes.n_cells))


def _get_peak(values: np.ndarray) -> float:
    return float(np.max(np.abs(values), initial=0, where=np.isfinite(values)))


def _get_voltage_label(cells: ConductanceLIF | OutputLIF) -> str:
    return "voltage (mV)" if isinstance(cells, ConductanceLIF) else "output state"
