"""Real two-rank torch jobs must end with the weights of an undisturbed run."""

import json
import re
import socket
import sys
from pathlib import Path

import pytest

from tests.support.cli import GPUDOCTOR, gpudoctor_json
from tests.support.jobs import TORCHRUN, Jobs

TRAINING = Path(__file__).parent.parent / "support" / "training.py"
LAUNCH = [*TORCHRUN, "--standalone", "--nproc-per-node", "2"]


def weights(output):
    return re.search(r"^weights (\w+)", output, re.MULTILINE)[1]


def undisturbed_weights(folder):
    jobs = Jobs(folder)
    try:
        return weights(jobs.run(*LAUNCH, TRAINING, folder).stdout)
    finally:
        jobs.close()


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return undisturbed_weights(tmp_path_factory.mktemp("undisturbed"))


def test_run_survives_a_crash_a_sigkill_and_a_stuck_worker(jobs, undisturbed):
    supervise = [
        GPUDOCTOR,
        "run",
        "--hang-after",
        "10",
        "--restart-delay",
        "0",
        "--evidence",
        "evidence",
        "--",
    ]
    done = jobs.run(*supervise, *LAUNCH, TRAINING, jobs.folder, "crash", "sigkill", "stuck-worker")
    assert done.returncode == 0, done.stderr
    assert weights(done.stdout) == undisturbed
    assert jobs.alive() == []

    expected = [("user-exception", [1]), ("sigkill", [1]), ("dataloader-wait", [1]), (None, [])]
    table = json.loads((jobs.folder / "evidence/attempts.json").read_text())["attempts"]
    assert [(row["cause"], row["culprit_ranks"]) for row in table] == expected
    afterwards = gpudoctor_json("explain", jobs.folder / "evidence")
    assert [(row["cause"], row["culprit_ranks"]) for row in afterwards["attempts"]] == expected


def test_fork_and_monitor_survives_a_crash_and_a_sigkill(jobs, undisturbed):
    done = jobs.run(*LAUNCH, TRAINING, jobs.folder, "--fork", "crash", "sigkill")
    assert done.returncode == 0, done.stderr
    assert weights(done.stdout) == undisturbed
    assert "attempt 2 step 11" in done.stdout
    assert jobs.alive() == []


def start_ranks(jobs, source):
    """Without torchrun, so that rank 0's monitor serves the store."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    script = jobs.script("import gpudoctor\nrank = int(os.environ['RANK'])\n" + source)
    return [jobs.start(sys.executable, script, env={**shared, "RANK": str(rank)}) for rank in range(2)]


def test_a_rank_that_would_wait_for_ever_or_has_finished_restarts_too(jobs):
    ranks = start_ranks(
        jobs,
        """
gpudoctor.fork_and_monitor(max_restarts=2, restart_delay=0)
attempt = gpudoctor.attempt()
print(attempt, flush=True)
if rank == 0:
    open(f"started-{attempt}", "w").close()
    time.sleep(999 if attempt == 0 else 0)
    sys.exit()
while not os.path.exists(f"started-{attempt}"): time.sleep(0.01)
sys.exit(7)
""",
    )
    (first, complaint), (second, _) = (rank.communicate(timeout=120) for rank in ranks)
    assert first.split() == second.split() == ["0", "1", "2"]
    assert "attempt 2 failed: rank 1 exited with status 7; giving up" in complaint
    assert ranks[0].returncode != 0
    assert ranks[1].returncode == 7


def test_monitors_meet_again_after_torchrun_restarts_them(jobs):
    script = jobs.script(
        """
import gpudoctor
gpudoctor.fork_and_monitor(max_restarts=1, restart_delay=0)
import torch.distributed as dist
dist.init_process_group("gloo")
os.write(1, b"%d\\n" % gpudoctor.attempt())
dist.barrier()
os._exit(1 if dist.get_rank() == 1 and gpudoctor.attempt() < 2 else 0)
"""
    )
    done = jobs.run(*LAUNCH, "--max-restarts", "1", script)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"^\d$", done.stdout, re.MULTILINE) == list("001122")
