"""Merge and judge a job of 16,384 ranks, beside only decoding the same evidence.

Ours starts from the compressed replies and ends with the report. The peer starts from plain JSON and keeps what it
decodes, with the garbage collector off, which is as fast as decoding gets. Each runs in a process of its own.
"""

import gc
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec

from benchmarks.measure import show
from gpudoctor.collect.cluster.fleet import read_reply
from gpudoctor.collect.cluster.observe import observe_fleet
from gpudoctor.collect.live.observe import Look
from gpudoctor.diagnose.verdict.judge import judge
from gpudoctor.model.cluster import Answers, NodeView, Reply
from gpudoctor.probes.remote.wire import pack
from tests.support.big_job import host_of, node_views

SIZES = (1024, 4096, 16384)
ROUNDS = 3


class RecordedFleet:
    """Stands where the network would be."""

    slurm_job = None

    def __init__(self, folder):
        self._replies = {path.stem: path.read_bytes() for path in sorted(folder.glob("*.wire"))}
        self.hosts = list(self._replies)
        self.slurm_components, self.runs_on = [], {}

    def check_one_node_for(self, pid):
        assert pid is None

    def ask(self, task, kind, seconds, *, hosts, on_answer):
        answers = Answers()
        for host in hosts:
            answers.by_host[host] = read_reply(self._replies[host], kind).answer
            on_answer(answers.by_host[host])
        return answers


def culprit(ranks):
    return ranks * 2 // 3


def merge_and_judge(folder, ranks):
    fleet = RecordedFleet(folder)
    start = time.process_time()
    [job] = observe_fleet(fleet, None, Look()).jobs
    report = judge(job)
    seconds = time.process_time() - start
    assert (report.verdict, report.cause, report.ranks_seen) == ("hung", "dataloader-wait", ranks), (
        report.headline
    )
    assert (report.culprit_ranks, report.chain[-1].host) == ([culprit(ranks)], host_of(culprit(ranks)))
    return seconds


def only_decode(folder, ranks):
    texts = [path.read_bytes() for path in folder.glob("*.json")]
    decoder = msgspec.json.Decoder(Reply[NodeView])
    gc.disable()
    start = time.process_time()
    replies = [decoder.decode(text) for text in texts]
    seconds = time.process_time() - start
    assert len(replies) == len(texts)
    return seconds


def measure(work, folder, ranks):
    """CPU seconds, and the peak memory of the whole process in MB."""
    command = [sys.executable, "-m", "benchmarks.scale", work.__name__, str(folder), str(ranks)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def compare(ranks):
    with tempfile.TemporaryDirectory() as name:
        folder, megabytes = Path(name), 0
        for host, view in node_views(ranks, {culprit(ranks)}):
            megabytes += (folder / f"{host}.json").write_bytes(msgspec.json.encode(Reply(view))) / 1e6
            (folder / f"{host}.wire").write_text(pack(Reply(view)))
        rounds = [
            [measure(work, folder, ranks) for work in (merge_and_judge, only_decode)] for _ in range(ROUNDS)
        ]
    ours, theirs = (statistics.median(one[side][0] for one in rounds) for side in (0, 1))
    detail = f"{ours:.2f} s against {theirs:.2f} s for {megabytes:.0f} MB"
    show(f"{ranks:,} ranks: merge and judge / only decode", ours / theirs, at_most=3, detail=detail)
    show(f"{ranks:,} ranks: peak memory", max(one[0][1] for one in rounds), " MB", at_most=1000)
    return ours / ranks


def main():
    if sys.argv[1:]:
        work, folder, ranks = sys.argv[1:]
        seconds = globals()[work](Path(folder), int(ranks))
        # Unlike ru_maxrss, this does not start at the size of the process that started us.
        peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
        print(json.dumps([seconds, int(peak) * 1024 / 1e6]))
        return
    a_rank = [compare(ranks) for ranks in SIZES]
    show(f"time a rank, at {SIZES[-1]:,} / at {SIZES[0]:,}", a_rank[-1] / a_rank[0], at_most=1.5)


if __name__ == "__main__":
    main()
