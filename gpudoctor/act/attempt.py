"""One attempt of a supervised job: run it, keep its evidence, and say how it ended."""

import signal
import time
from collections.abc import Generator, Iterator

from gpudoctor.act.evidence_folder import EvidenceFolder, remove_empty_crash_files
from gpudoctor.act.job_environment import armed_environment, request_recorder_dumps
from gpudoctor.act.lookout import Sighting
from gpudoctor.act.relay import reader_has_gone
from gpudoctor.act.running_job import RunningJob, Supervisor
from gpudoctor.collect.saved import encode_evidence
from gpudoctor.injob.children import describe_end, describe_signal, exit_status
from gpudoctor.model.findings import Gap
from gpudoctor.model.report import Report
from gpudoctor.model.stall import StallState
from gpudoctor.model.supervision import Event, Notice, Outcome, Progress
from gpudoctor.model.wording import duration
from gpudoctor.probes.checkpoints import checkpoint_digests
from gpudoctor.probes.deadline import map_in_children
from gpudoctor.readers.job_output import read_position, read_rank_statuses

_SECONDS_BETWEEN_SWEEPS = 300.0
_SECONDS_TO_DIAGNOSE = 25.0
_STANDSTILLS: dict[StallState | None, str] = {
    "hung": "has been hung",
    "unclear": "has shown no clear progress",
    "suspended": "has been suspended",
    "prompt": "has waited at a prompt",
    "phase": "has been in one checkpoint or compile",
}


class Attempt:
    def __init__(self, supervisor: Supervisor, evidence: EvidenceFolder, number: int) -> None:
        self._plan, self._signals = supervisor.plan, supervisor.signals
        self._evidence = evidence
        self._name = f"attempt-{number}"
        self._folder = evidence.begin(self._name)
        self._sighting: Sighting | None = None
        self._told: set[tuple[StallState | None, bool]] = set()  # Of the present standstill.
        self.started_at, self.seconds = time.time(), 0.0
        environment = armed_environment(self._plan, number, self._folder, evidence.scratch)
        self._job = RunningJob(supervisor, environment, evidence.scratch)

    def see_through(self) -> Generator[Event, None, Outcome]:
        started = time.monotonic()
        yield from self._watch()
        self.seconds = time.monotonic() - started
        ended_by_us = self._job.alive and self._job.patience.exhausted
        if ended_by_us and self._sighting:
            yield Notice(f"{self._standing()}; saving the evidence and ending it")
            # Taken first, because what a job prints as we end it is no evidence.
            output, report = self._job.output(), self._sighting.report
            self._keep_standstill(output, report)
            yield report
            obstacle = self._clear_up()
        else:
            obstacle = self._clear_up()
            output = self._job.output()
            report = self._examine_end(output)
            if self._job.returncode and not self._stop_signal():
                yield Notice(f"the job {describe_end(self._job.returncode)}")
                yield report
        status = 1 if self._job.returncode is None else exit_status(self._job.returncode)
        may_restart = (ended_by_us or status != 0) and not self._stop_signal()
        if (status == 128 + signal.SIGPIPE or b"Broken pipe" in output) and reader_has_gone():
            obstacle = obstacle or "nothing reads the job's output any more"
        return Outcome(
            status=status,
            report=report,
            progress=self._progress(output) if may_restart else Progress(),
            ended_by_us=ended_by_us,
            stop_signal=self._stop_signal(),
            rank_statuses=read_rank_statuses(output) if may_restart else frozenset(),
            obstacle=obstacle,
        )

    def _watch(self) -> Iterator[Notice]:
        patience, swept = self._job.patience, time.monotonic()
        for sighting in self._job.watch():
            self._sighting = sighting
            news = patience.stall.state, patience.is_hung
            if self._told and not patience.stall.state:
                self._told.clear()
                self._evidence.discard(f"{self._name}/evidence.json")
                yield Notice("the job is making progress again")
            elif patience.worth_telling and news not in self._told and not patience.exhausted:
                self._told.add(news)
                self._keep_sighting()  # Now, in case the watchdog or the scheduler ends the job first.
                fate = (
                    "it is left running (see --stall-limit)"
                    if patience.limit is None
                    else f"it will be ended after {duration(patience.limit)}"
                )
                yield Notice(f"{self._standing()}: {sighting.report.headline}; {fate}")
            if time.monotonic() - swept > _SECONDS_BETWEEN_SWEEPS:
                swept = time.monotonic()
                self._sweep()

    def _standing(self) -> str:
        patience = self._job.patience
        stall, length = patience.stall, duration(patience.seconds)
        if stall.state == "hung" and not patience.is_hung:
            return f"the job has seemed hung for {length}, but {stall.last_work}"
        return f"the job {_STANDSTILLS[stall.state]} for {length}"

    def _keep_sighting(self) -> None:
        if self._sighting and self._sighting.evidence.members:
            self._evidence.keep(f"{self._name}/evidence.json", encode_evidence([self._sighting.evidence]))

    def _keep_standstill(self, output: bytes, report: Report) -> None:
        self._keep_sighting()
        self._evidence.keep(f"{self._name}/output.log", _log(output, "was ended by the supervisor"))
        self._evidence.keep_json(f"{self._name}/report.json", report)
        if self._folder and self._evidence.scratch:
            request_recorder_dumps(self._folder, self._evidence.scratch)

    def _examine_end(self, output: bytes) -> Report:
        stop, returncode = self._stop_signal(), self._job.returncode
        how = f"was told to stop by {stop}" if stop or returncode is None else describe_end(returncode)
        log = _log(output, how)
        kept = self._evidence.keep(f"{self._name}/output.log", log)
        if self._told and returncode == 0 and not stop:
            self._evidence.discard(f"{self._name}/evidence.json")
        if stop or returncode == 0:
            report = Report(verdict="unclear" if stop else "healthy", headline=f"the job {how}")
        else:
            report = self._diagnose(self._folder if kept else None, log, how)
        self._evidence.keep_json(f"{self._name}/report.json", report)
        return report

    def _diagnose(self, folder: str | None, log: bytes, how: str) -> Report:
        """Just as `explain` would later. With no folder to read, the log alone will do."""

        def judge(_: None) -> Report:
            # Loaded here, so that the job's start does not wait for it.
            from gpudoctor.collect.files import read_inputs
            from gpudoctor.diagnose.verdict import judge_attempts

            return judge_attempts(read_inputs([folder or self._evidence.spill("output.log", log)]))

        [report] = map_in_children(judge, [None], _SECONDS_TO_DIAGNOSE)
        if isinstance(report, Report):
            return report
        gap = Gap("the job's output", str(report), "run `gpudoctor explain` on the job's log")
        return Report(verdict="failed", headline=f"the job {how}", gaps=[gap])

    def _stop_signal(self) -> str | None:
        """Dying of a signal that we passed on is obedience too."""
        fatal = -(self._job.returncode or 0)
        signum = self._signals.stop or (fatal if fatal in self._signals.passed_on else None)
        return describe_signal(signum) if signum else None

    def _progress(self, output: bytes) -> Progress:
        stood_still = self._job.patience.seconds if self._job.patience.is_hung else 0.0
        return Progress(
            position=read_position(output),
            checkpoints=checkpoint_digests(self._plan.command, self._evidence.made_at),
            working_seconds=self.seconds - stood_still,
        )

    def _clear_up(self) -> str | None:
        obstacle = self._job.clear_up()
        self._evidence.gaps.extend(self._job.lost_output())
        self._sweep()
        return obstacle

    def _sweep(self) -> None:
        if self._folder:
            remove_empty_crash_files(self._folder)


def _log(output: bytes, how: str) -> bytes:
    return output + f"gpudoctor: the job {how}\n".encode()
