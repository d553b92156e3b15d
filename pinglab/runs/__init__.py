"""Run directories, their history and checkpoints, and the pretrained networks. Imports no torch."""

from pinglab.runs.run import Run, load_run

__all__ = ["Run", "load_run"]
