"""Say how a log ends that holds no failure. One that only stops is no proof that the job is well."""

from gpudoctor.model.failures import Failures
from gpudoctor.model.logs import LastWords
from gpudoctor.model.report import Report
from gpudoctor.model.wording import log_time

_QUOTED_LINES = 3


def describe_quiet_end(last_words: LastWords) -> str:
    if last_words.stage == "finished":
        return "the job finished, with no failure"
    if last_words.stage == "wound-up":
        return "the log ends as a finished job's does, with no failure"
    if last_words.stage == "idle":
        return "the log stops with the server idle"
    return f"the log stops{_after_progress(last_words)}; the job may have ended, hung or gone on since"


def describe_open_end(last_words: LastWords) -> str:
    if last_words.stage == "troubled":
        return f"the log stops{_after_progress(last_words)}, and its last lines hint at trouble"
    if last_words.stage == "starting" and last_words.lines:
        return "the log stops with no failure, and with no sign that the work began"
    return "there is no failure here, and no sign that the job finished"


def _after_progress(last_words: LastWords) -> str:
    step = f" after {last_words.step}" if last_words.step else ""
    time = f" (last progress at {log_time(last_words.time)})" if last_words.time else ""
    return step + time


def add_ending(report: Report, failures: Failures) -> None:
    """Note how far the job had got, and quote the end of a log that gave no other line to cite."""
    last_words = failures.last_words
    report.stage = last_words.stage
    if report.verdict != "healthy":
        quoted = [last_words.progress] if failures.stop and last_words.progress else []
    elif last_words.progress and last_words.stage == "working":
        quoted = [last_words.progress, *last_words.lines[-_QUOTED_LINES:]]
    else:
        quoted = last_words.lines[-_QUOTED_LINES:]
    report.last_lines = sorted(dict.fromkeys(quoted), key=lambda line: line.line or 0)
