"""The CPU kernels' cache key covers every module that contributes to their machine code."""

import ast
import sys

from numba.core.dispatcher import Dispatcher

from pinglab.backends.torch.fused.cpu import backward, forward, jit, spike_log
from pinglab.io.source_digest import read_sources

SOURCES = read_sources()


def trace_imports(module, name):
    """Yield `module`, and each pinglab module through which it imports the global `name`."""
    yield module
    for statement in ast.parse(SOURCES.get(module) or SOURCES[f"{module}.__init__"]).body:
        if isinstance(statement, ast.ImportFrom) and statement.module.startswith("pinglab"):
            for alias in statement.names:
                if (alias.asname or alias.name) == name:
                    yield from trace_imports(statement.module, alias.name)


def test_cache_key_covers_every_function_and_constant_that_kernels_use():
    kernels = [forward.run_forward, backward.run_backward, spike_log.read_events]
    functions, modules = [kernel.py_func for kernel in kernels], set()
    assert all(function.__qualname__.endswith(jit._SOURCE_DIGEST) for function in functions)
    for function in functions:
        namespace = vars(sys.modules[function.__module__])
        for name in namespace.keys() & function.__code__.co_names:
            modules.update(trace_imports(function.__module__, name))
            if isinstance(callee := namespace[name], Dispatcher):
                functions += {callee.py_func} - set(functions)
    assert "pinglab.spec.sampling" in modules
    assert modules <= read_sources(*jit.KERNEL_MODULES).keys()
