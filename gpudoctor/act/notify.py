"""Run the user's command to tell them of an event. Nothing that it does may affect the job."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Sequence

import msgspec

from gpudoctor.model.alerts import Alert, Event
from gpudoctor.model.report import Report
from gpudoctor.probes.deadline import NoAnswer, in_child
from gpudoctor.readers.text.decoding import decode
from gpudoctor.readers.text.secrets import mask_text

SECONDS_TO_NOTIFY = 10.0
_SECONDS_TO_END_IT = 2.0
_MOST_COMPLAINT = 200


def make_alert(
    event: Event,
    summary: str,
    report: Report,
    evidence: str | None,
    command: Sequence[str] = (),
    attempt: int | None = None,
) -> Alert:
    host = socket.gethostname()
    return Alert(
        event=event,
        text=f"gpudoctor on {host}: {summary}",
        host=host,
        time=round(time.time(), 3),
        command=list(command),
        attempt=attempt,
        evidence=evidence,
        report=report,
    )


def notify(command: Sequence[str], alert: Alert) -> str | None:
    """Give the alert to the command as JSON on its input. Return what went wrong, if anything did."""
    try:
        problem = in_child(lambda: _run(command, alert), SECONDS_TO_NOTIFY + _SECONDS_TO_END_IT)
    except (OSError, NoAnswer, UnicodeError) as error:
        problem = str(error)
    return problem and f"--notify could not report the event {alert.event!r}: {problem}"


def _run(command: Sequence[str], alert: Alert) -> str | None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # A supervisor blocks the signals that it passes on.
    child = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    try:
        _, complaint = child.communicate(msgspec.json.encode(alert) + b"\n", SECONDS_TO_NOTIFY)
    except subprocess.TimeoutExpired:
        os.killpg(child.pid, signal.SIGKILL)
        return f"it was ended after {SECONDS_TO_NOTIFY:g} s"
    if child.returncode == 0:
        return None
    last_words = mask_text(decode(complaint).strip().rpartition("\n")[2])[:_MOST_COMPLAINT]
    return f"it ended with status {child.returncode}" + (f" ({last_words})" if last_words else "")
