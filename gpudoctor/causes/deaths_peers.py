"""Deaths that involve other ranks: meeting them, reaching them, and waiting for them."""

from gpudoctor.causes.entry import Cause
from gpudoctor.causes.line_sign import LineSign, signs

_DISTRIBUTED = r"(?i)gloo|c10d|TCPStore|NCCL|Dist\w+Error|RuntimeError: (?:Connection|Broken)|MPI|Rendezvous"
_MEETING = (
    r"rendezvous|init_process_group|_new_process_group_helper|_store_based_barrier|distributed\.py:initialize"
)
_IN_TORCH_DISTRIBUTED = r"torch/distributed/|parallel/distributed\.py"
_JAX_START_UP = r"\[Init\]|_register|PjRT_Client_Connect|[Tt]opology"
_FROM_A_PEER = "Read that peer's log, in case it died; then check the link with `ibstat` on both ends."
_JAX_EXIT = (
    "Some of JAX's processes began to exit while others had not finished. Read the log of the one named: if it "
    "exited early, its error is above this line there."
)
_DEEP_EP = (
    "DeepEP's kernels gave up on a member of their expert group: read the other ranks' logs for an earlier "
    "error, or for a slow compile. Its numbers count within that group; in 'timeout check failed', a thread "
    "whose value is not 0 is a member that had not arrived."
)
_TRAP = r"(?i)launch.?fail"  # A kernel that gives up traps, and CUDA reports that as a launch failure.
_NPU_ERROR = (
    r"ACL stream synchronize failed|(?:NPU|OPS) function error"  # torch_npu gives the reason lines later.
)
_FIND_THE_MISSING = (
    "Find what the missing rank was doing: run the job under `gpudoctor run`, or `gpudoctor why-hang` while it "
    "hangs. Look for work that only some ranks do: uneven data, logging or saving on rank 0, branches on data."
)
_HCCL = "Read the other ranks' logs for an earlier error. If a rank is only slow, raise {}."

CAUSES = (
    Cause(
        code="port-in-use",
        kind="death",
        title="The rendezvous port was taken",
        doing="could not listen on its port",
        explanation="Another process already listens on the job's port: a second job on the node, or what is "
        "left of an earlier one.",
        remedies=(
            "Choose a free port (--master-port, or --standalone on one node), or find the listener with `ss "
            "-ltnp`.",
            "End the leftovers of earlier jobs with `gpudoctor reap`.",
        ),
        restart="never",
        fault_of="environment",
        explains=("rendezvous-failed",),
        lines=(
            # With c10d rendezvous every agent on the host tries to listen, and the losers carry on.
            LineSign(
                "server socket has failed to ",
                r"\[[WE][\d :.]* socket\.cpp.*(?:in use|listen on any)",
                "hint",
                overrides=True,
            ),
            LineSign("server socket has failed to listen", r"^(?!.*(?:EACCES|ermission denied))"),
            *signs("cause", "ddress already in use", "EADDRINUSE"),
            LineSign("is already in use", r"(?i)(?<![a-z])port"),
        ),
    ),
    Cause(
        code="network-error",
        kind="death",
        title="The network between ranks failed",
        doing="hit a network fault",
        explanation="A link, adapter or route between nodes failed, or NCCL chose an interface that does not "
        "reach the other nodes. The ranks that report it are only the ones that were using it.",
        remedies=(
            "Check the link on both hosts (`ibstat`, `ip link`, dmesg), and restart without the bad node.",
            "Set NCCL_SOCKET_IFNAME and NCCL_IB_HCA to interfaces that reach every node, and test with "
            "nccl-tests.",
        ),
        restart="yes",
        fault_of="environment",
        lines=(
            LineSign("NET/IB", r"(?i)async (?:fatal )?event.*(?:port err|fatal|catastrophic|link down)"),
            # Retries also run out, and requests are flushed, when the process at the other end has died.
            LineSign("Got completion", r"(?:status=|error )(?:5\b|IBV_WC_WR_FLUSH)", "echo"),
            LineSign("Got completion", r"NET/|vendor.err", "vague", remedy=_FROM_A_PEER),
            LineSign("NET/OFI", r"completed with error|Error: ", "vague", remedy=_FROM_A_PEER),
            *signs("vague", "ransport retry count", "IBV_WC_RETRY_EXC_ERR"),
            LineSign("Call to ibv_", r"WARN.*failed|^Call to ibv_\w+ failed", "vague"),
            LineSign("no socket interface found", restart_helps=False),
            LineSign("Unable to find address for", restart_helps=False),
            LineSign("No route to host", r"NCCL|socket(?:Start|Poll|Progress|Wait)|gloo"),
            LineSign("Network is unreachable", r"NCCL|socket(?:Start|Poll|Progress|Wait)|gloo"),
            LineSign(
                "Connection timed out",
                r"NCCL WARN|socket(?:Start|Poll|Progress|Wait)|gloo.*(?:Read|Write|writev)",
                "vague",
            ),
            LineSign("socketStartConnect", "failed|exceeded", "vague"),
            LineSign("Link down", r"mlx5|eth\d|ib\d", "hint"),
            LineSign("Link is Down", weight="hint"),
        ),
    ),
    Cause(
        code="rendezvous-failed",
        kind="death",
        title="The ranks never all met",
        doing="never joined the job",
        explanation="Starting up, ranks meet at a store on the first node. Some never got there: they failed "
        "or were never started, the world size is wrong, or the address cannot be reached from their node.",
        remedies=(
            "Check that every node started, with the same MASTER_ADDR, port and world size, and read the log "
            "of the one that is missing.",
            "Test the port from another node with `nc -zv HOST PORT`; raise the timeout if nodes start "
            "minutes apart.",
        ),
        restart="yes",
        fault_of="environment",
        awaited="never joined the job",
        lines=(
            *signs(
                "timeout",
                "client socket has timed out",
                "client socket has failed to connect to any",
                "RendezvousTimeoutError",
                "Timed out initializing process group",
                "connectFullMesh failed",
                "connect() timed out",
                "The worker group startup timed out",
            ),
            LineSign("waiting for clients", r"(?i)timed out|clients joined", "timeout"),
            LineSign("store->get", r"(?i)timeout|timed out", "timeout"),
            LineSign("wait timeout after", weight="timeout"),
            LineSign("Socket Timeout", weight="timeout"),
            LineSign(
                "RendezvousConnectionError",
                weight="timeout",
                inside="create_backend|create_handler|_create_tcp_store",
            ),
            LineSign("Barrier timed out", _JAX_START_UP, "timeout"),
            LineSign("CoordinationService/RegisterTask", weight="timeout"),
            LineSign(
                "connect with a different incarnation",
                remedy="One of JAX's processes was restarted alone. Restart them all together.",
            ),
            *(
                LineSign(
                    text, weight="timeout", remedy=_HCCL.format("HCCL_CONNECT_TIMEOUT"), echoes=_NPU_ERROR
                )
                for text in ("Getting socket times out", "Communication_Error_Get_Socket")
            ),
            LineSign(
                "DEADLINE_EXCEEDED",
                r"^(?!.*Barrier timed out).*(?:RegisterTask|[Cc]oordinat|connect)",
                "timeout",
            ),
            LineSign(
                "Error",
                r"(?i)timed? ?out|refused|not known|resol|No route|unreachable",
                "timeout",
                inside=_MEETING,
            ),
            LineSign("network addresses of", "cannot be retrieved", "hint"),
        ),
    ),
    Cause(
        code="collective-timeout",
        kind="death",
        waits_for="peers",
        title="A collective timed out",
        doing="never arrived at a collective",
        explanation="Ranks waited in a collective until their timeout. Those that report it had arrived, so "
        "they are victims; the culprit is a rank that had not, and its own log is usually silent.",
        remedies=(
            _FIND_THE_MISSING,
            "Keep flight-recorder dumps: TORCH_NCCL_TRACE_BUFFER_SIZE=2000 TORCH_NCCL_DUMP_ON_TIMEOUT=1.",
        ),
        restart="yes",
        awaited="did not arrive at a collective, and the others timed out",
        lines=(
            LineSign(
                "failed to pass monitoredBarrier", r"Ranks? (?P<ranks>\d[\d, ]*) failed to pass", "timeout"
            ),
            LineSign("didn't join collective", r"\[(?P<ranks>\d[\d, ]*)\] (?:finished|didn't)", "timeout"),
            *signs(
                "timeout",
                "aught collective operation timeout",
                "timed out in blocking wait",
                "Timeout at NCCL work",
                "successfully reached monitoredBarrier",
                "timed out in monitoredBarrier",
                "Application timeout caused pair closure",
                "Operation timed out!",
            ),
            # From torch 2.15. curl and others use the first one's words too.
            LineSign("Operation timed out after", r"\[TC\]|WorkNCCL\.cpp", "timeout"),
            LineSign("Aborting process on rank", r"due to timeout\b", "timeout"),
            *signs("timeout", "NCCL operation timed out", "Work timed out during finalize"),
            LineSign(
                "Timed out waiting ", r"waiting \d+ms for (?:recv|send)", "timeout", remedy=_FIND_THE_MISSING
            ),
            LineSign("before timing out", "ran for", "timeout"),
            LineSign("Barrier timed out", "DEADLINE_EXCEEDED", "timeout"),
            LineSign("Termination timeout for", weight="timeout"),
            LineSign("Megascale detects a hang", weight="timeout"),
            # Each thread of the barrier reports one member, and those with 0 had arrived.
            LineSign("DeepEP timeout check failed", r"value = 0\b", "hint", overrides=True),
            LineSign("DeepEP ", r"DeepEP [\w ():-]{0,50}timeout", "timeout", remedy=_DEEP_EP, echoes=_TRAP),
            *(
                LineSign(text, weight="timeout", remedy=_HCCL.format("HCCL_EXEC_TIMEOUT"), echoes=_NPU_ERROR)
                for text in ("the Notify register times out", "hccl fftsplus task timeout")
            ),
            LineSign("stalled for longer than", "Will shutdown", "timeout"),
            *signs("hint", "dump signal due to a collective timeout", "Received a global dump signal"),
        ),
    ),
    Cause(
        code="peer-died",
        kind="death",
        title="A peer went away",
        doing="closed its connections",
        explanation="A connection to another process of the job closed. That process failed first, and the "
        "reason is in its own output or its node's logs, which were not among the inputs.",
        remedies=(
            "Collect the output of every rank and node, with each node's dmesg, and pass it all to "
            "`gpudoctor explain`.",
        ),
        restart="yes",
        awaited="went away, and nothing here says why",
        lines=(
            *signs(
                "echo",
                "Connection closed by peer",
                "Connection closed by remote peer",
                "remote process exited or there was a network error",
                "ncclRemoteError",
                "ailed to recv, got 0 bytes",
                "RendezvousConnectionError",
                "RendezvousClosedError",
                "Socket closed",
                "Socket unexpectedly closed",
                "stopped sending heartbeats",
                "Horovod has been shut down",
                "DUE TO NODE FAILURE",
                "Node failure on",
                "lost communication with a remote daemon",
                "actor died unexpectedly",
                "The actor is dead",
                "error raised in its creation task",
                "A worker died or was killed",
                "NodeDiedError",
                "WorkerCrashedError",
                "missed too many heartbeats",
                "another task died",
                "detected fatal errors",
            ),
            *(
                LineSign(text, _DISTRIBUTED, "echo")
                for text in (
                    "Connection reset by peer",
                    "Broken pipe",
                    "Connection refused",
                    "connection abort",
                )
            ),
            LineSign(
                "Error",
                "Connection reset|Broken pipe|Connection closed",
                "echo",
                inside=_IN_TORCH_DISTRIBUTED,
            ),
            LineSign("died unexpectedly", r"(?i)worker|engine", "echo"),
            LineSign("Barrier timed out", "Id: Shutdown", "echo", overrides=True, remedy=_JAX_EXIT),
            LineSign(
                "heartbeat timeout. This indicates",
                r"[Tt]ask[ :](?P<ranks>\d+) heartbeat",
                "echo",
                overrides=True,
            ),
        ),
    ),
)
