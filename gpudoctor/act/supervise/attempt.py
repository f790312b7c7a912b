"""One attempt of a supervised job: run it, keep its evidence, and say how it ended."""

import signal
import time
from collections.abc import Generator, Iterator

import msgspec

from gpudoctor.act.notify import make_alert, notify
from gpudoctor.act.supervise.evidence_folder import EvidenceFolder, has_crash_file, remove_empty_crash_files
from gpudoctor.act.supervise.job_environment import armed_environment, request_recorder_dumps
from gpudoctor.act.supervise.memory_record import MEMORY_FILE
from gpudoctor.act.supervise.relay import reader_has_gone
from gpudoctor.act.supervise.running_job import RunningJob, Supervisor
from gpudoctor.act.supervise.watcher import Observation
from gpudoctor.causes.death_codes import LOSS_NAN
from gpudoctor.collect.saved import encode_evidence
from gpudoctor.diagnose.supervision.memory_alerts import alert_text, is_worth_an_alert
from gpudoctor.diagnose.verdict.without_evidence import report_stop, report_success, report_unread_failure
from gpudoctor.diagnose.waits.printed import bad_loss_warnings
from gpudoctor.injob.children import describe_end, describe_signal, exit_status
from gpudoctor.model.alerts import Event
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.findings import Gap
from gpudoctor.model.memory_report import MemoryNews
from gpudoctor.model.output import Output
from gpudoctor.model.report import Report
from gpudoctor.model.run_end import END_FILE, OUTPUT_FILE, EndRecord, end_line
from gpudoctor.model.stall import StallState
from gpudoctor.model.supervision import AttemptEnd, AttemptProgress, Notice, RunEvent
from gpudoctor.model.wording import duration
from gpudoctor.probes.deadline import map_in_children
from gpudoctor.probes.job.checkpoints import checkpoint_digests
from gpudoctor.readers.logs.live_output import read_position, read_rank_statuses, sample_of
from gpudoctor.readers.text.secrets import mask_command

_SECONDS_BETWEEN_SWEEPS = 300.0
_SECONDS_TO_DIAGNOSE = 25.0
_UNARMED = Gap(
    "crash stacks and flight-recorder dumps",
    "no rank has loaded gpudoctor's start-up hook",
    "keep PYTHONPATH, and in a container also mount gpudoctor and the evidence folder at their own paths",
)
_STANDSTILLS: dict[StallState | None, str] = {
    "hung": "has been hung",
    "waiting": "has been waiting",
    "unclear": "has shown no clear progress",
    "suspended": "has been suspended",
    "prompt": "has waited at a prompt",
    "phase": "has been in one checkpoint or compile",
}


class SupervisedAttempt:
    def __init__(self, supervisor: Supervisor, evidence: EvidenceFolder, number: int) -> None:
        self._number = number
        self._alerted = False  # Of the present standstill.
        self._arming_checked = False
        self._told_of_bad_loss = self._told_of_growth = False
        self._plan, self._signals = supervisor.plan, supervisor.signals
        self._spare = supervisor.children.spared.add
        self._evidence = evidence
        self._name = f"attempt-{number}"
        self._folder = evidence.begin(self._name)
        self._observation: Observation | None = None
        self._told: set[tuple[StallState | None, bool]] = set()  # Of the present standstill.
        self.started_at, self.seconds = time.time(), 0.0
        environment = armed_environment(self._plan, number, self._folder, evidence.scratch)
        self._job = RunningJob(supervisor, environment, evidence.scratch)

    def see_through(self) -> Generator[RunEvent, None, AttemptEnd]:
        started = time.monotonic()
        yield from self._watch()
        self.seconds = time.monotonic() - started
        ended_by_us = self._job.alive and self._job.limits.exhausted
        if ended_by_us and self._observation:
            yield Notice(f"{self._standing()}; saving the evidence and ending it")
            # Taken first, because what a job prints as we end it is no evidence.
            output, report = self._job.output(), self._observation.report
            self._keep_standstill(output, report)
            yield report
            yield Notice(end_line(self._number, EndRecord(ended_by_supervisor=True), report))
            obstacle = self._clear_up()
            yield from self._alert_stall(report)
        else:
            if self._job.returncode == 0 and not self._stop_signal():
                yield from self._job.let_go()
            obstacle = self._clear_up()
            output = self._job.output()
            end = EndRecord(returncode=self._job.returncode, stop_signal=self._stop_signal())
            report = self._examine_end(output, end)
            yield from self._alert_bad_loss(report)
            if self._job.returncode and not self._stop_signal():
                yield Notice(f"the job {describe_end(self._job.returncode)}")
                yield report
            yield Notice(end_line(self._number, end, report))
        status = 1 if self._job.returncode is None else exit_status(self._job.returncode)
        may_restart = (ended_by_us or status != 0) and not self._stop_signal()
        if _lost_its_reader(status, output):
            obstacle = obstacle or "nothing reads the job's output any more"
        return AttemptEnd(
            status=status,
            report=report,
            progress=self._progress(output) if may_restart else AttemptProgress(),
            ended_by_us=ended_by_us,
            stop_signal=self._stop_signal(),
            rank_statuses=read_rank_statuses(output) if may_restart else frozenset(),
            obstacle=obstacle,
        )

    def _watch(self) -> Iterator[Notice]:
        limits, swept = self._job.limits, time.monotonic()
        for observation in self._job.watch():
            if isinstance(observation, MemoryNews):
                yield from self._alert_growth(observation)
                continue
            self._observation = observation
            yield from self._check_arming(observation.evidence)
            yield from self._alert_bad_loss(observation.report)
            news = limits.stall.state, limits.is_hung
            if self._told and not limits.stall.state:
                self._told.clear()
                self._alerted = False
                self._evidence.discard(f"{self._name}/evidence.json")
                yield Notice("the job is making progress again")
            elif limits.worth_telling and news not in self._told and not limits.exhausted:
                self._told.add(news)
                self._keep_observation()  # Now, in case the watchdog or the scheduler ends the job first.
                fate = (
                    "it is left running (see --stall-limit)"
                    if limits.limit is None
                    else f"it will be ended after {duration(limits.limit)}"
                )
                yield Notice(f"{self._standing()}: {observation.report.headline}; {fate}")
                if limits.stall.state != "phase":  # A long checkpoint or compile is moving.
                    yield from self._alert_stall(observation.report)
            if time.monotonic() - swept > _SECONDS_BETWEEN_SWEEPS:
                swept = time.monotonic()
                self._sweep()

    def _alert_growth(self, news: MemoryNews) -> Iterator[Notice]:
        if not self._told_of_growth and is_worth_an_alert(news, bool(read_position(self._job.last_output()))):
            self._told_of_growth = True
            self._evidence.keep(f"{self._name}/{MEMORY_FILE}", encode_evidence([news.history]))
            yield Notice(alert_text(news.report))
            yield from self.alert("memory", alert_text(news.report), news.report)

    def _check_arming(self, evidence: Evidence) -> Iterator[Notice]:
        """Warn once if the ranks run without our hook, as in a container that lacks its folder or PYTHONPATH."""
        pythons = (one for one in evidence.members if any(thread.frames for thread in one.threads))
        ranks = [one.inner_pid or one.pid for one in pythons if one.role == "rank"]
        if self._arming_checked or not (ranks and self._folder):
            return
        self._arming_checked = True
        if _UNARMED in self._evidence.gaps or has_crash_file(self._folder, ranks):
            return
        self._evidence.gaps.append(_UNARMED)
        yield Notice(f"{_UNARMED.why}, so {_UNARMED.what} will be missing; {_UNARMED.fix}")

    def alert(self, event: Event, summary: str, report: Report) -> Iterator[Notice]:
        """Run the --notify command, if there is one."""
        if not self._plan.notify:
            return
        command = mask_command(self._plan.command)
        alert = make_alert(event, summary, report, self._evidence.path, command, self._number)
        if problem := notify(self._plan.notify, alert, on_fork=self._spare):
            yield Notice(problem)

    def _alert_stall(self, report: Report) -> Iterator[Notice]:
        if not self._alerted:
            self._alerted = True
            yield from self.alert("stalled", f"{self._standing()}: {report.headline}", report)

    def _alert_bad_loss(self, report: Report) -> Iterator[Notice]:
        warning = next(
            (one for one in report.findings if (one.code, one.severity) == (LOSS_NAN, "warning")), None
        )
        if warning and not self._told_of_bad_loss:
            self._told_of_bad_loss = True
            yield Notice(warning.summary)
            yield from self.alert(LOSS_NAN, warning.summary, report)

    def _standing(self) -> str:
        limits = self._job.limits
        stall, length = limits.stall, duration(limits.seconds)
        if stall.state == "hung" and not limits.is_hung:
            return f"the job has seemed hung for {length}, but {stall.last_work}"
        return f"the job {_STANDSTILLS[stall.state]} for {length}"

    def _keep_observation(self) -> None:
        if self._observation and self._observation.evidence.members:
            self._evidence.keep(f"{self._name}/evidence.json", encode_evidence([self._observation.evidence]))

    def _keep_standstill(self, output: bytes, report: Report) -> None:
        self._keep_observation()
        self._keep_output(output, EndRecord(ended_by_supervisor=True))
        self._evidence.keep_json(f"{self._name}/report.json", report)
        if self._folder and self._evidence.scratch:
            request_recorder_dumps(self._folder, self._evidence.scratch)

    def _keep_output(self, output: bytes, end: EndRecord) -> bool:
        """Write the output and the record of its end. Return whether both were written."""
        files = _output_files(output, end)
        return all(self._evidence.keep(f"{self._name}/{name}", data) for name, data in files.items())

    def _examine_end(self, output: bytes, end: EndRecord) -> Report:
        stop, returncode = end.stop_signal, end.returncode
        how = _describe(end)
        kept = self._keep_output(output, end)
        if self._told and returncode == 0 and not stop:
            self._evidence.discard(f"{self._name}/evidence.json")
        if stop:
            report = report_stop(how)
        elif returncode == 0:
            report = report_success(how)
            report.findings += bad_loss_warnings([Output(OUTPUT_FILE, [sample_of(output, time.time())])])
        else:
            files = _output_files(output, end)
            if memory := self._job.memory_at_death():
                files[MEMORY_FILE] = encode_evidence([memory])
                kept = kept and self._evidence.keep(f"{self._name}/{MEMORY_FILE}", files[MEMORY_FILE])
            report = self._diagnose(self._folder if kept else None, files, end)
        self._evidence.keep_json(f"{self._name}/report.json", report)
        return report

    def _diagnose(self, folder: str | None, files: dict[str, bytes], end: EndRecord) -> Report:
        """Judge the attempt as `explain` would later. With no folder to read, its `files` alone will do."""

        def judge(_: None) -> Report:
            # Loaded here, so that the job's start does not wait for it.
            from gpudoctor.collect.files.attempts import read_inputs
            from gpudoctor.diagnose.verdict.attempts import judge_attempts

            if folder:
                return judge_attempts(read_inputs([folder]))
            paths = [self._evidence.spill(name, data) for name, data in files.items()]
            return judge_attempts(read_inputs(paths))

        [report] = map_in_children(judge, [None], _SECONDS_TO_DIAGNOSE)
        if isinstance(report, Report):
            return report
        return report_unread_failure(_describe(end), str(report))

    def _stop_signal(self) -> str | None:
        """The signal that told us to stop, or one that we passed on and that the job died of."""
        fatal = -(self._job.returncode or 0)
        signum = self._signals.stop or (fatal if fatal in self._signals.passed_on else None)
        return describe_signal(signum) if signum else None

    def _progress(self, output: bytes) -> AttemptProgress:
        stood_still = self._job.limits.seconds if self._job.limits.is_hung else 0.0
        return AttemptProgress(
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


def _lost_its_reader(status: int, output: bytes) -> bool:
    """Whether the job met a broken pipe, and it was that of our own output."""
    met_broken_pipe = status == 128 + signal.SIGPIPE or b"Broken pipe" in output
    return met_broken_pipe and reader_has_gone()


def _describe(end: EndRecord) -> str:
    """Completes "the job ..."."""
    if end.ended_by_supervisor:
        return "was ended by the supervisor"
    if end.stop_signal or end.returncode is None:
        return f"was told to stop by {end.stop_signal}"
    return describe_end(end.returncode)


def _output_files(output: bytes, end: EndRecord) -> dict[str, bytes]:
    """The output with a last line for people, which a report can cite, and the same fact as a record."""
    if output and not output.endswith(b"\n"):
        output += b"\n"
    return {
        OUTPUT_FILE: output + f"gpudoctor: the job {_describe(end)}\n".encode(),
        END_FILE: msgspec.json.encode(end) + b"\n",
    }
