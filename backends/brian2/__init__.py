"""The reference backend: Brian2 simulates the conductance cells, and snnTorch the outputs."""

import signal
import sys
import threading
from typing import Any

# Importing Brian2 installs an exception hook, which would report unrelated errors as Brian2's, and
# a SIGINT handler, which Python refuses outside the main thread.
_excepthook, _set_handler = sys.excepthook, signal.signal


def _set_handler_if_main_thread(signalnum: int, handler: Any) -> Any:
    is_main_thread = threading.current_thread() is threading.main_thread()
    return _set_handler(signalnum, handler) if is_main_thread else signal.getsignal(signalnum)


signal.signal = _set_handler_if_main_thread
try:
    from pinglab.backends.brian2.circuit import Circuit
    from pinglab.backends.brian2.model import Brian2Model
finally:
    sys.excepthook, signal.signal = _excepthook, _set_handler

__all__ = ["Brian2Model", "Circuit"]
