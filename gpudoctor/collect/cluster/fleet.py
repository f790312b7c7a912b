"""The nodes that a command is about, and how to put a question to all of them."""

import os
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

from gpudoctor.model.cluster import Answer, Answers, Reply, SlurmJob, Task
from gpudoctor.model.commands import as_typed, split_command, words_of
from gpudoctor.model.errors import UserError
from gpudoctor.model.findings import Gap
from gpudoctor.model.wording import count
from gpudoctor.probes.bundle import own_bundle
from gpudoctor.probes.deadline import NoAnswer, in_child
from gpudoctor.probes.memory_limits import MAKE_ROOM
from gpudoctor.probes.remote.connection import Silence, Trouble
from gpudoctor.probes.remote.fan_out import FanOut, HostResult, RemoteAccess, RouteChoice
from gpudoctor.probes.remote.hostlist import expand_hosts, read_hostfile
from gpudoctor.probes.remote.payload import Payload, payload_of
from gpudoctor.probes.remote.routes import Exec, Route, Srun, Ssh, usual_commands
from gpudoctor.probes.remote.slurm import NoSlurm, gpu_counts, running_job
from gpudoctor.probes.remote.wire import Damaged, unpack

NODE_TIMEOUT = 15.0
FAN_OUT = 64

_SECONDS_TO_READ = 10.0
_MOST_HOSTFILE_BYTES = 1 << 24
_MOST_BUNDLE_BYTES = 1 << 27
_FIXES: dict[Trouble, str] = {
    "unreachable": "check that the node is up and lets you in without a prompt, or raise --node-timeout",
    "missing": "bring gpudoctor along with --send, install it there, or say where it is with --remote-command",
    "not-received": "the way in must pass its input on, and the node needs a writable folder that is not noexec",
    "version": "bring this version along with --send, install it there, or say where it is with --remote-command",
    "no-client": "install that program on this machine, or name another way in with --exec",
    "no-memory": MAKE_ROOM,
    "slow": "run `gpudoctor check` there, or raise --node-timeout",
}
_MANY_NODE_COMMANDS = ("why-hang", "stacks", "fds", "reap", "check")

Draw = Callable[[str, float | None], None]  # Shows a label and the share done.


class Reaching(NamedTuple):
    """The options that hold however the nodes are named."""

    remote_command: str | None = None
    send: str | None = None  # Empty: the bundle that is running.
    patience: float = NODE_TIMEOUT
    width: int = FAN_OUT

    @property
    def options(self) -> list[str]:
        if self.send is not None:
            return [f"--send={self.send}" if self.send else "--send"]
        return ["--remote-command", self.remote_command] if self.remote_command else []


class Fleet:
    def __init__(
        self,
        hosts: Iterable[str],
        reach: RemoteAccess,
        job: SlurmJob | None = None,
        options: Sequence[str] = (),
        gpu_gaps: Sequence[Gap] = (),
        host_option: str = "--hosts",
    ) -> None:
        """`options` are those that say on a command line how these nodes are reached."""
        self.slurm_job = job.id if job else None
        self.slurm_components = sorted(set(job.components.values())) if job else []
        self.gpu_gaps = list(gpu_gaps)  # Why a node's answer may leave out some of its GPUs.
        self.status_line: Callable[[], AbstractContextManager[Draw | None]] = nullcontext
        self.named_by: list[str] = []  # The options that the user gave for them, to repeat in advice.
        self.runs_on: dict[str, str] = {}  # Where the hosts are pods: the node of each.
        self.if_no_job: list[Gap] = []  # Why to doubt a look that finds no job on them.
        self._reach, self._options, self._host_option = reach, options, host_option
        # What worked last time, to spare the failures before it.
        self._ways = dict.fromkeys(hosts, RouteChoice())

    @property
    def hosts(self) -> list[str]:
        return list(self._ways)

    def ask(
        self,
        task: Task | Callable[[str], Task],
        kind: type[Answer],
        seconds: float,
        *,
        hosts: Iterable[str] | None = None,
        on_answer: Callable[[Answer], None] = lambda _: None,
    ) -> Answers[Answer]:
        """Give the nodes a task that needs up to `seconds`."""
        ways = {host: self._ways[host] for host in (self._ways if hosts is None else hosts)}
        replies: dict[str, Reply[Answer]] = {}
        machines, starts = {}, []
        for host, way, packed, silences in self._shown(FanOut(self._reach, ways, task, seconds), len(ways)):
            # A node that has just failed would make a many-node srun fail as a whole.
            self._ways[host] = way if packed else RouteChoice(int(self._reach.routes[0].takes_many))
            replies[host] = read_reply(packed.reply, kind) if packed else Reply(refusal=_unreached(silences))
            if packed and (answer := replies[host].answer) is not None:
                on_answer(answer)
                machines[host] = packed.machine or host
                starts.append(packed.started_at)
        answers = _sorted_out({host: replies[host] for host in ways}, machines)
        answers.spread = max(starts, default=0.0) - min(starts, default=0.0)
        return answers

    def by_hand(self, host: str, command: str) -> str:
        """A command that a node suggested, as it must be typed here."""
        way = self._ways[host]
        match words_of(command):
            case ["gpudoctor", name, *arguments] if name in _MANY_NODE_COMMANDS:
                return as_typed(["gpudoctor", name, *arguments, *self._options, self._host_option, host])
            case ["gpudoctor", *arguments]:
                command = f"{self._reach.commands[way.command]} {as_typed(arguments)}"
        return self._reach.routes[way.route].by_hand(host, command)

    def check_one_node_for(self, pids: object) -> None:
        if pids and len(self._ways) > 1:
            raise UserError("a pid means another process on each node", "leave it out, or name one host")

    def _shown(self, fan_out: FanOut, total: int) -> Iterator[HostResult]:
        with self.status_line() as draw:
            label = f"asking {count(total, 'node')}"
            if draw:
                draw(label, 0.0)
            for done, outcome in enumerate(fan_out.outcomes(), start=1):
                if draw:
                    draw(label, done / total)
                yield outcome


def find_fleet(
    slurm_job: str | None,
    hosts: str | None,
    hostfile: Path | None,
    template: str | None,
    reaching: Reaching,
) -> Fleet:
    """From the command line's options."""
    names = list(dict.fromkeys([*expand_hosts(hosts or ""), *(_hosts_in(hostfile) if hostfile else ())]))
    if not names and (slurm_job is None or hosts is not None or hostfile):
        raise UserError("no node is named", "give some with --slurm-job, --hosts, --hostfile or --k8s")
    job = None if slurm_job is None else running_job(slurm_job)
    if job and (strangers := set(names).difference(job.hosts)):
        raise UserError(f"{min(strangers)} is no node of Slurm job {slurm_job}", "leave out either option")
    names = names or (job.hosts if job else [])
    routes, gaps = (
        ([_own_route(template, names)], []) if template is not None else _usual_routes(job, reaching.patience)
    )
    given = {"--slurm-job": slurm_job, "--exec": template}
    options = [word for name, value in given.items() if value for word in (name, value)]
    access = remote_access(routes, reaching, usual_commands())
    return Fleet(names, access, job, [*options, *reaching.options], gaps)


def remote_access(routes: Sequence[Route], reaching: Reaching, usual: list[str]) -> RemoteAccess:
    """`usual` are the commands that may be gpudoctor on a node, unless the user says otherwise."""
    access = RemoteAccess(routes, usual, reaching.patience, reaching.width)
    if reaching.remote_command is not None:
        if reaching.send is not None:
            raise UserError("--send and --remote-command both say what to run on the nodes", "leave one out")
        split_command("--remote-command", reaching.remote_command)
        return access._replace(commands=[reaching.remote_command])
    if reaching.send is not None:
        return access._replace(commands=["gpudoctor"], payload=_bundle_to_send(reaching.send))
    return access


def fleet_of(job: SlurmJob) -> Fleet:
    routes, gaps = _usual_routes(job, NODE_TIMEOUT)
    return Fleet(job.hosts, RemoteAccess(routes, usual_commands(), NODE_TIMEOUT, FAN_OUT), job, gpu_gaps=gaps)


def this_node() -> Fleet:
    """A fleet of one, for a command that does on a single node what it does on many."""
    return Fleet(
        [socket.gethostname()], RemoteAccess([Exec(["env"])], usual_commands(), NODE_TIMEOUT, FAN_OUT)
    )


def read_reply(packed: bytes, kind: type[Answer]) -> Reply[Answer]:
    try:
        reply = unpack(packed, Reply[kind])  # type: ignore[valid-type]
        if reply.answer is None and reply.refusal is None:
            raise Damaged("it is empty")
    except Damaged as error:
        return Reply(refusal=Gap("", f"its answer is damaged ({error})", _FIXES["version"]))
    return reply


def _sorted_out(replies: dict[str, Reply[Answer]], machines: dict[str, str]) -> Answers[Answer]:
    answers: Answers[Answer] = Answers()
    first_names: dict[str, str] = {}
    for host, reply in replies.items():
        if reply.answer is not None:
            answers.by_host[host] = reply.answer
            if first_names.setdefault(machines[host], host) != host:
                answers.aliases.append(host)
        elif reply.refusal:
            answers.silent[host] = reply.refusal
    return answers


def _usual_routes(job: SlurmJob | None, patience: float) -> tuple[list[Route], list[Gap]]:
    """The ways in, and why they may not show all of the job's GPUs."""
    # Slurm lets nobody but its owner into a job, not even root.
    if job is None or job.uid not in (None, os.getuid()):
        return [Ssh(patience)], []
    counts, gaps = {}, []
    try:
        counts = gpu_counts(job)
    except NoSlurm as error:
        what = "whether our Slurm step sees all of the job's GPUs"
        gaps.append(Gap(what, error.problem, "name the nodes with --hosts alone, to reach them through ssh"))
    return [Srun(job, counts, takes_many=True), Srun(job, counts, takes_many=False), Ssh(patience)], gaps


def _own_route(template: str, hosts: list[str]) -> Route:
    words = split_command("--exec", template)
    if len(hosts) > 1 and "{host}" not in template:
        raise UserError(
            "--exec does not say where the host goes", "write it like 'kubectl exec -i {host} --'"
        )
    return Exec(words)


def _hosts_in(path: Path) -> list[str]:
    return read_hostfile(_read_file(path, _MOST_HOSTFILE_BYTES, "name a file with one host a line"))


def _bundle_to_send(named: str) -> Payload:
    fix = "build the bundle with `make bundle`, and give --send dist/gpudoctor"
    path = named or own_bundle()
    if path is None:
        raise UserError("--send has nothing to send, since this gpudoctor is not the one-file bundle", fix)
    data = _read_file(Path(path), _MOST_BUNDLE_BYTES, fix)
    if not data.startswith((b"\x7fELF", b"#!")):
        raise UserError(f"{path} is not a program", fix)
    return payload_of(data)


def _read_file(path: Path, most_bytes: int, fix: str) -> bytes:
    def read() -> bytes | None:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > most_bytes:
                return None
            data = file.read(most_bytes + 1)  # A pipe has no size.
        return data if len(data) <= most_bytes else None

    try:
        data = in_child(read, _SECONDS_TO_READ)
    except (OSError, NoAnswer) as error:
        why = error.strerror if isinstance(error, OSError) else error
        raise UserError(f"cannot read {path} ({why})", fix) from error
    if data is None:
        raise UserError(f"{path} is over {most_bytes >> 20} MiB", fix)
    return data


def _unreached(silences: dict[str, Silence]) -> Gap:
    whys = (why if why.startswith(f"{route}:") else f"{route}: {why}" for route, (_, why) in silences.items())
    # A route that got as far as the node knows more than one that did not.
    troubles = (one.trouble for one in silences.values())
    farthest = min(troubles, key=lambda trouble: (trouble == "no-client", trouble == "unreachable"))
    return Gap("", "; ".join(whys), _FIXES[farthest])
