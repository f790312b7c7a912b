import json
import sys

import pytest

from tests.support.cli import GPUDOCTOR


class Supervised:
    """`gpudoctor run` on a Python program, which finds its attempt's number in `attempt`."""

    def __init__(self, started):
        self._jobs = started
        self.evidence = started.folder / "evidence"

    def command(self, source, *options, python=sys.executable):
        script = self._jobs.script("attempt = int(os.environ['GPUDOCTOR_ATTEMPT'])\n" + source)
        defaults = ["--restart-delay", "0", "--evidence", self.evidence]
        return [GPUDOCTOR, "run", *defaults, *options, "--", python, script]

    def run(self, source, *options, python=sys.executable, **how):
        return self._jobs.run(*self.command(source, *options, python=python), **how)

    def start(self, source, *options, **how):
        return self._jobs.start(*self.command(source, *options), **how)

    def column(self, name):
        return [row[name] for row in json.loads((self.evidence / "attempts.json").read_text())["attempts"]]


@pytest.fixture
def supervised(jobs):
    return Supervised(jobs)
