"""Comparisons between backends, and the gate that training must pass.

Brian2 and snnTorch are imported only when a comparison with them runs.
"""

import lazy_loader

# The names in __init__.pyi load on first use, so that reading `records` does not import torch.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = sorted(set(_names) - {"properties", "records"})
