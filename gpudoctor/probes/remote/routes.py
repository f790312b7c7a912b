"""The ways to run a command on another node."""

import math
import os
import shlex
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Protocol

from gpudoctor.model.cluster import SlurmJob
from gpudoctor.model.hosts import fold_hosts
from gpudoctor.probes.bundle import own_bundle
from gpudoctor.probes.remote.slurm import clean_environment


class Route(Protocol):
    name: str
    takes_many: bool  # One call serves any number of nodes.
    environment: dict[str, str] | None

    def groups(self, hosts: Sequence[str]) -> list[list[str]]:
        """Where it takes many: the hosts that can share a call."""
        return [list(hosts)]

    def argv(self, hosts: Sequence[str], command: str) -> list[str]:
        """What runs `command`, a line of shell words, on the hosts."""

    def by_hand(self, host: str, command: str) -> str:
        """The same as a person would type it."""


class Srun(Route):
    """A step beside the job's own. It lands in the job's cgroup and needs no login."""

    name = "srun"

    def __init__(self, job: SlurmJob, gpu_counts: Mapping[str, int], takes_many: bool) -> None:
        self._job, self._gpu_counts = job, gpu_counts
        self._fewest_gpus: dict[int | None, int] = {}  # On a node of each component.
        for host, count in gpu_counts.items():
            group = job.het_groups.get(host)
            self._fewest_gpus[group] = min(count, self._fewest_gpus.get(group, count))
        self.takes_many = takes_many
        self.environment: dict[str, str] | None = clean_environment()

    def groups(self, hosts: Sequence[str]) -> list[list[str]]:
        """A step lies in one component of a job, and asks each of its nodes for as many GPUs."""
        alike: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for host in hosts:
            key = (host,) if self._needs_own_step(host) else self._step(host)
            alike[key].append(host)
        return list(alike.values())

    def argv(self, hosts: Sequence[str], command: str) -> list[str]:
        return [
            *self._step(hosts[0]), f"--nodes={len(hosts)}", f"--ntasks={len(hosts)}", "--ntasks-per-node=1",
            f"--nodelist={fold_hosts(hosts)}", "--job-name=gpudoctor", "--chdir=/", "--export=ALL", "--quiet",
            # Whatever the site's defaults, take nothing from the job, and let no node end the others' tasks.
            "--mem=0", "--mpi=none", "--cpu-bind=none", "--kill-on-bad-exit=0", "--wait=0",
            *shlex.split(command),
        ]  # fmt: skip

    def by_hand(self, host: str, command: str) -> str:
        return f"{shlex.join([*self._step(host), '-N1', '-n1', '-w', host])} {_as_arguments(command)}"

    def _step(self, host: str) -> tuple[str, ...]:
        return ("srun", f"--jobid={self._job.id}", "--overlap", *self._component(host), *self._gpus(host))

    def _component(self, host: str) -> list[str]:
        """srun takes only the id of a heterogeneous job's leader, and then must be told the component."""
        group = self._job.het_groups.get(host)
        return [] if group is None else [f"--het-group={group}"]

    def _gpus(self, host: str) -> list[str]:
        """Ask for all of the job's GPUs on the node.

        Otherwise Slurm applies the job's --gpus-per-task or --gpus to our one task a node, which is then
        confined to some of the GPUs, or refused.
        """
        count = self._gpu_counts.get(host)
        if not count:
            return []
        if self._needs_own_step(host):
            return [f"--gpus={count}"]
        return [f"--gres=gpu:{count}"]

    def _needs_own_step(self, host: str) -> bool:
        """Whether the node has more GPUs than another node of its component.

        Slurm 22.05 refuses a --gres above the smallest node's count. It grants --gpus, but spreads those
        over a step's nodes as it likes, so that is exact only on one node.
        """
        return self._gpu_counts.get(host, 0) > self._fewest_gpus.get(self._job.het_groups.get(host), 0)


class Ssh(Route):
    """With the user's own configuration and known hosts. It never prompts."""

    name = "ssh"
    takes_many = False
    environment: dict[str, str] | None = None

    def __init__(self, seconds: float) -> None:
        self._seconds = math.ceil(seconds / 2)  # So that ssh can still say why it failed.

    def argv(self, hosts: Sequence[str], command: str) -> list[str]:
        return [
            "ssh",
            "-T",
            "-o",
            "BatchMode=yes",
            "-o",
            f"ConnectTimeout={self._seconds}",
            "--",
            *hosts,
            command,
        ]

    def by_hand(self, host: str, command: str) -> str:
        return shlex.join(["ssh", host, command])


class Exec(Route):
    """The user's own command, such as `kubectl exec {host} --`."""

    takes_many = False
    environment: dict[str, str] | None = None

    def __init__(self, template: Sequence[str]) -> None:
        self._template = template
        self.name = os.path.basename(template[0])

    def argv(self, hosts: Sequence[str], command: str) -> list[str]:
        return [*(word.replace("{host}", hosts[0]) for word in self._template), *shlex.split(command)]

    def by_hand(self, host: str, command: str) -> str:
        return f"{shlex.join(self.argv([host], ''))} {_as_arguments(command)}"


class Kubectl(Route):
    """`kubectl exec` into one container of each pod."""

    name = "kubectl"
    takes_many = False
    environment: dict[str, str] | None = None

    def __init__(self, kubectl: Sequence[str], containers: Mapping[str, str]) -> None:
        self._kubectl, self._containers = kubectl, containers

    def argv(self, hosts: Sequence[str], command: str) -> list[str]:
        container = f"--container={self._containers[hosts[0]]}"
        return [*self._kubectl, "exec", "-i", hosts[0], container, "--", *shlex.split(command)]

    def by_hand(self, host: str, command: str) -> str:
        return f"{shlex.join(self.argv([host], ''))} {_as_arguments(command)}"


def usual_commands() -> list[str]:
    """Our own path, which a shared file system makes right, and then whatever the node has on its PATH."""
    if bundle := own_bundle():
        return [shlex.quote(bundle), "gpudoctor"]
    script = os.path.abspath(sys.argv[0])
    own = [script] if os.path.basename(script) == "gpudoctor" else [sys.executable, "-m", "gpudoctor"]
    return [shlex.join(own), "gpudoctor"]


def _as_arguments(command: str) -> str:
    """Keep the local shell from acting on syntax that is meant for the node."""
    return shlex.join(["sh", "-c", command]) if set(command).intersection("$`|&;<>*") else command
