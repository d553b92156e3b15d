"""Atomic writes, and the check that a write replaces no file of another kind."""

import os
import re
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path

from pinglab.errors import InputError

_PARTIAL_NAME = re.compile(r"\..+\.[0-9a-f]{32}\.partial")


def write_atomically(path: str | Path, content: bytes | str) -> None:
    """Write `content` so that a reader sees the old file or the whole new one."""
    path = Path(path)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def is_partial_file(path: Path) -> bool:
    """Whether `path` is the temporary file of a `write_atomically` that was killed."""
    return _PARTIAL_NAME.fullmatch(path.name) is not None


def require_replaceable(
    field: str,
    path: Path,
    kind: str,
    is_kind: Callable[[Path], bool],
    *,
    overwrite: bool = False,
    overwrite_option: str | None = None,
    inputs: Iterable[Path] = (),
) -> None:
    """Raise `InputError` unless `path` is unused, an empty file, or a file that `is_kind` accepts.

    `overwrite` allows any regular file, except for `inputs` under any name that links to them.
    `field`, `kind` and `overwrite_option` (how the user sets `overwrite`) are for the message.
    """
    require_directory_path(field, path.parent)
    if not path.exists():
        return
    if not path.is_file():
        file_type = "directory" if path.is_dir() else "special file"
        raise InputError(f"{field} {path} is a {file_type}; name a file")
    if any(other.exists() and path.samefile(other) for other in inputs):
        raise InputError(f"{field} {path} is an input of this command; choose another path")
    if not overwrite and path.stat().st_size and not is_kind(path):
        hint = f"replace it with {overwrite_option}" if overwrite_option else "remove it"
        raise InputError(f"{field} {path} exists and is not {kind}; choose another path, or {hint}")


def require_directory_path(field: str, path: Path) -> None:
    """Refuse a `path` that is not a directory and cannot become one."""
    for ancestor in (path, *path.parents):
        if ancestor.exists() and not ancestor.is_dir():
            raise InputError(
                f"{field} needs the directory {path}, but {ancestor} is a file; choose another"
            )
