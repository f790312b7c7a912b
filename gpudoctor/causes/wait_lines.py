"""Log lines that show a wait, by the wait's code. They count only if no progress follows."""

from gpudoctor.causes.line_sign import LineSign, signs

WAIT_LINES: dict[str, tuple[LineSign, ...]] = {
    "collective-mismatch": (
        *signs(
            "timeout",
            "Detected mismatch between collectives",
            "DDP expects same model across all ranks",
            "op.preamble.length <= op.nbytes",
            "appears not to match sizes of the same param",
            "Received data size doesn't match expected size",
            "Detected a disagreement on list",
        ),
        LineSign("Message truncated", r"NCCL|MPI|received \d+ bytes", "timeout"),
        LineSign(
            "Mismatched ", r"Mismatched (?:\w+ tensor shapes|\w+ operations|data types: One rank)", "timeout"
        ),
        # An object collective took another collective's data for a size.
        LineSign("Tried to allocate more than 1EB", weight="timeout", overrides=True),
        LineSign("disagreement between rank", weight="timeout"),
    ),
    "collective-wait": (
        LineSign("missing ranks: ", r"missing ranks: (?P<ranks>\d[\d, ]*)", "wait"),
        *signs("wait", "waiting for remainder of ranks", "and may be stuck"),
    ),
    "rendezvous-wait": (
        *signs(
            "wait",
            "Waiting in store based barrier",
            "Waiting for creating a placement group",
            "is waiting for enough nodes to join",
        ),
        LineSign("client socket has failed to connect", "retrying", "wait", overrides=True),
    ),
    "file-lock": (
        LineSign("not acquired on", r"Lock \d+ not acquired", "wait"),
        *signs("wait", "aiting to acquire lock on", "Waiting for lock on", "Waiting for file lock"),
        LineSign("The file lock ", "could not be acquired", "timeout"),
    ),
    "ipc-wait": (
        *signs("wait", "No available shared memory broadcast block found", "No available block found in"),
        LineSign("RPC call to ", "timed out", "timeout"),
    ),
    "network-io": (
        *signs("wait", "entering retry loop"),
        LineSign(
            "Retrying",
            r"(?:Read|Connect)Timeout|ConnectionError|NewConnectionError|thrown while requesting",
            "wait",
        ),
    ),
    "dataloader-wait": (LineSign("_try_get_data", weight="wait"),),  # In dumps too torn to read.
    "file-io": (
        LineSign("nfs: server ", "not responding", "wait"),
        LineSign("will wait for recovery to complete", "Lustre", "wait"),
        # A rank can also block in the GPU's driver, but a DataLoader worker has only storage to block on.
        LineSign("blocked for more than", "task pt_data_worker", "wait"),
    ),
    "compile-wait": (LineSign("Very slow compile?", weight="wait"),),
    "stdin-wait": (
        LineSign("(Pdb", r"\(Pdb\+*\) ?$", "wait"),
        LineSign("ipdb>", r"ipdb> ?$", "wait"),
        LineSign("Enter your choice", r"choice: ?$", "wait"),
        LineSign("Paste an API key", weight="wait"),
        LineSign("Enter your token", weight="wait"),
        *(
            LineSign(choice, r"[\])][ :?]{0,3}$", "wait")
            for choice in ("y/N", "Y/n", "y/n", "[y]/n", "yes/no")
        ),
    ),
    "stopped": (LineSign("Stopped", r"^\[\d+\][+-]? +Stopped", "wait"),),
}
