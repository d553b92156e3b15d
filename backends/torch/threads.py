"""Keep results independent of the thread count.

The fused engine sums in a fixed order. torch splits its sums between threads, so its operations run
on one, which also keeps its many small operations from waiting for a core on a busy machine.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

_LOCK = threading.Lock()


@contextmanager
def use_one_thread() -> Iterator[None]:
    """Limit torch to one thread in the calling Python thread only."""
    with _LOCK:
        n_threads = torch.get_num_threads()
        if n_threads > 1:
            # This also sets the default that each new Python thread copies at its first use of
            # torch. Restoring the default from another thread leaves this thread's count at 1.
            torch.set_num_threads(1)
            restorer = threading.Thread(target=torch.set_num_threads, args=(n_threads,))
            restorer.start()
            restorer.join()
    try:
        yield
    finally:
        if n_threads > 1:
            torch.set_num_threads(n_threads)


def limit_engine_threads(model: Any) -> AbstractContextManager[None]:
    """Limit torch to one thread if the results of `model`'s engine depend on the thread count."""
    return use_one_thread() if getattr(model, "engine", None) == "eager" else nullcontext()
