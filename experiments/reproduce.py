"""Run a plan, or redraw an output directory."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from pinglab import InputError
from pinglab.arguments import check_arguments
from pinglab.experiments.jobs import Local, Runner, run_jobs
from pinglab.experiments.measuring import measure_untrained
from pinglab.experiments.networks import Scale, require_mnist
from pinglab.experiments.outputs import StudyOutputs, write_outputs
from pinglab.experiments.plan import Plan, open_study, resolve_figures

logger = logging.getLogger(__name__)


@check_arguments
def reproduce(
    plan: Plan,
    runner: Runner | None = None,
    progress: Callable[[str], object] = logger.info,
    command: str = "",
) -> tuple[StudyOutputs, dict[str, str]]:
    """Run the plan's measurements, then write the figures, the scorecard and the report.

    Parameters
    ----------
    runner
        Runs the training jobs. The default is `Local()`.
    progress
        Receives each progress message.
    command
        The command line that the report shows.

    Returns
    -------
    outputs
        The paths of the figures and the report, and the scorecard's rows.
    failures
        The error message of each failed job, by name.

    Raises
    ------
    InputError
        If the plan's data source is not MNIST.
    """
    if plan.needs_all_mnist:
        require_mnist(plan.data_source)  # Fails before hours of other work.
    for name in plan.untrained:
        progress(f"Simulating {name}")
        measure_untrained(plan.out, name, plan.engine)
    failures = run_jobs(plan.jobs, runner or Local(), progress)
    progress("Drawing")
    return write_outputs(plan.out, plan.figures, command), failures


@check_arguments
def redraw(
    figures: Sequence[str] = ("all",),
    out: str | Path | None = None,
    scale: str | Scale | None = None,
    command: str = "",
) -> StudyOutputs:
    """Write the outputs from the measurement files alone. Missing or stale ones show as not run.

    The parameters are those of `make_plan` and `reproduce`. Raises `InputError` if `out` has no
    measurement files.
    """
    names = resolve_figures(figures)
    study, _ = open_study(out, scale)
    if not study.records:
        raise InputError(
            f"out = {study.out} has no measurement files to draw from; give a directory that "
            "`pinglab reproduce` wrote"
        )
    return write_outputs(study.out, names, command)
