"""Plan the measurements that a request needs and its output directory lacks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pinglab import load_run
from pinglab.arguments import check_arguments
from pinglab.backends import BACKENDS
from pinglab.errors import InputError, require_choice
from pinglab.experiments import measuring
from pinglab.experiments.figures import CONTROLS, FIG1_ON_BRIAN2, FIGURES, NAMES
from pinglab.experiments.inputs import UNTRAINED, CurrentInputs, remove_stale_records
from pinglab.experiments.jobs import Job
from pinglab.experiments.networks import CONDITIONS, GROUPS, SCALES, Condition, Network, Scale
from pinglab.experiments.outputs import require_no_overwrite
from pinglab.experiments.study import Study
from pinglab.experiments.superseded import SUPERSEDED_DIRECTORY
from pinglab.runs.run import SETTINGS_FILE
from pinglab.spec.spec import LOOP_GRADIENTS

_FIGURE_GROUPS = {"all": NAMES, "controls": CONTROLS}


@dataclass
class Plan:
    """The remaining work of a request, which `make_plan` builds and `reproduce` runs.

    Attributes
    ----------
    untrained, jobs
        The untrained circuits to simulate, and the networks and decoders to train.
    finished
        The measurement files that are reused.
    stale
        The changed inputs of each measurement that is redone.
    """

    out: Path
    scale: Scale
    figures: list[str]
    engine: str
    data_source: str
    needs_all_mnist: bool
    untrained: list[str] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list, repr=False)
    epochs_done: dict[str, int] = field(default_factory=dict)
    finished: list[str] = field(default_factory=list)
    stale: dict[str, list[str]] = field(default_factory=dict)

    def list_pending(self) -> list[str]:
        """List the names of the measurement files that the plan writes."""
        return [*self.untrained, *(job.name for job in self.jobs)]

    def describe(self) -> str:
        """Format the plan as lines of text."""
        lines = [f"Scale {self.scale.name}, in {self.out}"]
        if self.finished:
            lines.append(f"Already measured, and reused: {len(self.finished)}")
        if self.stale:
            lines.append(f"To redo, keeping the old results in {self.out / SUPERSEDED_DIRECTORY}:")
        for name, changes in self.stale.items():
            lines.append(f"  {name:<40} changed: {', '.join(changes)}")
        if self.untrained:
            lines.append(f"To simulate: {', '.join(self.untrained)}")
        lines.append(f"To train: {len(self.jobs) or 'nothing'}")
        for job in self.jobs:
            epoch = self.epochs_done.get(job.name)
            lines.append(f"  {job.name}" + (f", resuming after epoch {epoch}" if epoch else ""))
        return "\n".join(lines)


@check_arguments
def make_plan(
    figures: Sequence[str] = ("all",),
    out: str | Path | None = None,
    scale: str | Scale | None = None,
    *,
    seeds: Iterable[int] | None = None,
    conditions: Iterable[str] | None = None,
    gradient: str = "exact",
    backend: str = "torch",
    engine: str = "auto",
    data: str | Path | None = None,
) -> Plan:
    """Validate a request and plan its remaining work, without writing any file.

    Parameters
    ----------
    figures
        Figure names, "controls" or "all".
    out
        The output directory. The default is runs/study-SCALE.
    scale
        "quick" or "paper". The default is the scale of `out`, or else "quick".
    seeds, conditions
        Train only these seeds, and only these conditions or groups.
    gradient
        "exact" or "rank-one", for frozen loops.
    backend, engine
        "brian2" adds Fig 1 on Brian2. The torch engine is "auto", "fused" or "eager".
    data
        A directory of MNIST's IDX files, to use at paper scale instead of a download.

    Raises
    ------
    InputError
        If an argument is invalid, `out` has another scale, or an output would replace a file that
        pinglab did not write.
    """
    from pinglab.backends.torch.model import ENGINES

    require_choice("gradient", gradient, LOOP_GRADIENTS)
    require_choice("engine", engine, ENGINES)
    names = resolve_figures(figures, backend)
    study, scale = open_study(out, scale)
    require_no_overwrite(study)
    current = CurrentInputs()
    stale_records = remove_stale_records(study, current)
    if data is not None and not scale.needs_all_mnist:
        raise InputError(
            f"data = {str(data)!r}, but scale {scale.name!r} uses only the bundled images; omit "
            "it, or use --scale paper"
        )
    source = "all" if data in (None, "all") else str(Path(str(data)).expanduser().resolve())
    # A data directory is checked even if every file is finished, since those used MNIST.
    plan = Plan(study.out, scale, names, engine, source, needs_all_mnist=source != "all")
    for name, measurement in UNTRAINED.items():
        if measurement.figure in names:
            (plan.finished if name in study.records else plan.untrained).append(name)

    condition_names = [] if conditions is None else list(conditions)
    if conditions is not None and not condition_names:
        raise InputError("conditions is empty; name at least one, or omit it to train all")
    selected_conditions = _select_conditions(figures, condition_names)
    for seed in dict.fromkeys(scale.seeds if seeds is None else seeds):
        scale.recipe.replace(seed=seed)  # Rejects an invalid seed before any job starts.
        for condition in selected_conditions:
            network = Network(condition, seed, gradient if condition.has_frozen_loop else "exact")
            # An exact network satisfies a rank-one request, unless that names its condition.
            accepted = [network.name]
            if condition.name not in condition_names:
                accepted.append(Network(condition, seed).name)
            if finished := [name for name in accepted if name in study.records]:
                plan.finished.append(finished[0])
                continue
            plan.stale |= {name: stale_records[name] for name in accepted if name in stale_records}
            _add_network(plan, network, current)
        if "decoder" in names and not condition_names:
            if (name := measuring.get_decoder_name(seed)) in study.records:
                plan.finished.append(name)
            else:
                _add_job(plan, name, measuring.run_decoder_job.__name__, seed=seed)
                plan.needs_all_mnist |= scale.needs_all_mnist
    pending = plan.list_pending()
    plan.stale |= {name: stale_records[name] for name in pending if name in stale_records}
    return plan


def resolve_figures(requested: Sequence[str], backend: str = "torch") -> list[str]:
    """Expand figure and group names to keys of `FIGURES`, in its order."""
    require_choice("backend", backend, BACKENDS)
    names: set[str] = set()
    for name in requested:
        require_choice("figure", name, [*NAMES, *_FIGURE_GROUPS])
        names.update(_FIGURE_GROUPS.get(name, [name]))
    if backend == "brian2":
        if "fig1" not in names:
            raise InputError("backend = 'brian2' runs only Fig 1; request fig1 too, or omit it")
        names.add(FIG1_ON_BRIAN2)
    return [name for name in FIGURES if name in names]


def open_study(out: str | Path | None, scale: str | Scale | None) -> tuple[Study, Scale]:
    """Read the directory's measurements and resolve the scale, which must match theirs."""
    if isinstance(scale, str):
        require_choice("scale", scale, SCALES)
        scale = SCALES[scale]
    directory = Path(
        f"runs/study-{scale.name if scale else 'quick'}" if out is None else out
    ).expanduser()
    if directory.exists() and not directory.is_dir():
        raise InputError(f"out = {directory} is a file; give a directory")
    study = Study(directory)
    scale = scale or study.scale or SCALES["quick"]
    study.require_scale(scale, "this request")
    return study, scale


def _select_conditions(figures: Sequence[str], condition_names: list[str]) -> list[Condition]:
    """List the conditions of `figures` in training order, limited to any `condition_names`."""
    needed = set().union(*(FIGURES[name].conditions for name in resolve_figures(figures)))
    selected = set() if condition_names else needed
    for name in condition_names:
        require_choice("condition", name, [*GROUPS, *CONDITIONS])
        if not (matches := needed.intersection(GROUPS.get(name) or [CONDITIONS[name]])):
            raise InputError(
                f"condition = {name!r} is not among those that {', '.join(figures)} trains; "
                "request a figure that uses it, or all"
            )
        selected |= matches
    return [condition for condition in CONDITIONS.values() if condition in selected]


def _add_network(plan: Plan, network: Network, current: CurrentInputs) -> None:
    directory = measuring.get_run_directory(plan.out, network)
    if (directory / SETTINGS_FILE).exists():
        run = load_run(directory)
        changes = current.list_run_changes(run, network, plan.scale)
        if "recipe" in changes and run.recipe in map(network.build_recipe, SCALES.values()):
            raise InputError(
                f"{directory} was started at another scale than {plan.scale.name!r}; repeat its "
                "--scale, or use one --out directory per scale"
            )
        if changes:
            plan.stale[network.name] = changes
        else:
            plan.epochs_done[network.name] = run.epochs_done
    fields = {"condition": network.condition.name, "seed": network.seed}
    fields |= {"gradient": network.gradient, "engine": plan.engine}
    _add_job(plan, network.name, measuring.run_network_job.__name__, **fields)
    plan.needs_all_mnist |= network.condition.uses_all_mnist(plan.scale)


def _add_job(plan: Plan, name: str, function_name: str, **arguments: object) -> None:
    common = {
        "output_directory": str(plan.out.resolve()),
        "scale_fields": plan.scale.model_dump(mode="json"),
        "data_source": plan.data_source,
    }
    plan.jobs.append(Job(name, f"{measuring.__name__}:{function_name}", common | arguments))
