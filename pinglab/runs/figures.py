"""A run's learning.png."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from pinglab import plots
from pinglab.plots.figures import get_display_name
from pinglab.runs.history import get_rate_column
from pinglab.runs.run import Run


def draw_learning(run: Run, path: Path) -> None:
    """Draw the learning curves above the latest response to the reference input."""
    history = run.history
    with plots.style():
        figure = Figure(figsize=(8, 5.5))
        panels: list[Any] = ["accuracy", "loss", *(["rates"] if run.spec.hidden else [])]
        axes = figure.subplot_mosaic([panels, ["raster"] * len(panels)], height_ratios=[1, 1.3])
        plots.learning_curves(axes["accuracy"], history, "val_accuracy")
        plots.learning_curves(axes["loss"], history, "train_loss", "Training", color=plots.GREY)
        plots.learning_curves(axes["loss"], history, "val_loss", "Validation")
        axes["loss"].set_ylabel("Loss (nats)")
        for index, population in enumerate(run.spec.hidden):
            line = plots.population_line(population.name, index)
            column, label = get_rate_column(population.name), get_display_name(population.name)
            plots.learning_curves(axes["rates"], history, column, label, **line)
        if run.spec.hidden:
            axes["rates"].set(ylabel="Validation rate (Hz)", ylim=(0, None))
        response = run.response()
        names = [population.name for population in run.spec.hidden or run.spec.outputs]
        plots.raster(axes["raster"], {name: response[name] for name in names})
        axes["raster"].set_title(f"Response to the reference input after epoch {run.epochs_done}")
        figure.suptitle(f"Gradient: {run.gradient}", fontsize="medium")
        plots.save(figure, path)
