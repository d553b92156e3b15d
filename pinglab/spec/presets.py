"""The study's network, as an ordinary spec."""

import math
from functools import partial
from typing import Literal

from pinglab.arguments import check_arguments
from pinglab.errors import InputError
from pinglab.models.timesteps import round_to_steps, to_decimal_float, to_delay_steps
from pinglab.spec import ConductanceLIF, Input, Normal, OutputLIF, Projection, Receptor, Spec


@check_arguments
def ping_classifier(
    n_in: int = 784,
    n_e: int = 1024,
    n_i: int = 256,
    n_out: int = 10,
    dt_ms: float = 0.1,
    tau_gaba_ms: float = 6.0,
    loop_strength: float = 1.0,
    readout: Literal["mean", "count"] = "mean",
    damping: float = 1000.0,
    train_loop: bool = False,
    refractory_e_ms: float | None = None,
    refractory_i_ms: float | None = None,
) -> Spec:
    """Build the study's network: inputs drive E cells, which drive the outputs and an E–I loop.

    Parameters
    ----------
    n_in, n_e, n_i, n_out
        The sizes of the populations "in", "e", "i" and "out".
    dt_ms, damping
        As in `Spec`.
    tau_gaba_ms
        The decay time of inhibition.
    loop_strength
        The mean total E→I weight onto a cell, in µS; I→E is twice that. 0 omits "w_ei" and
        "w_ie", unless `train_loop` is true.
    readout
        As in `OutputLIF`.
    train_loop
        Whether "w_ei" and "w_ie" are trainable.
    refractory_e_ms, refractory_i_ms
        Multiples of `dt_ms`. The defaults are 1.2 and 0.6 ms, rounded to at least one whole step.

    Raises
    ------
    InputError
        If an argument is out of range.
    """
    dt_ms = to_decimal_float(dt_ms)
    if not 0 <= loop_strength < math.inf:
        raise InputError(f"loop_strength = {loop_strength}: must be 0 (loop-off) or more")
    e_ms = _resolve_refractory_ms(refractory_e_ms, 1.2, dt_ms, "refractory_e_ms")
    i_ms = _resolve_refractory_ms(refractory_i_ms, 0.6, dt_ms, "refractory_i_ms")

    input_init = Normal(mean=0.9, sd=0.09, zero_fraction=0.95, divide_by_fan_in=True)
    readout_init = (
        Normal(mean=0.05, sd=0.04)
        if readout == "count"
        else Normal(mean=1.12060546875, sd=0.8349609375)
    )
    projections = [
        Projection(
            name="w_in", source="in", target="e", receptor="ampa", init=input_init, trainable=True
        ),
        Projection(name="w_out", source="e", target="out", init=readout_init, trainable=True),
    ]
    if loop_strength or train_loop:
        build_loop = partial(Projection, trainable=train_loop)
        ei_init, ie_init = (
            Normal(mean=total_us, sd=0.1 * total_us, divide_by_fan_in=True)
            for total_us in (loop_strength, 2 * loop_strength)
        )
        projections[1:1] = [
            build_loop(name="w_ei", source="e", target="i", receptor="ampa", init=ei_init),
            build_loop(name="w_ie", source="i", target="e", receptor="gaba", init=ie_init),
        ]
    return Spec(
        dt_ms=dt_ms,
        damping=damping,
        receptors=(
            Receptor(name="ampa", tau_ms=2.0, reversal_mv=0.0),
            Receptor(name="gaba", tau_ms=tau_gaba_ms, reversal_mv=-80.0),
        ),
        populations=(
            Input(name="in", size=n_in),
            ConductanceLIF(name="e", size=n_e, capacitance_nf=1, leak_us=0.05, refractory_ms=e_ms),
            ConductanceLIF(name="i", size=n_i, capacitance_nf=0.5, leak_us=0.1, refractory_ms=i_ms),
            OutputLIF(name="out", size=n_out, readout=readout),
        ),
        projections=projections,
    )


def _resolve_refractory_ms(
    requested_ms: float | None, default_ms: float, dt_ms: float, field: str
) -> float:
    period_ms = round_to_steps(default_ms, dt_ms) if requested_ms is None else requested_ms
    to_delay_steps(period_ms, dt_ms, field)
    return period_ms
