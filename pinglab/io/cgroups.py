"""The memory and CPU limits that Linux control groups (v1 and v2) set for this process.

A limit may be on any ancestor of the process's own cgroup: Slurm sets it on the job, and puts the
process in a step's task below that.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

_PROC_DIRECTORY = Path("/proc/self")


def get_cgroup_available_memory() -> float:
    """Bytes left below the tightest memory limit, or infinity. Page cache counts as available."""
    return _find_minimum("memory", {1: _read_v1_available_memory, 2: _read_v2_available_memory})


def get_cgroup_cpu_quota() -> float:
    """The tightest CPU quota in cores, as `docker run --cpus` sets it, or infinity."""
    return _find_minimum("cpu", {1: _read_v1_cpu_quota, 2: _read_v2_cpu_quota})


def _find_minimum(controller: str, readers: dict[int, Callable[[Path], float]]) -> float:
    minimum = math.inf
    for version, directory in _find_directories(_PROC_DIRECTORY, controller):
        # A cgroup without a limit lacks the files, or has the value "max".
        with suppress(OSError, KeyError, ValueError):
            minimum = min(minimum, readers[version](directory))
    return minimum


@cache
def _find_directories(proc_directory: Path, controller: str) -> list[tuple[int, Path]]:
    """The version and directory of this process's cgroups and of their mounted ancestors."""
    try:
        memberships = (proc_directory / "cgroup").read_text(errors="surrogateescape")
        mounts = (proc_directory / "mountinfo").read_text(errors="surrogateescape")
    except OSError:  # Not Linux.
        return []
    cgroup_paths = {}
    for line in memberships.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            cgroup_paths[1 if controllers else 2] = Path(path)
    directories = []
    for line in mounts.splitlines():
        fields = line.split(" ")
        root, mount_point, file_system, options = *fields[3:5], fields[-3], fields[-1].split(",")
        if file_system == "cgroup2" or (file_system == "cgroup" and controller in options):
            version = 2 if file_system == "cgroup2" else 1
            # A container may mount its own cgroup as the root of the hierarchy.
            with suppress(KeyError, ValueError):
                relative = cgroup_paths[version].relative_to(root)
                paths = relative, *relative.parents
                directories += [(version, mount_point / path) for path in paths]
    return directories


def _read_memory_statistics(directory: Path) -> dict[str, int]:
    lines = (directory / "memory.stat").read_text().splitlines()
    return {name: int(value) for name, value in map(str.split, lines)}


def _read_v1_available_memory(directory: Path) -> float:
    statistics = _read_memory_statistics(directory)
    limit = int((directory / "memory.limit_in_bytes").read_text())
    # This also covers the ancestors that a container cannot see.
    limit = min(limit, statistics.get("hierarchical_memory_limit", limit))
    reclaimable = sum(statistics.get(f"total_{name}_file", 0) for name in ("active", "inactive"))
    return limit - int((directory / "memory.usage_in_bytes").read_text()) + reclaimable


def _read_v2_available_memory(directory: Path) -> float:
    limit = int((directory / "memory.max").read_text())
    statistics = _read_memory_statistics(directory)
    # The `file` total is not used, because it includes tmpfs, which cannot be reclaimed.
    names = "active_file", "inactive_file", "slab_reclaimable"
    reclaimable = sum(statistics.get(name, 0) for name in names)
    return limit - int((directory / "memory.current").read_text()) + reclaimable


def _read_v1_cpu_quota(directory: Path) -> float:
    quota_us = int((directory / "cpu.cfs_quota_us").read_text())
    period_us = int((directory / "cpu.cfs_period_us").read_text())
    return quota_us / period_us if quota_us > 0 else math.inf


def _read_v2_cpu_quota(directory: Path) -> float:
    quota_us, period_us = map(int, (directory / "cpu.max").read_text().split())
    return quota_us / period_us
