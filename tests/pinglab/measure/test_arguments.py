"""Quantities and invalid values given to `pinglab.measure` and `pinglab.plots`."""

import brian2
import neo
import numpy as np
import pytest
import quantities as pq
from brian2 import Hz, ms, mV, second
from matplotlib.figure import Figure

from pinglab import InputError, measure, plots

TIMES_MS = [0.3, 50, 150]
SPIKES = measure.from_times(TIMES_MS, [0, 1, 2], n_cells=3, duration_ms=200)
SINE_MV = np.sin(2 * np.pi * 40 * np.arange(2000) / 1e4)


def test_a_brian2_monitor_is_converted():
    target = {"codeobj_class": brian2.NumpyCodeObject}
    source = brian2.SpikeGeneratorGroup(3, [0, 1, 2], TIMES_MS * ms, dt=0.1 * ms, **target)
    monitor = brian2.SpikeMonitor(source, **target)
    brian2.Network(source, monitor).run(160 * ms)
    grid = {"duration_ms": 0.2 * second, "dt_ms": 0.1 * ms}
    for times in (monitor.t, monitor.t[:], list(monitor.t[:])):
        assert measure.from_times(times, monitor.i, n_cells=3, **grid) == SPIKES
    assert measure.from_trains(monitor.spike_trains().values(), **grid) == SPIKES
    with pytest.raises(InputError, match=r"\.values\(\)"):
        measure.from_trains(monitor.spike_trains(), **grid)


def test_neo_trains_are_converted():
    trains = [neo.SpikeTrain([time_ms / 1000], units="s", t_stop=0.2) for time_ms in TIMES_MS]
    segment = neo.Segment()
    segment.spiketrains.extend(trains)
    dimensionless = [train.times.rescale("ms") / pq.ms for train in trains]
    for trains_ms in (trains, iter(trains), segment.spiketrains, dimensionless):
        assert measure.from_trains(trains_ms, duration_ms=trains[0].t_stop) == SPIKES


def test_scalar_quantities_are_converted():
    assert measure.population_rate_hz(SPIKES, 0.05 * second).shape == (4, 1)
    assert measure.bursts(SPIKES, 0.04 * pq.kHz).times_ms()[1:].tolist() == [50, 150]
    assert measure.trace_spectrum(SINE_MV, 0.1 * ms).peak_hz(20 * Hz, 70 * Hz) == pytest.approx(40)


def test_traces_are_converted_to_the_stated_unit():
    expected = measure.trace_spectrum(SINE_MV, 0.1).power
    signal = neo.AnalogSignal(SINE_MV / 1000, units="V", sampling_period=0.1 * pq.ms)
    for trace in (SINE_MV * mV, signal):
        actual = measure.trace_spectrum(trace, signal.sampling_period, "mV")
        np.testing.assert_allclose(actual.power, expected, atol=1e-12)
    ax = Figure().subplots()
    plots.traces(ax, {"e": SINE_MV[:, None, None] * mV}, 0.1 * ms)
    np.testing.assert_allclose(ax.lines[0].get_xydata()[-1], [200, SINE_MV[-1]])
    plots.learning_curves(ax, {"epoch": [1], "rate_e_hz": [0.02] * pq.kHz}, "rate_e_hz")
    assert ax.lines[1].get_xydata().tolist() == [[1, 20]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: measure.from_trains([[1, 2] * mV], duration_ms=10), "unit V.*in ms"),
        (lambda: measure.bursts(SPIKES, 25 * ms), "unit s.*in Hz"),
        (lambda: measure.trace_spectrum(SINE_MV * mV, 0.1), "unit V.*in nA"),
        (lambda: measure.bursts(SPIKES, 40).times_ms(1), "presentation = 1"),
        (lambda: measure.Spectrum([0, 1], [1]), "equal length"),
        (lambda: measure.Spectrum([5, 10], [1, 2]).peak_hz(), "starts at 5"),
    ],
)
def test_invalid_values_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()
