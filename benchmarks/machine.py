"""Describe the hardware and package versions of a benchmark run."""

import platform
import re
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil


def describe_hardware() -> dict[str, Any]:
    return {
        "cpu": _get_cpu_name(),
        "logical_cores": psutil.cpu_count(),
        "memory_gb": psutil.virtual_memory().total / 1e9,
        "system": f"{platform.system()} {platform.machine()}",
    }


def describe_versions(peers: Iterable[str]) -> dict[str, str]:
    packages = ("pinglab", *peers, "torch", "numba", "numpy")
    return {"python": platform.python_version()} | {name: version(name) for name in packages}


def _get_cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = cpuinfo.exists() and re.search(r"model name\s*: (.+)", cpuinfo.read_text())
    return match[1] if match else platform.processor() or "unknown CPU"
