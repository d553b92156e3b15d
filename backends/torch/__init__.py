"""The PyTorch backend: one module, with an eager and a fused engine."""

from pinglab.backends.torch.model import DTYPES, ENGINES, TorchModel

__all__ = ["DTYPES", "ENGINES", "TorchModel"]
