"""The rate equations. The state is (rE, rI, gE, gI), with rates in 1/ms and conductances in µS.

τ_E·rE′ = −rE + Φ_E(I_ext − ΔV_inh·gI)        gE′ = −gE/τ_AMPA + G_EI·rE
τ_I·rI′ = −rI + Φ_I(ΔV_exc·gE)                gI′ = −gI/τ_GABA + G_IE·rI

Φ(I) = 1 / (t_ref + τ_m·√π·∫ erfcx(−u) du), from (V_reset − μ)/σ to (V_th − μ)/σ, μ = EL + I/gL,
is the steady rate of a noisy leaky integrate-and-fire cell.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from scipy.special import dawsn, erfcx, ndtr, roots_sh_legendre

from pinglab.arguments import check_argument, check_arguments
from pinglab.arguments.frozen import Frozen, NonNegative, Positive
from pinglab.errors import InputError, require_choice, require_positive
from pinglab.spec import ConductanceLIF, Constant, Given, Projection, Spec, Uniform, draw_weights
from pinglab.spec.populations import HomogeneousCells

_SQRT_PI = math.sqrt(math.pi)
_NODES, _WEIGHTS = roots_sh_legendre(24)
# With the threshold this many σ away, the rate is under 1e-270, and exp(u²) is about to overflow.
_SILENT_SDS = 25.0
RATE_E, RATE_I, G_E, G_I = range(4)


@check_arguments
@dataclass(frozen=True)
class Gain:
    """The transfer function Φ of homogeneous `cells` under voltage noise of amplitude `noise_mv`.

    Raises
    ------
    InputError
        If `noise_mv` is not finite and positive.
    """

    cells: HomogeneousCells
    noise_mv: float

    def __post_init__(self) -> None:
        check_argument(self.cells, "cells", ConductanceLIF)
        require_positive("noise_mv", self.noise_mv)

    @property
    def tau_ms(self) -> float:
        """The membrane time constant."""
        return self.cells.capacitance_nf / self.cells.leak_us

    @check_arguments
    def __call__(self, current_na: float) -> float:
        """Return the rate in 1/ms."""
        return self._compute_rate(current_na)

    def _compute_rate(self, current_na: float) -> float:
        # Unchecked, for the integrator's inner loop.
        low, high = self._compute_limits(current_na)
        if high > _SILENT_SDS:
            return 0.0
        return 1 / (self.cells.refractory_ms + self.tau_ms * _SQRT_PI * _integrate_erfcx(low, high))

    @check_arguments
    def derivatives(self, current_na: float) -> tuple[float, float, float]:
        """Return Φ′, Φ″ and Φ‴ with respect to the current in nA, in closed form."""
        rate = self._compute_rate(current_na)
        if rate == 0:
            return 0.0, 0.0, 0.0
        u = np.array(self._compute_limits(current_na))
        # The integrand f = erfcx(−u) obeys f′ = 2uf + 2/√π.
        f0 = erfcx(-u)
        f1 = 2 * u * f0 + 2 / _SQRT_PI
        f2 = 2 * f0 + 2 * u * f1
        du_per_na = -1 / (self.cells.leak_us * self.noise_mv)
        # The derivatives of the interval 1/Φ, each divided by that interval.
        first, second, third = (
            float(rate * (f[1] - f[0]) * self.tau_ms * _SQRT_PI * du_per_na**order)
            for order, f in enumerate((f0, f1, f2), start=1)
        )
        return (
            -rate * first,
            rate * (2 * first**2 - second),
            rate * (6 * first * second - 6 * first**3 - third),
        )

    def _compute_limits(self, current_na: float) -> tuple[float, float]:
        if not math.isfinite(current_na):
            raise InputError(f"current_na = {current_na}: must be finite")
        cells, noise_mv = self.cells, self.noise_mv
        mean_mv = cells.leak_reversal_mv + float(current_na) / cells.leak_us
        return (cells.reset_mv - mean_mv) / noise_mv, (cells.threshold_mv - mean_mv) / noise_mv


def _integrate_erfcx(low: float, high: float) -> float:
    """∫ erfcx(−u) du, by a fixed rule, so that it is smooth in its limits, and fast.

    Above 0 the integrand is 2·exp(u²) − erfcx(u), and Dawson's function integrates the steep part.
    The remainder on both sides of 0 is erfcx(|u|), which is nearly flat against log(1 + |u|).
    """
    start = 1 + abs(low)
    span = math.log1p((abs(high) - abs(low)) / start)
    shifted = start * np.exp(span * _NODES)
    total = -span * float(_WEIGHTS.dot(shifted * erfcx(shifted - 1)))
    if high > 0:
        total += 2 * math.exp(high**2) * float(dawsn(high))
    if low > 0:
        total -= 2 * math.exp(low**2) * float(dawsn(low))
    return total


class MeanField(Frozen):
    """A rate model of an E–I loop. Build it with `from_spec`.

    Attributes
    ----------
    e, i
        The two populations, each with homogeneous parameters.
    tau_ampa_ms, tau_gaba_ms
        Decay time constants of the E→I and I→E conductances.
    excitatory_force_mv, inhibitory_force_mv
        Driving forces, fixed at the target's resting potential.
    coupling_ei_us, coupling_ie_us
        The summed weight onto one cell.
    noise_mv
        The amplitude σ of the voltage noise.
    """

    argument_hint: ClassVar[str] = "use MeanField.from_spec(spec)"

    e: ConductanceLIF
    i: ConductanceLIF
    tau_ampa_ms: Positive
    tau_gaba_ms: Positive
    excitatory_force_mv: Positive
    inhibitory_force_mv: Positive
    coupling_ei_us: NonNegative
    coupling_ie_us: NonNegative
    noise_mv: Positive

    @classmethod
    @check_arguments
    def from_spec(
        cls,
        spec: Spec,
        noise_mv: float = 4.0,
        *,
        e: str = "e",
        i: str = "i",
        weights: Mapping[str, ArrayLike] | None = None,
    ) -> Self:
        """Reduce the loop between the populations named `e` and `i`.

        The external current replaces the inputs to `e`. Couplings are the initialisers' means,
        unless `weights` (in µS, by projection) has them.

        Raises
        ------
        InputError
            If the loop is missing, or `spec` has something that the equations would ignore.
        """
        e_cells = _get_homogeneous_cells(spec, "e", e)
        i_cells = _get_homogeneous_cells(spec, "i", i)
        excitation, inhibition = _find_loop(spec, e, i)
        ampa, gaba = (spec.receptor(str(edge.receptor)) for edge in (excitation, inhibition))
        excitatory_force_mv = ampa.reversal_mv - i_cells.leak_reversal_mv
        inhibitory_force_mv = e_cells.leak_reversal_mv - gaba.reversal_mv
        if excitatory_force_mv <= 0 or inhibitory_force_mv <= 0:
            raise InputError(
                f"reversal_mv = {ampa.reversal_mv} onto {i!r} and {gaba.reversal_mv} onto {e!r}: "
                "the first must be above rest and the second below it; check e= and i="
            )
        return cls(
            e=e_cells,
            i=i_cells,
            tau_ampa_ms=ampa.tau_ms,
            tau_gaba_ms=gaba.tau_ms,
            excitatory_force_mv=excitatory_force_mv,
            inhibitory_force_mv=inhibitory_force_mv,
            coupling_ei_us=_compute_coupling_us(spec, excitation, weights),
            coupling_ie_us=_compute_coupling_us(spec, inhibition, weights),
            noise_mv=noise_mv,
        )

    @property
    def gain_e(self) -> Gain:
        """The transfer function of the E cells."""
        return Gain(self.e, self.noise_mv)

    @property
    def gain_i(self) -> Gain:
        """The transfer function of the I cells."""
        return Gain(self.i, self.noise_mv)

    @check_arguments
    def flow(self, current_na: float) -> Callable[[float, np.ndarray], list[float]]:
        """Return the right-hand side f(t_ms, state) in the form that SciPy's solvers take."""
        gain_e, gain_i = self.gain_e, self.gain_i
        tau_e_ms, tau_i_ms = gain_e.tau_ms, gain_i.tau_ms

        def compute_derivative(t_ms: float, state: np.ndarray) -> list[float]:
            rate_e, rate_i, g_e_us, g_i_us = state.tolist()
            return [
                (gain_e._compute_rate(current_na - self.inhibitory_force_mv * g_i_us) - rate_e)
                / tau_e_ms,
                (gain_i._compute_rate(self.excitatory_force_mv * g_e_us) - rate_i) / tau_i_ms,
                self.coupling_ei_us * rate_e - g_e_us / self.tau_ampa_ms,
                self.coupling_ie_us * rate_i - g_i_us / self.tau_gaba_ms,
            ]

        return compute_derivative

    @check_arguments
    def fixed_point(self, current_na: float) -> np.ndarray:
        """Return the fixed point (rE, rI, gE, gI), unique because inhibition increases with rE."""
        gain_e, gain_i, flow = self.gain_e, self.gain_i, self.flow(current_na)

        def compute_steady_state(rate_e: float) -> np.ndarray:
            g_e_us = self.tau_ampa_ms * self.coupling_ei_us * rate_e
            rate_i = gain_i._compute_rate(self.excitatory_force_mv * g_e_us)
            g_i_us = self.tau_gaba_ms * self.coupling_ie_us * rate_i
            return np.array([rate_e, rate_i, g_e_us, g_i_us])

        def compute_residual(rate_e: float) -> float:
            return flow(0, compute_steady_state(rate_e))[RATE_E]

        # Doubling the uninhibited rate keeps the root inside the bracket despite rounding.
        max_rate = 2 * gain_e(current_na)
        return compute_steady_state(brentq(compute_residual, 0, max_rate, xtol=1e-30, maxiter=500))

    @check_arguments
    def derivatives(self, current_na: float, state: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the flow's first three derivatives at `state`: [4, 4], [4, 4, 4], [4, 4, 4, 4]."""
        if state.shape != (4,):
            raise InputError(f"state has shape {list(state.shape)}; give (rE, rI, gE, gI)")
        gain_e, gain_i = self.gain_e, self.gain_i
        taus_ms = gain_e.tau_ms, gain_i.tau_ms, self.tau_ampa_ms, self.tau_gaba_ms
        tensors = np.diag(-1 / np.array(taus_ms)), np.zeros((4,) * 3), np.zeros((4,) * 4)
        tensors[0][G_E, RATE_E] = self.coupling_ei_us
        tensors[0][G_I, RATE_I] = self.coupling_ie_us
        # Each rate is nonlinear in one conductance only.
        for rate, conductance, gain, bias_na, force_mv in (
            (RATE_E, G_I, gain_e, current_na, -self.inhibitory_force_mv),
            (RATE_I, G_E, gain_i, 0.0, self.excitatory_force_mv),
        ):
            slopes = gain.derivatives(bias_na + force_mv * state[conductance])
            for order, (tensor, slope) in enumerate(zip(tensors, slopes, strict=True), start=1):
                tensor[(rate, *[conductance] * order)] = slope * force_mv**order / gain.tau_ms
        return tensors


def _get_homogeneous_cells(spec: Spec, field: str, name: str) -> HomogeneousCells:
    hidden = {cells.name: cells for cells in spec.hidden}
    require_choice(f"{field}: population", name, hidden)
    cells = hidden[name]
    if not cells.has_threshold:
        raise InputError(
            f"population {name!r}: threshold_mv = inf has no rate; give it a threshold"
        )
    if varying := [key for key in cells.varying_fields if not key.startswith("initial")]:
        raise InputError(
            f"population {name!r}: {varying[0]} varies between cells, which the mean-field model "
            "assumes homogeneous; give one value"
        )
    if cells.current_na or any(jump_us for _, jump_us in cells.adaptation_us):
        raise InputError(
            f"population {name!r}: current_na and adaptation_us are not in the mean-field model, "
            "whose drive is its own argument; remove them"
        )
    if any(tonic_us for _, tonic_us in cells.tonic_us):
        raise InputError(
            f"population {name!r}: tonic_us = {dict(cells.tonic_us)} is not in the mean-field "
            "model, whose drive is a current; remove it"
        )
    return cells


def _find_loop(spec: Spec, e: str, i: str) -> tuple[Projection, Projection]:
    """Return the loop's two projections, and refuse any that the equations would ignore."""
    inputs = {population.name for population in spec.inputs}
    loop: dict[str, Projection] = {}
    for projection in spec.projections:
        is_drive = projection.target == e and projection.source in inputs
        if is_drive or projection.target not in (e, i):
            continue
        if e == i or {projection.source, projection.target} != {e, i} or projection.source in loop:
            raise InputError(
                f"projection {projection.name!r} ({projection.source} → {projection.target}) is "
                f"not in the mean-field model, which has inputs to {e!r} and one projection each "
                "way; remove it"
            )
        if projection.delay_ms:
            raise InputError(
                f"projection {projection.name!r}: delay_ms = {projection.delay_ms} is not in the "
                "mean-field model; set it to 0"
            )
        loop[projection.source] = projection
    for source, target in ((e, i), (i, e)):
        if source not in loop:
            raise InputError(
                f"spec has no projection {source} → {target}; the mean-field model needs the loop"
            )
    return loop[e], loop[i]


def _compute_coupling_us(
    spec: Spec, projection: Projection, weights: Mapping[str, ArrayLike] | None
) -> float:
    fan_in = spec.fan_in(projection)
    if fan_in == 0:
        return 0.0
    if weights is not None:
        checked_weights = draw_weights(spec, given=weights)
        if projection.name in weights:
            return fan_in * float(checked_weights[projection.name].mean())
    init = projection.init
    if isinstance(init, Constant):
        return fan_in * init.value
    if isinstance(init, Given):
        return fan_in * float(init.values.array.mean())
    if isinstance(init, Uniform):
        return fan_in * (init.low + init.high) / 2
    # The mean of a Gaussian clamped at 0.
    z = init.mean / init.sd if init.sd else math.inf
    mean = init.mean * float(ndtr(z)) + init.sd * math.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    return mean if init.divide_by_fan_in else mean * fan_in * (1 - init.zero_fraction)
