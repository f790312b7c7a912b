"""Count the wrong signals that `reap` sends amid churning decoys and forced pid reuse. Needs root."""

import sys

from benchmarks.measure import show
from tests.support.pid_reuse import reap_amid_reuse
from tests.support.sandbox import can_sandbox, run_in_sandbox

ROUNDS = 1000

if __name__ == "__main__":
    if not can_sandbox():
        sys.exit("This benchmark needs root, to make a namespace with stand-in GPUs.")
    tally = run_in_sandbox(lambda: reap_amid_reuse(ROUNDS))
    detail = f"{tally.pids_reused:,} rounds, each with a reused pid"
    show("reap: signals to the wrong process", tally.wrong_signals, "", at_most=0, detail=detail)
    show("reap: orphans left alive", tally.orphans_left, "", at_most=0)
    sys.exit(bool(tally.wrong_signals or tally.orphans_left))
