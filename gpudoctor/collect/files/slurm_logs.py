"""Find a Slurm job's logs: from the controller, from accounting, or by their names."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator

from gpudoctor.model.errors import UserError
from gpudoctor.probes.deadline import NoAnswer, in_child
from gpudoctor.probes.remote.slurm import NoSlurm, ask_slurm, check_job_id

_SECONDS_TO_SEARCH = 15.0
_PATH_FIELD = re.compile(r"^ +(StdOut|StdErr|WorkDir)=(.*)$", re.MULTILINE)
_WORD_FIELD = re.compile(r"\b(JobId|ArrayJobId|ArrayTaskId|JobName|UserId)=([^\s(]*)")
_PATTERN = re.compile(r"%([0-9]{0,2})([%A-Za-z])")
_FIELD_BY_LETTER = {"j": "JobId", "A": "ArrayJobId", "a": "ArrayTaskId", "x": "JobName", "u": "UserId"}
_ACCOUNTED = {
    "JobIDRaw": "JobId",
    "JobID": "Shown",
    "User": "UserId",
    "JobName": "JobName",
    "WorkDir": "WorkDir",
}

Record = dict[str, str]


def find_logs(job: str) -> list[str]:
    check_job_id(job)
    records = _from_controller(job) or _from_accounting(job)
    if len(records) > 1 and any("ArrayTaskId" in record for record in records):
        raise UserError(f"Slurm job {job} is an array", f"name one task, as in {job}_0")
    try:
        paths = in_child(lambda: _search(job, records), _SECONDS_TO_SEARCH)
    except NoAnswer as error:
        raise UserError(f"the folder of job {job}'s log does not answer", "check its mount") from error
    if paths:
        return paths
    named = next((record["StdOut"] for record in records if record.get("StdOut")), None)
    where = (
        f"its log {named} is not here"
        if named
        else "neither Slurm nor a file name here tells where its log is"
    )
    raise UserError(f"cannot explain Slurm job {job}: {where}", "name the log, or run this where it is")


def _from_controller(job: str) -> list[Record]:
    """It forgets a job some minutes after its end."""
    try:
        blocks = ask_slurm("scontrol", "show", "job", job).split("\n\n")
    except NoSlurm:
        return []
    records = (dict(reversed(_WORD_FIELD.findall(block) + _PATH_FIELD.findall(block))) for block in blocks)
    return [record for record in records if record]


def _from_accounting(job: str) -> list[Record]:
    # Only Slurm 24.05 and later record where the output went.
    for fields in (_ACCOUNTED | {"StdOut": "StdOut", "StdErr": "StdErr"}, _ACCOUNTED):
        with contextlib.suppress(NoSlurm):
            table = ask_slurm("sacct", "-nPX", f"--jobs={job}", f"--format={','.join(fields)}")
            rows = (line.split("|") for line in table.splitlines())
            return [
                _with_array(dict(zip(fields.values(), row, strict=True)))
                for row in rows
                if len(row) == len(fields)
            ]
    return []


def _with_array(record: Record) -> Record:
    array, _, task = record["Shown"].partition("_")
    return record | {"ArrayJobId": array, "ArrayTaskId": task} if task else record


def _search(job: str, records: list[Record]) -> list[str]:
    named = (
        path for record in records for pattern in _patterns(record) for path in sorted(glob.glob(pattern))
    )
    if found := [path for path in dict.fromkeys(named) if os.path.isfile(path)]:
        return found
    # 4242_7 is another job than 4242, and so is 14242.
    name = re.compile(rf"(?<![0-9])(?<![0-9]_){re.escape(job)}(?!_?[0-9]).*\.(?:out|err|log)$")
    folders = [glob.escape(record["WorkDir"]) for record in records if record.get("WorkDir")] or ["."]
    for depth in ("", "*/"):
        paths = sorted({path for folder in folders for path in glob.glob(f"{folder}/{depth}*{job}*")})
        if found := [path for path in paths if name.search(os.path.basename(path)) and os.path.isfile(path)]:
            return found
    return []


def _patterns(record: Record) -> Iterator[str]:
    """Slurm leaves some of a name's % patterns unexpanded. Those for a node, step or task match any."""

    def value(found: re.Match[str]) -> str:
        width, letter = found.groups()
        known = {"ArrayJobId": record.get("JobId", ""), **record}.get(_FIELD_BY_LETTER.get(letter, ""))
        if letter == "J":
            return f"{record.get('JobId', '')}*"
        if known and known.isdecimal():
            return known.zfill(int(width or 0))
        if known:
            return glob.escape(known)
        return "%" if letter == "%" else "*"

    for stream in ("StdOut", "StdErr"):
        if name := record.get(stream):
            yield os.path.join(glob.escape(record.get("WorkDir", "")), _PATTERN.sub(value, glob.escape(name)))
