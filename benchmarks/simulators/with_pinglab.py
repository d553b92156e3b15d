"""pinglab, through its public API and with its defaults."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

import pinglab
from cases import Case
from simulators.torch_runner import TorchRunner


def get_max_batch_size(case: Case, requested: int, budget_gb: float) -> int:
    return requested


def build_runner(case: Case, weights: Mapping[str, np.ndarray]) -> TorchRunner:
    return _Runner(case, weights)


class _Runner(TorchRunner):
    def __init__(self, case: Case, weights: Mapping[str, np.ndarray]) -> None:
        self._model = pinglab.compile(
            case.spec, engine=case.engine, weights=weights, device=case.device
        )
        self._model.loop_gradient = case.loop_gradient
        super().__init__(case, self._model.parameters())

    def compute_logits(self, spikes: pinglab.Spikes) -> Tensor:
        result = self._model(spikes)
        self.engine = result.engine
        return result.logits

    def clamp_weights(self) -> None:
        self._model.clamp_weights()
