"""Cache directories under a read-only or missing home directory."""

import os
import pwd
from pathlib import Path
from unittest import mock

import pytest

from pinglab.io.cache import get_cache_directory, redirect_compiler_cache


@pytest.fixture(autouse=True)
def _set_environment(tmp_path):
    variables = {"HOME": str(tmp_path / "home"), "PINGLAB_CACHE_DIR": str(tmp_path / "cache")}
    with mock.patch.dict(os.environ, variables, clear=True):
        yield


def get_redirected_directory():
    redirect_compiler_cache("COMPILER_CACHE_DIR", "~/.compiler", "compiler")
    return os.environ.get("COMPILER_CACHE_DIR")


def test_writable_default_is_not_redirected():
    assert get_redirected_directory() is None


def test_read_only_home_redirects_to_pinglab_cache_dir(tmp_path):
    (tmp_path / "home").touch()  # Unlike permission bits, this also stops root.
    assert get_redirected_directory() == str(tmp_path / "cache" / "compiler")


def test_user_variable_is_not_overridden(tmp_path):
    (tmp_path / "home").touch()
    os.environ["COMPILER_CACHE_DIR"] = "/chosen"
    assert get_redirected_directory() == "/chosen"


def test_temporary_directory_is_the_last_fallback(tmp_path):
    (tmp_path / "home").touch()
    (tmp_path / "cache").touch()
    assert os.access(Path(get_redirected_directory()).parent, os.W_OK | os.X_OK)


def test_user_without_a_home_gets_a_private_cache(monkeypatch):
    os.environ.clear()
    monkeypatch.setattr(pwd, "getpwuid", mock.Mock(side_effect=KeyError))
    assert get_cache_directory().stat().st_mode & 0o777 == 0o700
