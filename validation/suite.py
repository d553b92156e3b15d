"""Run every comparison, on the built-in networks or on a user's."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy.typing as npt
import torch

from pinglab.arguments import check_arguments
from pinglab.backends.comparison import TOLERANCES
from pinglab.backends.torch.precision import list_time_constants, require_resolvable
from pinglab.errors import InputError, require_choice
from pinglab.spec import Spec
from pinglab.validation.cases import (
    ValidationCase,
    build_intervention_cases,
    build_validation_cases,
)
from pinglab.validation.engines import ENGINES, EngineRun, ReferenceSimulators, check_engine
from pinglab.validation.probe import Probe, make_probe
from pinglab.validation.report import Check, Report

logger = logging.getLogger(__name__)


@check_arguments
def validate(
    spec: Spec | None = None,
    weights: Mapping[str, npt.ArrayLike] | None = None,
    *,
    engines: Sequence[str] = ENGINES,
    dtypes: Sequence[str] = ("float64", "float32"),
    seed: int = 42,
    duration_ms: float = 100.0,
    progress: Callable[[str], None] | None = None,
) -> Report:
    """Compare the engines with Brian2, snnTorch and each other. Nothing is cached.

    Parameters
    ----------
    spec, weights
        The network. Without a spec, the built-in networks and each intervention are checked.
    engines, dtypes
        What to check. Eager in float64 always runs, since the others are compared with it.
    seed
        The seed of the stimulus, and of the weights that `weights` omits.
    duration_ms
        The requested stimulus duration for `spec`; see `make_probe`.
    progress
        Receives a message as each case starts. By default they are logged at DEBUG.

    Returns
    -------
    Report
        Every check. A mismatch is reported, not raised; `require()` raises it.

    Raises
    ------
    InputError
        If an argument is invalid, or `dtypes` is float32 alone and that cannot resolve `dt_ms`.
    """
    for field, values, choices in [("engines", engines, ENGINES), ("dtypes", dtypes, TOLERANCES)]:
        if not len(values):
            raise InputError(f"{field} = {values!r}: must list some of {', '.join(choices)}")
        for value in values:
            require_choice(field, value, choices)
    if spec is None and weights is not None:
        raise InputError("weights were given without a spec; pass the spec that they belong to")
    progress = progress or logger.debug
    if spec is None:
        networks = build_validation_cases()
    else:
        networks = [ValidationCase("the network", spec, duration_ms)]
    cases = []
    for name, network, network_ms in networks:
        progress(f"Validating {name}")
        probe = make_probe(network, weights, seed, network_ms)
        checks = _run_checks(probe, engines, dtypes) + probe.check_activity()
        cases.append(probe.build_case(name, checks))
        if probe.notes:
            # Scaling the weights could hide a fault that silences a population.
            probe = make_probe(network, weights, seed, network_ms, adjust_weights=False)
            checks = _run_checks(probe, engines, dtypes)
            cases.append(probe.build_case(f"{name}, weights as given", checks))
    if spec is None:
        float64_engines = ENGINES if "fused" in engines and "float64" in dtypes else ("eager",)
        for case in build_intervention_cases(seed):
            progress(f"Validating {case.name}")
            cases.append(case.check_engines(float64_engines))
    return Report(tuple(cases))


def _run_checks(probe: Probe, engines: Sequence[str], dtypes: Sequence[str]) -> list[Check]:
    if "float32" in dtypes:
        constants = list_time_constants(probe.spec)
        try:
            require_resolvable(constants, probe.spec.dt_ms, torch.float32, probe.x.n_steps)
        except InputError as error:
            if "float64" not in dtypes:
                raise
            first, *others = _run_checks(probe, engines, ["float64"])
            note = f"float32 was not compared, and a run in it is refused: {error}"
            return [replace(first, notes=(*first.notes, note)), *others]
    simulators, reference = ReferenceSimulators(probe), EngineRun(probe)
    checks = simulators.check_engine(reference)
    if "fused" in engines and "float64" in dtypes:
        run = EngineRun(probe, "fused")
        checks += simulators.check_engine(run) + check_engine(run, reference)
        del run  # Its traces are large.
    if "float32" in dtypes:
        for engine in engines:
            checks += check_engine(EngineRun(probe, engine, "float32"), reference)
    return checks
