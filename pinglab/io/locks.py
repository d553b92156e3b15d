"""Mutual exclusion between the processes that write to one directory."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from pinglab.errors import PinglabError

_LOCK_FILE = ".lock"
_LEASE_FILE = f"{_LOCK_FILE}.lease"
# What flock raises on Lustre, NFS and FUSE mounts that do not implement it.
_FLOCK_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_LEASE_DURATION_S = 20.0


def is_lock_file(path: Path) -> bool:
    """Whether `path` is one of the files that `lock_directory` creates."""
    return path.name == _LOCK_FILE or path.name.startswith(_LEASE_FILE)


@contextmanager
def lock_directory(directory: Path, busy_message: str) -> Iterator[Callable[[], None]]:
    """Create `directory` if necessary, and hold an exclusive lock on it.

    The lock is an flock, which the kernel releases however the process ends. On a file system
    without flock it is a lease that a thread renews, and that a process on any host takes over
    after 20 s without renewal.

    Raises `PinglabError(busy_message)` if another process has the lock. Yields a function to call
    before each write, which raises if the lease was lost while this process was suspended.
    """
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = _acquire_lock(directory)
    except Timeout:
        raise PinglabError(busy_message) from None

    def require_lock() -> None:
        if isinstance(lock, SoftFileLease) and (lock.compromise or not lock.is_lock_held_by_us):
            raise PinglabError(f"this process lost its lock on {directory}: {busy_message}")

    try:
        yield require_lock
    finally:
        lock.release()


def _acquire_lock(directory: Path) -> BaseFileLock:
    lock: BaseFileLock = FileLock(directory / _LOCK_FILE, fallback_to_soft=False)
    try:
        lock.acquire(timeout=0)
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED:
            raise
        lock = SoftFileLease(
            directory / _LEASE_FILE,
            lease_duration=_LEASE_DURATION_S,
            heartbeat_interval=_LEASE_DURATION_S / 10,
        )
        # Expiry is measured from this process's first attempt, so the timeout must exceed it.
        lock.acquire(timeout=1.25 * _LEASE_DURATION_S)
    return lock
