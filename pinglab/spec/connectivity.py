"""Connectivity rules, and the sparse patterns that they generate."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from pinglab.arguments.arrays import require_all, to_real_array
from pinglab.arguments.frozen import NOT_BOOL, Frozen, NonNegative
from pinglab.errors import InputError
from pinglab.io.memory import require_memory
from pinglab.spec.packed_array import Indices

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Peak use while a pattern is drawn and sorted, including its weights.
_BYTES_PER_SYNAPSE = 60


@dataclass(frozen=True, eq=False)
class Pattern:
    """The synapses of a sparse projection, in the order of its weights.

    Attributes
    ----------
    sources, targets
        The presynaptic and postsynaptic cell indices, read-only int32 [synapse].
    shape
        The sizes of the source and target populations.
    """

    sources: np.ndarray
    targets: np.ndarray
    shape: tuple[int, int]

    def __post_init__(self) -> None:
        # Kernels use these indices without bounds checks.
        for field, size in zip(("sources", "targets"), self.shape, strict=True):
            cells = getattr(self, field)
            require_all(cells < size, cells, field, f"must be under the population's size, {size}")
            cells = cells.astype(np.int32)
            cells.flags.writeable = False
            object.__setattr__(self, field, cells)

    def __len__(self) -> int:
        return len(self.sources)

    @cached_property
    def by_source(self) -> "Grouping":
        # Kernels keep its addresses, so a second thread must not replace the first one's arrays.
        grouping = _group_synapses(self.sources, self.targets, self.shape[0])
        return vars(self).setdefault("by_source", grouping)

    @cached_property
    def by_target(self) -> "Grouping":
        return _group_synapses(self.targets, self.sources, self.shape[1])

    def matrix(self, weights: ArrayLike) -> "csr_array":
        """`weights` [synapse] as a SciPy sparse array [source, target].

        Raises `InputError` if `weights` has another shape.
        """
        from scipy.sparse import csr_array

        weights = to_real_array(weights, "weights", "us")
        if weights.shape != (len(self),):
            raise InputError(
                f"weights has shape {list(weights.shape)}; give one for each of the "
                f"{len(self)} synapses"
            )
        return csr_array((weights, (self.sources, self.targets)), self.shape)


@dataclass(frozen=True, eq=False)
class Grouping:
    """Synapses sorted by the cell at one end. Those of cell c are starts[c] to starts[c + 1]."""

    starts: np.ndarray  # int64
    partners: np.ndarray  # int32: the cell at the other end
    order: np.ndarray | None  # each synapse's index in the weights; None for the identity


def _group_synapses(cells: np.ndarray, partners: np.ndarray, size: int) -> Grouping:
    starts = np.concatenate([[0], np.cumsum(np.bincount(cells, minlength=size))])
    if (cells[1:] >= cells[:-1]).all():
        return Grouping(starts, partners, None)
    order = np.argsort(cells, kind="stable")
    return Grouping(starts, partners[order], order)


def _require_synapse_memory(n_synapses: float) -> None:
    require_memory(n_synapses * _BYTES_PER_SYNAPSE, "the synapses", "connect fewer cells")


class FixedProbability(Frozen):
    """Connect each pair of cells independently with `probability`.

    A recurrent projection connects no cell to itself, unless `self_connections` is true.
    """

    kind: Literal["fixed_probability"] = "fixed_probability"
    probability: Annotated[NonNegative, Field(le=1)]
    self_connections: bool = False

    def pattern(self, shape: tuple[int, int], recurrent: bool, key: np.uint64) -> Pattern:
        from pinglab.spec.sampling import sample_trains

        n_sources, n_targets = shape
        _require_synapse_memory(self.probability * n_sources * n_targets)
        probabilities = np.full((n_sources, 1), self.probability)
        pairs = sample_trains(probabilities, n_targets, key, np.arange(n_sources))
        sources, targets = np.divmod(pairs, n_targets)
        keep_mask = sources != targets if recurrent and not self.self_connections else slice(None)
        return Pattern(sources[keep_mask], targets[keep_mask], shape)


class FixedInDegree(Frozen):
    """Connect each target cell to `in_degree` distinct random sources.

    A recurrent projection connects no cell to itself, unless `self_connections` is true.
    """

    kind: Literal["fixed_in_degree"] = "fixed_in_degree"
    in_degree: Annotated[int, Field(ge=0), NOT_BOOL]
    self_connections: bool = False

    def pattern(self, shape: tuple[int, int], recurrent: bool, key: np.uint64) -> Pattern:
        from pinglab.spec.sampling import sample_subsets

        n_sources, n_targets = shape
        excludes_self = recurrent and not self.self_connections
        n_candidates = n_sources - excludes_self
        if self.in_degree > n_candidates:
            raise InputError(
                f"in_degree = {self.in_degree}: must be at most {n_candidates}, the number of "
                "sources to choose from"
            )
        _require_synapse_memory(self.in_degree * n_targets)
        sources = sample_subsets(n_targets, self.in_degree, n_candidates, key)
        targets = np.arange(n_targets)[:, None]
        if excludes_self:
            sources += sources >= targets
        pairs = np.sort(sources * n_targets + targets, axis=None)
        return Pattern(*np.divmod(pairs, n_targets), shape)


class Edges(Frozen):
    """An explicit list of synapses, in the order of the projection's weights.

    Attributes
    ----------
    sources, targets
        Cell indices [synapse]. A repeated pair raises `InputError`.
    shape
        If not None, the sizes that the source and target populations must have.
    """

    kind: Literal["edges"] = "edges"
    sources: Indices
    targets: Indices
    shape: tuple[int, int] | None = None

    if TYPE_CHECKING:

        def __init__(
            self, *, sources: ArrayLike, targets: ArrayLike, shape: tuple[int, int] | None = ...
        ) -> None: ...

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if len(self.sources) != len(self.targets):
            raise InputError(
                f"sources has {len(self.sources)} cells and targets {len(self.targets)}; "
                "give one of each for every synapse"
            )
        pairs = np.sort(self.sources.array.astype(np.int64) << 32 | self.targets.array)
        if (repeated := pairs[1:][pairs[1:] == pairs[:-1]]).size:
            source, target = divmod(int(repeated[0]), 2**32)
            raise InputError(f"{source} → {target} is listed twice; keep one, with their sum")
        return self

    def pattern(self, shape: tuple[int, int], recurrent: bool, key: np.uint64) -> Pattern:
        if self.shape not in (None, shape):
            raise InputError(
                f"the matrix has shape {self.shape}, but the populations need {shape}; "
                "rows are presynaptic"
            )
        return Pattern(self.sources.array, self.targets.array, shape)


def _check_rule_name(value: Any) -> Any:
    if isinstance(value, list) or hasattr(value, "shape"):
        raise ValueError("cannot be a matrix; use Projection.from_matrix, or kind = 'edges'")
    if not isinstance(value, str) or value not in ("all_to_all", "one_to_one"):
        raise ValueError(
            "must be 'all_to_all', 'one_to_one', or a table such as "
            "{kind = 'fixed_probability', probability = 0.1}"
        )
    return value


Connectivity = Annotated[
    Annotated[Literal["all_to_all", "one_to_one"], BeforeValidator(_check_rule_name), Tag("(name)")]
    | Annotated[
        Annotated[FixedProbability | FixedInDegree | Edges, Field(discriminator="kind")],
        Tag("(table)"),
    ],
    Discriminator(lambda value: "(table)" if isinstance(value, dict | Frozen) else "(name)"),
]
