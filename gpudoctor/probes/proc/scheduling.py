"""What decides how much CPU time a process gets: its CPUs, its priority, its cgroups' quotas, and its rivals."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from gpudoctor.model.profile import Quota, QuotaSample, Scheduling
from gpudoctor.probes.proc.procfs import TICKS_PER_SECOND, ProcFs
from gpudoctor.readers.proc.procfs import text


def read_scheduling(proc: ProcFs, pid: int) -> Scheduling:
    scheduling = Scheduling()
    with contextlib.suppress(OSError):
        scheduling.cpus = sorted(os.sched_getaffinity(pid))
        scheduling.nice = os.getpriority(os.PRIO_PROCESS, pid)
    version, scheduling.cgroup = _cpu_cgroup(proc, pid)
    if scheduling.cgroup:
        quotas = filter(None, (_quota(*one) for one in _folders(proc, version, scheduling.cgroup)))
        scheduling.quota = min(quotas, key=lambda quota: quota.cpus, default=None)
    return scheduling


def read_cpu_seconds(proc: ProcFs) -> dict[int, float]:
    """The CPU time of every visible process so far."""
    seconds = {}
    for pid in proc.numbers():
        if fields := (proc.read(pid, "stat") or b"").rpartition(b")")[2].split():
            seconds[pid] = (int(fields[11]) + int(fields[12])) / TICKS_PER_SECOND
    return seconds


def _cpu_cgroup(proc: ProcFs, pid: int) -> tuple[int, str | None]:
    """The version of the hierarchy that has the CPU controller, and the process's path in it."""
    unified = None
    for line in text(proc.read(pid, "cgroup") or b"").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if "cpu" in controllers.split(","):
            return 1, path
        if not controllers:
            unified = path
    return 2, unified


def _folders(proc: ProcFs, version: int, cgroup: str) -> Iterator[tuple[str, Path]]:
    """The name and folder of a cgroup, and of each ancestor that is mounted here."""
    for line in text(proc.read("self", "mountinfo") or b"").splitlines():
        mount, _, source = (part.split() for part in line.partition(" - "))
        has_cpu = source[0] == "cgroup" and "cpu" in source[-1].split(",")
        if not (has_cpu if version == 1 else source[0] == "cgroup2"):
            continue
        own, root = PurePosixPath(cgroup), mount[3]
        for path in (own, *own.parents):
            if path.is_relative_to(root) and ".." not in path.parts:
                yield str(path), Path(mount[4], path.relative_to(root))


def _quota(cgroup: str, folder: Path) -> Quota | None:
    try:
        if (folder / "cpu.max").exists():
            allowed, period = (folder / "cpu.max").read_text().split()
        else:
            allowed, period = ((folder / f"cpu.cfs_{name}_us").read_text() for name in ("quota", "period"))
        if not allowed.strip().isdecimal():  # `max` or -1.
            return None
        stat = {
            name: int(value) for name, value in map(str.split, (folder / "cpu.stat").read_text().splitlines())
        }
    except (OSError, ValueError):
        return None
    seconds = stat.get("throttled_usec", 0) / 1e6 or stat.get("throttled_time", 0) / 1e9
    sample = QuotaSample(time.time(), stat.get("nr_periods", 0), stat.get("nr_throttled", 0), seconds)
    return Quota(cgroup=cgroup, cpus=round(int(allowed) / int(period), 3), samples=[sample])
