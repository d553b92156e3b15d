"""Projections between populations, and the receptors that they act through."""

from typing import Any, Self

import numpy as np
from pydantic import ValidationInfo, field_validator, model_validator

from pinglab.arguments.arrays import require_constant, to_real_array
from pinglab.arguments.frozen import Frozen, NonNegative, Positive
from pinglab.errors import InputError
from pinglab.spec.connectivity import Connectivity, Edges
from pinglab.spec.distributions import Given, Initialiser, Normal, Uniform, ValueSource
from pinglab.spec.populations import Millivolts, Name


class Receptor(Frozen):
    """A synaptic conductance that jumps at each spike and decays exponentially.

    `tau_ms` is its decay time, and `reversal_mv` its reversal potential.
    """

    name: Name
    tau_ms: Positive
    reversal_mv: Millivolts


class Projection(Frozen):
    """The synapses from one population to another. An invalid value raises `InputError`.

    Attributes
    ----------
    source, target
        Population names, which may be equal.
    receptor
        A receptor name. Required onto conductance cells, and None onto outputs.
    connectivity
        "all_to_all", "one_to_one", `FixedProbability`, `FixedInDegree` or `Edges`.
    delay_ms
        A multiple of the spec's `dt_ms`, added to the one-step latency between conductance cells.
    trainable
        Whether training updates the weights.
    init
        The initial weights, 0 or more: in µS onto conductance cells, dimensionless onto outputs.
    """

    name: Name
    source: Name
    target: Name
    receptor: Name | None = None
    connectivity: Connectivity = "all_to_all"
    delay_ms: NonNegative = 0.0
    trainable: bool = False
    init: Initialiser

    @classmethod
    def from_matrix(cls, matrix: Any, **fields: Any) -> Self:
        """Build a projection with one synapse for each non-zero weight of `matrix`.

        Parameters
        ----------
        matrix
            Dense or SciPy sparse weights [source, target].
        **fields
            The projection's fields, except `connectivity` and `init`.

        Raises
        ------
        InputError
            If `matrix` is not two-dimensional, or has a negative or non-finite weight.
        """
        from scipy.sparse import coo_array, issparse

        require_constant(matrix, "matrix")
        unit = None if fields.get("receptor") is None else "us"
        matrix = matrix if issparse(matrix) else to_real_array(matrix, "matrix", unit)
        if overridden := sorted({"connectivity", "init"} & set(fields)):
            raise InputError(f"{overridden[0]} is set by matrix; remove it")
        if matrix.ndim != 2:
            raise InputError(f"matrix has shape {list(matrix.shape)}; give [source, target]")
        entries = coo_array(matrix, dtype=np.float64, copy=True)
        entries.sum_duplicates()
        entries.eliminate_zeros()
        edges = Edges(sources=entries.row, targets=entries.col, shape=entries.shape)
        return cls(connectivity=edges, init=Given(values=entries.data), **fields)

    @field_validator("init")
    @classmethod
    def _resolve_weight_unit(cls, init: ValueSource, info: ValidationInfo) -> ValueSource:
        expected = None if info.data.get("receptor", "") is None else "us"
        return init.resolve_unit(
            expected,
            "a projection with a receptor takes conductances, and one onto outputs plain numbers",
        )

    @model_validator(mode="after")
    def _check_sign(self) -> Self:
        for kind, field in (Uniform, "low"), (Normal, "mean"):
            if isinstance(self.init, kind) and getattr(self.init, field) < 0:
                raise InputError(
                    f"init.{field} = {getattr(self.init, field)}: weights must be 0 or more; "
                    "inhibit through a receptor"
                )
        return self
