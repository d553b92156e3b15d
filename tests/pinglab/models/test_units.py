import subprocess
import sys

import brian2 as b2
import neo
import numpy as np
import pytest
import quantities as pq

from pinglab import InputError
from pinglab.arguments.arrays import to_numpy, to_real_array
from pinglab.models.units import convert_quantities

UNIT_PAIRS = {
    "x_ms": (b2.ms, pq.ms),
    "x_s": (b2.second, pq.s),
    "x_hz": (b2.Hz, pq.Hz),
    "x_mv": (b2.mV, pq.mV),
    "x_na": (b2.nA, pq.nA),
    "x_us": (b2.uS, pq.uS),
    "x_nf": (b2.nF, pq.nF),
}


@pytest.mark.parametrize("name", UNIT_PAIRS)
def test_decimals_convert_exactly(name):
    decimals = np.arange(-20_000, 20_000) / 1000
    for unit in UNIT_PAIRS[name]:
        assert np.array_equal(convert_quantities(decimals * unit, name), decimals)
        scalar = convert_quantities(0.1 * unit, name)
        assert type(scalar) is float and scalar == 0.1


@pytest.mark.parametrize(
    ("quantity", "name", "expected"),
    [
        (1 * b2.second, "x_ms", 1000),
        (100 * b2.us, "x_ms", 0.1),
        (5 * b2.nS, "x_us", 0.005),
        (200 * b2.pF, "x_nf", 0.2),
        (1 / (40 * b2.ms), "x_hz", 25),
        (0.0043 * pq.s, "x_ms", 4.3),
        (2 * pq.min, "x_s", 120),
        (0.025 / pq.ms, "x_hz", 25),
        (pq.Quantity(np.float32(0.0043), "s"), "x_ms", 4.3),
        (0.01 * pq.s / pq.ms, "x_ms", 10),
        (np.inf * b2.mV, "x_mv", np.inf),
        (50 * pq.percent, "fraction", 0.5),
    ],
)
def test_other_units_of_the_dimension_convert(quantity, name, expected):
    assert convert_quantities(quantity, name) == expected


def test_values_that_are_not_short_decimals_keep_their_precision():
    values = np.random.default_rng(0).random(1000)
    assert np.allclose(convert_quantities(values * b2.ms, "x_ms"), values, rtol=2e-15, atol=0)


def test_variable_views_and_spike_trains_convert():
    group = b2.NeuronGroup(2, "v : volt\nfraction : 1")
    group.variables["v"].set_value([-0.07, -0.065])
    assert convert_quantities(group.v, "v_mv").tolist() == [-70, -65]
    assert to_real_array(group.fraction, "fraction").tolist() == [0, 0]
    segment = neo.Segment()
    segment.spiketrains.append(neo.SpikeTrain([0.0043, 0.0175], units="s", t_stop=1))
    (train,) = convert_quantities(segment.spiketrains, "trains_ms")
    assert type(train) is np.ndarray and train.tolist() == [4.3, 17.5]


def test_containers_keep_their_nesting():
    value = {"a": [1 * b2.second, (2.0, 3 * pq.ms)]}
    assert convert_quantities(value, "x_ms") == {"a": [1000, (2, 3)]}
    assert list(convert_quantities((n * b2.second for n in (1, 2)), "x_ms")) == [1000, 2000]
    plain = [[1, 2], np.ones(2)]
    assert convert_quantities(plain, "x_ms") is plain


@pytest.mark.parametrize(("quantity", "symbol"), [(6 * b2.mV, "V"), ([6 * pq.mV], "mV")])
def test_wrong_dimension_shows_both_units(quantity, symbol):
    with pytest.raises(InputError, match=rf"tau_ms.* unit {symbol}, but must be in ms"):
        convert_quantities(quantity, "tau_ms")
    with pytest.raises(InputError, match=rf"damping.* unit {symbol}, but must be dimensionless"):
        convert_quantities(quantity, "damping")


def test_array_readers_never_strip_a_unit():
    assert to_real_array([[5 * b2.nS]], "weights", "us").tolist() == [[0.005]]
    assert to_real_array([1, 2] * pq.s, "trains_ms[0]").tolist() == [1000, 2000]
    for values in ([1, 2] * b2.ms, [1 * pq.ms, 2 * pq.ms]):
        with pytest.raises(InputError, match="dimensionless"):
            to_numpy(values)


def test_plain_values_import_no_units_library():
    code = (
        "import sys, pinglab.arguments as a; a.check_argument([1.0], 'x_ms', list[float]);"
        "assert not {'brian2', 'quantities', 'neo', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
