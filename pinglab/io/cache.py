"""The cache directory, for files that can be recomputed or downloaded, and for passed checks."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

from platformdirs import user_cache_path

from pinglab.io.files import write_atomically


def get_cache_directory() -> Path:
    """`PINGLAB_CACHE_DIR`, or else the user's cache directory. It may not exist yet."""
    try:
        return Path(os.environ.get("PINGLAB_CACHE_DIR") or user_cache_path("pinglab")).expanduser()
    except RuntimeError:  # A container's user id may have neither HOME nor a passwd entry.
        return Path(_create_temporary_directory().name)


def write_cache_entry(path: Path, content: str) -> None:
    """Write a file that can be recomputed, so that an unwritable cache is not an error."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)


def redirect_compiler_cache(variable: str, default_directory: str, name: str) -> None:
    """Set the environment `variable` if it is unset and `default_directory` is not writable.

    This is for a compiler that fails without a cache directory. It gets the subdirectory `name`
    of pinglab's cache, or of a temporary directory if that is not writable either.
    """
    if variable in os.environ or _is_writable(Path(default_directory)):
        return
    directory = get_cache_directory().absolute() / name
    if not _is_writable(directory):
        directory = Path(_create_temporary_directory().name, name)
    os.environ[variable] = str(directory)


def _is_writable(directory: Path) -> bool:
    try:
        directory = directory.expanduser()
        directory.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=directory).close()
    except (OSError, RuntimeError):
        return False
    return True


@cache
def _create_temporary_directory() -> TemporaryDirectory[str]:
    """One directory per process, removed at exit."""
    return TemporaryDirectory(prefix="pinglab-")


def read_pass(namespace: str, key: Mapping[str, Any]) -> dict[str, Any] | None:
    """The record stored for `key`, or None if it is absent, unreadable or corrupt."""
    try:
        record = json.loads(_get_pass_path(namespace, key).read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and record.get("key") == key else None


def write_pass(
    namespace: str, key: Mapping[str, Any], record: Mapping[str, Any] | None = None
) -> None:
    """Store `record` with `key`: a JSON object of everything that the passed check depends on."""
    content = json.dumps({**(record or {}), "key": key}, indent=2) + "\n"
    write_cache_entry(_get_pass_path(namespace, key), content)


def _get_pass_path(namespace: str, key: Mapping[str, Any]) -> Path:
    name = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return get_cache_directory() / namespace / f"{name}.json"
