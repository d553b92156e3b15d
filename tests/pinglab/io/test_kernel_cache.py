"""The kernel cache's location, and its recovery from corrupt files."""

import errno
import os
import runpy
from pathlib import Path

import numba
import pytest

SOURCE = """
from pinglab.io.kernel_cache import compile_cached

@compile_cached
def add_constant(value):
    return value + 0x1234567
"""


@pytest.fixture
def load_kernel(tmp_path, monkeypatch):
    """A function that returns a new dispatcher, as a new process would create."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("PINGLAB_CACHE_DIR", str(tmp_path / "cache"))
    source_path = tmp_path / "kernel.py"
    source_path.write_text(SOURCE)
    return lambda: runpy.run_path(str(source_path), run_name="__main__")["add_constant"]


def count_compilations(kernel, value=1):
    assert kernel(value) == value + 0x1234567
    return sum(kernel.stats.cache_misses.values())


def test_writable_install_contains_the_cache(load_kernel, tmp_path, monkeypatch):
    assert count_compilations(load_kernel()) == 1
    monkeypatch.setenv("PINGLAB_CACHE_DIR", str(tmp_path / "another"))
    assert count_compilations(load_kernel()) == 0


def test_read_only_install_uses_pinglab_cache_dir(load_kernel, tmp_path):
    (tmp_path / "__pycache__").touch()  # Unlike permission bits, this also stops root.
    assert [count_compilations(load_kernel()) for _ in range(2)] == [1, 0]
    assert Path(load_kernel().stats.cache_path).is_relative_to(tmp_path / "cache")
    assert numba.config.CACHE_DIR == ""


def test_numba_cache_dir_takes_precedence(load_kernel, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "numba"))
    assert Path(load_kernel().stats.cache_path).is_relative_to(tmp_path / "numba")


def test_kernel_runs_uncached_if_no_directory_is_writable(load_kernel, tmp_path):
    (tmp_path / "__pycache__").touch()
    (tmp_path / "cache").touch()
    assert [count_compilations(load_kernel()) for _ in range(2)] == [1, 1]


def test_kernel_runs_on_a_full_disk(load_kernel, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", raise_disk_full)
    assert count_compilations(load_kernel()) == 1
    assert not list((tmp_path / "__pycache__").iterdir())


@pytest.mark.parametrize(
    ("suffix", "corrupt"),
    [
        ("nbi", lambda content: b""),
        ("nbi", lambda content: content[: len(content) // 2]),
        ("nbi", lambda content: bytes(len(content))),
        ("nbi", lambda content: content.replace(b".1.nbc", b".\0.nbc")),
        ("nbc", lambda content: b""),
        ("nbc", lambda content: content[: len(content) // 2]),
        ("nbc", lambda content: bytes(len(content))),
        # Another constant in the machine code: the file still deserializes.
        ("nbc", lambda content: content.replace(b"\x67\x45", b"\x68\x45")),
    ],
)
def test_corrupt_file_is_recompiled_once(load_kernel, tmp_path, suffix, corrupt):
    count_compilations(load_kernel())
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(corrupt(path.read_bytes()))
    assert [count_compilations(load_kernel()) for _ in range(2)] == [1, 0]


def test_data_file_of_another_signature_is_not_loaded(load_kernel, tmp_path):
    count_compilations(load_kernel(), 1)
    count_compilations(load_kernel(), 0.5)
    integer_path, float_path = sorted(tmp_path.rglob("*.nbc"))
    float_path.write_bytes(integer_path.read_bytes())
    assert [count_compilations(load_kernel(), 0.5) for _ in range(2)] == [1, 0]
