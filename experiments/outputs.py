"""Write the figures, CSV files, scorecard and report from the measurement files.

study.json lists the files that pinglab wrote, so that it replaces no others.
"""

import copy
import hashlib
import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from matplotlib.figure import Figure

from pinglab import InputError, plots
from pinglab.experiments import report
from pinglab.experiments.figures import FIG1_ON_BRIAN2, FIGURES
from pinglab.experiments.inputs import CurrentInputs, remove_stale_records
from pinglab.experiments.networks import PAPER
from pinglab.experiments.records import Row, collect_provenance
from pinglab.experiments.report import REPORT_FILE, SCORECARD_FILE, SUMMARY_FILE
from pinglab.experiments.scorecard import build_scorecard
from pinglab.experiments.study import BY_NETWORK, FULL_SIZE, Study, Tables, join_gradients
from pinglab.experiments.superseded import move_to_superseded
from pinglab.io.files import write_atomically

logger = logging.getLogger(__name__)

# In these columns NaN means "not applicable", and is written as an empty cell.
_OPTIONAL_COLUMNS = "ceiling_hz", "gradient", "gradient_error"


@dataclass(frozen=True)
class StudyOutputs:
    """The path of each figure and of the report, and a scorecard row per published value."""

    figures: dict[str, Path]
    scorecard: list[Row] = field(repr=False)
    report: Path


def write_outputs(output_directory: Path, names: Iterable[str], command: str) -> StudyOutputs:
    """Draw the figures in `names`, and those drawn before, from the current measurement files."""
    study = Study(output_directory)
    for name, changes in remove_stale_records(study, CurrentInputs()).items():
        logger.warning(
            f"{name} is stale (changed: {', '.join(changes)}), and is shown as not run until "
            "`pinglab reproduce` measures it again"
        )
    tables = build_all_tables(study)
    output_names = _list_output_names(tables)
    _require_replaceable(output_directory, output_names)
    requested = set(names)
    # These two cannot be requested by name, and are drawn once they have data.
    for name in (FIG1_ON_BRIAN2, "gradients"):
        if any(len(table) for table in tables[name].values()):
            requested.add(name)
    manifest = _read_manifest(output_directory)
    drawn = [name for name in FIGURES if name in requested or _get_png_name(name) in manifest]
    rows = build_scorecard(tables, study.scale == PAPER)
    with TemporaryDirectory() as staging_directory:
        _write_json(Path(staging_directory, SCORECARD_FILE), rows)
        contents = _render_outputs(Path(staging_directory), study, tables, drawn, command)
    _replace_outputs(output_directory, output_names, contents)
    paths = {name: output_directory / _get_png_name(name) for name in drawn}
    return StudyOutputs(paths, rows, output_directory / REPORT_FILE)


def build_all_tables(study: Study) -> dict[str, Tables]:
    return {name: figure.build_tables(study) for name, figure in FIGURES.items()}


def require_no_overwrite(study: Study) -> None:
    """Raise `InputError` if an output could replace a file that pinglab did not write."""
    # The names of a figure's tables do not depend on the measurements.
    empty_study = copy.copy(study)
    empty_study.records = {}
    _require_replaceable(study.out, _list_output_names(build_all_tables(empty_study)))


def build_footnote(name: str, tables: Tables, study: Study) -> str:
    """Describe the trained networks that a figure shows, or return "" if it shows none."""
    trained = [table for table in tables.values() if len(table) and FULL_SIZE not in {*table.scale}]
    if not trained or study.scale is None:
        return ""
    notes = []
    if study.scale != PAPER:
        warning = "trained networks are reduced, and not comparable with the study's."
        notes.append(f"{study.scale.name.upper()} SCALE: {warning}")
    # Only summaries count seeds: Fig 10's example is always of one network.
    summaries = [table for key, table in tables.items() if key + BY_NETWORK in tables]
    if counts := [count for table in summaries for count in table.get("seeds", ())]:
        fewest, most = min(counts), max(counts)
        notes.append(f"Seeds per condition: {fewest}{f'–{most}' if most > fewest else ''}.")
    conditions = FIGURES[name].conditions
    if missing_count := sum(not study.list_records(condition.name) for condition in conditions):
        notes.append(f"Conditions not run: {missing_count} of {len(conditions)}.")
    if gradients := join_gradients(pd.concat(table["gradient"] for table in trained)):
        notes.append(f"Gradient: {gradients}.")
    return "  ".join(notes)


def _render_outputs(
    directory: Path, study: Study, tables: dict[str, Tables], drawn: list[str], command: str
) -> dict[str, bytes]:
    """Add the other outputs to the scorecard in `directory`. Return the contents by path."""
    (directory / "figures").mkdir()
    fields = "name", "seed", "gradient", "seconds", "provenance", "validation"
    summary = {
        "format_version": report.FORMAT_VERSION,
        # Untrained circuits always run at full size.
        "scale": (study.scale or PAPER).name,
        "command": command,
        "figures": [_write_figure(directory, name, tables[name], study) for name in drawn],
        "networks": [
            {key: record.metadata[key] for key in fields}
            for record in study.records.values()
            if "validation" in record.metadata
        ],
        "provenance": collect_provenance(),
    }
    _write_json(directory / SUMMARY_FILE, summary)
    report.write_report(directory)
    paths = {name: directory / name for name in _list_output_names(tables) if name != SUMMARY_FILE}
    digests = {name: _digest_file(path) for name, path in paths.items() if path.exists()}
    _write_json(directory / SUMMARY_FILE, summary | {"digests": digests})
    return {name: (directory / name).read_bytes() for name in (SUMMARY_FILE, *digests)}


def _write_json(path: Path, content: object) -> None:
    path.write_bytes(f"{json.dumps(content, indent=1, ensure_ascii=False)}\n".encode())


def _write_figure(directory: Path, name: str, tables: Tables, study: Study) -> Row:
    """Write a figure's PNG and CSV files, and return its entry in study.json."""
    definition, footnote = FIGURES[name], build_footnote(name, tables, study)
    with plots.style():
        figure = Figure(figsize=definition.size_in)
        figure.suptitle(definition.title, x=0.01, ha="left", fontsize=10, fontweight="bold")
        definition.draw(figure, tables, study)
        if footnote:
            color = plots.GREY if study.scale == PAPER else plots.RED
            figure.supxlabel(footnote, x=0.01, ha="left", fontsize=7.5, color=color, wrap=True)
        plots.save(figure, directory / _get_png_name(name))
    csv_tables = {_get_csv_name(name, key): table for key, table in tables.items() if len(table)}
    for csv_name, table in csv_tables.items():
        cells = table.map(lambda value: f"{value:.7g}" if isinstance(value, float) else value)
        cells = cells.replace(dict.fromkeys(_OPTIONAL_COLUMNS, "nan"), "")
        cells.to_csv(directory / csv_name, index=False, lineterminator="\n")
    return {
        "name": name,
        "title": definition.title,
        "caption": f"{definition.caption} {footnote}".strip(),
        "png": _get_png_name(name),
        "csv": list(csv_tables),
    }


def _list_output_names(tables: dict[str, Tables]) -> list[str]:
    """List the relative path of every file that can be an output."""
    names = [SUMMARY_FILE, SCORECARD_FILE, REPORT_FILE]
    for name, figure_tables in tables.items():
        names += [_get_png_name(name), *(_get_csv_name(name, key) for key in figure_tables)]
    return names


def _get_png_name(figure_name: str) -> str:
    return f"figures/{figure_name}.png"


def _get_csv_name(figure_name: str, table_name: str) -> str:
    return f"figures/{figure_name}-{table_name}.csv"


def _read_manifest(output_directory: Path) -> dict[str, str | None]:
    """Read the digest of each file that pinglab wrote, by relative path. Release 1 stored none."""
    try:
        summary = json.loads((output_directory / SUMMARY_FILE).read_bytes())
        names = [SUMMARY_FILE, SCORECARD_FILE, REPORT_FILE]
        for figure in summary["figures"]:
            names += [figure["png"], *figure["csv"]]
        if "format_version" not in summary:
            return {}
        return dict.fromkeys(names) | dict(summary.get("digests", {}))
    except (FileNotFoundError, IsADirectoryError, KeyError, TypeError, ValueError):
        return {}  # study.json is missing, or another program wrote it.


def _require_replaceable(output_directory: Path, names: list[str]) -> None:
    """Raise `InputError` if one of `names` exists and pinglab did not write it."""
    manifest = _read_manifest(output_directory)
    for name in names:
        if name not in manifest and (output_directory / name).exists():
            raise InputError(
                f"out = {output_directory} contains {name}, which pinglab did not write and "
                "would replace; move that file, or choose another directory with --out"
            )


def _replace_outputs(output_directory: Path, names: list[str], contents: dict[str, bytes]) -> None:
    """Write `contents`, and delete other earlier outputs among `names`. Archive edited ones."""
    manifest = _read_manifest(output_directory)
    for name in manifest.keys() & names:
        path = output_directory / name
        if manifest[name] and path.exists() and _digest_file(path) != manifest[name]:
            new_path = move_to_superseded(path, output_directory)
            logger.warning(f"{path} was edited after pinglab wrote it, and was moved to {new_path}")
        elif name not in contents:
            path.unlink(missing_ok=True)
    # The manifest is written first, so that an interruption leaves no unlisted output.
    for name in sorted(contents, key=lambda name: name != SUMMARY_FILE):
        (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(output_directory / name, contents[name])


def _digest_file(path: Path) -> str:
    # Git may convert line endings on checkout, which is not an edit.
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]
