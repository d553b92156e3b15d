"""The fixed point's Hopf bifurcation in the external current, and the amplitude around it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.integrate import odeint
from scipy.linalg import eig
from scipy.optimize import brentq
from scipy.stats import linregress

from pinglab.arguments import check_arguments
from pinglab.arguments.arrays import require_all, require_constant, to_real_array
from pinglab.errors import InputError, PinglabError
from pinglab.meanfield.model import RATE_E, MeanField
from pinglab.measure.undefined import Undefined

_CURRENTS_NA = np.linspace(0, 4, 401)
_DIFFERENCE_NA = 1e-5
# The largest |Re λ| / |Im λ| that still counts as on the imaginary axis.
_AXIS_TOLERANCE = 1e-6
_OFFSETS_NA = np.linspace(-0.1, 0.55, 25)
_PERTURBATION_PER_MS = 1e-3
_WINDOW_MS, _N_SAMPLES = 500.0, 1001
_LSODA_OPTIONS = {"rtol": 1e-7, "atol": 1e-10, "hmax": 1.0, "mxstep": 2**31 - 1}
_MAX_HYSTERESIS_PER_MS, _MIN_R_SQUARED = 1e-4, 0.9
# Any two points lie on a line.
_MIN_FIT_POINTS = 3


@check_arguments
@dataclass(frozen=True, eq=False)
class Branch:
    """The fixed point at each of `currents_na`.

    Attributes
    ----------
    states
        [current, (rE, rI, gE, gI)], with rates in 1/ms and conductances in µS.
    eigenvalues
        [current, 4] in 1/ms, the largest real part first.
    """

    currents_na: np.ndarray
    states: np.ndarray
    eigenvalues: np.ndarray

    @property
    def leading_pair(self) -> np.ndarray:
        """The upper eigenvalue of the least stable complex pair, or NaN where all four are real."""
        upper = self.eigenvalues.imag > 0
        leading = self.eigenvalues[np.arange(len(upper)), upper.argmax(1)]
        return np.where(upper.any(1), leading, complex(math.nan, math.nan))


@check_arguments
@dataclass(frozen=True)
class Onset:
    """A Hopf point. If there is none, every field is `Undefined`.

    Attributes
    ----------
    current_na, frequency_hz, lyapunov_coefficient
        The external current, the frequency and the first Lyapunov coefficient at onset.
    predicted_slope
        The normal form's slope of (peak-to-peak rE)² against current, in 1/(ms²·nA).
    """

    current_na: float
    frequency_hz: float
    lyapunov_coefficient: float
    predicted_slope: float


@check_arguments
def continuation(model: MeanField, currents_na: ArrayLike = _CURRENTS_NA) -> Branch:
    """Compute the fixed point and its eigenvalues at each current, by default 401 in 0–4 nA.

    Raises
    ------
    InputError
        If `currents_na` is not an increasing array of two or more finite values.
    """
    currents = _to_increasing_array(currents_na, "currents_na")
    states, eigenvalues = zip(*(_linearise(model, current) for current in currents), strict=True)
    return Branch(currents, np.array(states), np.array(eigenvalues))


@check_arguments
def find_onset(model: MeanField, currents_na: ArrayLike = _CURRENTS_NA) -> Onset:
    """Find the first loss of stability along `currents_na`, refined by Brent's method.

    Raises
    ------
    InputError
        If `currents_na` is not an increasing array of two or more finite values.
    """
    currents = _to_increasing_array(currents_na, "currents_na")

    # A loop with one inhibitory link has no real eigenvalue at or above 0. So the largest real part
    # crosses 0 with the leading complex pair, and is also defined where there is no such pair.
    def get_growth_rate(current_na: float) -> float:
        return float(_linearise(model, current_na)[1][0].real)

    first_unstable = next(
        (index for index, current in enumerate(currents) if get_growth_rate(current) >= 0), None
    )
    if not first_unstable:
        undefined = Undefined(
            f"the fixed point is stable at each current in {currents[0]:g}–{currents[-1]:g} nA"
            if first_unstable is None
            else f"the fixed point is already unstable at {currents[0]:g} nA; start lower"
        )
        return Onset(undefined, undefined, undefined, undefined)
    current_na = brentq(
        get_growth_rate, currents[first_unstable - 1], currents[first_unstable], xtol=1e-13
    )
    derivatives = model.derivatives(current_na, model.fixed_point(current_na))
    omega, mode, _ = _find_critical_mode(derivatives[0])
    lyapunov = first_lyapunov_coefficient(*derivatives)
    above, below = (get_growth_rate(current_na + sign * _DIFFERENCE_NA) for sign in (1, -1))
    # The cycle has |z|² = −Re λ / (ω·l₁), and rE swings through 4·|z|·|q_E|.
    slope = -16 * abs(mode[RATE_E]) ** 2 * (above - below) / (2 * _DIFFERENCE_NA * omega * lyapunov)
    return Onset(current_na, 1000 * omega / (2 * math.pi), lyapunov, float(slope))


@check_arguments
def onsets_against(
    model: MeanField, parameter: str, values: Iterable[Any], currents_na: ArrayLike = _CURRENTS_NA
) -> list[Onset]:
    """Find the onset at each value of the field `parameter`, such as "tau_gaba_ms" or "noise_mv".

    Raises
    ------
    InputError
        If `parameter` is not a field of `MeanField`, or a value is invalid for it.
    """
    return [find_onset(model.replace(**{parameter: value}), currents_na) for value in values]


def _to_increasing_array(values: ArrayLike, field: str) -> np.ndarray:
    require_constant(values, field)
    array = to_real_array(values, field).astype(np.float64)
    if array.ndim != 1 or len(array) < 2:
        raise InputError(f"{field} has shape {list(array.shape)}; give a flat array of two or more")
    require_all(np.isfinite(array), array, field, "must be finite")
    require_all(np.diff(array, prepend=-np.inf) > 0, array, field, "must be above the one before")
    return array


def _linearise(model: MeanField, current_na: float) -> tuple[np.ndarray, np.ndarray]:
    state = model.fixed_point(current_na)
    jacobian = model.derivatives(current_na, state)[0]
    return state, np.sort_complex(np.linalg.eigvals(jacobian))[::-1]


def _find_critical_mode(jacobian: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """Return ω, q and p, with J·q = iω·q, p·J = iω·p, |q| = 1 and p·q = 1."""
    values, left, right = eig(jacobian, left=True)
    critical = np.flatnonzero(np.abs(values.real) < _AXIS_TOLERANCE * values.imag)
    if len(critical) != 1 or np.linalg.matrix_rank(jacobian) < len(jacobian):
        raise InputError(
            f"jacobian has the eigenvalues {values}; evaluate it at a Hopf point, where one pair "
            "alone lies on the imaginary axis"
        )
    q, p = right[:, critical[0]], left[:, critical[0]].conj()
    return float(values[critical[0]].imag), q, p / (p @ q)


def first_lyapunov_coefficient(jacobian: ArrayLike, second: ArrayLike, third: ArrayLike) -> float:
    """Compute l₁ of any flow at a Hopf point: negative if supercritical, positive if subcritical.

    With x = z·q + z̄·q̄ and |q| = 1, |z|′ = Re λ·|z| + ω·l₁·|z|³. So the magnitude of l₁ depends on
    the units of x, but its sign does not.

    Parameters
    ----------
    jacobian, second, third
        Derivatives [n, n], [n, n, n] and [n, n, n, n]; `second[i, j, k]` is ∂²f_i/∂x_j∂x_k.

    Raises
    ------
    InputError
        If a shape is wrong, or `jacobian` lacks exactly one pair of imaginary eigenvalues.
    """
    arguments = {"jacobian": jacobian, "second": second, "third": third}
    tensors = {field: to_real_array(values, field) for field, values in arguments.items()}
    size = max((1, *tensors["jacobian"].shape))
    for rank, (field, tensor) in enumerate(tensors.items(), start=2):
        if tensor.shape != (size,) * rank:
            raise InputError(f"{field} has shape {list(tensor.shape)}; it needs {[size] * rank}")
        require_all(np.isfinite(tensor), tensor, field, "must be finite")
    a, b, c = tensors.values()
    omega, q, p = _find_critical_mode(a)
    # The quadratic terms shift the mean and add a second harmonic, and both act back on the mode.
    mean_shift = np.linalg.solve(-a, b @ q @ q.conj())
    harmonic = np.linalg.solve(2j * omega * np.eye(size) - a, b @ q @ q)
    cubic = c @ q @ q @ q.conj() + 2 * b @ q @ mean_shift + b @ q.conj() @ harmonic
    return float((p @ cubic).real / (2 * omega))


@check_arguments
@dataclass(frozen=True, eq=False)
class Sweep:
    """Oscillation amplitudes around an onset.

    Attributes
    ----------
    up, down
        Peak-to-peak rE [current] in 1/ms, both in the order of `currents_na`.
    slope, intercept, r_squared
        The linear fit of up² against the current above onset.
    """

    onset: Onset
    currents_na: np.ndarray
    up: np.ndarray
    down: np.ndarray
    slope: float
    intercept: float
    r_squared: float

    @property
    def hysteresis(self) -> float:
        """The largest difference between `up` and `down`, in 1/ms."""
        return float(np.abs(self.up - self.down).max())

    @property
    def supercritical(self) -> bool:
        """Whether the sweep meets the numerical criteria. False does not imply subcritical."""
        return (
            self.hysteresis < _MAX_HYSTERESIS_PER_MS
            and self.slope > 0
            and self.r_squared > _MIN_R_SQUARED
        )


@check_arguments
def sweep(
    model: MeanField,
    onset: Onset | None = None,
    offsets_na: ArrayLike = _OFFSETS_NA,
    duration_ms: float = 2000.0,
) -> Sweep:
    """Step the current up and then down, and measure the amplitude in each step's last 500 ms.

    Parameters
    ----------
    onset
        By default `find_onset(model)`.
    offsets_na, duration_ms
        Increasing currents relative to the onset, and the integration time at each.

    Raises
    ------
    InputError
        If the onset is undefined, under three offsets are positive, or `duration_ms` ≤ 500.
    """
    offsets = _to_increasing_array(offsets_na, "offsets_na")
    is_above_onset = offsets > 0
    if is_above_onset.sum() < _MIN_FIT_POINTS:
        raise InputError(
            f"offsets_na has {is_above_onset.sum()} above 0; the fit needs {_MIN_FIT_POINTS}"
        )
    if not _WINDOW_MS < duration_ms < math.inf:
        raise InputError(f"duration_ms = {duration_ms}: must be finite and over {_WINDOW_MS:g}")
    onset = find_onset(model) if onset is None else onset
    if math.isnan(onset.current_na):
        raise InputError(
            f"onset = {onset.current_na!r}; pass one found by find_onset(model, currents_na)"
        )

    currents_na = onset.current_na + offsets
    times_ms = np.append(0, np.linspace(duration_ms - _WINDOW_MS, duration_ms, _N_SAMPLES))
    state = model.fixed_point(currents_na[0])
    state[RATE_E] += _PERTURBATION_PER_MS
    amplitudes = []
    for current_na in [*currents_na.tolist(), *currents_na[::-1].tolist()]:
        # odeint is LSODA without solve_ivp's Python loop around each step.
        states, report = odeint(
            model.flow(current_na), state, times_ms, tfirst=True, full_output=True, **_LSODA_OPTIONS
        )
        if report["message"] != "Integration successful.":
            raise PinglabError(f"the mean field at {current_na:g} nA failed: {report['message']}")
        amplitudes.append(np.ptp(states[1:, RATE_E]))
        state = states[-1]
    up, down = np.reshape(amplitudes, (2, -1))
    fit = linregress(offsets[is_above_onset], up[is_above_onset] ** 2)
    fit_values = map(float, (fit.slope, fit.intercept, fit.rvalue**2))
    return Sweep(onset, currents_na, up, down[::-1], *fit_values)
