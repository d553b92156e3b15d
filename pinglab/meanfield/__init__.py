"""A four-variable rate model of a spec's E–I loop, and the Hopf onset of its rhythm."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
