"""Properties of neuron dynamics, to check on any spec and backend, and Hypothesis strategies.

Each check takes a `Subject` and returns a `Check`. A violation is returned, not raised.
"""

import lazy_loader

# The names in __init__.pyi load on first use, so that only the strategies import Hypothesis.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
