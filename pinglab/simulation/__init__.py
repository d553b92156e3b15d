"""The inputs and outputs of a model's call on any backend. Only `autograd` imports torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
