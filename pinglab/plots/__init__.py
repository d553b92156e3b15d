"""Plots that draw on the caller's axes. Nothing here imports pyplot or chooses a backend."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
