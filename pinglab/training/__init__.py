"""Training behind the validation gate, and evaluation."""

from pinglab.training.evaluation import Evaluation, evaluate
from pinglab.training.progress import Progress, ProgressBar
from pinglab.training.trainer import train

__all__ = ["Evaluation", "Progress", "ProgressBar", "evaluate", "train"]
