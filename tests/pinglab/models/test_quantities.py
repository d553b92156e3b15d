"""Quantities give the same descriptions and results as the plain numbers that they represent."""

import brian2
import numpy as np
import pytest
import quantities
import torch

import pinglab
from pinglab import (
    ConductanceLIF,
    Constant,
    Edges,
    Given,
    InputError,
    Normal,
    Projection,
    Receptor,
    Recipe,
    Uniform,
    meanfield,
)
from pinglab.interventions import Delete, Insert

SPEC = pinglab.ping_classifier(n_in=2, n_e=2, n_i=2, n_out=2)
ONTO_CELLS = {"name": "w", "source": "in", "target": "e", "receptor": "ampa"}
ONTO_OUTPUTS = {"name": "w", "source": "e", "target": "out"}


class PlainUnits:
    ms = mV = nA = uS = nF = Hz = 1


@pytest.fixture(params=[brian2, quantities], ids=["brian2", "neo"])
def units(request):
    return request.param


def build_spec(units):
    ms, mV, uS = units.ms, units.mV, units.uS
    cells = ConductanceLIF(
        name="e",
        size=2,
        capacitance_nf=np.array([0.2, 0.3]) * units.nF,
        leak_us=[0.01 * uS, 0.02],
        threshold_mv={"kind": "normal", "mean": -50 * mV, "sd": 0.7 * mV},
        initial_mv=Uniform(low=-70 * mV, high=-60 * mV),
        refractory_ms=Uniform(high=2.3 * ms),
        current_na=0.1 * units.nA,
        tonic_us={"ampa": Normal(mean=0.02 * uS, sd=0.001 * uS), "gaba": [0.1 * uS, 0 * uS]},
    )
    initialisers = [
        Constant(value=0.005 * uS),
        Given(values=np.full((2, 2), 0.007) * uS),
        Normal(mean=0.9 * uS, sd=0.09 * uS, zero_fraction=0.5).replace(sd=0.03),
        {"kind": "uniform", "high": 0.3 * uS},
    ]
    projections = [
        Projection(**ONTO_CELLS | {"name": f"w{index}"}, init=init, delay_ms=0.3 * ms)
        for index, init in enumerate(initialisers)
    ]
    return pinglab.Spec(
        dt_ms=0.1 * ms,
        receptors=[
            Receptor(name="ampa", tau_ms=2 * ms, reversal_mv=0 * mV),
            {"name": "gaba", "tau_ms": 6 * ms, "reversal_mv": -80 * mV},
        ],
        populations=[pinglab.Input(name="in", size=2), cells],
        projections=[*projections, Projection.from_matrix(np.eye(2) * 0.3 * uS, **ONTO_CELLS)],
    )


def test_spec_of_quantities_equals_the_plain_spec(units):
    spec, expected = build_spec(units), build_spec(PlainUnits)
    assert spec == expected
    assert spec.digest() == expected.digest()


BUILDERS = {
    "preset": lambda u: pinglab.ping_classifier(dt_ms=0.2 * u.ms, tau_gaba_ms=9 * u.ms),
    "recipe": lambda u: Recipe(duration_ms=50 * u.ms, input_rates_hz=40 * u.Hz),
    "recipe rates": lambda u: Recipe(input_rates_hz=np.array([5, 10]) * u.Hz),
    "intervention": lambda u: Insert("e", rate_hz=30 * u.Hz),
    "with_receptor": lambda u: SPEC.with_receptor("gaba", tau_ms=9 * u.ms),
    "override": lambda u: pinglab.override(
        SPEC,
        {
            "populations.e.reset_mv": Uniform(low=-70 * u.mV, high=-66 * u.mV),
            "populations.e.tonic_us.ampa": 0.02 * u.uS,
            "projections.w_in.init.mean": 0.7 * u.uS,
        },
    ),
    "silence": lambda u: pinglab.silence(1000 * u.ms, 0.1 * u.ms).shape,
    "poisson": lambda u: pinglab.poisson(
        np.ones((2, 2)), [90 * u.Hz, 200 * u.Hz], 50 * u.ms, 0.2 * u.ms
    ).indices.tolist(),
    "weights": lambda u: (
        pinglab.compile(SPEC, weights={"w_in": np.full((2, 2), 0.005) * u.uS}, engine="eager")
        .weights["w_in"]
        .tolist()
    ),
    "mean field": lambda u: meanfield.continuation(
        meanfield.MeanField.from_spec(SPEC, 3 * u.mV), [0.5 * u.nA, 1 * u.nA]
    ).states.tolist(),
    "gain": lambda u: meanfield.MeanField.from_spec(SPEC).gain_e(0.7 * u.nA),
    "fixed point": lambda u: meanfield.MeanField.from_spec(SPEC).fixed_point(1 * u.nA).tolist(),
}


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_quantities_equal_plain_numbers(build, units):
    assert build(units) == build(PlainUnits)


WRONG_DIMENSIONS = [
    (lambda u: Receptor(name="r", tau_ms=5 * u.mV, reversal_mv=0), "'r': tau_ms.*V, .* in ms"),
    (lambda u: SPEC.replace(damping=5 * u.ms), "damping.*s, .* dimensionless"),
    (lambda u: SPEC.with_population("e", size=5 * u.ms), "size.*dimensionless"),
    (lambda u: SPEC.with_population("e", tonic_us={"ampa": 1 * u.nA}), "ampa.*A, .* in µS"),
    (lambda u: SPEC.with_population("e", reset_mv=Uniform(high=1 * u.ms)), "reset_mv.*ms, .* mV"),
    (
        lambda u: SPEC.with_population("e", tonic_us={"ampa": Uniform(high=1 * u.nA)}),
        "tonic_us.*nA, .* in µS",
    ),
    (
        lambda u: pinglab.override(SPEC, {"populations.e.reset_mv": Uniform(high=1 * u.ms)}),
        "ms, .* in mV",
    ),
    (lambda u: pinglab.override(SPEC, {"projections.w_in.init.mean": 1 * u.mV}), "mV, .* in µS"),
    (lambda u: Uniform(low=-70 * u.mV, high=1 * u.ms), "high.*s, .* in mV"),
    (lambda u: Uniform(high=1 * u.mV).replace(low=0 * u.ms), "low.*s, .* in mV"),
    (lambda u: Normal(mean=1, sd=0, zero_fraction=0.5 * u.ms), "zero_fraction.*dimensionless"),
    (lambda u: Projection(**ONTO_CELLS, init=Constant(value=1 * u.mV)), "init.*mV, .* in µS"),
    (lambda u: Projection(**ONTO_OUTPUTS, init=Constant(value=1 * u.uS)), "µS, .* dimensionless"),
    (lambda u: Projection.from_matrix(np.eye(2) * u.uS, **ONTO_OUTPUTS), "dimensionless"),
    (lambda u: pinglab.draw_weights(SPEC, given={"w_in": np.eye(2) * u.mV}), "V, .* in µS"),
    (lambda u: pinglab.draw_weights(SPEC, given={"w_out": np.eye(2) * u.uS}), "dimensionless"),
    (lambda u: Edges(sources=[0 * u.ms], targets=[0]), "sources.*dimensionless"),
    (lambda u: Delete("e", probability=0.5 * u.Hz), "probability.*dimensionless"),
    (lambda u: pinglab.poisson(np.ones((1, 2)) * u.Hz), "intensities.*dimensionless"),
    (lambda u: Receptor(name="r", tau=5 * u.ms, reversal_mv=0), "did you mean 'tau_ms'"),
]


@pytest.mark.parametrize(("build", "message"), WRONG_DIMENSIONS)
def test_wrong_dimension_is_refused(build, message, units):
    with pytest.raises(InputError, match=message):
        build(units)


def test_brian2_state_variables_describe_a_projection():
    group = brian2.NeuronGroup(2, "w : siemens\npartner : integer")
    group.variables["w"].set_value([5e-9, 7e-9])
    group.variables["partner"].set_value([1, 0])
    edges = Edges(sources=[0, 1], targets=group.partner)
    projection = Projection(**ONTO_CELLS, connectivity=edges, init=Given(values=group.w))
    assert projection.init == Given(values=[0.005, 0.007])
    assert edges == Edges(sources=[0, 1], targets=[1, 0])


TENSOR_BUILDERS = [
    lambda scalar: Receptor(name="r", tau_ms=scalar, reversal_mv=0),
    lambda scalar: SPEC.with_population("e", leak_us=scalar * torch.ones(2)),
    lambda scalar: SPEC.with_population("e", leak_us=[scalar, 0.1]),
    lambda scalar: SPEC.with_population("e", tonic_us={"ampa": scalar}),
    lambda scalar: SPEC.with_population("e", leak_us=Uniform(low=0.1, high=scalar)),
    lambda scalar: SPEC.replace(damping=scalar),
    lambda scalar: pinglab.override(SPEC, {"receptors.gaba.tau_ms": scalar}),
    lambda scalar: Given(values=scalar * torch.ones(2)),
    lambda scalar: Projection.from_matrix(scalar * torch.eye(2), **ONTO_CELLS),
    lambda scalar: pinglab.ping_classifier(loop_strength=scalar),
    lambda scalar: Recipe(input_rates_hz=scalar),
    lambda scalar: pinglab.poisson(np.ones((1, 2)), rate_hz=scalar).indices.tolist(),
]


@pytest.mark.parametrize("build", TENSOR_BUILDERS)
def test_tensor_is_accepted_unless_it_requires_a_gradient(build):
    assert build(torch.tensor(2.0)) == build(2.0)
    with pytest.raises(InputError, match="requires a gradient"):
        build(torch.nn.Parameter(torch.tensor(2.0)))
