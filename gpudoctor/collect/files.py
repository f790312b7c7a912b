"""Evidence from what a job left behind."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

from gpudoctor.collect.inputs import Progress, natural_order, read_sources
from gpudoctor.collect.sources import Source
from gpudoctor.model.errors import UserError
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.findings import Gap
from gpudoctor.readers.job_log import LogPart
from gpudoctor.readers.log_fusion import fuse_logs
from gpudoctor.readers.prefixes import Speaker
from gpudoctor.readers.ranks import RankBook
from gpudoctor.readers.recorder_tracks import fuse_recordings

# torchrun's log tree and the evidence folder of `gpudoctor run` have a folder for each attempt.
_ATTEMPT_FOLDER = re.compile(r"(?:^|/)(?:run-(\d{1,9})/)?attempt[-_](\d{1,9})/")
_MOST_GAPS = 12


class _Attempt(Struct):
    parts: list[LogPart] = []
    sources: list[Source] = []


def read_inputs(paths: Sequence[str | os.PathLike[str]], progress: Progress | None = None) -> list[Evidence]:
    """One Evidence for each attempt, oldest first. `-` is stdin. Raises UserError if nothing can be read."""
    sources, gaps = read_sources([os.fspath(path) for path in paths], progress)
    if not sources:
        first = gaps[0]
        others = f" (nor {len(gaps) - 1} more)" if len(gaps) > 1 else ""
        raise UserError(f"cannot read {first.what}{others}: {first.why}", first.fix)
    attempts = [_evidence(attempt) for attempt in _attempts(sources)]
    gaps += [gap for source in sources for gap in source.gaps]
    if len(gaps) > _MOST_GAPS:
        gaps[_MOST_GAPS:] = [
            Gap(
                f"{len(gaps) - _MOST_GAPS:,} more files",
                "they could not be read either",
                "pass only logs and dumps",
            )
        ]
    for evidence in attempts:
        evidence.gaps += gaps
    return attempts


def _attempts(sources: list[Source]) -> list[_Attempt]:
    numbered: dict[tuple[int, int], _Attempt] = defaultdict(_Attempt)
    loose = []
    for source in sources:
        if found := _ATTEMPT_FOLDER.search(source.name):
            attempt = numbered[int(found[1] or 1), int(found[2])]
            # torchrun may have restarted within one attempt of ours; its last try is how that one ended.
            attempt.parts += [log[-1] for log in source.logs]
            attempt.sources.append(source)
        else:
            loose.append(source)
    attempts = [numbered[number] for number in sorted(numbered)]
    logs = [log for source in loose for log in source.logs]
    attempts[:0] = [_Attempt() for _ in range(max([1, *map(len, logs)]) - len(attempts))]
    for log in (log for log in logs if len(log) > 1):
        for attempt, part in zip(attempts[-len(log) :], log, strict=True):
            attempt.parts.append(part)
    # Each failure overwrites the dumps of the one before, so those that are left belong to the latest.
    latest = next(filter(_went_wrong, reversed(attempts)), attempts[-1])
    latest.parts += [log[0] for log in logs if len(log) == 1]
    latest.sources += loose
    return attempts


def _went_wrong(attempt: _Attempt) -> bool:
    return any(clue.event.fatal for part in attempt.parts for clue in part.clues)


def _evidence(attempt: _Attempt) -> Evidence:
    sources = sorted(attempt.sources, key=lambda source: natural_order(source.name))
    saved = [job for source in sources for job in source.saved]
    book = RankBook()
    for member in (member for job in saved for member in job.members if member.role == "rank"):
        book.learn(Speaker(rank=member.rank, pid=member.pid, host=member.host))
    evidence = fuse_logs(attempt.parts, book) if attempt.parts else Evidence()
    evidence.ras = [reply for source in sources for reply in source.ras]
    if recordings := [source.recording for source in sources if source.recording]:
        _add(evidence, fuse_recordings(recordings))
    return _merged(saved, evidence) if saved else evidence


def _add(evidence: Evidence, more: Evidence) -> None:
    evidence.tracks += more.tracks
    evidence.groups |= more.groups
    evidence.ras += more.ras
    evidence.gaps += more.gaps
    evidence.world_size = evidence.world_size or more.world_size


def _merged(saved: list[Evidence], files: Evidence) -> Evidence:
    evidence = saved[-1]
    _add(evidence, files)
    evidence.log = files.log or evidence.log
    known = {member.rank for member in evidence.members if member.role == "rank"}
    evidence.members += [member for member in files.members if member.rank not in known]
    return evidence
