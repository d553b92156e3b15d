"""The loss and optimiser step, shared so that every PyTorch simulator does the same work."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from cases import Case
from pinglab import Spikes
from pinglab.backends.torch.devices import upload


class TorchRunner(ABC):
    engine: str

    def __init__(self, case: Case, weights: Iterable[Tensor]) -> None:
        self._is_training, self.device = case.is_training, torch.device(case.device)
        self._trainable = [weight for weight in weights if weight.requires_grad]
        if case.is_training:
            # A learning rate of 0 costs the same, and keeps every batch on the trained weights.
            self._optimiser = torch.optim.AdamW(self._trainable, lr=0.0, weight_decay=0.0)

    @abstractmethod
    def compute_logits(self, spikes: Spikes) -> Tensor: ...

    @abstractmethod
    def clamp_weights(self) -> None: ...

    def backpropagate(self, spikes: Spikes, labels: Tensor) -> Tensor:
        """Leave the loss's gradients on the weights, and return the logits."""
        return backpropagate_loss(self.compute_logits(spikes), labels)

    def __call__(self, spikes: Spikes, labels: np.ndarray) -> np.ndarray:
        if not self._is_training:
            with torch.no_grad():
                return self.compute_logits(spikes).cpu().numpy()
        self._optimiser.zero_grad()
        logits = self.backpropagate(spikes, upload(labels, self.device).long())
        nn.utils.clip_grad_norm_(self._trainable, 1.0, error_if_nonfinite=True)
        self._optimiser.step()
        self.clamp_weights()
        # On a GPU this copy waits for all of the above.
        return logits.cpu().numpy()


def backpropagate_loss(logits: Tensor, labels: Tensor) -> Tensor:
    nn.functional.cross_entropy(logits, labels).backward()
    return logits.detach()
