import math
import subprocess
import sys

import numpy as np
import pytest
from general_graph import build_general_spec, build_varied_spec

import pinglab
from pinglab import InputError, Normal, Spec, Uniform
from pinglab.models.timesteps import floor_to_steps, to_exact_steps


@pytest.mark.parametrize("spec", [build_varied_spec(900), pinglab.ping_classifier(readout="count")])
def test_toml_round_trip(spec, tmp_path):
    spec.save(tmp_path / "spec.toml")
    loaded = Spec.load(tmp_path / "spec.toml")
    assert (loaded, hash(loaded), loaded.digest()) == (spec, hash(spec), spec.digest())
    assert Spec(**spec.model_dump()) == spec
    assert loaded.replace(damping=7).digest() != spec.digest()


def test_a_file_with_bom_and_crlf_loads(tmp_path):
    path = tmp_path / "spec.toml"
    build_general_spec().save(path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Spec.load(path) == build_general_spec()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format_version = 1", "format_version = 9", "upgrade pinglab"),
        ("leak_us", "leek_us", "'e': leek_us is not a field; did you mean 'leak_us'"),
        ('"output_lif"', '"Output_LIF"', "did you mean 'output_lif'"),
        ('kind = "input"', "", "needs a `kind`"),
        ("dt_ms = 0.1", "dt_ms = 0,1", "not valid TOML.*line 2"),
        ("mean = 0.9", "mean = -0.9", "'w_in'.*mean = -0.9"),
        ("size = 784", "", "'in': size is missing"),
        ("dt_ms = 0.1", "dt_ms = " + "[" * 5000, "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_a_load_error_names_the_file_and_the_cause(old, new, message, tmp_path):
    path = tmp_path / "spec.toml"
    pinglab.ping_classifier().save(path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=rf"spec\.toml.*{message}"):
        Spec.load(path)


@pytest.mark.parametrize(
    ("kind", "name", "changes", "message"),
    [
        ("population", "e", {"capacitance_nf": -1}, "capacitance_nf = -1: must be greater than 0"),
        ("population", "e", {"leak_us": math.nan}, "leak_us = nan"),
        ("population", "e", {"threshold_mv": math.nan}, "threshold_mv = nan"),
        ("population", "e", {"reset_mv": -40}, "must be above reset_mv"),
        ("population", "e", {"reset_mv": -50.000001}, "must be above reset_mv"),
        ("population", "e", {"refractory_ms": 1.25}, "use 1.2 or 1.3"),
        ("population", "e", {"initial_mv": [-60, -61]}, "has 2 values"),
        ("population", "e", {"initial_mv": math.inf}, "initial_mv = inf"),
        ("population", "e", {"tonic_us": {"AMPA": 1}}, "did you mean 'ampa'"),
        ("population", "e", {"size": 10**9}, "size = 1000000000"),
        ("population", "e", {"size": True}, "must be a number"),
        ("population", "e", {"name": "i"}, "2 populations are named 'i'"),
        ("population", "e", {"name": "<b>"}, "must be a letter"),
        ("population", "e", {"leak_us": Normal(mean=0.05, sd=1)}, r"leak_us\[\d+\] = -.*narrow"),
        ("population", "e", {"reset_mv": Uniform(low=-60, high=-45)}, "must be above reset_mv"),
        ("population", "e", {"reset_mv": {"kind": "normal", "mean": 1}}, "reset_mv.*sd is missing"),
        ("population", "e", {"current_na": -200}, "the unit is nA"),
        ("population", "e", {"adaptation_us": {"ahp": 1}}, "adaptation_us receptor = 'ahp'"),
        ("population", "e", {"adaptation_us": {"gaba": -1}}, "adaptation_us.* = -1"),
        ("projection", "w_in", {"init": Uniform(low=-1, high=1)}, "must be 0 or more"),
        ("projection", "w_in", {"connectivity": "sparse"}, "connectivity = 'sparse'"),
        ("receptor", "ampa", {"tau_ms": 0}, "tau_ms = 0"),
        ("projection", "w_in", {"target": "E"}, "target = 'E' is unknown; did you mean 'e'"),
        ("projection", "w_in", {"target": "in"}, "only sends"),
        ("projection", "w_in", {"source": "out"}, "only receives"),
        ("projection", "w_in", {"receptor": None}, "receptor is missing"),
        ("projection", "w_out", {"receptor": "ampa"}, "outputs have no receptors"),
        ("projection", "w_in", {"connectivity": "one_to_one"}, "needs equal sizes"),
        ("projection", "w_in", {"delay_ms": 0.15}, "delay_ms = 0.15 is not a multiple"),
        ("projection", "w_in", {"delay_ms": 1e6}, "must be at most"),
    ],
)
def test_bad_values_are_refused(kind, name, changes, message):
    with pytest.raises(InputError, match=message):
        getattr(pinglab.ping_classifier(), f"with_{kind}")(name, **changes)


def test_a_spec_is_immutable_and_its_copies_are_validated():
    spec = pinglab.ping_classifier()
    with pytest.raises(ValueError, match="frozen"):
        spec.dt_ms = 0.2
    with pytest.raises(InputError, match="not a multiple"):
        spec.model_copy(update={"dt_ms": 0.5})


@pytest.mark.parametrize(
    ("duration_ms", "dt_ms", "steps"),
    [
        *[(200, 0.05, 4000), (200, 0.1, 2000), (200, 0.2, 1000), (200, 0.3, 666), (200, 0.6, 333)],
        *[(1.2, 0.1, 12), (0.6, 0.2, 3), (0.3, 0.1, 3), (22.8, 0.1, 228), (199.8, 0.3, 666)],
        (200, np.float32(0.1), 2000),
        *[(0.1 + 0.2, 0.1, 3), (0.2999, 0.1, 2), (0, 0.1, 0), (3_600_000, 0.05, 72_000_000)],
    ],
)
def test_durations_are_floored_to_steps(duration_ms, dt_ms, steps):
    assert floor_to_steps(duration_ms, dt_ms) == steps


@pytest.mark.parametrize("dt_ms", [0.05, 0.1, 0.2, 0.3, 0.6])
def test_no_multiple_of_dt_is_refused(dt_ms):
    for steps in range(3000):
        assert to_exact_steps(round(steps * dt_ms, 6), dt_ms, "delay_ms") == steps


def test_the_spec_imports_no_backend():
    code = "import sys, pinglab; pinglab.ping_classifier(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "pinglab.spec.spec" in modules
    assert not {"torch", "brian2", "snntorch", "numba"} & set(modules)


def test_receptor_order_does_not_affect_equality(tmp_path):
    tonic_us = {"ampa": pinglab.Uniform(high=0.02), "gaba": 0.01}
    base = pinglab.ping_classifier(n_in=2, n_e=2, n_i=2)
    spec = base.with_population("e", tonic_us=tonic_us)
    spec.save(tmp_path / "spec.toml")
    loaded = pinglab.Spec.load(tmp_path / "spec.toml")
    assert loaded.digest() == spec.digest()
    reordered = base.with_population("e", tonic_us=dict(reversed(tonic_us.items())))
    assert len({spec, loaded, reordered}) == 1
    assert spec != base.with_population("e", tonic_us=tonic_us | {"gaba": 0.02})


def test_projections_can_be_given_by_name():
    spec = pinglab.ping_classifier(n_in=2, n_e=3, n_i=3).with_projection(
        "w_ei", connectivity="one_to_one", delay_ms=0.3
    )
    assert spec.pattern("w_in") is None
    assert spec.pattern("w_ei") is spec.pattern(spec.projection("w_ei"))
    assert (spec.weight_shape("w_in"), spec.fan_in("w_in")) == ((2, 3), 2)
    assert spec.delay_steps("w_ei") == 3
    for unknown in ("w_inn", spec.projection("w_in").replace(name="w_inn")):
        with pytest.raises(pinglab.InputError, match="did you mean 'w_in'"):
            spec.pattern(unknown)


@pytest.mark.parametrize(
    ("arguments", "expected_ms"),
    [
        *(({"dt_ms": dt_ms}, [1.2, 0.6]) for dt_ms in (0.001, 0.05, 0.1, 0.2, 0.3, 0.6)),
        ({"dt_ms": 0.5}, [1.0, 0.5]),
        ({"dt_ms": 0.25}, [1.25, 0.5]),
        ({"dt_ms": 2}, [2.0, 2.0]),
        ({"dt_ms": 0.5, "refractory_e_ms": 2, "refractory_i_ms": 0}, [2.0, 0.0]),
    ],
)
def test_the_preset_rounds_its_default_refractory_periods(arguments, expected_ms):
    spec = pinglab.ping_classifier(**arguments)
    assert [cells.refractory_ms for cells in spec.hidden] == expected_ms


def test_the_preset_does_not_round_a_given_refractory_period():
    with pytest.raises(pinglab.InputError, match=r"refractory_i_ms = 0\.6 is not a multiple"):
        pinglab.ping_classifier(dt_ms=0.5, refractory_i_ms=0.6)
