"""Real servers on loopback, for tests that run `with_no_route_out`, which ends them."""

import getpass
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from support.sandbox import require

SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser={user}
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}
SlurmdSpoolDir={home}
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 Gres=gpu:4 State=UNKNOWN
PartitionName=main Nodes=localhost Default=YES State=UP
"""


def until(condition, what, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, what()
        time.sleep(0.5)


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


def start_slurm(home, monkeypatch):
    """`home` must be short, since it holds a socket."""
    require("munged", "slurmctld", "slurmd", "sbatch")
    names = {"host": socket.gethostname().partition(".")[0], "user": getpass.getuser()}
    (home / "slurm.conf").write_text(SLURM_CONF.format(home=home, **names))
    # Slurm hands these out as it would real GPUs.
    (home / "gres.conf").write_text(f"Name=gpu File={home}/nvidia[0-3]\n")
    for number in range(4):
        (home / f"nvidia{number}").symlink_to("/dev/null")
    (home / "key").write_bytes(os.urandom(128))
    monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=1")
    munge = [f"--{name}-file={home / name}" for name in ("key", "pid", "log", "seed")]
    subprocess.run(["munged", "--force", f"--socket={home}/munge.socket", *munge], check=True)
    subprocess.Popen(["slurmctld", "-D"])
    subprocess.Popen(["slurmd", "-D", "-N", "localhost"])
    until(lambda: "idle" in ask("sinfo"), lambda: "Slurm didn't start.", 60)


def start_postgres(home, password):
    """For the user 'ginrail', on port 5432. It refuses to run as root."""
    tools = max(Path("/usr/lib/postgresql").glob("*/bin"), default=Path("postgresql"))
    require(str(tools / "initdb"))
    home.chmod(0o777)
    (home / "password").write_text(password)
    options = {"user": "postgres", "cwd": home, "check": True}
    init = ["-D", "data", "-U", "ginrail", "-A", "scram-sha-256", "--pwfile=password", "--no-sync"]
    subprocess.run([tools / "initdb", *init], **options)
    start = ["-D", "data", "-l", "log", "-o", f"-h 127.0.0.1 -k {home}", "start"]
    subprocess.run([tools / "pg_ctl", *start], **options)
