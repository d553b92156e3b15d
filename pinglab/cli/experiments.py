"""The commands that run many jobs, locally or on Slurm: `sweep` and `reproduce`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import pinglab
from pinglab.cli import options
from pinglab.cli.options import drop_unset, refuse_options
from pinglab.cli.output import format_table, print_note, print_result
from pinglab.errors import InputError, PinglabError

if TYPE_CHECKING:
    from pinglab.experiments.outputs import StudyOutputs

_COLUMN_GAP = 3  # characters between the columns of `format_table`
_LOCAL_FIELDS = {"jobs": "processes"}
_SLURM_FIELDS = "partition", "account", "cpus", "gpus", "memory_gb", "time_min", "at_once"
SlurmOptions = Annotated[
    list[str] | None,
    Option(
        "--slurm-option",
        metavar="NAME=VALUE",
        help=f"{', '.join(_SLURM_FIELDS)}, setup (a shell line), or any sbatch option. Repeatable.",
    ),
]


def make_runner(
    log_directory: Path, local_options: dict[str, Any], use_slurm: bool, settings: list[str]
) -> "pinglab.experiments.jobs.Runner":
    from pinglab.experiments.jobs import Local, Slurm

    if not use_slurm:
        refuse_options(["slurm_option"] if settings else [], "without --slurm")
        runner = Local(**{_LOCAL_FIELDS.get(key, key): local_options[key] for key in local_options})
        runner.assign_devices(1)  # Raises for a missing device before any work starts.
        return runner
    refuse_options(local_options, "with --slurm, which takes --slurm-option gpus=1 and at_once=N")
    fields: dict[str, Any] = {"options": {}, "setup": []}
    for setting in settings:
        name, separator, value = setting.partition("=")
        if not (name and separator):
            raise InputError(f"--slurm-option {setting!r}: write it as NAME=VALUE")
        if name == "setup":
            fields["setup"].append(value)
        elif (field := name.replace("-", "_")) in _SLURM_FIELDS:
            fields[field] = None if (field, value.lower()) == ("memory_gb", "none") else value
        else:
            fields["options"][name] = {"true": True, "false": False}.get(value.lower(), value)
    return Slurm(log_directory, **fields)


def _require_no_failures(failures: dict[str, str], noun: str) -> None:
    if failures:
        lines = [f"  {name}: {message}" for name, message in failures.items()]
        raise PinglabError("\n".join([f"these {noun} failed; repeat the command to retry", *lines]))


def sweep(
    name: options.NetworkArgument,
    settings: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="KEY=VALUES",
            help="A field of the spec, recipe.FIELD or stimulus.FIELD, with commas between its "
            "values, as in populations.e.leak_us=0.05,0.1. Repeat it for every combination.",
        ),
    ] = None,
    train: Annotated[bool, Option("--train", help="Train each point.")] = False,
    out: Annotated[
        Path | None, Option(help="The sweep's directory.  [default: runs/SPEC-sweep-…]")
    ] = None,
    data: options.Data = None,
    read: options.Read = None,
    training_images: options.TrainingImages = None,
    validation_images: options.ValidationImages = None,
    checkpoint: options.Checkpoint = "best",
    backend: options.Backend = "torch",
    engine: options.Engine = "auto",
    dtype: options.RunDtype = None,
    device: Annotated[str | None, Option(help="auto (any GPUs), cpu or cuda:N.")] = None,
    jobs: Annotated[
        int | None, Option(min=1, help="Points to run at once.  [default: one per core]")
    ] = None,
    slurm: Annotated[bool, Option("--slurm", help="Run as a Slurm array.")] = False,
    slurm_options: SlurmOptions = None,
    as_json: options.Json = False,
) -> None:
    """Simulate or train a network at every combination of some values, into one table.

    Repeat a command to resume it, or repeat it with more values to add points.
    """
    values = pinglab.overrides.parse_settings(settings or [])
    network = options.resolve_run(name) or options.resolve_spec(name)
    limits = drop_unset(training_images=training_images, validation_images=validation_images)
    if out is None:
        identity = [name, sorted(values), train, data, read, backend, *limits.items()]
        out = Path("runs") / f"{Path(name).stem}-sweep-{options.digest_settings(identity)}"
    if backend == "brian2" and not slurm:
        device = device or "cpu"
    local_options = drop_unset(device=device, jobs=jobs)
    runner = make_runner(out / "points" / "slurm", local_options, slurm, slurm_options or [])
    result = pinglab.sweep(
        network,
        values,
        out,
        pinglab.Recipe() if train else None,
        data=data,
        read=options.parse_read(read, data),
        checkpoint=checkpoint,
        backend=backend,
        engine=engine,
        dtype=dtype,
        runner=runner,
        **limits,
    )
    keys = [key for key in result.rows[0] if key in values or key.startswith(("rate_", "val_acc"))]
    report = {"table": result.table, "rows": result.rows}
    tables = [] if as_json else _format_tables(keys, result.rows)
    print_result(report, as_json, *tables, f"Table: {result.table}")
    _require_no_failures(result.failures, "points")


def _format_tables(keys: list[str], rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Format tables that fit the terminal, with headings broken only after a dot.

    Columns that do not fit move to another table, and the rows are then numbered.
    """
    from rich.console import Console

    columns = [[key.replace(".", ".\n"), *(_format_cell(row[key]) for row in rows)] for key in keys]

    def get_width(group: list[list[str]]) -> int:
        widths = [max(map(len, "\n".join(column).splitlines())) for column in group]
        return sum(widths) + _COLUMN_GAP * (len(group) - 1)

    groups, terminal_width = [columns], Console().width
    if get_width(columns) > terminal_width:
        numbers = ["point", *(str(number) for number in range(1, len(rows) + 1))]
        groups = [[numbers, columns[0]]]
        for column in columns[1:]:
            if get_width([*groups[-1], column]) > terminal_width:
                groups.append([numbers])
            groups[-1].append(column)
    transposed = (list(zip(*group, strict=True)) for group in groups)
    return [format_table(headings, cells) for headings, *cells in transposed]


def _format_cell(value: Any) -> str:
    return "–" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)


def reproduce(
    figures: Annotated[
        list[str] | None,
        Argument(
            metavar="[FIGURE]...",
            help="fig1 to fig10, decoder, convergence, hidden-reset, operations, controls (those "
            "three), or all.  [default: all]",
        ),
    ] = None,
    scale: Annotated[
        str | None, Option(help="quick or paper.  [default: the directory's, or quick]")
    ] = None,
    out: Annotated[
        Path | None, Option(help="The output directory.  [default: runs/study-SCALE]")
    ] = None,
    seeds: Annotated[
        str | None, Option(help="As in 42,43.  [default: 42 at quick, 42,43,44 at paper]")
    ] = None,
    conditions: Annotated[
        str | None, Option(help="Train only these, as in loop-on,loop-off or TR03.")
    ] = None,
    gradient: Annotated[
        str | None, Option(help="Through frozen loops: exact or rank-one.  [default: exact]")
    ] = None,
    data: Annotated[
        str | None,
        Option(
            metavar="DIRECTORY",
            help="MNIST's IDX files, for TR01 and the decoder at paper scale.  [default: download]",
        ),
    ] = None,
    backend: Annotated[str | None, Option(help="brian2 runs Fig 1 on Brian2 too.")] = None,
    engine: Annotated[str | None, Option(help="auto, fused or eager.")] = None,
    device: Annotated[
        str | None, Option(help="For training: auto (any GPUs), cpu, cuda or cuda:N.")
    ] = None,
    jobs: Annotated[
        int | None, Option(min=1, help="Networks to train at once.  [default: one per core]")
    ] = None,
    per_gpu: Annotated[int | None, Option(help="Maximum jobs per GPU.  [default: 4]")] = None,
    slurm: Annotated[bool, Option("--slurm", help="Train as a Slurm array.")] = False,
    slurm_options: SlurmOptions = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan, and stop.")] = False,
    redraw: Annotated[
        bool, Option("--redraw", help="Only draw, from existing measurement files.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Reproduce the study's figures, and score them against its published values.

    Repeat a command to resume it. Finished work is repeated only if its inputs have changed.
    """
    from pinglab.experiments import reproduce as study
    from pinglab.experiments.plan import make_plan, resolve_figures

    figures = figures or ["all"]
    request = drop_unset(
        seeds=seeds, conditions=conditions, gradient=gradient, backend=backend, engine=engine
    )
    local_options = drop_unset(device=device, jobs=jobs, per_gpu=per_gpu)
    # The output and data paths are omitted, since the report may be published.
    flags = [f"--{key} {value}" for key, value in drop_unset(scale=scale, **request).items()]
    command = " ".join(["pinglab reproduce", *figures, *flags, *["--redraw"] * redraw])
    if redraw:
        others = {"data": data, "slurm": slurm, "slurm_option": slurm_options, "dry_run": dry_run}
        unused = [*request, *local_options, *filter(others.get, others)]
        refuse_options(unused, "with --redraw")
        outputs = study.redraw(figures, out, scale, command)
        _print_outputs(outputs, resolve_figures(figures), {}, as_json)
        return

    names = None if conditions is None else [name for name in conditions.split(",") if name]
    lists = {"seeds": _parse_seeds(seeds), "conditions": names}
    plan = make_plan(figures, out, scale, data=data, **(request | drop_unset(**lists)))
    runner = make_runner(plan.out / "runs" / "slurm", local_options, slurm, slurm_options or [])

    if dry_run:
        result = {
            "out": plan.out,
            "scale": plan.scale.name,
            "to_do": plan.list_pending(),
            "finished": plan.finished,
            "stale": plan.stale,
        }
        print_result(result, as_json, plan.describe())
        return
    print_note(plan.describe())
    outputs, failures = study.reproduce(plan, runner, command=command)
    _print_outputs(outputs, plan.figures, failures, as_json)
    _require_no_failures(failures, "jobs")


def _parse_seeds(text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(seed) for seed in text.split(",")]
    except ValueError:
        raise InputError(f"--seeds {text!r}: give comma-separated integers") from None


def _print_outputs(
    outputs: "StudyOutputs", figures: list[str], failures: dict[str, str], as_json: bool
) -> None:
    rows = [row for row in outputs.scorecard if row["figure"] in figures]
    counts = Counter(sorted(row["status"] for row in rows))
    result = {
        "report": outputs.report,
        "figures": outputs.figures,
        "counts": counts,
        "scorecard": rows,
        "failures": failures,
    }
    table_rows = [
        (
            f"{row['figure']}: {row['quantity']}",
            f"{row['published']:g}",
            "undefined" if row["measured"] is None else f"{row['measured']:.4g}",
            row["tolerance"],
            row["status"],
        )
        for row in rows
        if row["status"] != "not run"
    ]
    columns = ["Quantity", "Published", "Measured", "Tolerance", "Status"]
    blocks = [format_table(columns, table_rows)] if table_rows else []
    if counts:
        blocks.append(f"Scorecard: {', '.join(f'{n} {status}' for status, n in counts.items())}")
    print_result(result, as_json, *blocks, f"Report: {outputs.report}")
