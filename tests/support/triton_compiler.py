"""Compile, without a GPU, every kernel that a full-size training step launches."""

import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import pinglab
from pinglab.backends.torch.fused import self_test


def record_launches(dtype, batch=2, duration_ms=200, **settings):
    """The kernel, arguments and keywords of each launch, from a step that runs none of them."""
    recorded = {}

    def record_launch(kernel, *arguments, grid, warmup, **keywords):
        shapes = [
            argument.new_empty(16) if torch.is_tensor(argument) else argument
            for argument in arguments
        ]
        constants = [arguments[index] for index in kernel.constexprs]
        recorded.setdefault((kernel.__name__, *constants), (kernel, shapes, keywords))

    spec = pinglab.ping_classifier(**settings)
    autapses = spec.projection("w_ie").replace(
        name="w_ii", target="i", connectivity="one_to_one", trainable=True
    )
    spec = spec.replace(projections=[*spec.projections, autapses])
    with (
        mock.patch.object(JITFunction, "run", record_launch),
        mock.patch.object(self_test, "_passed", {(torch.device("cpu"), dtype)}),
        mock.patch("pinglab.backends.torch.fused.engine.TRITON_DEVICE_TYPES", {"cpu"}),
        mock.patch("pinglab.backends.torch.model.finalize_activity", lambda activity: activity),
    ):
        model = pinglab.compile(spec, dtype=dtype)
        for model.loop_gradient in ("exact", "rank-one"):
            model(
                pinglab.poisson(np.ones((batch, 784)), duration_ms=duration_ms)
            ).logits.sum().backward()
    return list(recorded.values())


def compile_launch(kernel, arguments, keywords, capability):
    """Bind, specialise and compile a launch, without a GPU."""
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with mock.patch("triton.runtime.jit.driver", SimpleNamespace(active=driver)):
        return kernel.run(*arguments, grid=(1,), warmup=True, **keywords)


def read_resource_usage(compiled):
    """Registers and spilled bytes per thread, and shared memory per program."""
    with tempfile.TemporaryDirectory() as directory:
        binary = Path(directory) / "kernel.cubin"
        binary.write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {
        "registers": int(registers),
        "spilled_bytes": int(stack),
        "shared_bytes": compiled.metadata.shared,
    }
