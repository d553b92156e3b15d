"""Results and recordings as Neo objects, for Elephant and Neo's file formats."""

from typing import TYPE_CHECKING, Any

import numpy as np

from pinglab.arguments import check_arguments
from pinglab.arguments.arrays import to_numpy
from pinglab.errors import InputError, PinglabError
from pinglab.io.memory import require_memory
from pinglab.simulation.result import Recording, Result
from pinglab.simulation.spikes import Spikes
from pinglab.spec import OutputLIF, Spec

if TYPE_CHECKING:
    import neo

_BYTES_PER_TRAIN = 3000


@check_arguments
def to_neo(activity: Result[Any] | Recording, spec: Spec | None = None) -> "neo.Block":
    """Convert recorded activity to a Neo block.

    Parameters
    ----------
    activity
        A result with recorded spikes or traces, or a loaded recording.
    spec
        Required with voltages, which are in mV for conductance cells but dimensionless for outputs.

    Returns
    -------
    neo.Block
        One segment per presentation, with a spike train per cell and a signal [time, cell] per
        trace. Each spike and sample has the start time of its step.

    Raises
    ------
    InputError
        If nothing was recorded, or if voltages were and `spec` is None.
    PinglabError
        If Neo is not installed.
    """
    try:
        import neo
        from quantities import ms
    except ImportError:
        raise PinglabError("exporting needs Neo: pip install neo") from None
    traces = _collect_traces(activity, spec)
    if not activity.spikes and not traces:
        raise InputError("nothing was recorded; call the model with record='spikes'")
    n_trains = sum(spikes.batch * spikes.n_cells for spikes in activity.spikes.values())
    require_memory(n_trains * _BYTES_PER_TRAIN, "Neo's spike trains", "export fewer presentations")

    block = neo.Block(name="pinglab", engine=activity.engine, dt_ms=activity.dt_ms)
    for row, logits in enumerate(to_numpy(activity.logits)):
        segment = neo.Segment(name=f"presentation {row}", index=row, logits=logits)
        trains = [
            neo.SpikeTrain(
                times_ms,
                units="ms",
                t_stop=spikes.duration_ms,
                sampling_rate=1 / (spikes.dt_ms * ms),
                name=f"{name} {cell}",
                population=name,
                cell=cell,
            )
            for name, spikes in activity.spikes.items()
            for cell, times_ms in enumerate(_split_trains(spikes.take_presentations(row, row + 1)))
        ]
        segment.spiketrains.extend(trains)
        for values, units, annotations in traces:
            signal = neo.AnalogSignal(
                values[:, row].copy(),
                units=units,
                sampling_period=activity.dt_ms * ms,
                name=" ".join(annotations.values()),
                **annotations,
            )
            segment.analogsignals.append(signal)
        block.segments.append(segment)
    return block


def _split_trains(spikes: Spikes) -> list[np.ndarray]:
    by_cell = np.argsort(spikes.cells, kind="stable")
    return np.split(spikes.times_ms[by_cell], np.cumsum(spikes.counts()[0])[:-1])


def _collect_traces(
    activity: Result[Any] | Recording, spec: Spec | None
) -> list[tuple[np.ndarray, str, dict[str, str]]]:
    """Each trace with its unit and annotations."""
    traces = []
    for name, trace in activity.voltage.items():
        if spec is None:
            raise InputError(
                "spec is missing, and voltages need it for their unit; pass model.spec"
            )
        units = "dimensionless" if isinstance(spec.population(name), OutputLIF) else "mV"
        traces.append((to_numpy(trace), units, {"population": name, "quantity": "voltage"}))
    for name, by_receptor in activity.conductance.items():
        for receptor, trace in by_receptor.items():
            annotations = {"population": name, "quantity": "conductance", "receptor": receptor}
            traces.append((to_numpy(trace), "uS", annotations))
    return traces
