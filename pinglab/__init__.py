"""Conductance-based excitatory–inhibitory spiking networks: one spec, several backends."""

import lazy_loader

from pinglab.io.logs import install_fallback_handler

__version__ = "0.1.0"

# The names in __init__.pyi load on first use, so that `import pinglab` imports no backend.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
# `from pinglab import *` must not replace a user's variable, such as `spec` or `runs`.
_UNEXPORTED = "backends errors experiments neo_export overrides runs simulation spec training"
__all__ = sorted(set(_names) - set(_UNEXPORTED.split()))

install_fallback_handler()
