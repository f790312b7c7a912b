"""Recover an attempt's end from gpudoctor's own sentences, where no record of it is at hand.

Release 0.1 kept no end.json in its evidence folders, and a scheduler's log holds only what we printed.
These sentences are in files that people keep, so a wording must stay here after it has changed elsewhere.
"""

import re

from gpudoctor.model.run_end import EndRecord

RESTART_NOTICE = r"gpudoctor: starting attempt \d+"
SKIM_MARKS = ("gpudoctor: (?:the job|attempt)",)

_END = re.compile(
    r"gpudoctor: (?:attempt \d+ failed: )?the job (?:exited with status (?P<status>\d{1,3})\b"
    r"|was killed by signal (?P<signal>\d{1,2})\b|was told to stop by (?P<stop>.{1,40})|was ended by the supervisor)"
)


def end_in_notice(text: str) -> EndRecord | None:
    if not (found := _END.search(text)):
        return None
    if found["status"]:
        return EndRecord(returncode=int(found["status"]))
    if found["signal"]:
        return EndRecord(returncode=-int(found["signal"]))
    if found["stop"]:
        return EndRecord(stop_signal=found["stop"])
    return EndRecord(ended_by_supervisor=True)
