"""Fig 9: classifiers trained and tested at each timestep."""

import pandas as pd
from matplotlib.figure import Figure

from pinglab.experiments.figures import panels
from pinglab.experiments.networks import TR04
from pinglab.experiments.records import Row
from pinglab.experiments.study import Study, Tables, reduce_conditions, summarize
from pinglab.experiments.trained import SCORES

TITLE = "Fig 9. Training at other timesteps"
CAPTION = (
    "TR04 at the final epoch: loop-on classifiers, each tested at the timestep that it was "
    "trained with. A: E rate. B: test accuracy. Mean and SEM over networks."
)
SIZE_IN = 8.0, 3.4
CONDITIONS = TR04


def build_tables(study: Study) -> Tables:
    tables = summarize("timestep", study.table("test", TR04, "dt_ms"), ["dt_ms"], SCORES)
    return tables | {"range": reduce_conditions(tables["timestep"], _compute_range)}


def _compute_range(means: pd.DataFrame) -> Row:
    return {"lowest": float(means["accuracy"].min()), "highest": float(means["accuracy"].max())}


def draw(figure: Figure, tables: Tables, study: Study) -> None:
    axes = panels.create_panels(figure, "AB", {"A": "E rate", "B": "Accuracy"})
    ticks_ms = [condition.dt_ms for condition in TR04]
    for letter, column in (("A", "rate_e_hz"), ("B", "accuracy")):
        panels.plot_means(axes[letter], tables["timestep"], "dt_ms", column, "sem", ticks_ms)
    axes["A"].set_ylim(0, 1.15 * axes["A"].get_ylim()[1])
    axes["B"].set_ylim(0, 100)
