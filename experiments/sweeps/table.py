"""Collect the points' results into rows, a DataFrame and a CSV file."""

import csv
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pinglab.errors import InputError
from pinglab.experiments.superseded import move_to_superseded
from pinglab.experiments.sweeps.points import Point
from pinglab.io.files import write_atomically
from pinglab.io.html_tables import format_html_tables

if TYPE_CHECKING:
    import pandas as pd

# A spreadsheet may save the table again with another separator, or without quotes.
_HEADER_END = re.compile(rb"\Wstatus\W+error\W+folder\W*$")
_MAX_HEADER_BYTES = 2**24
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class Sweep:
    """The result of `sweep`.

    Attributes
    ----------
    table
        The path of `sweep.csv`.
    rows
        One dict per point, keyed by the table's columns, with None for an empty cell.
    failures
        The error message of each failed point, by its "KEY=VALUE ..." name.
    """

    table: Path
    rows: list[dict[str, Any]]
    failures: dict[str, str]

    def to_dataframe(self) -> "pd.DataFrame":
        """Return `rows` as a pandas DataFrame, with one row per point."""
        import pandas as pd

        return pd.DataFrame(self.rows)

    def __repr__(self) -> str:
        return f"Sweep({str(self.table)!r}, {len(self.rows)} points, {len(self.failures)} failed)"

    def _repr_html_(self) -> str:
        return format_html_tables(repr(self), {"Points": self.rows})


def build_rows(
    grid: Sequence[Point], result_paths: Sequence[Path], errors: Sequence[str | None]
) -> list[dict[str, Any]]:
    results = [_read_result(path) if path.exists() else {} for path in result_paths]
    empty_row = dict.fromkeys(column for result in results for column in result)
    return [
        {
            **point.values,
            **(empty_row | result),
            "status": "done" if result else "failed" if error else "not run",
            "error": error,
            "folder": "/".join(path.parent.parts[-2:]),
        }
        for point, result, path, error in zip(grid, results, result_paths, errors, strict=True)
    ]


def require_sweep_table(path: Path) -> None:
    """Raise if `path` exists and `write_table` did not write it."""
    if path.is_file():
        with path.open("rb") as file:
            if _HEADER_END.search(file.readline(_MAX_HEADER_BYTES)):
                return
    if path.exists():
        raise InputError(
            f"{path} is not a sweep's table, and would be replaced; move it, or choose another "
            "directory with --out"
        )


def write_table(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write `rows`, after moving a table with different content to superseded/."""
    content = format_csv(rows).encode()
    if path.exists() and path.read_bytes() != content:
        move_to_superseded(path, path.parent)
    write_atomically(path, content)


def format_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    import pandas as pd

    cells = [list(map(_escape_cell, row.values())) for row in rows]
    # An inferred dtype would turn an integer column with empty cells into floats.
    frame = pd.DataFrame(cells, columns=list(map(_escape_cell, rows[0])), dtype=object)
    # Quoting all text distinguishes "1" from 1.
    return frame.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")


def _escape_cell(value: Any) -> Any:
    if isinstance(value, bool | list | tuple | dict):
        return json.dumps(value)
    # A spreadsheet would evaluate such text as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_PREFIXES) else value


def _read_result(path: Path) -> dict[str, Any]:
    try:
        result = dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError):
        raise InputError(f"{path} is corrupt; remove it, and repeat the command") from None
    # A run that was later extended keeps a copy of itself at this result's epoch.
    if "run" in result:
        copy_path = f"{result['run']}/after-epoch-{result['epoch']}"
        if (path.parents[2] / copy_path).is_dir():
            result["run"] = copy_path
    return result
