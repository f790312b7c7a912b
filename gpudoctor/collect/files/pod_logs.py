"""Evidence from the logs and statuses of a Kubernetes job's pods."""

import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gpudoctor.collect.files.attempts import read_inputs
from gpudoctor.collect.files.find import ProgressCallback
from gpudoctor.model.evidence import Node
from gpudoctor.model.findings import Gap
from gpudoctor.model.logs import AttemptInput
from gpudoctor.model.pods import Condition, ContainerStatus, Pod, PodQuery, Terminated
from gpudoctor.probes.deadline import die_with_parent, map_in_children
from gpudoctor.probes.remote.kubernetes import complaint_in, container_of, find_pods, kubectl

_SECONDS_FOR_A_LOG = 120.0
_AT_A_TIME = 8


class _Log(NamedTuple):
    """One run of one pod's container."""

    pod: Pod
    container: str
    previous: bool
    end: Terminated | None
    restarted_since: bool = False


def read_pods(
    query: PodQuery, more_paths: Sequence[str], progress: ProgressCallback | None
) -> list[AttemptInput]:
    """Fetch every log into a temporary folder, and read that as any other."""
    logs = [log for pod in find_pods(query) for log in _logs_of(pod, container_of(pod, query))]
    paths, home = [os.path.abspath(path) for path in more_paths], os.open(".", os.O_PATH)
    with tempfile.TemporaryDirectory(prefix="gpudoctor-") as folder:
        os.chdir(folder)  # So that the report cites pods, and not the temporary folder.
        try:
            names = _file_names(logs)
            gaps = _fetch_all(query, logs, names)
            attempts = read_inputs([*names, *paths], progress, one_job=True)
        finally:
            os.fchdir(home)
            os.close(home)
    nodes = {log.pod.name: log.pod.spec.node_name for log in logs if log.pod.spec.node_name}
    for evidence, _ in attempts:
        evidence.gaps += gaps
        evidence.nodes += (Node(host=pod, runs_on=node) for pod, node in nodes.items())
    return attempts


def _logs_of(pod: Pod, container: str) -> Iterator[_Log]:
    statuses = (one for one in pod.status.container_statuses if one.name == container)
    status = next(statuses, ContainerStatus(container))
    if status.state.waiting is not None:  # Between two tries, the current log is that of the last one.
        yield _Log(pod, container, previous=False, end=status.last_state.terminated)
        return
    if status.restart_count:
        yield _Log(pod, container, previous=True, end=status.last_state.terminated)
    yield _Log(
        pod,
        container,
        previous=False,
        end=status.state.terminated,
        restarted_since=bool(status.restart_count),
    )


def _file_names(logs: list[_Log]) -> list[str]:
    """After a restart there are two attempts. A pod that was not restarted saw the first one fail."""
    if not any(log.previous for log in logs):
        return [f"pod/{log.pod.name}" for log in logs]
    return [f"attempt-{int(log.restarted_since)}/pod/{log.pod.name}" for log in logs]


def _fetch_all(query: PodQuery, logs: list[_Log], names: list[str]) -> list[Gap]:
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
    problems = map_in_children(
        lambda index: _fetch(query, logs[index], names[index]),
        range(len(logs)),
        _SECONDS_FOR_A_LOG,
        width=_AT_A_TIME,
    )
    all_succeeded = all(log.pod.status.phase == "Succeeded" for log in logs)
    gaps = []
    for log, name, problem in zip(logs, names, problems, strict=True):
        with open(name, "a") as file:
            file.writelines(f"\n{line}\n" for line in _status_lines(log, all_succeeded))
        if problem:
            what = f"the {'previous ' * log.previous}log of pod {log.pod.name}"
            gaps.append(Gap(what, str(problem), "ask your cluster's log service for it", kind="pod-log"))
    return gaps


def _fetch(query: PodQuery, log: _Log, name: str) -> str | None:
    """Write the log to a file, since it may be larger than our memory. Return what went wrong."""
    options = [
        f"--container={log.container}",
        "--tail=-1",
        "--prefix",
        "--timestamps",
        *["--previous"] * log.previous,
    ]
    with open(name, "wb") as file:
        done = subprocess.run(
            kubectl(query, "logs", log.pod.name, *options),
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.PIPE,
            preexec_fn=die_with_parent,
        )
    return (complaint_in(done.stderr) or "kubectl failed") if done.returncode else None


def _status_lines(log: _Log, all_succeeded: bool) -> Iterator[str]:
    """How it ended, in the words of `kubectl describe`. An OOM kill or an eviction leaves no line in the log."""
    status, end = log.pod.status, log.end
    prefix = f"[pod/{log.pod.name}/{log.container}] " + (
        f"{end.finished_at} " if end and end.finished_at else ""
    )
    if not log.previous:
        reasons = [(status.reason, status.message)]
        reasons += [(one.reason, one.message) for one in status.conditions if _is_disruption(one)]
        yield from (
            f"{prefix}Pod status: Reason: {reason}, Message: {message}"
            for reason, message in reasons
            if reason
        )
    if end and end.exit_code:
        yield f"{prefix}Container status: Reason: {end.reason}, Exit Code: {end.exit_code}"
    elif end and all_succeeded:  # One pod that completes says nothing about the job.
        yield f"{prefix}Pod status: Succeeded"


def _is_disruption(condition: Condition) -> bool:
    return (condition.type, condition.status) == ("DisruptionTarget", "True")
