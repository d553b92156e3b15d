import numpy as np
import pytest
from elephant import statistics
from small_training import make_small_spec

import pinglab
from pinglab import measure
from pinglab.neo_export import to_neo

SPEC = make_small_spec()


@pytest.fixture(scope="module")
def result():
    x = pinglab.poisson(np.ones((2, 12)), [60, 150], 600, SPEC.dt_ms)
    return pinglab.compile(SPEC)(x, record=("spikes", "voltage", "conductance"))


@pytest.mark.parametrize("name", ["e", "i"])
def test_rates_and_cv_match_elephant(result, name):
    trains = [
        [train for train in segment.spiketrains if train.annotations["population"] == name]
        for segment in to_neo(result, SPEC).segments
    ]
    rates_hz = np.array(
        [[float(statistics.mean_firing_rate(t).rescale("Hz")) for t in row] for row in trains]
    )
    spikes = result.spikes[name]
    np.testing.assert_allclose(measure.rates_hz(spikes, "cell"), rates_hz.mean(0))
    np.testing.assert_allclose(measure.rates_hz(spikes, "presentation"), rates_hz.mean(1))
    intervals = [statistics.isi(train).magnitude for row in trains for train in row]
    # Elephant's default is the population SD, and pinglab's the sample SD.
    cvs = [statistics.cv(isi, ddof=1) for isi in intervals if len(isi) >= 2]
    assert np.mean(cvs) > 0.05
    assert measure.interval_statistics(spikes).cv == pytest.approx(np.mean(cvs), rel=1e-9)


def test_a_saved_recording_exports_with_its_units(result, tmp_path):
    pinglab.save_recording(tmp_path / "r.npz", result)
    segment = to_neo(pinglab.load_recording(tmp_path / "r.npz"), SPEC).segments[1]
    signals = {signal.name: signal for signal in segment.analogsignals}
    arrays = result.numpy()
    for name, unit, expected in [
        ("e voltage", "V", arrays.voltage["e"] * 1e-3),
        ("out voltage", "dimensionless", arrays.voltage["out"]),
        ("e conductance gaba", "nS", arrays.conductance["e"]["gaba"] * 1e3),
    ]:
        np.testing.assert_allclose(signals[name].rescale(unit).magnitude, expected[:, 1], rtol=1e-6)
        assert float(signals[name].t_stop.rescale("s")) == pytest.approx(0.6)
    steps = np.flatnonzero(arrays.spikes["e"].dense()[:, 1, 5])
    np.testing.assert_allclose(segment.spiketrains[5].rescale("ms").magnitude, steps * SPEC.dt_ms)


def test_a_missing_spec_or_recording_is_reported(result):
    with pytest.raises(pinglab.InputError, match="spec is missing"):
        to_neo(result)
    with pytest.raises(pinglab.InputError, match="nothing was recorded"):
        to_neo(pinglab.compile(SPEC)(pinglab.silence(6, SPEC.dt_ms, 12)))
