import json

import injected_faults
import numpy as np
import pytest
from typer.testing import CliRunner

import pinglab
from pinglab import ConductanceLIF, Constant, Input, Projection, Receptor, Spec
from pinglab.cli import app
from pinglab.validation import make_probe, validate
from pinglab.validation.cases import FULL_SIZE_DTS_MS, build_small_cases, build_validation_cases

AMPA = [Receptor(name="ampa", tau_ms=2, reversal_mv=0)]


def build_small_spec(**changes):
    return pinglab.ping_classifier(20, 12, 4, 3, **{"dt_ms": 0.3, **changes})


def validate_passing(spec, weights=None, **options):
    report = validate(spec, weights, **{"duration_ms": 50, **options})
    report.require()
    return report.cases[0]


def connect(source, target, value, **fields):
    name, init = f"{source}_{target}", Constant(value=value)
    return Projection(name=name, source=source, target=target, receptor="ampa", init=init, **fields)


@pytest.mark.parametrize("network", build_small_cases(), ids=lambda network: network.name)
def test_small_cases_pass_with_every_population_firing(network):
    case = validate_passing(network.spec, duration_ms=network.duration_ms)
    assert not case.silent and not case.notes
    assert not any(check.notes for check in case.checks)


def test_built_in_cases_end_at_full_size_with_five_timesteps():
    assert [network.spec for network in build_validation_cases()[-5:]] == [
        pinglab.ping_classifier(dt_ms=dt_ms) for dt_ms in (0.05, 0.1, 0.2, 0.3, 0.6)
    ]


@pytest.mark.parametrize("dt_ms", FULL_SIZE_DTS_MS)
def test_loop_matches_at_each_timestep(dt_ms):
    assert not validate_passing(
        build_small_spec(dt_ms=dt_ms), dtypes=["float64"], duration_ms=30
    ).silent


def test_full_size_network_matches_at_high_rates():
    spec = pinglab.ping_classifier()
    case = validate_passing(spec, {"w_in": 10 * pinglab.draw_weights(spec)["w_in"]}, duration_ms=60)
    seconds = case.stimulus["duration_ms"] / 1000 * case.stimulus["presentations"]
    assert all(count / spec.population(n).size / seconds > 15 for n, count in case.spikes.items())
    exact = [check.measured for check in case.checks if "float64 against Brian2" in check.name]
    assert len(exact) == 2
    for measured in exact:
        assert measured["differing_spikes"] == 0
        assert measured["voltage_mv"] <= 1e-9
        assert measured["conductance_us"] <= 1e-12


UNUSUAL_SPECS = {
    "loop-off": (build_small_spec(loop_strength=0), {"i": "nothing that fires"}),
    "a loop trained from 0": (build_small_spec(loop_strength=0, train_loop=True), {}),
    "one of each": (pinglab.ping_classifier(1, 1, 1, 1, dt_ms=0.6), {}),
    "a long delay": (build_small_spec(dt_ms=0.6).with_projection("w_ei", delay_ms=180), {}),
    "exploding gradients": (build_small_spec(damping=1, train_loop=True), {}),
    "no threshold, outputs or training": (
        Spec(
            dt_ms=0.5,
            receptors=AMPA,
            populations=[
                Input(name="in", size=2),
                ConductanceLIF(name="e", size=2, threshold_mv=None),
            ],
            projections=[
                connect("in", "e", 1.2, connectivity="one_to_one"),
                connect("e", "e", 1.0),
            ],
        ),
        {"e": "no threshold"},
    ),
    "runaway excitation without inputs": (
        Spec(
            dt_ms=0.2,
            receptors=AMPA,
            populations=[ConductanceLIF(name="e", size=150, tonic_us={"ampa": 0.1})],
            projections=[connect("e", "e", 0.1, trainable=True)],
        ),
        {},
    ),
}


@pytest.mark.parametrize("name", UNUSUAL_SPECS)
def test_unusual_spec_passes_and_reports_its_silent_populations(name):
    spec, silent = UNUSUAL_SPECS[name]
    case = validate_passing(spec)
    assert case.silent.keys() == silent.keys()
    assert all(reason in case.silent[name] for name, reason in silent.items())


def test_adjusted_weights_are_also_checked_as_given():
    spec = build_small_spec(loop_strength=0, train_loop=True, dt_ms=0.6)
    adjusted, original = validate(spec, engines=["eager"], dtypes=["float64"]).cases
    assert adjusted.notes and not adjusted.silent
    assert original.passed and not original.notes and list(original.silent) == ["i"]


def test_probe_scales_a_copy_a_limited_number_of_times():
    spec = build_small_spec()
    weights = pinglab.draw_weights(spec)
    weights["w_ei"] *= 1e-3
    weights["w_out"] *= 1e-30
    before = {name: matrix.copy() for name, matrix in weights.items()}
    probe = make_probe(spec, weights, duration_ms=50)
    assert probe.spikes["i"] and any("'w_ei' was scaled" in note for note in probe.notes)
    assert probe.silent == {"out": "it stays below threshold even with its drive raised"}
    np.testing.assert_equal(weights, before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"spec": "loop-on"}, "must be a Spec"),
        ({"weights": {}}, "without a spec"),
        ({"engines": ["fast"]}, "eager, fused"),
        ({"dtypes": []}, "must list"),
        ({"spec": build_small_spec(), "duration_ms": -1}, "duration_ms = -1"),
    ],
)
def test_invalid_arguments_are_refused(arguments, message):
    with pytest.raises(pinglab.InputError, match=message):
        validate(**arguments)


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_small_spec(dt_ms=0.6).save("spec.toml")
    return lambda *options: CliRunner().invoke(app, ["validate", *options])


def test_command_passes_and_writes_a_record(run_command):
    result = run_command("spec.toml", "--json", "--record", "record.json")
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)["passed"] is True
    record = pinglab.validation.gate(build_small_spec(dt_ms=0.6), reference="record.json")
    assert record["links"]["reference"]["origin"] == "reference"
    assert "needs a SPEC" in run_command("--record", "record.json").stderr


def test_command_fails_names_the_cell_and_plots_it(run_command, monkeypatch, tmp_path):
    injected_faults.inject_into_fused_engine(monkeypatch, "reset + 0.1 mV")
    result = run_command("spec.toml", "--record", "record.json")
    assert result.exit_code == 1
    assert "first differs at step" in result.stdout and "fused has -64.9" in result.stdout
    assert len(list(tmp_path.glob("validation-failures/*.png"))) == 3
    assert not (tmp_path / "record.json").exists()
