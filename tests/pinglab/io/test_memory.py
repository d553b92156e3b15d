"""Memory and CPU limits, read from simulated cgroup trees and from real resource limits."""

import math
import resource
from types import SimpleNamespace

import psutil
import pytest

from pinglab import InputError
from pinglab.io import cgroups
from pinglab.io.memory import get_available_memory, require_memory

GB = 10**9
V1_UNLIMITED = 2**63 - 4096


@pytest.fixture
def create_cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_PROC_DIRECTORY", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GB))

    def create(membership, file_system, files_by_directory, root="/"):
        (tmp_path / "cgroup").write_text(f"9:name=systemd:/other\n{membership}\n")
        (tmp_path / "mountinfo").write_text(
            "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
            f"36 27 0:32 {root} {tmp_path}/mount rw,relatime shared:9 - {file_system}\n"
        )
        for name, files in files_by_directory.items():
            directory = tmp_path / "mount" / name
            directory.mkdir(parents=True, exist_ok=True)
            for file_name, content in files.items():
                (directory / file_name).write_text(f"{content}\n")

    return create


def make_v1_files(limit, usage, statistics="cache 0"):
    return {
        "memory.limit_in_bytes": limit,
        "memory.usage_in_bytes": usage,
        "memory.stat": statistics,
    }


def make_v2_files(limit, usage, statistics="file 0"):
    return {"memory.max": limit, "memory.current": usage, "memory.stat": statistics}


def test_v2_takes_the_tightest_ancestor_and_reclaims_page_cache_but_not_tmpfs(create_cgroups):
    statistics = f"file {4 * GB}\nshmem {GB}\nactive_file {GB}\ninactive_file {2 * GB}"
    files = {
        "slurm": make_v2_files(64 * GB, 20 * GB),
        "slurm/job_7": make_v2_files(8 * GB, 7 * GB, statistics),
        "slurm/job_7/step_0": make_v2_files(6 * GB, GB),
        "slurm/job_7/step_0/task_0": make_v2_files("max", GB),
        "slurm/job_8": make_v2_files(GB, GB),
    }
    create_cgroups("0::/slurm/job_7/step_0/task_0", "cgroup2 cgroup2 rw", files)
    assert get_available_memory() == 4 * GB
    require_memory(4 * GB, "the weights", "use smaller populations")
    with pytest.raises(InputError, match=r"4\.1 GB, and 4\.0 GB .* cgroup limit; use smaller"):
        require_memory(4.1 * GB, "the weights", "use smaller populations")


def test_v1_takes_the_tightest_ancestor_and_reclaims_page_cache(create_cgroups):
    statistics = f"total_cache {4 * GB}\ntotal_active_file {GB}\ntotal_inactive_file {2 * GB}"
    files = {
        "": make_v1_files(V1_UNLIMITED, 50 * GB),
        "job_7": make_v1_files(8 * GB, 7 * GB, statistics),
        "job_7/step_0": make_v1_files(V1_UNLIMITED, GB),
    }
    create_cgroups("4:memory:/job_7/step_0\n0::/", "cgroup cgroup rw,memory", files)
    assert get_available_memory() == 4 * GB


def test_v1_container_mounts_its_own_cgroup_and_inherits_a_limit(create_cgroups):
    files = {"": make_v1_files(V1_UNLIMITED, GB, f"hierarchical_memory_limit {3 * GB}")}
    create_cgroups("4:memory:/docker/abc", "cgroup cgroup rw,memory", files, root="/docker/abc")
    assert get_available_memory() == 2 * GB


@pytest.mark.parametrize("limit", ["max", 500 * GB])
def test_physical_memory_applies_without_a_tighter_limit(create_cgroups, limit):
    create_cgroups("0::/", "cgroup2 cgroup2 rw", {"": make_v2_files(limit, GB)})
    with pytest.raises(InputError, match=r"100\.0 GB of memory is free; use fewer"):
        require_memory(101 * GB, "the input", "use fewer presentations")


def test_system_without_cgroups_has_no_limit(create_cgroups):
    assert get_available_memory() == 100 * GB
    assert cgroups.get_cgroup_cpu_quota() == math.inf


def test_v1_cpu_quota(create_cgroups):
    files = {
        "pod": {"cpu.cfs_quota_us": 250_000, "cpu.cfs_period_us": 100_000},
        "pod/container": {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100_000},
    }
    create_cgroups("2:cpu,cpuacct:/pod/container", "cgroup cgroup rw,cpu,cpuacct", files)
    assert cgroups.get_cgroup_cpu_quota() == 2.5


def test_v2_cpu_quota(create_cgroups):
    files = {"pod": {"cpu.max": "250000 100000"}, "pod/container": {"cpu.max": "max 100000"}}
    create_cgroups("0::/pod/container", "cgroup2 cgroup2 rw", files)
    assert cgroups.get_cgroup_cpu_quota() == 2.5


@pytest.mark.parametrize(
    ("limit", "usage_field", "flag"),
    [(resource.RLIMIT_AS, "vms", "-v"), (resource.RLIMIT_DATA, "data", "-d")],
)
def test_ulimit_restricts_this_process_only(create_cgroups, limit, usage_field, flag):
    original = resource.getrlimit(limit)
    used = getattr(psutil.Process().memory_info(), usage_field)
    resource.setrlimit(limit, (used + GB, original[1]))
    try:
        require_memory(0.9 * GB, "the input", "use fewer presentations")
        with pytest.raises(InputError, match=f"1.0 GB of memory is free under `ulimit {flag}`"):
            require_memory(1.1 * GB, "the input", "use fewer presentations")
        assert get_available_memory() == 100 * GB
    finally:
        resource.setrlimit(limit, original)
