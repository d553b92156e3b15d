"""Directory locks, with flock and on file systems without it."""

import errno
import fcntl
import subprocess
import sys

import pytest

from pinglab.errors import PinglabError
from pinglab.io import locks
from pinglab.io.locks import is_lock_file, lock_directory

LEASE_DURATION_S = 2.0
HOLD_LEASE_ON_ANOTHER_HOST = f"""
import errno, fcntl, pathlib, socket, sys
def fail_flock(*_): raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock, socket.gethostname = fail_flock, lambda: "another-host"
from pinglab.io import locks
locks._LEASE_DURATION_S = {LEASE_DURATION_S}
with locks.lock_directory(pathlib.Path(sys.argv[1]), "busy"):
    print("locked", flush=True)
    sys.stdin.read()
"""


def disable_flock(monkeypatch, error_number=errno.ENOSYS):
    def fail_flock(*_):
        raise OSError(error_number, "flock is unsupported")

    monkeypatch.setattr(fcntl, "flock", fail_flock)
    monkeypatch.setattr(locks, "_LEASE_DURATION_S", LEASE_DURATION_S)


def test_flock_excludes_a_second_holder_until_released(tmp_path):
    with lock_directory(tmp_path / "new", "busy") as require_lock:
        require_lock()
        with pytest.raises(PinglabError, match="busy"), lock_directory(tmp_path / "new", "busy"):
            pass
    with lock_directory(tmp_path / "new", "busy"):
        assert all(map(is_lock_file, (tmp_path / "new").iterdir()))


def test_lease_excludes_another_host_until_its_holder_is_killed(tmp_path, monkeypatch):
    disable_flock(monkeypatch)
    command = [sys.executable, "-c", HOLD_LEASE_ON_ANOTHER_HOST, str(tmp_path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        try:
            assert holder.stdout.readline() == b"locked\n"
            with pytest.raises(PinglabError, match="busy"), lock_directory(tmp_path, "busy"):
                pass
        finally:
            holder.kill()
    with lock_directory(tmp_path, "busy") as require_lock:
        require_lock()
        assert all(map(is_lock_file, tmp_path.iterdir()))


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_holder_detects_that_it_lost_its_lease(tmp_path, monkeypatch, error_number):
    disable_flock(monkeypatch, error_number)
    with lock_directory(tmp_path, "busy") as require_lock:
        require_lock()
        (tmp_path / ".lock.lease").unlink()
        with pytest.raises(PinglabError, match="lost its lock"):
            require_lock()
