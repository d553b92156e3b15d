"""Labelled images and spike events, read from MNIST or from files and encoded as input spikes."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
