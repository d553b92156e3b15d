"""Numba kernels with a disk cache whose failure costs only a recompilation."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba import njit
from numba.core import caching

from pinglab.io.cache import get_cache_directory

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def compile_cached(function: Callable[..., Any], **options: Any) -> Any:
    """Decorate `function` with `numba.njit(nogil=True, **options)` and cache its machine code.

    The cache is in the first writable directory of `NUMBA_CACHE_DIR`, the source file's
    `__pycache__` and pinglab's cache. If none is writable, each process compiles the function.
    """
    dispatcher = njit(**{"nogil": True} | options)(function)
    with suppress(RuntimeError):  # Numba raises it when no directory is writable.
        dispatcher._cache = _KernelCache(function)
    return dispatcher


class _PinglabCacheLocator(caching.InTreeCacheLocator):
    def __init__(self, function: Callable[..., Any], source_path: str) -> None:
        super().__init__(function, source_path)
        subdirectory = self.get_suitable_cache_subpath(source_path)
        self._cache_path = str(get_cache_directory().absolute() / "kernels" / subdirectory)


class _KernelCacheImpl(caching.CompileResultCacheImpl):
    _locator_classes = (
        caching.UserProvidedCacheLocator,
        caching.InTreeCacheLocator,
        _PinglabCacheLocator,
    )


class _VerifiedCacheFile(caching.IndexDataCacheFile):
    """Numba's index and data files, with a corrupt or mismatched entry treated as a cache miss."""

    def save(self, key: Any, data: Any) -> None:
        # Concurrent processes can give one data file name to different keys, such as two dtypes
        # or two nodes' CPUs. Each data file therefore records its own key.
        super().save(key, (self._get_identity(key), data))

    def load(self, key: Any) -> Any:
        identity, data = super().load(key) or (None, None)
        return data if identity == self._get_identity(key) else None

    def _get_identity(self, key: Any) -> tuple[Any, ...]:
        return self._version, self._source_stamp, key

    def _load_index(self) -> dict[Any, str]:
        try:
            index = dict(super()._load_index())
        except Exception:  # Deserializing corrupt bytes can raise any exception type.
            return {}
        valid_names = {self._data_name(offset + 1) for offset in range(len(index))}
        return index if set(index.values()) == valid_names else {}

    def _dump(self, value: Any) -> bytes:
        payload = super()._dump(value)
        return payload + hashlib.sha256(payload).digest()  # The deserializer ignores the suffix.

    def _load_data(self, name: str) -> Any:
        # Corrupt machine code can deserialize without error, then crash or compute wrong values.
        content = Path(self._data_path(name)).read_bytes()
        payload, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
        return super()._load_data(name) if hashlib.sha256(payload).digest() == checksum else None


class _KernelCache(caching.FunctionCache):
    _impl_class = _KernelCacheImpl

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _VerifiedCacheFile(
            self.cache_path, self._impl.filename_base, self._impl.locator.get_source_stamp()
        )

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        with suppress(OSError):  # A full disk or an exceeded quota must not fail the call.
            super().save_overload(signature, compile_result)
