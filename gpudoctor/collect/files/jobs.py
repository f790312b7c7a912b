"""Tell apart the jobs whose files lie in one folder: by their ids, and failing that by their times."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from gpudoctor.collect.files.find import natural_order
from gpudoctor.collect.files.formats import InputFile
from gpudoctor.model.logs import Event

# Slurm's own names, PBS's and Grid Engine's, and those that people give with %j or %A_%a.
_ID_IN_NAME = re.compile(
    r"^slurm-(\d+(?:_\d+)?)\b|\.[oe](\d{3,}(?:\.\d+)?)$|(?:^|[-_.])(\d{4,}(?:_\d+)?)\b.*\.(?:out|err)(?:\.\w+)?$"
)
_OF_ONE_PROCESS = re.compile(r"(?i)rank|worker|pid|node|nccl|dump|stack|spy")  # Then the number is no job's.
_ID_IN_LINE = re.compile(r"\*\*\* (?:JOB|STEP) (\d+)|StepId=(\d+)\.")
_SECONDS_BETWEEN_JOBS = 60
_TIME_ZONE_STEP = 1800  # Seconds.

Job = tuple[str | None, list[InputFile]]


def split_into_jobs(sources: Sequence[InputFile]) -> list[Job]:
    """Each job's name and files, oldest first. Files that do not show several jobs are one, without a name."""
    ids = _ids_by_stem(sources)
    jobs = _by_id(sources, ids) if len(set(ids.values())) > 1 else _by_time(sources)
    if len(jobs) < 2:
        return [(None, list(sources))]
    placed = {source.name for files in jobs.values() for source in files}
    homes = list(jobs.values())
    for source in sources:
        if source.name not in placed:
            _home_of(source, homes).append(source)
    return list(jobs.items())


def _ids_by_stem(sources: Sequence[InputFile]) -> dict[str, str]:
    """A job's stdout and stderr differ only in their suffix, and only one of them may give its id."""
    ids = {}
    for source in sources:
        if source.logs and (job_id := _id_in_name(source.name) or _id_in_lines(source)):
            ids[_stem(source)] = job_id
    return ids


def _id_in_name(path: str) -> str | None:
    name = os.path.basename(path)
    found = _ID_IN_NAME.search(name)
    if not found or (found[3] and _OF_ONE_PROCESS.search(name)):
        return None
    return found[found.lastindex or 0]


def _id_in_lines(source: InputFile) -> str | None:
    found = [match for event in _events(source) if (match := _ID_IN_LINE.search(event.citation.text))]
    return found[-1][1] or found[-1][2] if found else None


def _by_id(sources: Sequence[InputFile], ids: dict[str, str]) -> dict[str, list[InputFile]]:
    known = set(ids.values())
    jobs = defaultdict(list)
    for source in sources:
        in_path = known.intersection(re.findall(r"\d+(?:_\d+)?", source.name))
        if job_id := ids.get(_stem(source)) or min(in_path, default=None):
            jobs[job_id].append(source)
    by_id = {job_id: jobs[job_id] for job_id in sorted(jobs, key=natural_order)}
    # A log that gives no id, among several that do, is that of a job which the scheduler had no word for.
    placed = {source.name for files in jobs.values() for source in files}
    for source in sources:
        if source.name not in placed and _tells_a_whole_story(source):
            by_id.setdefault(_stem(source), []).append(source)
    return by_id


def _tells_a_whole_story(source: InputFile) -> bool:
    if _OF_ONE_PROCESS.search(os.path.basename(source.name)):
        return False
    has_worked = any(log[-1].ending.last_words.stage != "starting" for log in source.logs)
    return has_worked or any(event.raised for event in _events(source))


def _by_time(sources: Sequence[InputFile]) -> dict[str, list[InputFile]]:
    """Logs whose stretches of progress do not overlap. The ranks of one job make progress together."""
    timed = sorted(
        ((span, source) for source in sources if (span := _span(source))), key=lambda pair: pair[0]
    )
    jobs: dict[str, list[InputFile]] = {}
    name, began, ended = "", 0.0, float("-inf")
    for (start, stop), source in timed:
        if start > ended + _SECONDS_BETWEEN_JOBS and not (jobs and _in_another_zone(start - began)):
            name, began = source.name, start
        jobs.setdefault(name, []).append(source)
        ended = max(ended, stop)
    return jobs


def _in_another_zone(seconds_later: float) -> bool:
    """Whether two logs began at the same moment, by clocks that are set to different time zones."""
    off_the_step = abs(seconds_later - round(seconds_later / _TIME_ZONE_STEP) * _TIME_ZONE_STEP)
    return seconds_later < 86400 and off_the_step < _SECONDS_BETWEEN_JOBS


def _span(source: InputFile) -> tuple[float, float] | None:
    for log in source.logs:
        last_words = log[-1].ending.last_words
        if last_words.since and last_words.time and last_words.since < last_words.time:
            return last_words.since, last_words.time
    return None


def _home_of(source: InputFile, jobs: list[list[InputFile]]) -> list[InputFile]:
    """The job of a file that names none: its sibling's, its folder's, or else the latest."""
    for place in (_stem, _folder):
        beside = [files for files in jobs if any(place(one) == place(source) for one in files)]
        if len(beside) == 1:
            return beside[0]
    return jobs[-1]


def _stem(source: InputFile) -> str:
    return re.sub(r"\.(?:std)?(?:out|err|log)(?:\.\w+)?$", "", source.name)


def _folder(source: InputFile) -> str:
    return os.path.dirname(source.name)


def _events(source: InputFile) -> Iterator[Event]:
    return (one.event for log in source.logs for part in log for one in part.raw_events)
