"""The measurement files of an output directory, as DataFrames, and their statistics."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import pandas as pd

from pinglab import InputError
from pinglab.arguments import check_arguments
from pinglab.experiments.networks import Condition, Scale
from pinglab.experiments.records import Record, Row, get_record_path, read_record

# By name. Every table has the columns `seeds`, `gradient` and `scale`, unless it is empty.
Tables = dict[str, pd.DataFrame]
# The `scale` of an untrained circuit, which no scale reduces.
FULL_SIZE = "full"
# The suffix that names the rows which a summary averaged.
BY_NETWORK = "-by-network"


@check_arguments
class Study:
    """The measurement files in the directory `out`, which `pinglab reproduce` wrote.

    Attributes
    ----------
    records
        The content of each measurement file, by name.
    scale
        The scale of all trained networks, or None if there are none.

    Raises
    ------
    InputError
        If a file is corrupt, or the files have different scales.
    """

    def __init__(self, out: str | Path) -> None:
        self.out = out = Path(out).expanduser()
        paths = sorted(out.glob(str(get_record_path(Path(), "*"))))
        self.records = {path.stem: read_record(path) for path in paths}
        self.scale: Scale | None = None
        for name, record in self.records.items():
            if record.metadata["scale"] is not None:
                try:
                    scale = Scale(**record.metadata["scale"])
                except InputError as error:
                    raise InputError(
                        f"{get_record_path(out, name)} is from another version of pinglab "
                        f"({error}); use that version, or another --out"
                    ) from None
                self.require_scale(scale, name)
                self.scale = scale

    def require_scale(self, scale: Scale, source: str) -> None:
        """Raise `InputError` if `scale`, which `source` uses, differs from the study's."""
        if self.scale is not None and self.scale != scale:
            qualifier = "another version of " if self.scale.name == scale.name else ""
            raise InputError(
                f"{self.out} has measurements at {qualifier}scale {self.scale.name!r}, but "
                f"{source} is at scale {scale.name!r}; use one --out directory per scale"
            )

    def list_records(self, condition_name: str) -> list[Record]:
        """List one record per seed, in ascending order, preferring the exact gradient's."""
        records = sorted(
            (r for r in self.records.values() if r.metadata.get("condition") == condition_name),
            key=lambda record: (record.metadata["seed"], record.metadata["gradient"] == "exact"),
        )
        return list({record.metadata["seed"]: record for record in records}.values())

    def get_example(self, condition: Condition) -> Record | None:
        """Return the record of the lowest seed, whose rasters the figures show."""
        return next(iter(self.list_records(condition.name)), None)

    def table(self, name: str, conditions: Iterable[Condition], *fields: str) -> pd.DataFrame:
        """Concatenate one measurement of every trained network in `conditions`.

        Parameters
        ----------
        name
            A key of the records' `tables`, such as "test", "history" or "added-loop".
        *fields
            Attributes of `Condition` to add as columns.

        Returns
        -------
        pandas.DataFrame
            The measured columns (accuracies in percent, other units in the column names), with
            `condition`, `seed`, `seeds`, `gradient` and `scale`. Empty if no network is trained.
        """
        return pd.DataFrame(
            {"condition": condition.name, **{key: getattr(condition, key) for key in fields}, **row}
            for condition in conditions
            for record in self.list_records(condition.name)
            for row in list_rows(record, name)
        )

    def get_untrained_table(self, record_name: str, name: str) -> pd.DataFrame:
        """Return a table of an untrained circuit, which is empty if it has not been measured."""
        return pd.DataFrame(list_rows(self.records.get(record_name), name))


def list_rows(record: Record | None, name: str) -> list[Row]:
    """List the rows of a record's table, each with the record's seed, gradient and scale."""
    if record is None:
        return []
    seed, gradient, scale = (record.metadata[key] for key in ("seed", "gradient", "scale"))
    scale_name = scale["name"] if scale else FULL_SIZE
    origin = {"seed": seed, "seeds": 1, "gradient": gradient, "scale": scale_name}
    return [row | origin for row in record.tables[name]]


def select_rows(table: pd.DataFrame, **values: object) -> pd.DataFrame:
    """Select the rows whose columns equal `values`. An empty table may lack those columns."""
    if table.empty:
        return table
    return table[(table[list(values)] == list(values.values())).all(axis="columns")]


def summarize(
    name: str, table: pd.DataFrame, keys: list[str], columns: Sequence[str], statistic: str = "mean"
) -> Tables:
    """Return the summary of `table` as `name`, and `table` itself as `name + BY_NETWORK`.

    The summary has a row per value of `keys`, with each column's `statistic`, `_sd` and `_sem` over
    networks. NaN propagates, and the SD and SEM of one network are NaN.
    """
    summary = table
    if not table.empty:
        groups = table.groupby(keys, sort=False, dropna=False)
        statistics = {
            column + suffix: groups[column].agg(function, skipna=False)
            for column in columns
            for suffix, function in (("", statistic), ("_sd", "std"), ("_sem", "sem"))
        }
        origin = {
            "seeds": groups.size(),
            "gradient": groups["gradient"].agg(join_gradients),
            "scale": groups["scale"].first(),
        }
        summary = pd.DataFrame(statistics | origin).reset_index()
    return {name: summary, name + BY_NETWORK: table}


def reduce_conditions(summary: pd.DataFrame, reduce: Callable[[pd.DataFrame], Row]) -> pd.DataFrame:
    """Reduce a summary's rows to one, whose `seeds` is their minimum."""
    if summary.empty:
        return summary
    origin = {
        "seeds": summary["seeds"].min(),
        "gradient": join_gradients(summary["gradient"]),
        "scale": summary["scale"].iloc[0],
    }
    return pd.DataFrame([{"n_conditions": len(summary), **reduce(summary), **origin}])


def join_gradients(gradients: pd.Series) -> str | None:
    """Join the distinct names in a `gradient` column, or return None if there are none."""
    names = {name for joined in gradients.dropna() for name in joined.split("; ")}
    return "; ".join(sorted(names)) or None
