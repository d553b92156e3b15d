"""Run the command line with its kernels timed: `profile_cli.py train loop-on …`.

Its last line of output is JSON, with the times of its last epoch and the kernels that it compiled.
"""

import json
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

from pinglab.backends.torch.fused.cpu import backward, forward
from pinglab.cli import app
from pinglab.training import trainer
from timing import get_peak_memory_gb


def main() -> None:
    kernels = forward.run_forward, backward.run_backward
    kernel_times_s: list[float] = []
    epoch: dict[str, float] = {}

    def add_timer(kernel: Callable[..., Any]) -> Callable[..., Any]:
        def call_timed(*arguments: Any) -> Any:
            start_s = perf_counter()
            result = kernel(*arguments)
            kernel_times_s.append(perf_counter() - start_s)
            return result

        return call_timed

    run_epoch, save_epoch = trainer.Trainer._run_epoch, trainer.RunWriter.save_epoch

    def run_epoch_timed(*arguments: Any) -> Any:
        kernel_times_s.clear()
        epoch["start_s"] = perf_counter()
        return run_epoch(*arguments)

    def save_epoch_timed(*arguments: Any) -> None:
        save_epoch(*arguments)
        epoch["epoch_s"] = perf_counter() - epoch.pop("start_s")
        epoch["kernels_s"] = sum(kernel_times_s) / torch.get_num_threads()

    forward.run_forward, backward.run_backward = map(add_timer, kernels)
    trainer.Trainer._run_epoch, trainer.RunWriter.save_epoch = run_epoch_timed, save_epoch_timed
    app(sys.argv[1:], standalone_mode=False)
    compiled_count = sum(
        sum(kernel.stats.cache_misses.values()) for kernel in (*kernels, forward.read_events)
    )
    print(json.dumps(epoch | {"peak_gb": get_peak_memory_gb(), "compiled": compiled_count}))


if __name__ == "__main__":
    main()
