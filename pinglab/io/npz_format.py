"""Arrays as versioned, compressed `.npz` files that need no pickle."""

import io
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pinglab.errors import InputError
from pinglab.io.files import write_atomically
from pinglab.io.memory import require_memory


def write_npz(path: str | Path, arrays: Mapping[str, Any], format_version: int) -> None:
    content = io.BytesIO()
    np.savez_compressed(content, format_version=format_version, **arrays)
    write_atomically(path, content.getvalue())


def list_npz(path: str | Path) -> dict[str, int]:
    """The uncompressed size of each array, in bytes."""
    with _handle_read_errors(path), zipfile.ZipFile(path) as archive:
        return {info.filename.removesuffix(".npy"): info.file_size for info in archive.infolist()}


def read_arrays(path: str | Path, keys: Iterable[str] | None = None) -> dict[str, np.ndarray]:
    """The arrays named in `keys` (by default, all) of any .npz file."""
    sizes = list_npz(path)
    keys = list(sizes if keys is None else keys)
    require_memory(sum(sizes[key] for key in keys), str(path), "read it on a larger machine")
    with _handle_read_errors(path), np.load(path, allow_pickle=False) as file:
        return {key: np.asarray(file[key]) for key in keys}


@contextmanager
def _handle_read_errors(path: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path} contains pickled objects, which are unsafe to load; save flat or "
                "rectangular arrays of numbers"
            ) from None
        raise InputError(f"{path} is corrupt, or is not an .npz file ({error})") from None


def read_npz(path: str | Path, format_version: int) -> dict[str, np.ndarray]:
    arrays = read_arrays(path)
    if "format_version" not in arrays:
        raise InputError(f"{path} has no format_version, so pinglab did not write it")
    require_version(path, arrays.pop("format_version").tolist(), format_version)
    return arrays


def require_version(path: str | Path, actual: object, format_version: int) -> None:
    if actual != format_version:
        raise InputError(
            f"{path} is in format {actual!r} and this pinglab reads format {format_version}; "
            "upgrade pinglab"
        )
