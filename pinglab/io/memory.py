"""Refuse work that cannot fit in memory before it starts."""

import psutil

from pinglab.errors import InputError
from pinglab.io.cgroups import get_cgroup_available_memory

_ALWAYS_FITS_BYTES = 2**26


def require_memory(n_bytes: float, description: str, hint: str) -> None:
    """Raise `InputError` if this process cannot allocate another `n_bytes`."""
    if n_bytes < _ALWAYS_FITS_BYTES:
        return
    by_limit = _measure_shared_limits() | _measure_process_limits()
    limit_description, available = min(by_limit.items(), key=lambda entry: entry[1])
    if n_bytes > available:
        raise InputError(
            f"{description} would take about {n_bytes / 1e9:,.1f} GB, and "
            f"{max(available, 0) / 1e9:,.1f} GB of memory is free{limit_description}; {hint}"
        )


def get_available_memory() -> float:
    """The bytes that this process and its children can still allocate together.

    `ulimit` is excluded, because it applies to each process separately.
    """
    return max(min(_measure_shared_limits().values()), 0)


def _measure_shared_limits() -> dict[str, float]:
    """Available bytes, keyed by the phrase that names the limit in the error message."""
    return {
        "": psutil.virtual_memory().available,
        " under the job's or container's cgroup limit": get_cgroup_available_memory(),
    }


def _measure_process_limits() -> dict[str, float]:
    """As `_measure_shared_limits`, for the resource limits that Linux enforces."""
    if not psutil.LINUX:
        return {}
    process = psutil.Process()
    usage = process.memory_info()
    available = {}
    limits = [("-v", psutil.RLIMIT_AS, usage.vms), ("-d", psutil.RLIMIT_DATA, usage.data)]
    for flag, resource, used in limits:
        soft_limit, _ = process.rlimit(resource)
        if soft_limit != psutil.RLIM_INFINITY:
            available[f" under `ulimit {flag}`"] = soft_limit - used
    return available
