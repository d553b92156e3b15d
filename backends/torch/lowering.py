"""A spec lowered to the constants of one step: step counts and decay factors."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from pinglab.spec import ConductanceLIF, OutputLIF, Spec
from pinglab.spec.connectivity import Pattern
from pinglab.spec.populations import PerCellValues, compute_resting_point

# The engines treat the input to an output population as a receptor of this name.
DRIVE = "drive"


@dataclass(frozen=True)
class LoweredProjection:
    """A projection, whose spikes take effect `lag_steps` after the step that fired them."""

    name: str
    source: str
    target: str
    receptor: str  # `DRIVE` onto outputs
    lag_steps: int
    pattern: Pattern | None  # None for all-to-all
    # In the backward pass alone, every row of the weights is taken to be their mean row.
    rank_one: bool = False


@dataclass(frozen=True)
class LoweredReceptor:
    """One receptor on one population, and the projections onto it."""

    name: str
    decay: float
    reversal_mv: float
    projections: tuple[LoweredProjection, ...]
    adaptation_us: PerCellValues | None = None  # added a step after each of the cell's own spikes


@dataclass(frozen=True)
class LoweredCells:
    """A conductance population. Its leak and tonic drive are merged into a resting conductance."""

    name: str
    size: int
    dt_per_nf: PerCellValues
    rest_us: PerCellValues
    rest_mv: PerCellValues
    threshold_mv: PerCellValues
    reset_mv: PerCellValues
    refractory_steps: PerCellValues
    receptors: tuple[LoweredReceptor, ...]

    @property
    def is_uniform(self) -> bool:
        """Whether all cells share their parameters, and none adapts."""
        is_homogeneous = all(np.ndim(getattr(self, name)) == 0 for name in CELL_PARAMETERS)
        adapts = any(receptor.adaptation_us is not None for receptor in self.receptors)
        return is_homogeneous and not adapts


CELL_PARAMETERS = (
    "dt_per_nf",
    "rest_us",
    "rest_mv",
    "threshold_mv",
    "reset_mv",
    "refractory_steps",
)


@dataclass(frozen=True)
class LoweredOutputs:
    name: str
    size: int
    decay: float
    gain: float
    threshold: float
    projections: tuple[LoweredProjection, ...]


@dataclass(frozen=True)
class LoweredSpec:
    dt_ms: float
    damping: float
    surrogate_slope: float
    inputs: tuple[tuple[str, int], ...]  # name and size
    hidden: tuple[LoweredCells, ...]
    outputs: tuple[LoweredOutputs, ...]

    @property
    def projections(self) -> list[LoweredProjection]:
        receptors = [receptor for cells in self.hidden for receptor in cells.receptors]
        targets: list[LoweredReceptor | LoweredOutputs] = [*receptors, *self.outputs]
        return [projection for target in targets for projection in target.projections]


def lower_spec(spec: Spec) -> LoweredSpec:
    return LoweredSpec(
        dt_ms=spec.dt_ms,
        damping=spec.damping,
        surrogate_slope=spec.surrogate_slope,
        inputs=tuple((population.name, population.size) for population in spec.inputs),
        hidden=tuple(_lower_cells(spec, population) for population in spec.hidden),
        outputs=tuple(_lower_outputs(spec, population) for population in spec.outputs),
    )


def with_rank_one(lowered: LoweredSpec, names: list[str]) -> LoweredSpec:
    """Copy `lowered`, with the rank-one gradient through exactly the projections `names`."""

    def mark_receptor(receptor: LoweredReceptor) -> LoweredReceptor:
        marked = (replace(edge, rank_one=edge.name in names) for edge in receptor.projections)
        return replace(receptor, projections=tuple(marked))

    def mark_cells(cells: LoweredCells) -> LoweredCells:
        return replace(cells, receptors=tuple(map(mark_receptor, cells.receptors)))

    return replace(lowered, hidden=tuple(map(mark_cells, lowered.hidden)))


def _lower_cells(spec: Spec, cells: ConductanceLIF) -> LoweredCells:
    values = spec.cells(cells.name)
    reversals_mv = {receptor.name: receptor.reversal_mv for receptor in spec.receptors}
    rest_us, rest_mv = compute_resting_point(values, reversals_mv)
    return LoweredCells(
        name=cells.name,
        size=cells.size,
        dt_per_nf=spec.dt_ms / values.capacitance_nf,
        rest_us=rest_us,
        rest_mv=rest_mv,
        threshold_mv=values.threshold_mv,
        reset_mv=values.reset_mv,
        refractory_steps=values.refractory_steps,
        receptors=tuple(
            LoweredReceptor(
                name=receptor.name,
                decay=math.exp(-spec.dt_ms / receptor.tau_ms),
                reversal_mv=receptor.reversal_mv,
                projections=tuple(_lower_projections(spec, cells.name, receptor.name)),
                adaptation_us=values.adaptation_us.get(receptor.name),
            )
            for receptor in spec.receptors_on(cells.name)
        ),
    )


def _lower_outputs(spec: Spec, outputs: OutputLIF) -> LoweredOutputs:
    decay = math.exp(-spec.dt_ms / outputs.tau_ms)
    return LoweredOutputs(
        name=outputs.name,
        size=outputs.size,
        decay=decay,
        gain=(1 - decay) / spec.dt_ms,
        threshold=outputs.threshold,
        projections=tuple(_lower_projections(spec, outputs.name, None)),
    )


def _lower_projections(
    spec: Spec, target: str, receptor: str | None
) -> Iterator[LoweredProjection]:
    for projection in spec.projections:
        if (projection.target, projection.receptor) == (target, receptor):
            source, pattern = projection.source, spec.pattern(projection)
            # Spikes between conductance cells arrive one step late; inputs and outputs add no lag.
            is_from_cells = isinstance(spec.population(source), ConductanceLIF)
            lag_steps = spec.delay_steps(projection) + (is_from_cells and receptor is not None)
            yield LoweredProjection(
                projection.name, source, target, receptor or DRIVE, lag_steps, pattern
            )
