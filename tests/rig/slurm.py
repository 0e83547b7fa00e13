"""A real Slurm of one node, and a daemon beside it.

Slurm binds every address, so all of it runs in a network namespace that has only loopback. It has
a PID namespace too, so that nothing outlives it.
"""

import getpass
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.rig.waiting import eventually

_PROGRAMS = ("ip", "munged", "nsenter", "sbatch", "sinfo", "slurmctld", "slurmd", "srun", "unshare")

_CONFIG = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
FirstJobId=4711
NodeName=node7 NodeHostname=localhost CPUs=2
PartitionName=all Nodes=node7 Default=YES
"""

_BOOT = """
set -e
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # Slurm resolves no name while 127.0.0.1 is the only address
finitewatch serve --data-dir data 2>daemon.log &
munged --foreground --force --socket=$PWD/munge.socket --key-file=munge.key \
    --pid-file=munge.pid --seed-file=munge.seed &
until [ -S munge.socket ]; do sleep 0.05; done
slurmctld -D &
slurmd -D -N node7 &
touch booted
wait
"""


class Slurm:
    def __init__(self, program):
        for name in _PROGRAMS:
            program(name)
        # Not under pytest's folder, whose path may be too long for a socket's.
        self.folder = folder = Path(tempfile.mkdtemp(prefix="slurm-"))
        (folder / "slurm.conf").write_text(_CONFIG.format(user=getpass.getuser(), folder=folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # v2 would ask systemd
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "spool").mkdir()
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM", "FINITEW"))}
        self._environ = inherited | {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        }
        self._is_root = os.geteuid() == 0
        user = [] if self._is_root else ["--map-current-user", "--keep-caps"]
        spaces = ["--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        self._process = subprocess.Popen(
            ["unshare", *user, *spaces, "sh", "-c", _BOOT], cwd=folder, env=self._environ
        )

    def wait_until_idle(self):
        def is_idle():
            assert self._process.poll() is None
            if not (self.folder / "booted").exists():
                return False
            has_daemon = "taking records" in (self.folder / "daemon.log").read_text()
            return has_daemon and self.run("sinfo", "-h", "-o", "%t").stdout.strip() == "idle"

        eventually(is_idle, 90)

    def run(self, *command, **environ):
        user = [] if self._is_root else ["--user", "--preserve-credentials"]
        return subprocess.run(
            ["nsenter", f"--target={self._process.pid}", *user, "--net", "--uts", *command],
            cwd=self.folder,
            env=self._environ | environ,
            capture_output=True,
            text=True,
            timeout=150,
        )

    def close(self):
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
