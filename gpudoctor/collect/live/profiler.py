"""Record where a job's ranks spend their time, at a cost that the job does not notice."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from gpudoctor.collect.live.sampler import Sampler
from gpudoctor.diagnose.waits.frames import is_helper, read_stack
from gpudoctor.frameworks.registry.stacks import is_dataloader_loop, is_training, thread_is
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.findings import Gap
from gpudoctor.model.gpus import Driver
from gpudoctor.model.profile import Neighbour, Profile, RankGpu, StackTrace
from gpudoctor.model.stacks import Thread
from gpudoctor.model.wording import listing
from gpudoctor.probes.deadline import NoAnswer, in_child, map_in_children, note_progress
from gpudoctor.probes.gpu.nvml import SECONDS, read_driver
from gpudoctor.probes.job.poller import Polled, Target, poll_ranks
from gpudoctor.probes.job.pyspy import SECONDS_PER_DUMP, NoStacks
from gpudoctor.probes.job.pyspy_record import Recording
from gpudoctor.probes.proc.as_owner import become_owner, source_lines
from gpudoctor.probes.proc.procfs import ProcFs
from gpudoctor.probes.proc.scheduling import read_cpu_seconds, read_scheduling
from gpudoctor.readers.stacks.pyspy_trace import TracedThread

# py-spy reads every frame and the state of every thread for each sample, so the rate follows from their numbers.
_CPU_SHARE_A_RANK = 0.004
_CPU_SHARE_A_JOB = 0.01  # Divided among the ranks: the fewer they are, the less their errors average out.
_CPU_SHARE_WITHOUT_GROUPS = 0.014  # With no collectives to time, every figure rests on the samples.
_SECONDS_A_SAMPLE, _SECONDS_A_FRAME, _SECONDS_A_THREAD = 330e-6, 10e-6, 8e-6
_LOWEST_RATE, _HIGHEST_RATE = 10, 60
# A worker's stack holds its parent's too, so a sample of it costs twice as much. It only has to show a hot line.
_WORKER_RATE_A_JOB, _LOWEST_WORKER_RATE = 12, 4
# py-spy hands over only after its next sample, which comes at random. At so low a rate that can take seconds.
_WORKERS_SHARE_OF_THE_WINDOW = 0.5
_MOST_CALLS = 2000  # All that a recorder holds by default.
_MORE_CALLS, _EARLIER_CALLS = 1.3, 40  # For those made since the window, and for a job with slow steps.
_GPU_READINGS = (0.2, 0.6)  # How far into the window. NVML can take seconds to start.
_NEIGHBOURS_SHARE = 0.1  # Of one CPU.
_MOST_NEIGHBOURS = 8
_SECONDS_TO_STALL = 2 * SECONDS + 2
_SECONDS_FOR_SOURCES = 1.0


class Profiler:
    """Follows one job's ranks, and one DataLoader worker of each. The sampler must have begun."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._proc = sampler, sampler.proc
        self._recordings: dict[int, Recording] = {}
        self._failures: dict[str, list[int]] = defaultdict(list)
        self._schedulings = {pid: read_scheduling(self._proc, pid) for pid in sampler.job.ranks}
        self._cpu_seconds = read_cpu_seconds(self._proc)
        places = sampler.job.places
        self._workers = {places[pid].rank: pid for pid in places if self._is_worker(pid)}  # One of each rank.
        self.polled: dict[int, Polled] = {}
        self.drivers: list[Driver] = []
        self.gaps: list[Gap] = []

    def start(self, seconds: float) -> None:
        for pid in self._sampler.job.ranks:
            if self._sampler.stacks.get(pid):  # A process that py-spy could not dump has its gap already.
                self._record(pid, self._rate(pid))
        for pid in self._workers.values():
            rate = max(_LOWEST_WORKER_RATE, _WORKER_RATE_A_JOB // len(self._workers))
            self._record(pid, rate, math.ceil(_WORKERS_SHARE_OF_THE_WINDOW * seconds))

    def stop(self) -> None:
        for recording in self._recordings.values():
            recording.stop()
        for pid, scheduling in self._schedulings.items():
            if scheduling.quota and (later := read_scheduling(self._proc, pid).quota):
                scheduling.quota.samples += later.samples if later.cgroup == scheduling.quota.cgroup else []
        self._cpu_seconds = {
            pid: seconds - self._cpu_seconds.get(pid, 0.0)
            for pid, seconds in read_cpu_seconds(self._proc).items()
        }

    def close(self) -> None:
        for recording in self._recordings.values():
            recording.close()

    def targets(self) -> dict[int, Target]:
        """What to poll, by the pid of each rank and sampled worker."""
        found = {pid: Target(pid, {}, is_rank=False) for pid in self._workers.values()}
        for pid in self._sampler.job.ranks:
            dumps = self._sampler.stacks.get(pid)
            trains = [one for one in (dumps[-1] if dumps else ()) if _trains(one)]
            in_main = not trains or any(one.main for one in trains) or self._sampler.table[pid].inner_pid
            reading = self._sampler.collectives.readings.get(pid)
            found[pid] = Target(pid if in_main else trains[0].tid or pid, reading.counters if reading else {})
        return found

    def calls_to_read(self) -> int:
        """How far back the recorders must be read to cover the window. Decoding their entries is costly."""
        made = [len(calls) for polled in self.polled.values() for calls in polled.calls.values()]
        return min(_MOST_CALLS, round(_MORE_CALLS * max(made)) + _EARLIER_CALLS) if any(made) else _MOST_CALLS

    def uses_gpu(self) -> bool:
        tasks = ((pid, tid) for pid in self._sampler.job.ranks for tid in self._proc.numbers(pid, "task"))
        threads = (self._proc.read(pid, "task", tid, "comm") or b"" for pid, tid in tasks)
        return any(thread_is(Thread(name=name.decode(errors="replace")), "gpu") for name in threads)

    def add_to(self, evidence: Evidence) -> None:
        traces = self._traces()
        self._add_sources(traces)
        for member in evidence.members:
            if member.pid in self._schedulings:
                member.profile = self._profile(member.pid, traces)
                worker = self._profile(
                    self._workers.get(self._sampler.job.places[member.pid].rank, 0), traces
                )
                if worker.trace and any(map(is_dataloader_loop, worker.trace.frames)):
                    member.profile.worker = worker
        self._add_polled_calls()
        node = evidence.nodes[0]
        node.cpu_count = os.cpu_count()
        node.neighbours = self._busiest_neighbours(evidence.window or 0.0)
        node.rank_gpus = self._rank_gpus()
        evidence.profiled = True
        evidence.gaps += self.gaps
        for why, pids in self._failures.items():
            if lost := [pid for pid in pids if self._sampler.lives(pid)]:
                fix = "look again, or upgrade py-spy"
                evidence.gaps.append(Gap(f"the samples of pid {listing(lost, 4)}", why, fix, kind="samples"))

    def _record(self, pid: int, rate: int, seconds: int | None = None) -> None:
        try:
            self._recordings[pid] = Recording(self._proc.live_task(self._sampler.table[pid]), rate, seconds)
        except NoStacks as error:
            self._failures[str(error)].append(pid)

    def _profile(self, pid: int, traces: dict[int, StackTrace]) -> Profile:
        profile = self.polled[pid].profile if pid in self.polled else Profile()
        profile.trace, profile.scheduling = traces.get(pid), self._schedulings.get(pid)
        return profile

    def _add_polled_calls(self) -> None:
        """Where the recorder is off, the moments at which a group's count rose stand in for its history."""
        for pid, reading in self._sampler.collectives.readings.items():
            recorded = {(track.group, track.backend) for track in reading.tracks if track.history}
            for track in reading.tracks if pid in self.polled else ():
                if track.source == "counter" and (track.group, track.backend) not in recorded:
                    track.history = self.polled[pid].calls.get((track.group, track.backend), [])[
                        -_MOST_CALLS:
                    ]

    def _rate(self, pid: int) -> int:
        frames = sum(len(thread.frames) for thread in self._sampler.stacks[pid][-1])
        threads = self._sampler.table[pid].thread_count
        cost = _SECONDS_A_SAMPLE + frames * _SECONDS_A_FRAME + threads * _SECONDS_A_THREAD
        share = _CPU_SHARE_WITHOUT_GROUPS
        if self._sampler.collectives.has_group(pid):
            share = _CPU_SHARE_A_RANK + _CPU_SHARE_A_JOB / len(self._sampler.job.ranks)
        return max(_LOWEST_RATE, min(_HIGHEST_RATE, round(share / cost)))

    def _is_worker(self, pid: int) -> bool:
        """Before 2.5 torch does not name its workers, so any forked Python of a rank may be one."""
        place, process = self._sampler.job.places[pid], self._sampler.table[pid]
        if place.role == "dataloader-worker":
            return True
        named = any(one.role == "dataloader-worker" for one in self._sampler.job.places.values())
        return (
            not named
            and place.role == "other"
            and place.rank is not None
            and process.python
            and process.forked
        )

    def _traces(self) -> dict[int, StackTrace]:
        traces = {}
        give_up = time.monotonic() + SECONDS_PER_DUMP
        for pid, recording in self._recordings.items():
            try:
                threads = recording.threads(max(0.0, give_up - time.monotonic()))
            except NoStacks as error:
                self._failures[str(error)].append(pid)
                continue
            if threads:
                traces[pid] = _working_thread(threads, self._sampler.table[pid].inner_pid or pid).trace
        return traces

    def _add_sources(self, traces: dict[int, StackTrace]) -> None:
        """A call into C leaves no frame, so only the text of a line shows that it waits for a GPU or a peer."""
        wanted = {pid: _users_lines(trace) for pid, trace in traces.items()}

        def read() -> dict[tuple[str, int], str]:
            become_owner(self._proc, next(iter(traces)))
            return source_lines({place for places in wanted.values() for place in places.values()})

        try:
            lines = in_child(read, _SECONDS_FOR_SOURCES) if any(wanted.values()) else {}
        except (NoAnswer, OSError, KeyError) as error:
            self.gaps.append(
                Gap("the sampled source lines", str(error), "check the mount that the script is on")
            )
            return
        for pid, places in wanted.items():
            traces[pid].sources = {index: lines[place] for index, place in places.items() if place in lines}

    def _busiest_neighbours(self, window: float) -> list[Neighbour]:
        neighbours: list[Neighbour] = []
        for pid, seconds in sorted(self._cpu_seconds.items(), key=lambda item: -item[1]):
            if seconds < _NEIGHBOURS_SHARE * window or len(neighbours) == _MOST_NEIGHBOURS:
                break
            process = self._proc.process(pid)
            if process is None or pid in self._schedulings or os.getpid() in (pid, process.parent):
                continue
            known = self._sampler.table.get(pid, process)
            script = next((os.path.basename(word) for word in known.command if word.endswith(".py")), "")
            scheduling = read_scheduling(self._proc, pid)
            neighbours.append(
                Neighbour(
                    pid=pid,
                    name=f"{process.name} {script}".strip(),
                    cpu_seconds=round(seconds, 2),
                    cpus=scheduling.cpus,
                    cgroup=scheduling.cgroup,
                )
            )
        return neighbours

    def _rank_gpus(self) -> list[RankGpu]:
        found: dict[int, RankGpu] = {}
        for driver in self.drivers:
            for pid in self._sampler.job.ranks:
                # A rank may also have a stray context on another's GPU.
                held = [
                    (one.memory or 0, gpu)
                    for gpu in driver.gpus
                    for one in gpu.clients or ()
                    if one.pid == pid
                ]
                gpu = max(held, key=lambda pair: pair[0])[1] if held else None
                if gpu and gpu.speed:
                    found.setdefault(pid, RankGpu(pid=pid, index=gpu.index, name=gpu.name)).speeds.append(
                        gpu.speed
                    )
        if self.drivers and not found:
            why = "NVML lists none of the job's pids, or gives no clocks"
            unlisted = Gap("the speed of the job's GPUs", why, "compare them with `nvidia-smi -q -d CLOCK`")
            self.gaps += self.drivers[-1].gaps or [unlisted]
        return list(found.values())


def profile_jobs(
    proc: ProcFs, profilers: Sequence[Profiler], seconds: float, on_progress: Callable[[float], None] | None
) -> None:
    """Record for `seconds`. A read that blocks costs its own part of the evidence, and no more."""
    start = time.monotonic()
    for profiler in profilers:
        profiler.start(seconds)
    targets = {pid: target for profiler in profilers for pid, target in profiler.targets().items()}

    def show_progress() -> None:
        if on_progress:
            on_progress((time.monotonic() - start) / seconds)

    tasks: list[Callable[[], object]] = [lambda: poll_ranks(proc, targets, start + seconds, show_progress)]
    on_gpus = [profiler for profiler in profilers if profiler.uses_gpu()]
    if on_gpus:
        tasks.append(lambda: _read_gpus([start + share * seconds for share in _GPU_READINGS]))
    polled, *drivers = map_in_children(lambda task: task(), tasks, _SECONDS_TO_STALL, width=len(tasks))
    time.sleep(max(0.0, start + seconds - time.monotonic()))
    for profiler in profilers:
        profiler.stop()
        if isinstance(polled, dict):
            profiler.polled = polled
        else:
            profiler.gaps.append(
                Gap("the ranks' waits for a CPU and their collector", str(polled), "look again")
            )
    for profiler in on_gpus:
        if isinstance(drivers[0], list):
            profiler.drivers = drivers[0]
        else:
            profiler.gaps.append(Gap("the speed of the job's GPUs", str(drivers[0]), "run `gpudoctor check`"))


def _read_gpus(times: Sequence[float]) -> list[Driver]:
    drivers: list[Driver] = []
    for due in times:
        while (left := due - time.monotonic()) > 0:
            note_progress()
            time.sleep(min(left, 1.0))
        drivers.append(read_driver(SECONDS))
        if drivers[-1].state != "ok":
            break
    return drivers


def _trains(thread: Thread) -> bool:
    return not is_helper(thread) and is_training(thread.frames)


def _working_thread(threads: Sequence[TracedThread], pid: int) -> TracedThread:
    """The main thread, unless only another one trains, as under Ray."""
    main = next((one for one in threads if one.tid == pid or one.name == "MainThread"), None)
    if main and is_training(main.trace.frames):
        return main
    training = [one for one in threads if _trains_at_times(one.trace)]
    return max(training or ([main] if main else threads), key=lambda one: len(one.trace.changes))


def _trains_at_times(trace: StackTrace) -> bool:
    first = Thread(frames=[trace.frames[index] for index in trace.stacks[0]])
    return not is_helper(first) and is_training(trace.frames)


def _users_lines(trace: StackTrace) -> dict[int, tuple[str, int]]:
    """The innermost line of the user's in each stack, by its position in the trace's frames."""
    readings = (read_stack([trace.frames[index] for index in stack]) for stack in trace.stacks)
    innermost = {reading.user_frame for reading in readings}
    return {
        index: (frame.file, frame.line)
        for index, frame in enumerate(trace.frames)
        if frame.line and frame in innermost
    }
