"""why-oom on real processes."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from tests.support.cgroups import MIB, memory_cgroup
from tests.support.cli import GPUDOCTOR, gpudoctor, gpudoctor_json, wait_until
from tests.support.harm import is_unharmed
from tests.support.nodes import Nodes
from tests.support.sandbox import sandboxed

# Each job keeps to the clock, so a busy machine changes none of its rates.
PACED = """
def steps(each=0.05):
    began = time.monotonic()
    print(flush=True)
    for step in range(int(600 / each)):
        time.sleep(max(0.0, began + step * each - time.monotonic()))
        yield step
"""
LEAK = """
def main():
    losses, outputs = [], {}
    for step in steps():
        losses.append(0.5)
        outputs[f"hunter2-{step}"] = b"x" * (200 << 10) + b"y"
main()
"""
LOADING = """
class Rows:
    def __init__(self):
        self.rows = [b"x" * (500 << 10) + b"y" for _ in steps()]
Rows()
"""
COPYING = """
rows = [str(number) * 20 for number in range(600_000)]
if os.fork():
    os.wait()
for step in steps(0.1):
    sum(map(len, rows[step * 1500 : step * 1500 + 1500]))
"""
SHM = """
import mmap, tempfile
maps = []
for step in steps(0.1):
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        file.write(b"x" * (1 << 19)); file.flush()
        maps.append(mmap.mmap(file.fileno(), 0))
"""


def start(jobs, source, *before):
    job = jobs.start(
        *before, sys.executable, jobs.script(PACED + source), env={"RANK": "0", "WORLD_SIZE": "1"}
    )
    assert job.stdout.readline(), job.stderr.read()
    return job


def look_until_sure(*options):
    """A look that the machine starved may be unclear, and is then taken again."""

    def look():
        report = gpudoctor_json("why-oom", "--window", 6, *options)
        return report["verdict"] != "unclear" and report

    return wait_until(look, 300)


def test_a_leak_under_a_limit_is_named_forecast_saved_and_drawn(jobs, tmp_path):
    saved, page = tmp_path / "memory.json", tmp_path / "memory.html"
    with memory_cgroup() as cgroup:
        try:
            job = start(jobs, LEAK, *cgroup.enter)
            cgroup.set_limit(3000 * MIB)
            report = wait_until(
                lambda: (
                    (found := look_until_sure(job.pid, "--save", saved, "--html", page))["holders"] and found
                )
            )
            assert is_unharmed(job.pid)
        finally:
            jobs.close()
    assert (report["verdict"], report["cause"], report["pool"]) == ("growing", "memory-leak", "host")
    assert report["culprit_ranks"] == [0]
    assert report["bytes_per_second"] == pytest.approx(4 * MIB, rel=0.3)
    use, [holder] = report["pools"][0], report["holders"]
    assert (use["limit"], sum(use["parts"].values())) == (3000 * MIB, use["used"])
    assert report["seconds_left"] == pytest.approx((use["limit"] - use["used"]) / (4 * MIB), rel=0.4)
    assert (holder["name"], holder["kind"], holder["item_type"]) == ("outputs", "dict", "bytes")
    assert holder["source"].startswith("outputs[")
    assert "hunter2" not in saved.read_text() + page.read_text()
    assert 'class="forecast"' in page.read_text()
    explained = gpudoctor("explain", saved, "--json")
    assert (explained.returncode, json.loads(explained.stdout)) == (1, report)
    assert "`outputs` in main(), a dict of" in gpudoctor("explain", saved).stdout


def test_a_dataset_that_is_being_loaded_is_not_called_a_leak(jobs):
    pid = start(jobs, LOADING).pid

    def look():
        report = gpudoctor_json("why-oom", "--window", 3, pid)
        return "in one call of Rows.__init__()" in str(report["findings"]) and report

    assert wait_until(look, 120)["verdict"] == "unclear"


def test_a_fork_that_copies_its_parents_strings(jobs):
    report = look_until_sure(start(jobs, COPYING).pid, "--window", 12)
    assert (report["verdict"], report["cause"], report["seconds_left"]) == ("growing", "worker-copies", None)
    assert report["ceiling"] < 200 * MIB


def test_files_that_are_kept_in_shm(jobs):
    own_shm = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=2g shm /dev/shm && exec "$@"', "-"]
    if jobs.run(*own_shm, "true").returncode:
        pytest.skip("needs leave to mount a /dev/shm")
    report = look_until_sure(start(jobs, SHM, *own_shm).pid)
    assert (report["verdict"], report["pool"], report["pools"][0]["limit"]) == ("growing", "shm", 2048 * MIB)


def test_a_steady_job_is_accounted_for(jobs):
    job = start(jobs, "held = b'x' * (50 << 20)\nlist(steps())")
    report = look_until_sure(job.pid, "--window", 3)
    assert (report["bytes_per_second"], report["holders"]) == (None, [])
    [use] = [one for one in report["pools"] if one["pool"] == "host"]
    assert 50 * MIB < use["ranks"][0]["used"] < 80 * MIB


def test_bad_input():
    assert gpudoctor("why-oom", "--window", "nan").returncode == 2
    done = gpudoctor("why-oom", 2**22 + 1)
    assert (done.returncode, "there is no process" in done.stderr) == (2, True)


@sandboxed
def test_a_leak_on_one_of_two_nodes(tmp_path):
    nodes = Nodes(tmp_path, "n1", "n2")
    for rank, (host, source) in enumerate((("n1", "list(steps())"), ("n2", LEAK))):
        (tmp_path / host).mkdir()
        (tmp_path / host / "train.py").write_text("import time\n" + PACED + source)
        place = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "n1", "MASTER_PORT": "29500"}
        command = [*nodes.on(host), sys.executable, tmp_path / host / "train.py"]
        assert subprocess.Popen(command, env=os.environ | place, stdout=subprocess.PIPE).stdout.readline()
    report = wait_until(lambda: (found := look_until_sure(*nodes.options("n[1-2]")))["holders"] and found)
    assert (report["verdict"], report["culprit_ranks"], report["ranks_seen"]) == ("growing", [1], 2)
    assert (report["holders"][0]["name"], report["pools"][0]["host"]) == ("outputs", "n2")
    assert {use["host"] for use in report["pools"]} == {"n1", "n2"}


def test_a_job_that_ends_during_the_look_is_not_fine(jobs):
    job = start(jobs, "list(steps())")
    look = jobs.start(GPUDOCTOR, "why-oom", job.pid, "--window", 600, "--json")
    wait_until(lambda: len(psutil.Process(look.pid).children()) >= 3)  # One for each source.
    job.kill()
    assert (json.loads(look.stdout.read())["verdict"], look.wait()) == ("unclear", 3)


def test_the_demo_names_its_rank_and_its_list():
    report = wait_until(lambda: (found := gpudoctor_json("demo", "memory-leak"))["holders"] and found, 400)
    assert (report["cause"], report["culprit_ranks"]) == ("memory-leak", [1])
    assert (report["holders"][0]["name"], report["holders"][0]["keeps_graphs"]) == ("outputs", True)
