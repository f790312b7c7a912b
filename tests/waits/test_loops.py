"""A loop that sleeps between its rounds may poll in vain, or work slowly. From outside the two look alike."""

import pytest
from msgspec.structs import replace

from gpudoctor.diagnose.verdict.judge import judge
from gpudoctor.model.evidence import Evidence, Member
from gpudoctor.model.stacks import CounterSample, Frame, Syscall, Thread
from tests.corpus.looks import read_answers

LIBRARY = "/usr/lib/python3.11"
LINE = Frame("<module>", "/job/train.py", 7)
CONDITION = Frame("wait", f"{LIBRARY}/threading.py", 331)
NAP = [LINE], Syscall("clock_nanosleep", timed=True, seconds_left=20.0)
EVENT = [CONDITION, Frame("wait", f"{LIBRARY}/threading.py", 629), LINE], Syscall("futex", timed=True)
QUEUE = [CONDITION, Frame("get", f"{LIBRARY}/queue.py", 180), LINE], Syscall("futex", timed=True)


def thread(place, wakes):
    counters = [CounterSample(0.0, slices=0), CounterSample(2.0, slices=wakes)]
    return Thread(tid=10, main=True, frames=place[0], syscall=place[1], counters=counters)


def job(*threads):
    rest = [replace(sample, slices=0) for sample in threads[0].counters]
    member = Member(rank=0, pid=10, threads=list(threads), other_threads=rest)
    return Evidence(window=2.0, world_size=1, members=[member])


@pytest.mark.parametrize("place", [NAP, EVENT, QUEUE])
@pytest.mark.parametrize("wakes", [0, 1, 40])
def test_a_loop_that_wakes_is_stalled_without_proof_and_may_be_slow_work(place, wakes):
    report = judge(job(thread(place, wakes)))
    assert (report.verdict, report.proof) == ("hung", None)
    assert ("works slowly" in " ".join(report.findings[0].inferred)) == (wakes > 0)


@pytest.mark.parametrize("look", ["demo/endless_poll", "plain/deadlock_beside_heartbeat"])
def test_a_hang_beside_a_loop_claims_only_what_was_seen(look):
    report = judge(read_answers()[look].evidence())
    assert report.verdict == "hung" and "did more than wake briefly" in report.findings[0].evidence[0]
