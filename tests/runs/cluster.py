"""A real Slurm of one node on localhost, with two make-believe GPUs and no accounting."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.runs.harness import PATIENCE, wait_until

_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])
_PROGRAMS = ("munged", "mungekey", "slurmctld", "slurmd", "sbatch")
_CONFIG = """\
ClusterName=one
SlurmctldHost={node}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={home}/munge,cred_expire=10
StateSaveLocation={home}
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MpiDefault=none
JobRequeue=0
GresTypes=gpu
NodeName={node} NodeAddr=127.0.0.1 CPUs=32 RealMemory=280000 Gres=gpu:2
PartitionName=gpu Nodes=ALL Default=YES State=UP
"""


def can_start():
    return os.geteuid() == 0 and all(shutil.which(name, path=_PATH) for name in _PROGRAMS)


def slurm(*words):
    """The output of one of Slurm's commands."""
    done = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def cancel_all():
    slurm("scancel", "--me")
    wait_until(lambda: not slurm("squeue", "--noheader"))


@contextmanager
def one_node(patch):
    """Its own config, key and ports keep every command away from a cluster that the machine has."""
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        home.chmod(0o755)
        node = socket.gethostname().partition(".")[0]
        (home / "slurm.conf").write_text(_CONFIG.format(home=home, node=node, ports=_free_ports()))
        (home / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        for name in list(os.environ):
            if name.startswith(("SLURM", "SBATCH_", "SQUEUE_", "SCANCEL_", "SRUN_")):
                patch.delenv(name)
        patch.setenv("SLURM_CONF", str(home / "slurm.conf"))
        patch.setenv("PATH", _PATH)

        def serve(*words):
            log = stack.enter_context((home / f"{words[0]}.log").open("w"))
            stack.callback(
                stack.enter_context(subprocess.Popen(words, stdout=log, stderr=log)).terminate
            )

        slurm("mungekey", "--keyfile", f"{home}/key")
        files = {"key-file": "key", "socket": "munge", "pid-file": "pid", "seed-file": "seed"}
        serve("munged", "--foreground", "--force", *(f"--{k}={home}/{v}" for k, v in files.items()))
        wait_until((home / "munge").exists)
        serve("slurmctld", "-D")
        serve("slurmd", "-D")
        wait_until(lambda: slurm("sinfo", "--noheader", "--format=%t") == "idle")
        yield


def _free_ports():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        return a.getsockname()[1], b.getsockname()[1]
