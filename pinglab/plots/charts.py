"""Plots of recorded data: rasters, traces, spectra and learning curves."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from pinglab.arguments import check_argument, check_arguments
from pinglab.arguments.arrays import to_real_array
from pinglab.errors import InputError, require_choice, require_positive
from pinglab.models.units import UNITS, get_unit_suffix
from pinglab.plots.figures import (
    ARCHITECTURES,
    BLACK,
    GREY,
    RED,
    get_display_name,
    make_integer_locator,
    population_line,
)
from pinglab.simulation.spikes import Spikes

if TYPE_CHECKING:  # At run time it would load scipy.signal for every plot.
    from pinglab.measure import Spectrum

# The fraction of all cells that a band needs to fit its label.
_MIN_BAND_FRACTION = 0.12
_BAND_GAP = 0.02
# More marks than this make a vector file slow to open.
_MAX_VECTOR_MARKERS = 5000
_AXIS_LABELS = {
    "train_loss": "Training loss (nats)",
    "val_loss": "Validation loss (nats)",
    "val_accuracy": "Validation accuracy (%)",
    "rate_e_hz": "E rate (Hz)",
    "rate_i_hz": "I rate (Hz)",
    "seconds": "Time (s)",
}
_MAX_MARKERS = 12


@check_arguments
def raster(
    ax: Axes, spikes_by_population: Mapping[Any, Spikes] | Spikes, presentation: int = 0
) -> None:
    """Draw one presentation's spikes against time in ms, a band per population from the bottom up.

    Raises
    ------
    InputError
        If there is no population, or `presentation` is out of range.
    """
    bands = _to_mapping(spikes_by_population, "spikes_by_population", "spikes")
    for name, spikes in bands.items():
        check_argument(spikes, f"spikes_by_population[{name!r}]", Spikes)
        _require_index("presentation", presentation, spikes.batch)
    n_rows = max(1, sum(spikes.n_cells for spikes in bands.values()))
    bottom, centres = -0.5, []
    for position, (name, spikes) in enumerate(bands.items()):
        visible = spikes.take_presentations(presentation, presentation + 1)
        height = max(spikes.n_cells, _MIN_BAND_FRACTION * n_rows)
        row_height = height / max(1, spikes.n_cells)
        row_points = ax.bbox.height * 72 / ax.figure.dpi * row_height / n_rows
        # Markers shrink with the spike count, so that dense firing does not print as a block.
        min_marker_size = float(np.clip(120 / np.sqrt(visible.n_spikes + 1), 0.3, 1.0))
        ax.plot(
            visible.times_ms,
            bottom + (visible.cells + 0.5) * row_height,
            linestyle="none",
            marker="|",
            markersize=np.clip(0.7 * row_points, min_marker_size, 8),
            markeredgewidth=0.8 * min_marker_size,
            color=population_line(str(name), position)["color"] if name else BLACK,
            label=get_display_name(name),
            rasterized=visible.n_spikes > _MAX_VECTOR_MARKERS,
        )
        if position:
            ax.axhline(bottom - _BAND_GAP * n_rows / 2, color=GREY, linewidth=0.4)
        centres.append(bottom + height / 2)
        bottom += height + _BAND_GAP * n_rows
    if any(bands):
        labels = [f"{get_display_name(name)} ({band.n_cells:,})" for name, band in bands.items()]
        ax.set_yticks(centres, labels)
        ax.tick_params(axis="y", length=0)
    else:
        ax.yaxis.set_major_locator(make_integer_locator())
    ax.set(
        xlim=(0, max(spikes.duration_ms for spikes in bands.values())),
        ylim=(-0.5 - _BAND_GAP * n_rows, bottom),
        xlabel="Time (ms)",
        ylabel="Population (cells)" if any(bands) else "Cell",
    )


@check_arguments
def traces(
    ax: Axes,
    traces_by_name: Mapping[str, ArrayLike] | ArrayLike,
    dt_ms: float,
    presentation: int = 0,
    cell: int = 0,
    ylabel: str = "Voltage (mV)",
) -> None:
    """Draw one cell's trace from each array, against time in ms.

    Parameters
    ----------
    traces_by_name
        One array [time, batch, cell], or several by name, all in one unit.
    ylabel
        The axis label. Quantities are converted to the unit in its parentheses.

    Raises
    ------
    InputError
        If an array has another shape, or `presentation` or `cell` is out of range.
    """
    require_positive("dt_ms", dt_ms)
    unit_suffix = next((key for key, unit in UNITS.items() if f"({unit.symbol})" in ylabel), None)
    named_traces = _to_mapping(traces_by_name, "traces_by_name", "voltage")
    for position, (name, trace) in enumerate(named_traces.items()):
        field = f"traces_by_name[{name!r}]"
        values = to_real_array(trace, field, unit_suffix)
        if values.ndim != 3:
            raise InputError(f"{field} has shape {list(values.shape)}, not [time, batch, cell]")
        _require_index("presentation", presentation, values.shape[1])
        _require_index("cell", cell, values.shape[2])
        # A recorded value is the state at the end of its step.
        times_ms = dt_ms * np.arange(1, len(values) + 1)
        line = population_line(str(name or "e"), position)
        ax.plot(times_ms, values[:, presentation, cell], label=get_display_name(name), **line)
    ax.margins(x=0)
    ax.set_xlim(left=0, auto=None)
    ax.set(xlabel="Time (ms)", ylabel=ylabel)
    if any(named_traces):
        ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, borderaxespad=0)


@check_arguments
def spectrum(
    ax: Axes,
    measured: "Spectrum",
    max_hz: float = 200.0,
    mark_peak: bool = True,
    *,
    peak_hz: float | None = None,
    **line: Any,
) -> None:
    """Draw a `pinglab.measure.Spectrum` up to `max_hz`.

    Parameters
    ----------
    mark_peak, peak_hz
        Whether to mark a frequency, and which; by default the fundamental.
    **line
        Keywords for `Axes.plot`.

    Raises
    ------
    InputError
        If `measured` is not a spectrum, or `max_hz` is not finite and positive.
    """
    if not hasattr(measured, "frequencies_hz"):
        raise InputError(
            f"measured is a {type(measured).__name__}; pass pinglab.measure.spectrum(spikes)"
        )
    require_positive("max_hz", max_hz)
    visible = measured.frequencies_hz <= max_hz
    ax.plot(measured.frequencies_hz[visible], measured.power[visible], **{"color": BLACK, **line})
    peak_hz = measured.peak_hz() if peak_hz is None else peak_hz
    if mark_peak and peak_hz <= max_hz:
        ax.axvline(peak_hz, color=GREY, linestyle=":", linewidth=0.8, zorder=0)
        ax.annotate(
            f"{peak_hz:.1f} Hz",
            (peak_hz, 1),
            xycoords=("data", "axes fraction"),
            xytext=(4, 0),
            textcoords="offset points",
            verticalalignment="top",
        )
    ylabel = f"Power ({get_display_name(measured.unit)}²/Hz)"
    ax.set(xlim=(0, max_hz), xlabel="Frequency (Hz)", ylabel=ylabel)
    ax.margins(y=0.12)
    ax.set_ylim(bottom=0, auto=None)


def _to_mapping(value: Any, field: str, recording: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        return {"": value}
    if not value:
        raise InputError(f"{field} is empty; call the model with record=({recording!r},)")
    return value


def _require_index(field: str, index: int, size: int) -> None:
    if not 0 <= index < size:
        raise InputError(f"{field} = {index!r}: must be an integer from 0 to {size - 1}")


@check_arguments
def learning_curves(
    ax: Axes,
    history: Mapping[str, ArrayLike],
    column: str = "val_accuracy",
    label: str | float | None = None,
    **line: Any,
) -> None:
    """Draw one column of a history against the epoch. Call it again to add a run.

    Parameters
    ----------
    history
        Arrays [epoch] by column name, such as `Run.history`.
    label
        The legend entry. "loop-on" and "loop-off" also select their colour and marker.
    **line
        Keywords for `Axes.plot`.

    Raises
    ------
    InputError
        If "epoch" or `column` is missing, or their lengths differ.
    """
    for name in ("epoch", column):
        require_choice("history: column", name, history.keys())
    epochs, values = (
        to_real_array(history[name], f"history[{name!r}]", get_unit_suffix(name))
        for name in ("epoch", column)
    )
    if epochs.ndim != 1 or values.shape != epochs.shape:
        raise InputError(
            f"history[{column!r}] has shape {list(values.shape)} and history['epoch'] "
            f"{list(epochs.shape)}; give one value per epoch"
        )
    properties = {
        "color": RED if column == "rate_i_hz" else BLACK,
        "marker": "o",
        "linestyle": ("-", "--", ":", "-.")[len(ax.lines) % 4],
        "markevery": max(1, len(epochs) // _MAX_MARKERS),
        **ARCHITECTURES.get(str(label), {}),
        **line,
    }
    ax.plot(epochs, values, label=get_display_name(label or ""), **properties)
    ax.xaxis.set_major_locator(make_integer_locator())
    ax.set(xlabel="Epoch", ylabel=_AXIS_LABELS.get(column, get_display_name(column)))
    if label:
        ax.legend()
