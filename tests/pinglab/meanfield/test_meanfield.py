import math
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from scipy.integrate import quad
from scipy.special import erfcx

import pinglab
from pinglab import InputError, meanfield
from pinglab.meanfield import Gain, MeanField, first_lyapunov_coefficient

SPEC = pinglab.ping_classifier()
MODEL = MeanField.from_spec(SPEC)


@pytest.fixture(scope="module")
def swept():
    return meanfield.sweep(MODEL)


@pytest.mark.parametrize("noise_mv", [0.2, 1, 4, 20])
def test_gain_equals_adaptive_quadrature(noise_mv):
    for sds_below_threshold in (-300, -20, -3, -0.1, 0, 0.5, 2, 6, 20):
        high = sds_below_threshold
        integral, _ = quad(lambda u: erfcx(-u), high - 15 / noise_mv, high, epsrel=1e-12, limit=200)
        expected = 1 / (1.2 + 20 * math.sqrt(math.pi) * integral)
        current_na = 0.05 * (15 - high * noise_mv)
        assert Gain(MODEL.e, noise_mv)(current_na) == pytest.approx(expected, rel=1e-10, abs=0)


def test_gain_at_its_limits():
    noiseless = 1 / (1.2 + 20 * math.log(40 / 25))
    assert Gain(MODEL.e, 1e-3)(2.0) == pytest.approx(noiseless, rel=1e-7)
    assert MODEL.gain_e(1e9) == pytest.approx(1 / 1.2)
    assert (MODEL.gain_e(-100), *MODEL.gain_e.derivatives(-100)) == (0, 0, 0, 0)


@pytest.mark.parametrize("current_na", [0.2, 0.6, 3.0])
def test_each_derivative_is_the_slope_of_the_one_before(current_na):
    def orders(state):
        return np.array(MODEL.flow(current_na)(0, state)), *MODEL.derivatives(current_na, state)

    state = MODEL.fixed_point(current_na)
    np.testing.assert_allclose(orders(state)[0], 0, atol=1e-15)
    for axis, step in enumerate(1e-7 * np.eye(4)):
        above, below = orders(state + step), orders(state - step)
        for order, exact in enumerate(orders(state)[1:]):
            slope = (above[order] - below[order]) / 2e-7
            np.testing.assert_allclose(exact[..., axis], slope, rtol=1e-6, atol=1e-10)


def test_parameters_come_from_the_spec():
    spec = (
        pinglab.ping_classifier(n_e=10, n_i=5, tau_gaba_ms=9, loop_strength=1.5)
        .with_population("e", leak_reversal_mv=-70, capacitance_nf=0.5)
        .with_receptor("ampa", tau_ms=3, reversal_mv=-5)
    )
    model = MeanField.from_spec(spec, 2.5, weights={"w_ie": np.full((5, 10), 0.1)})
    assert (model.tau_ampa_ms, model.tau_gaba_ms, model.gain_e.tau_ms) == (3, 9, 10)
    assert (model.excitatory_force_mv, model.inhibitory_force_mv) == (60, 10)
    assert (model.coupling_ei_us, model.coupling_ie_us) == pytest.approx((1.5, 0.5))
    assert model.gain_i.noise_mv == 2.5


@pytest.mark.parametrize(
    "init",
    [
        pinglab.Constant(value=0.01),
        pinglab.Uniform(low=0.1, high=0.3),
        pinglab.Normal(mean=0.1, sd=0.3, zero_fraction=0.4),
        pinglab.Normal(mean=2, sd=0, zero_fraction=0.4, divide_by_fan_in=True),
    ],
)
def test_coupling_is_the_mean_summed_weight(init):
    spec = SPEC.with_projection("w_ei", init=init)
    drawn_us = pinglab.draw_weights(spec)["w_ei"].sum(0).mean()
    assert MeanField.from_spec(spec).coupling_ei_us == pytest.approx(drawn_us, rel=0.015)


def test_published_onsets(swept):
    assert (round(swept.onset.current_na, 3), round(swept.onset.frequency_hz, 1)) == (0.594, 27.6)
    ends = meanfield.onsets_against(MODEL, "tau_gaba_ms", [4.5, 27])
    assert [round(onset.frequency_hz, 1) for onset in ends] == [30.2, 17.9]
    assert round(swept.r_squared, 3) == 0.999
    assert swept.supercritical


def test_onset_frequency_depends_on_the_time_constants_alone():
    # Routh–Hurwitz: a quartic has roots ±iω where ω² is its λ¹ coefficient over its λ³ one.
    polynomial = np.poly([-1 / 20, -1 / 5, -1 / 2, -1 / 6])
    expected_hz = 1000 * math.sqrt(polynomial[3] / polynomial[1]) / (2 * math.pi)
    onsets = meanfield.onsets_against(MODEL, "noise_mv", [0.5, 2, 6])
    assert [onset.frequency_hz for onset in onsets] == pytest.approx([expected_hz] * 3, rel=1e-9)
    assert len({round(onset.current_na, 3) for onset in onsets}) == 3


def test_leading_pair_crosses_at_onset(swept):
    branch = meanfield.continuation(MODEL)
    pair = branch.leading_pair
    assert branch.states.shape == branch.eigenvalues.shape == (401, 4)
    assert np.isnan(pair[0]) and not branch.eigenvalues[0].imag.any()
    np.testing.assert_array_equal(pair.real >= 0, branch.currents_na > swept.onset.current_na)
    coarse = meanfield.find_onset(MODEL, [0, 4])
    assert coarse.current_na == pytest.approx(swept.onset.current_na, abs=1e-11)


def test_missing_onset_is_undefined_with_a_reason():
    uncoupled = MODEL.replace(coupling_ie_us=0)
    assert "is stable at each" in meanfield.find_onset(uncoupled).frequency_hz.reason
    assert "already unstable" in meanfield.find_onset(MODEL, [1, 2]).current_na.reason
    with pytest.raises(InputError, match="is stable at each"):
        meanfield.sweep(uncoupled)


def test_each_criterion_can_fail(swept):
    assert swept.up[0] < 1e-8 < 1e-3 < swept.up[-1]
    for change in ({"down": swept.up + 2e-4}, {"slope": -1.0}, {"r_squared": 0.9}):
        assert not replace(swept, **change).supercritical


def make_planar_derivatives(omega, terms):
    """The derivatives of x′ = −ωy + …, y′ = ωx + …, from coefficients as {"y:xxy": 2}."""
    tensors = {2: np.zeros((2,) * 3), 3: np.zeros((2,) * 4)}
    for term, coefficient in terms.items():
        row, *factors = ("xy".index(letter) for letter in term.replace(":", ""))
        for order in permutations(factors):
            tensors[len(factors)][(row, *order)] += coefficient
    return np.array([[0, -omega], [omega, 0]]), tensors[2], tensors[3]


@pytest.mark.parametrize("a", [-1.5, 0.25])
def test_lyapunov_coefficient_of_the_normal_form(a):
    # r′ = a·r³ and θ′ = ω + 7r², with r² = 2|z|².
    radial = {"x:xxx": a, "x:xyy": a, "y:xxy": a, "y:yyy": a}
    shear = {"x:xxy": -7, "x:yyy": -7, "y:xxx": 7, "y:xyy": 7}
    assert first_lyapunov_coefficient(*make_planar_derivatives(3, radial | shear)) == pytest.approx(
        2 * a / 3
    )


def test_quadratic_terms_alone_can_be_subcritical():
    # For x′ = −ωy + x² + xy, averaging gives r′ = f_xy·f_xx / (16ω)·r³.
    actual = first_lyapunov_coefficient(*make_planar_derivatives(2, {"x:xx": 1, "x:xy": 1}))
    assert actual == pytest.approx(2 * (2 / 32) / 2)


def test_a_stable_variable_can_turn_the_onset_subcritical():
    # r′ = −r³ + r·w and w′ = −2w + 6r². So w settles at 3r², and r′ = 2r³.
    jacobian, second, third = (
        np.pad(tensor, (0, 1))
        for tensor in make_planar_derivatives(
            1, dict.fromkeys(["x:xxx", "x:xyy", "y:xxy", "y:yyy"], -1)
        )
    )
    jacobian[2, 2] = -2
    for axis in (0, 1):
        second[axis, axis, 2] = second[axis, 2, axis] = 1
        second[2, axis, axis] = 12
    assert first_lyapunov_coefficient(jacobian, second, third) == pytest.approx(4)


def test_lyapunov_coefficient_predicts_the_measured_slope(swept):
    offsets_na = np.array([0.004, 0.008, 0.012])
    near = meanfield.sweep(MODEL, swept.onset, offsets_na, duration_ms=10_000)
    # The prediction is the limit at onset, so extrapolate amplitude² / offset to there.
    limit = np.polyfit(offsets_na, near.down**2 / offsets_na, 2)[-1]
    assert swept.onset.lyapunov_coefficient < 0
    assert limit == pytest.approx(swept.onset.predicted_slope, rel=0.005)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (pinglab.ping_classifier(loop_strength=0), "no projection e → i"),
        (SPEC.with_projection("w_ie", delay_ms=1), "delay_ms = 1.0 is not in"),
        (SPEC.with_projection("w_ie", target="i"), r"'w_ie' \(i → i\) is not in"),
        (SPEC.with_projection("w_in", target="i"), r"'w_in' \(in → i\) is not in"),
        (SPEC.with_population("e", tonic_us={"ampa": 0.1}), "tonic_us"),
        (SPEC.with_population("i", threshold_mv=None), "give it a threshold"),
        (SPEC.with_receptor("gaba", reversal_mv=-60), "second below it"),
    ],
)
def test_what_the_equations_would_ignore_is_refused(spec, message):
    with pytest.raises(InputError, match=message):
        MeanField.from_spec(spec)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MeanField.from_spec(SPEC, 0), "noise_mv = 0"),
        (lambda: meanfield.find_onset(SPEC), "from_spec"),
        (lambda: meanfield.continuation(MODEL, [1, 0]), r"currents_na\[1\] = 0"),
        (lambda: meanfield.onsets_against(MODEL, "tau_gaba", [5]), "did you mean 'tau_gaba_ms'"),
        (lambda: meanfield.sweep(MODEL, offsets_na=[-1, 1, 2]), "2 above 0"),
        (lambda: meanfield.sweep(MODEL, duration_ms=100), "duration_ms = 100"),
        (
            lambda: first_lyapunov_coefficient(-np.eye(2), *make_planar_derivatives(1, {})[1:]),
            "at a Hopf point",
        ),
        (
            lambda: first_lyapunov_coefficient(np.eye(3), *make_planar_derivatives(1, {})[1:]),
            "second has shape",
        ),
    ],
)
def test_invalid_input_names_its_field(call, message):
    with pytest.raises(InputError, match=message):
        call()
