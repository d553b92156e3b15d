"""A private one-node Slurm, in a network namespace that has only a loopback interface."""

import ctypes
import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sample_jobs import wait_until

CLONE_NEWNET = 0x40000000
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
# A requeued job waits until its old credential has expired.
AuthInfo=socket={directory}/munge.socket,cred_expire=10
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
KillWait=2
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=64000
PartitionName=only Nodes={host} Default=YES State=UP
PartitionName=short Nodes={host} MaxTime=5 Hidden=YES State=UP
"""


def run_command(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@contextmanager
def _isolate_network():
    """srun listens on every interface whatever the configuration says, so provide only loopback."""
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as original:
        assert libc.unshare(CLONE_NEWNET) == 0, "this test must run as root"
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            # With 127.0.0.1 alone, getaddrinfo assumes that there is no IPv4.
            subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
            yield
        finally:
            libc.setns(original.fileno(), CLONE_NEWNET)


@contextmanager
def start_one_node_slurm(monkeypatch):
    with ExitStack() as stack:
        # A short path, because socket paths are limited in length.
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        stack.enter_context(_isolate_network())

        def start_daemon(*command):
            daemon = stack.enter_context(subprocess.Popen(command))
            stack.callback(daemon.terminate)

        directory.chmod(0o755)
        for name in ("state", "spool"):
            (directory / name).mkdir()
        host = socket.gethostname().partition(".")[0]
        (directory / "slurm.conf").write_text(CONFIGURATION.format(host=host, directory=directory))
        monkeypatch.setenv("SLURM_CONF", str(directory / "slurm.conf"))
        (directory / "munge.key-file").touch(0o600)
        (directory / "munge.key-file").write_bytes(os.urandom(128))
        file_options = ("socket", "key-file", "pid-file", "seed-file")
        start_daemon(
            "munged",
            "--foreground",
            *(f"--{name}={directory}/munge.{name}" for name in file_options),
        )
        wait_until((directory / "munge.socket").exists, 20)
        start_daemon("slurmctld", "-D")
        start_daemon("slurmd", "-D")
        wait_until(lambda: run_command("sinfo", "--noheader", "--format=%T") == "idle", 60)
        try:
            yield
        finally:
            run_command("scancel", "--me")
            wait_until(lambda: not run_command("squeue", "--all", "--noheader"), 60)
