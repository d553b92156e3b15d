"""Compare measured values with published ones. No other module reads published.toml."""

import math
import tomllib
from collections.abc import Iterator, Mapping
from importlib.resources import files
from typing import Any

import pandas as pd

from pinglab.experiments.figures import FIG1_ON_BRIAN2
from pinglab.experiments.records import Row
from pinglab.experiments.study import FULL_SIZE, Tables, select_rows

# A relative margin, so that rounding error does not fail a value that is exactly on a limit.
_ROUNDING_MARGIN = 1e-9


def read_published_values() -> Iterator[dict[str, Any]]:
    """Yield each published value with its figure, table and tolerance rule."""
    content = tomllib.loads(files(__package__).joinpath("published.toml").read_text("utf-8"))
    for group in content["values"]:
        for quantity, column, published, tolerance, where in group["rows"]:
            yield {
                "figure": group["figure"],
                "table": group["table"],
                "quantity": quantity,
                "column": column,
                "where": where,
                "published": published,
                "rule": content["tolerances"][tolerance],
            }


def is_within_tolerance(measured: float, published: float, rule: Mapping[str, Any]) -> bool:
    """Apply a tolerance rule. Returns False for NaN, so that an undefined measurement is a miss."""
    excess = measured - published
    if "side" in rule:
        return excess > 0 if rule["side"] == "above" else excess < 0
    allowed = max(rule.get("absolute", 0), rule.get("relative", 0) * abs(published))
    allowed *= 1 + _ROUNDING_MARGIN
    return excess >= -allowed and (excess <= allowed or rule.get("may_exceed", False))


def build_scorecard(tables: Mapping[str, Tables], at_paper_scale: bool) -> list[Row]:
    """Build a row for every published value, from the figures' tables."""
    values = list(read_published_values())
    if any(len(table) for table in tables[FIG1_ON_BRIAN2].values()):
        fig1 = [value for value in values if value["figure"] == "fig1"]
        values[len(fig1) : len(fig1)] = [value | {"figure": FIG1_ON_BRIAN2} for value in fig1]
    rows = []
    for value in values:
        row = {key: value[key] for key in ("figure", "quantity", "published")}
        row |= {"measured": None, "tolerance": value["rule"]["text"], "status": "not run"}
        row |= {"seeds": 0, "gradient": None}
        table = tables[value["figure"]][value["table"]]
        for actual in select_rows(table, **value["where"]).to_dict("records"):
            measured = float(actual[value["column"]])
            if at_paper_scale or actual["scale"] == FULL_SIZE:
                hit = is_within_tolerance(measured, value["published"], value["rule"])
                row["status"] = "hit" if hit else "miss"
            else:
                row["status"] = "unscored"
            row["measured"] = measured if math.isfinite(measured) else None
            row |= {"seeds": actual["seeds"], "gradient": actual["gradient"]}
            if pd.isna(row["gradient"]):
                row["gradient"] = None
        rows.append(row)
    return rows
