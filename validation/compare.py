"""The public comparisons of results and of gradients, from any backends."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from pinglab.arguments import check_arguments
from pinglab.backends import comparison
from pinglab.backends.comparison import RECORD as RECORD
from pinglab.backends.comparison import agreeing_steps as agreeing_steps
from pinglab.errors import InputError
from pinglab.simulation.result import Result
from pinglab.spec import Spec
from pinglab.validation.report import Check


@check_arguments
def compare_results(
    spec: Spec,
    result: Result[Any],
    reference: Result[Any],
    dtype: torch.dtype | np.dtype | str = "float64",
) -> Check:
    """Compare the traces, spikes, logits, counts and final states of two runs of `spec`.

    Parameters
    ----------
    result, reference
        Both need every population's spikes and voltages. Conductances are compared if both have
        them.
    dtype
        Selects the tolerances. In float32 a presentation is compared up to its first differing
        spike, whose voltage must be within 0.01 mV of the threshold.

    Raises
    ------
    InputError
        If a recording is missing, or the shapes differ. A mismatch is returned, not raised.
    """
    tolerances = comparison.get_tolerances(dtype)
    for name in (population.name for population in spec.hidden + spec.outputs):
        if not all(name in run.spikes and name in run.voltage for run in (result, reference)):
            raise InputError(
                f"a result lacks the spikes or voltage of {name!r}; call both models with "
                f"record={RECORD}"
            )
        shapes = [list(run.voltage[name].shape) for run in (result, reference)]
        if shapes[0] != shapes[1]:
            raise InputError(
                f"the voltages of {name!r} have the shapes {shapes}; give both the same input"
            )
    outcome = comparison.ResultComparison(spec, result, reference, tolerances).run()
    return Check(f"{result.engine} against {reference.engine}", *outcome, tolerances.dtype)


@check_arguments
def compare_gradients(
    gradients: Mapping[str, npt.ArrayLike | None],
    reference: Mapping[str, npt.ArrayLike],
    dtype: torch.dtype | np.dtype | str = "float64",
    name: str = "gradients",
) -> Check:
    """Compare each matrix b of `reference` with the matrix a of the same name in `gradients`.

    Parameters
    ----------
    dtype
        Selects the tolerance on ‖a − b‖/‖b‖: 1e-9 in float64, 1e-3 in float32.
    name
        The name of the returned check.

    Raises
    ------
    InputError
        If `reference` is empty. A mismatch is returned, not raised.
    """
    tolerances = comparison.get_tolerances(dtype)
    if not reference:
        raise InputError("reference contains no gradients; give at least one matrix")
    outcome = comparison.compare_gradient_arrays(gradients, reference, tolerances)
    return Check(name, *outcome, tolerances.dtype)
