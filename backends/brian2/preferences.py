"""Isolate the reference from the user's Brian2 preferences, which are process-wide."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import brian2
from brian2.codegen.runtime.cython_rt.extension_manager import base_cython_cache_dir

from pinglab.io.cache import redirect_compiler_cache

# Name prefixes of the preferences that change a model's dynamics on any device.
_DYNAMICS_PREFIXES = ("legacy.", "core.network.")
# Those that change its arithmetic. A standalone project's dtype and flags remain the user's.
_ARITHMETIC_PREFIXES = (
    "core.default_",
    "codegen.loop_invariant_optimisations",
    "codegen.string_expression_target",
    "codegen.generators.",
    "codegen.runtime.numpy.",
    "codegen.cpp.extra_compile_args",
    "codegen.cpp.define_macros",
)
# Brian2's defaults add -ffast-math, and -march=native, which a cluster's nodes may not share.
_GCC_FLAGS = ["-w", "-O3", "-ffp-contract=off", "-std=c++17"]
_PREFERENCES_LOCK = threading.RLock()


@contextmanager
def use_reference_preferences(codeobj_class: type | None) -> Iterator[None]:
    """Override the preferences that affect results, and restore the user's values on exit.

    `codeobj_class` is the runtime target, or None under a standalone device.
    """
    prefixes = _DYNAMICS_PREFIXES + (_ARITHMETIC_PREFIXES if codeobj_class else ())
    overrides: dict[str, Any] = {
        name: definition.default
        for category, (definitions, _) in brian2.prefs.pref_register.items()
        for key, definition in definitions.items()
        if (name := f"{category}.{key}").startswith(prefixes)
    }
    if codeobj_class is brian2.CythonCodeObject:
        overrides["codegen.cpp.extra_compile_args_gcc"] = _GCC_FLAGS
        # Brian2's cache key omits the flags, so its own cache may hold modules built with others.
        overrides["codegen.runtime.cython.cache_dir"] = _find_cache_directory()
    with _PREFERENCES_LOCK:
        previous = {name: brian2.prefs[name] for name in overrides}
        try:
            brian2.prefs.update(overrides)
            yield
        finally:
            brian2.prefs.update(previous)


def _find_cache_directory() -> str:
    """Return pinglab's subdirectory of Cython's cache, which is redirected if it is read-only."""
    default_directory = base_cython_cache_dir()
    redirect_compiler_cache("CYTHON_CACHE_DIR", default_directory, "cython")
    return str(Path(os.environ.get("CYTHON_CACHE_DIR", default_directory), "pinglab_extensions"))
