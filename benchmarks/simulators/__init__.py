"""The PyTorch simulators that are timed, one module each."""

from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Protocol, cast

import numpy as np

from cases import Case
from pinglab import Spikes


class Runner(Protocol):
    """One case, ready to run."""

    engine: str  # the engine that ran the last batch

    def __call__(self, spikes: Spikes, labels: np.ndarray) -> np.ndarray:
        """Do all of the case's work on one batch, and return the logits [batch, class]."""


class Simulator(Protocol):
    """The interface of a module `with_<package>.py`."""

    def get_max_batch_size(self, case: Case, requested: int, budget_gb: float) -> int: ...

    def build_runner(self, case: Case, weights: Mapping[str, np.ndarray]) -> Runner: ...


def is_installed(name: str) -> bool:
    return find_spec(name) is not None


def load_simulator(name: str) -> Simulator:
    return cast(Simulator, import_module(f"{__name__}.with_{name}"))
