"""Simulate or train a network at every combination of some fields' values."""

from pinglab.experiments.sweeps.running import sweep
from pinglab.experiments.sweeps.table import Sweep

__all__ = ["Sweep", "sweep"]
