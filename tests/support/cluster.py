"""A real Slurm and ssh cluster on this machine: a login host and two nodes, each in its own namespaces.

A fourth set of namespaces holds the bridge between them. Each host sees only its own processes, no address
exists outside, and everything dies with the test process.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.cli import GPUDOCTOR, wait_until
from tests.support.sandbox import can_sandbox

NODES = ("node1", "node2")
_ADDRESSES = {"login": "10.99.0.10", "node1": "10.99.0.1", "node2": "10.99.0.2"}
_PACKAGES = {
    "slurmd": "slurmd", "slurmctld": "slurmctld", "srun": "slurm-client", "munged": "munge",
    "sshd": "openssh-server", "ssh": "openssh-client", "ip": "iproute2",
}  # fmt: skip
_UNSHARE = "unshare --net --uts --ipc --mount --pid --fork --mount-proc --kill-child"
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
# Pid 1 of a host: it collects orphans, and ends when the test process closes its input.
_INIT = (
    "import signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(flush=True); sys.stdin.read()"
)
_SLURM_CONF = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir=/run/spool
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,bf_interval=1
ReturnToService=2
KillWait=2
GresTypes=gpu
NodeName=node[1-2] CPUs=4 Gres=gpu:dummy:4
PartitionName=all Nodes=ALL Default=YES
"""


def require_cluster():
    missing = sorted(
        package for program, package in _PACKAGES.items() if not shutil.which(program, path=_PATH)
    )
    # These tests run only when asked for, and a run that skips them all would prove nothing.
    if missing:
        pytest.fail(f"run `apt-get install --no-install-recommends {' '.join(missing)}`", pytrace=False)
    if not can_sandbox():
        pytest.skip("needs root, and leave to make namespaces and device nodes")


class Cluster:
    def __init__(self, folder):
        self.folder = Path(folder)
        self._inits = {}
        self._processes = []
        self._environment = {"PATH": _PATH, "HOME": str(folder), "LANG": "C.UTF-8", "GPUDOCTOR_DEBUG": "1"}

    def start(self):
        self._write_configuration()
        self._boot("fabric", [])
        self.shell(
            "fabric",
            """mount --bind hosts /etc/hosts; mount --bind slurm /etc/slurm
            mount --bind ssh_config /etc/ssh/ssh_config; ip link add bridge0 up type bridge""",
        )
        for host in _ADDRESSES:
            self._start_host(host)
        self.shell("login", "slurmctld -L slurmctld.log")
        for node in NODES:
            self.shell(node, f"slurmd -L {node}.log; $(command -v sshd) -f sshd_config")
        self.await_idle()

    def stop(self):
        for process in reversed(self._processes):
            with process:
                process.kill()

    def await_idle(self):
        wait_until(lambda: self.run("login", "sinfo", "-ho", "%D %t").stdout.split() == ["2", "idle"])

    def on(self, host):
        """A prefix that runs a command on a host."""
        return ["nsenter", "--all", f"--target={self._inits[host]}", "env", f"--chdir={self.folder}"]

    def run(self, host, *command, **options):
        return subprocess.run(
            [*self.on(host), *map(str, command)],
            env=self._environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
            **options,
        )

    def shell(self, host, script):
        done = self.run(host, "sh", "-ec", script)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def gpudoctor(self, *arguments, host="login"):
        done = self.run(host, GPUDOCTOR, *arguments)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def submit(self, folder, script, *options, shape=("-N2", "--ntasks-per-node=1")):
        """Start a batch script, by default on both nodes, and return the job's id."""
        (folder / "batch.sh").write_text(f"#!/bin/sh\n{script}\n")
        sbatch = ["sbatch", "--parsable", f"--chdir={folder}", *options, *shape]
        return self.run("login", *sbatch, folder / "batch.sh", check=True).stdout.strip()

    def state(self, job):
        return self.run("login", "squeue", "-h", "--states=all", "-j", job, "-o", "%T").stdout.strip()

    def cancel(self, job):
        self.run("login", "scancel", "--full", "--signal=KILL", job)
        wait_until(lambda: {"RUNNING", "COMPLETING"}.isdisjoint(self.state(job).split()))

    def set_link(self, node, state):
        self.shell("fabric", f"ip link set {node} {state}")

    def _write_configuration(self):
        folder = self.folder
        for name in ("slurm", "state"):
            (folder / name).mkdir()
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"], check=True)
        files = {
            "hosts": "127.0.0.1 localhost\n" + "".join(f"{ip} {host}\n" for host, ip in _ADDRESSES.items()),
            "slurm/slurm.conf": _SLURM_CONF.format(folder=folder),
            "slurm/gres.conf": "Name=gpu Type=dummy File=/dev/dummy[0-3]\n",
            "munge.key": os.urandom(64).hex(),
            "banner": "Authorised use only.\n",
            "known_hosts": f"{','.join(NODES)} {(folder / 'key.pub').read_text()}",
            "ssh_config": f"IdentityFile {folder}/key\nUserKnownHostsFile {folder}/known_hosts\n",
            "sshd_config": f"HostKey {folder}/key\nAuthorizedKeysFile {folder}/key.pub\nBanner {folder}/banner\n"
            f"StrictModes no\nUsePAM yes\nSetEnv HOME={folder}\n",
        }
        for name, content in files.items():
            (folder / name).write_text(content)
        (folder / "munge.key").chmod(0o600)

    def _boot(self, host, prefix):
        process = subprocess.Popen(
            [*prefix, *_UNSHARE.split(), sys.executable, "-S", "-c", _INIT],
            env=self._environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._processes.append(process)
        assert process.stdout.readline(), f"{host} did not start"
        [init] = psutil.Process(process.pid).children()
        self._inits[host] = init.pid

    def _start_host(self, host):
        # It inherits the fabric's /etc, but not its PID namespace, in which our pids would mean nothing.
        self._boot(host, ["nsenter", "--mount", f"--target={self._inits['fabric']}"])
        wire = f"ip link add {host} up master bridge0 type veth peer name eth0 netns {self._inits[host]}"
        fabric_network = ["nsenter", "--net", f"--target={self._inits['fabric']}"]
        subprocess.run([*fabric_network, *wire.split()], env=self._environment, check=True)
        self.shell(
            host,
            f"""hostname {host}; ip link set lo up; ip link set eth0 up; ip addr add {_ADDRESSES[host]}/24 dev eth0
            mount -t tmpfs -o mode=755 none /run; mkdir /run/munge /run/sshd /run/spool
            mount -t tmpfs -o mode=755 none /dev; mkdir -m 1777 /dev/shm; ln -s /proc/self/fd /dev/fd
            mknod -m 666 /dev/null c 1 3; mknod -m 666 /dev/urandom c 1 9; mknod -m 666 /dev/random c 1 8
            for name in zero nvidia0 nvidiactl; do mknod -m 666 /dev/$name c 1 5; done
            for number in 0 1 2 3; do mknod /dev/dummy$number c 1 3; done
            munged --force --key-file=$PWD/munge.key --log-file=/run/munge.log --seed-file=/run/munge.seed""",
        )
