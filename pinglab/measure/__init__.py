"""Measurements on spikes and recorded traces.

A measurement without a value returns `Undefined`. Every function converts Brian2 and Neo
quantities, and raises `InputError` for a wrong type or for spikes with an axis of length 0.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
