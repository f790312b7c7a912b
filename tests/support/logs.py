"""The casebook: short model-written logs, each under a line `#### name verdict cause ranks`."""

import re
from typing import NamedTuple

from gpudoctor.collect.files import read_inputs
from gpudoctor.diagnose.verdict import judge_attempts
from tests.support.cli import DATA


class Case(NamedTuple):
    name: str
    text: str
    answer: tuple


def parse_answer(verdict, cause, ranks):
    return verdict, None if cause == "-" else cause, [int(rank) for rank in re.findall(r"\d+", ranks)]


def answer_of(report):
    # A hang that a timeout ended has both hung and failed.
    return report.verdict.replace("hung", "failed"), report.cause, report.culprit_ranks


def explain(*paths):
    return judge_attempts(read_inputs(paths))


def _cases():
    for book in sorted((DATA / "casebook").glob("*.txt")):
        for page in re.split(r"(?m)^#### ", book.read_text(encoding="utf-8"))[1:]:
            heading, _, text = page.partition("\n")
            name, verdict, cause, ranks = heading.split()
            yield Case(name, text, parse_answer(verdict.replace("hung", "failed"), cause, ranks))


CASES = list(_cases())
