"""Run tasks on as many threads as torch is set to use."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

# NumPy computes these on first use, and would get them wrong on a thread that flushes denormals.
np.finfo(np.float32), np.finfo(np.float64)


def map_in_parallel[Task, Output](
    function: Callable[[Task], Output], tasks: Iterable[Task]
) -> Iterator[Output]:
    """Yield `function(task)` in order. Few tasks run ahead, which bounds their results' memory."""
    n_threads = torch.get_num_threads()
    # Decaying values become denormal, which is slow. The setting is thread-local.
    pool = ThreadPoolExecutor(n_threads, initializer=torch.set_flush_denormal, initargs=(True,))
    pending: deque[Future[Output]] = deque()
    try:
        for task in tasks:
            pending.append(pool.submit(function, task))
            if len(pending) > 2 * n_threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
