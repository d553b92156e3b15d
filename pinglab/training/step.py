"""The objective, its gradient, and the optimiser step."""

from collections import defaultdict
from dataclasses import replace
from math import inf

import numpy as np
import torch
from torch import Tensor

from pinglab.arguments.arrays import to_numpy
from pinglab.backends.torch.devices import upload
from pinglab.backends.torch.model import TorchModel
from pinglab.backends.torch.threads import limit_engine_threads, use_one_thread
from pinglab.data import Batch
from pinglab.errors import PinglabError
from pinglab.recipe import Recipe
from pinglab.runs.checkpoints import Snapshot
from pinglab.runs.history import Row
from pinglab.simulation.result import Result


def compute_loss(result: Result[Tensor], labels: np.ndarray, recipe: Recipe) -> Tensor:
    """Return the mean cross-entropy, plus the penalty on presentations above the rate ceiling."""
    targets = upload(labels, result.logits.device)
    loss = torch.nn.functional.cross_entropy(result.logits, targets)
    if recipe.rate_ceiling_hz is None:
        return loss
    excess_hz = (result.rate_hz(recipe.penalised_population) - recipe.rate_ceiling_hz).relu()
    return loss + recipe.rate_penalty * excess_hz.square().mean()


class TrainingStep:
    """A model and its optimiser."""

    def __init__(self, model: TorchModel, recipe: Recipe) -> None:
        self.model, self.recipe = model, recipe
        model.check_gradients = False  # `step` checks the loss and the gradient's norm.
        self._trained = {name: w for name, w in model.weights.items() if w.requires_grad}
        self._optimiser = torch.optim.AdamW(
            self._trained.values(), recipe.learning_rate, weight_decay=0.0
        )

    def step(self, batch: Batch) -> float:
        """Update the weights from `batch`, and return its loss."""
        loss = self._backpropagate(batch)
        # The optimiser queries the current GPU's stream, which would create a context on GPU 0.
        with use_one_thread(), torch.cuda.device_of(next(iter(self._trained.values()))):
            self._clip_gradients()
            self._optimiser.step()
            self.model.clamp_weights()
        return loss

    def compute_rank_one_error(self, batch: Batch) -> float:
        """Return the relative error of the rank-one gradient, without updating the weights.

        AdamW scales each weight's step by its own gradient, so a projection with small gradients
        matters as much as any: the result is the largest error over the trained projections.
        """
        original_kind = self.model.loop_gradient
        try:
            exact = self._compute_gradients(batch, "exact")
            rank_one = self._compute_gradients(batch, "rank-one")
        finally:
            self.model.loop_gradient = original_kind
        with use_one_thread():
            return max(map(_compute_relative_error, rank_one, exact))

    def make_snapshot(self, rows: list[Row]) -> Snapshot:
        # A projection that no gradient has reached has no optimiser state.
        optimiser = {
            f"{name}/{key}": to_numpy(value)
            for name, weights in self._trained.items()
            for key, value in self._optimiser.state.get(weights, {}).items()
        }
        return Snapshot(rows, self.model.numpy_weights(), optimiser)

    def restore_snapshot(self, snapshot: Snapshot) -> None:
        weights = {name: torch.tensor(values) for name, values in snapshot.weights.items()}
        self.model.weights.load_state_dict(weights)
        state: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for entry, values in snapshot.optimiser.items():
            name, _, key = entry.partition("/")
            state[list(self._trained).index(name)][key] = torch.tensor(values)
        self._optimiser.load_state_dict({**self._optimiser.state_dict(), "state": dict(state)})

    def _compute_gradients(self, batch: Batch, loop_gradient: str) -> list[Tensor]:
        self.model.loop_gradient = loop_gradient
        self._backpropagate(batch)
        trained = self._trained.values()
        return [(torch.zeros_like(w) if w.grad is None else w.grad).cpu() for w in trained]

    @torch.enable_grad()
    def _backpropagate(self, batch: Batch) -> float:
        self._optimiser.zero_grad()
        with limit_engine_threads(self.model):
            result = self.model(batch.spikes)
        # Detach the engine's outputs, so that only the loss runs on one thread.
        outputs = [result.logits, *result.counts.values()]
        leaves = [output.detach().requires_grad_() for output in outputs]
        counts = dict(zip(result.counts, leaves[1:], strict=True))
        detached = replace(result, logits=leaves[0], counts=counts)
        with use_one_thread():
            loss = compute_loss(detached, batch.labels, self.recipe)
            loss.backward()
        gradients = {
            output: leaf.grad
            for output, leaf in zip(outputs, leaves, strict=True)
            if output.requires_grad and leaf.grad is not None
        }
        with limit_engine_threads(self.model):
            torch.autograd.backward(list(gradients), list(gradients.values()))
        # Reading the loss makes the host wait for a GPU, so it comes after all the batch's work.
        if not loss.isfinite():
            cause = "rate_penalty" if result.logits.isfinite().all() else "learning_rate"
            raise PinglabError(f"the loss is {loss.item()}; lower {cause} or the weights")
        return loss.item()

    def _clip_gradients(self) -> None:
        gradients = {name: w.grad for name, w in self._trained.items() if w.grad is not None}
        norm = torch.nn.utils.get_total_norm(gradients.values())
        if not norm.isfinite():
            peaks = {name: float(g.nan_to_num(inf).abs().max()) for name, g in gradients.items()}
            worst = max(peaks, key=peaks.__getitem__)
            raise PinglabError(
                f"the gradient's norm is {norm.item()}, with the largest values in {worst!r}; "
                "raise the spec's damping, or shorten duration_ms"
            )
        torch.nn.utils.clip_grads_with_norm_(
            self._trained.values(), self.recipe.max_gradient_norm, norm
        )


def _compute_relative_error(approximate: Tensor, exact: Tensor) -> float:
    """Return the relative error in the L2 norm, or 1 if it is larger than 1 or not finite."""
    if torch.equal(approximate, exact):
        return 0.0
    error = float((approximate.double() - exact.double()).norm() / exact.double().norm())
    return error if error < 1 else 1.0
