"""A run's history.csv, with one row per epoch. Importing pandas here would slow `load_run`."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

from pinglab.errors import InputError
from pinglab.io.files import write_atomically

Row = dict[str, float]
# A column of rank-one runs, and the value above which they switch to the exact gradient.
GRADIENT_ERROR = "gradient_error"
MAX_GRADIENT_ERROR = 1e-2


def get_rate_column(population: str) -> str:
    return f"rate_{population}_hz"


def find_first_exact_epoch(rows: Sequence[Row]) -> int | None:
    """Return the epoch at which a rank-one run switched to the exact gradient, if it did."""
    inaccurate = (row for row in rows if row.get(GRADIENT_ERROR, 0) > MAX_GRADIENT_ERROR)
    return next((int(row["epoch"]) for row in inaccurate), None)


def find_best_epoch(rows: Sequence[Row]) -> int:
    """Return the epoch of the lowest `val_loss`, then the highest accuracy, then the earliest."""
    best = min(rows, key=lambda row: (row["val_loss"], -row["val_accuracy"], row["epoch"]))
    return int(best["epoch"])


def write_history(path: Path, columns: Sequence[str], rows: Sequence[Row]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write_atomically(path, text.getvalue())


def read_history(path: Path, columns: Sequence[str]) -> tuple[Row, ...]:
    if not path.exists():
        return ()
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = [{name: float(line[name]) for name in columns} for line in csv.DictReader(file)]
        if [row["epoch"] for row in rows] != list(range(1, len(rows) + 1)):
            raise ValueError("epochs out of order")
    except (csv.Error, KeyError, TypeError, ValueError):
        raise InputError(
            f"{path} is corrupt; undo any edit to it or, if the run has resume.safetensors, "
            "remove it and repeat the training command, which restores it"
        ) from None
    return tuple({**row, "epoch": int(row["epoch"])} for row in rows)
