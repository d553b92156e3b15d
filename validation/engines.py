"""Run an engine on a probe, and compare it with eager, Brian2, snnTorch and a closed form."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pinglab.backends import compile
from pinglab.backends.comparison import RECORD
from pinglab.backends.torch.threads import limit_engine_threads, use_one_thread
from pinglab.errors import PinglabError
from pinglab.simulation.request import make_request
from pinglab.simulation.spikes import Spikes
from pinglab.spec import ConductanceLIF, Constant, Input, Projection, Receptor
from pinglab.spec.random_streams import make_generator
from pinglab.validation.compare import agreeing_steps, compare_gradients, compare_results
from pinglab.validation.probe import Probe
from pinglab.validation.report import Check

ENGINES = ("eager", "fused")
_MAX_TRUNCATIONS = 8
_LARGE_BATCH, _LARGE_BATCH_STEPS = 100, 200
_FLOAT32_HINT = (
    "a steep surrogate_slope or little damping can amplify float32's rounding error that much, "
    "and float64 then passes"
)


class EngineRun:
    """One engine's result on a probe. The defaults give the reference for the other engines."""

    def __init__(
        self, probe: Probe, engine: str = "eager", dtype: str = "float64", device: str = "cpu"
    ) -> None:
        self.probe, self.engine, self.dtype, self.device = probe, engine, dtype, device
        self.model = compile(
            probe.spec, engine=engine, weights=probe.weights, dtype=dtype, device=device
        )
        self.model.check_gradients = False  # An overflow is reported as a failed check.
        with torch.enable_grad(), limit_engine_threads(self.model):
            self.result = self.model(probe.x, RECORD, probe.state)
        self._gradients: dict[bytes, dict[str, Tensor]] = {}

    def __str__(self) -> str:
        return f"{self.engine} {self.dtype}" + f" on {self.device}" * (self.device != "cpu")

    def truncate(self, n_steps: int) -> "EngineRun":
        probe = replace(self.probe, x=self.probe.x.take_steps(0, n_steps))
        return EngineRun(probe, self.engine, self.dtype, self.device)

    def get_gradients(self, mask: np.ndarray) -> dict[str, Tensor]:
        """`_compute_loss_gradients` of the result, cached by `mask`."""
        if mask.tobytes() not in self._gradients:
            with limit_engine_threads(self.model):
                self._gradients[mask.tobytes()] = _compute_loss_gradients(
                    self.probe, self.model.weights, self.result.logits, self.result.counts, mask
                )
        return self._gradients[mask.tobytes()]


@torch.enable_grad()
def _compute_loss_gradients(
    probe: Probe,
    weights: Mapping[str, Tensor] | torch.nn.ParameterDict,
    logits: Tensor,
    counts: Mapping[str, Tensor],
    mask: np.ndarray,
) -> dict[str, Tensor]:
    """Each trainable matrix's gradient through the logits, and through the spike counts.

    The two are separate, since either could mask an error in the other. Each loss is a randomly
    weighted sum over the presentations in `mask`: unlike a cross-entropy, that cannot saturate.
    """
    trainable = {name: matrix for name, matrix in weights.items() if matrix.requires_grad}

    def sum_weighted(values: Tensor, purpose: str) -> Tensor:
        generator = make_generator(probe.seed, f"validation/{purpose}")
        factors = generator.uniform(0.5, 1.5, values.shape) * mask[:, None]
        return (values * torch.from_numpy(factors).to(values)).sum()

    losses = {"logits": sum_weighted(logits, "logits")} if probe.spec.outputs else {}
    terms = [sum_weighted(values, f"counts/{name}") for name, values in counts.items()]
    losses["spike counts"] = torch.stack(terms).sum()
    matrices, gradients = list(trainable.values()), {}
    for loss_name, loss in losses.items():
        loss_gradients = (
            torch.autograd.grad(loss, matrices, retain_graph=True, materialize_grads=True)
            if loss.requires_grad
            else map(torch.zeros_like, matrices)
        )
        for name, gradient in zip(trainable, loss_gradients, strict=True):
            gradients[f"{name!r} through the {loss_name}"] = gradient.detach()
    return gradients


def check_engine(run: EngineRun, reference: EngineRun) -> list[Check]:
    """Compare the forward passes, and if they agree, the gradients."""
    spec = run.probe.spec
    forward = compare_results(spec, run.result, reference.result, run.dtype)
    if run.result.engine != run.engine:
        forward = replace(forward, failure=f"{run.result.engine} ran instead of {run.engine}")
    checks = [replace(forward, name=f"{run} against {reference}")]
    if forward.passed and any(projection.trainable for projection in spec.projections):
        checks.append(_check_gradients(run, reference))
    return checks


def check_training_engine(run: EngineRun, reference: EngineRun) -> list[Check]:
    """`check_engine`, and the fused backward pass on a batch as large as training's."""
    checks = check_engine(run, reference)
    n_steps = min(int(checks[-1].measured.get("steps", 0)), _LARGE_BATCH_STEPS)
    if run.engine == "fused" and checks[-1].passed and n_steps:
        checks.append(_check_large_batch(run, n_steps))
    return checks


@torch.enable_grad()
def _check_large_batch(run: EngineRun, n_steps: int) -> Check:
    """Large batches are tiled differently, but copies of a batch must give its gradient."""
    x = run.probe.x.take_steps(0, n_steps)
    trainable = {name: matrix for name, matrix in run.model.weights.items() if matrix.requires_grad}

    def compute_gradients(n_copies: int) -> dict[str, Tensor]:
        result = run.model(Spikes.join_presentations([x] * n_copies))
        loss = sum((counts.sum() for counts in result.counts.values()), result.logits.sum())
        gradients = torch.autograd.grad(loss / n_copies, list(trainable.values()))
        return dict(zip(trainable, gradients, strict=True))

    large = compute_gradients(math.ceil(_LARGE_BATCH / x.batch))
    name = f"{run} gradients on a large batch against a small one"
    return compare_gradients(large, compute_gradients(1), run.dtype, name)


def _check_gradients(run: EngineRun, reference: EngineRun) -> Check:
    """Compare the gradients on the presentations in which no spike moved.

    If a spike moves in every presentation, or the reference gradient overflows, the stimulus is
    truncated until neither happens.
    """
    name = f"{run} gradients against {reference}"
    n_steps = total_steps = run.probe.x.n_steps
    # Intermediate adjoints are larger than the gradient, so the limit is well below overflow.
    limit = torch.finfo(run.model.dtype).max ** 0.5
    has_spikes = any(run.probe.spikes.values())
    for _ in range(_MAX_TRUNCATIONS):
        step_counts = agreeing_steps(run.result, reference.result)
        mask = step_counts == n_steps
        if not mask.any():
            n_steps = int(step_counts.max())
        elif not all((g.abs() < limit).all() for g in reference.get_gradients(mask).values()):
            n_steps //= 2
        else:
            check = compare_gradients(
                run.get_gradients(mask), reference.get_gradients(mask), run.dtype, name
            )
            measured = check.measured | {"presentations": int(mask.sum()), "steps": n_steps}
            note = f"{name} were compared over the first {n_steps} of {total_steps} steps"
            notes = (*check.notes, note) if n_steps < total_steps else check.notes
            if not check.passed and run.dtype == "float32":
                check = replace(check, failure=f"{check.failure}; {_FLOAT32_HINT}")
            return replace(check, measured=measured, notes=notes)
        if n_steps == 0:
            break
        run, reference = run.truncate(n_steps), reference.truncate(n_steps)
        if has_spikes and not any(spikes.n_spikes for spikes in reference.result.spikes.values()):
            break
    failure = (
        f"cannot compare gradients at dtype={run.dtype!r}: at every stimulus length tried, spike "
        f"times differ in all {run.probe.x.batch} presentations or the gradient overflows; use "
        "dtype='float64', or raise the spec's damping"
    )
    return Check(name, {}, failure, dtype=run.dtype)


class ReferenceSimulators:
    """Brian2's and snnTorch's results on a probe. They share no lowering with the engines."""

    @torch.enable_grad()
    @use_one_thread()
    def __init__(self, probe: Probe) -> None:
        try:
            from pinglab.backends.brian2 import Brian2Model
            from pinglab.backends.snntorch import Readout
        except ImportError as error:
            raise PinglabError(
                f"validation needs Brian2 and snnTorch ({error}); install them, or run `pinglab "
                "validate SPEC --record FILE` where they are and train with FILE as the reference"
            ) from None
        spec = probe.spec
        self._result = Brian2Model(spec, probe.weights)(probe.x, RECORD, probe.state)
        self._mask = np.ones(probe.x.batch, bool)
        self._gradients = {}
        readout = Readout(spec, probe.weights)
        if any(projection.trainable for projection in readout.projections):
            inputs = make_request(spec, probe.x, (), None, 0).inputs
            outputs = readout(inputs | self._result.spikes, probe.state)
            counts = {name: spikes.sum(0) for name, spikes in outputs.spikes.items()}
            self._gradients = _compute_loss_gradients(
                probe, readout.weights, outputs.logits, counts, self._mask
            )

    def check_engine(self, run: EngineRun) -> list[Check]:
        """Compare a float64 `run` of the same probe with them."""
        spec = run.probe.spec
        forward = compare_results(spec, run.result, self._result)
        checks = [replace(forward, name=f"{run} against Brian2 and snnTorch")]
        if forward.passed and self._gradients:
            name = f"{run} readout gradients against snnTorch"
            gradients = run.get_gradients(self._mask)
            checks.append(compare_gradients(gradients, self._gradients, name=name))
        if any(projection.trainable and projection.receptor for projection in spec.projections):
            checks.append(_check_damping(run))
        return checks


@torch.enable_grad()
def _check_damping(run: EngineRun) -> Check:
    """Compare the gradient of one step of one cell with its closed form.

    Brian2 has no gradients, so without this a damping or slope that is wrong in both engines
    would pass.
    """
    weight_us = 0.1
    init = Constant(value=weight_us)
    synapse = Projection(
        name="w", source="in", target="cell", receptor="ampa", trainable=True, init=init
    )
    spec = run.probe.spec.replace(
        receptors=[Receptor(name="ampa", tau_ms=2.0, reversal_mv=0.0)],
        populations=[Input(name="in", size=1), ConductanceLIF(name="cell", size=1)],
        projections=[synapse],
    )
    model = compile(spec, engine=run.engine, dtype="float64", device=run.device)
    model(np.ones((1, 1, 1))).counts["cell"].sum().backward()

    # From rest, F = (V_inf − V)·(1 − exp(−dt·g_tot/C)), where V_inf − V = −V·w/g_tot.
    cell = spec.cells("cell")
    v_mv, total_us = cell.leak_reversal_mv, cell.leak_us + weight_us
    dt_per_nf = spec.dt_ms / cell.capacitance_nf
    distance_mv, relaxation = -v_mv * weight_us / total_us, -math.expm1(-dt_per_nf * total_us)
    df_dw = -v_mv * cell.leak_us / total_us**2 * relaxation
    df_dw += distance_mv * dt_per_nf * (1 - relaxation)
    k = spec.surrogate_slope
    psi = k / (1 + k * abs(v_mv + distance_mv * relaxation - cell.threshold_mv)) ** 2
    return compare_gradients(
        {"one step": model.weights["w"].grad},
        {"one step": np.full((1, 1), psi * df_dw / spec.damping)},
        name=f"{run} damped gradient against its closed form",
    )
