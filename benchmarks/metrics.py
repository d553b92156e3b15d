"""A measured quantity, and a table of them."""

from collections.abc import Callable, Iterable
from time import perf_counter
from typing import NamedTuple

from rich import box
from rich.table import Table


class Metric(NamedTuple):
    name: str
    value: float
    unit: str
    note: str = ""


def measure_min_time_s(function: Callable[[], object], min_seconds: float) -> float:
    """The shortest of as many calls as fill `min_seconds`, since noise only adds time."""
    times_s: list[float] = []
    while not times_s or sum(times_s) < min_seconds:
        start_s = perf_counter()
        function()
        times_s.append(perf_counter() - start_s)
    return min(times_s)


def build_table(title: str, metrics: Iterable[Metric]) -> Table:
    table = Table(title, "measured", "", box=box.SIMPLE_HEAD, show_edge=False)
    for name, value, unit, note in metrics:
        table.add_row(name, f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}", note)
    return table
