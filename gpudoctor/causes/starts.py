"""Why a job of several nodes does not start. `why-hang` finds these in a job that waits, and `preflight` before."""

from gpudoctor.causes import start_codes as codes
from gpudoctor.causes.entry import Cause
from gpudoctor.causes.remedy import Remedy
from gpudoctor.model.facts import Facts

_RIGHT_VALUE = Remedy(
    condition="the right value is known", text="Start the job again, with {setting} on {host}."
)
_RIGHT_INTERFACE = Remedy(
    condition="one interface faces the other nodes",
    text="Set GLOO_SOCKET_IFNAME={interface} and NCCL_SOCKET_IFNAME={interface} on {host}.",
)

CAUSES: tuple[Cause, ...] = (
    Cause(
        code=codes.NODE_MISSING,
        kind="start",
        title="A node of the job is not there",
        explanation="The others wait for it. Its launcher was never started, has not been yet, or has exited.",
        remedies=("Start the launcher on the missing node. If it was started, its log says why it left.",),
        remedies_if=(
            Remedy(
                condition="the node is known",
                text="Start the launcher on {host}. If it was started, run `gpudoctor explain` on its log.",
            ),
        ),
        restart="yes",
    ),
    Cause(
        code=codes.DUPLICATE_NODE_RANK,
        kind="start",
        title="Two nodes have the same rank",
        explanation="All wait for the number that nobody has. Under srun, $SLURM_NODEID is 0 everywhere if the "
        "batch script expands it.",
        remedies=("Give each node its own --node-rank, counting from 0, or each process its own RANK.",),
        remedies_if=(_RIGHT_VALUE,),
        restart="never",
    ),
    Cause(
        code=codes.UNLIKE_WORLD_SIZE,
        kind="start",
        title="The nodes disagree on how many they are",
        explanation="Those that expect more wait for a node that does not exist.",
        remedies=("Give every node the same --nnodes, or every process the same WORLD_SIZE.",),
        remedies_if=(_RIGHT_VALUE,),
        restart="never",
    ),
    Cause(
        code=codes.UNLIKE_RUN_ID,
        kind="start",
        title="The nodes have different run ids",
        explanation="One store serves many jobs, and keeps them apart by --rdzv-id. $RANDOM differs on each node.",
        remedies=("Give every node the same --rdzv-id.",),
        remedies_if=(_RIGHT_VALUE,),
        restart="never",
    ),
    Cause(
        code=codes.WRONG_MASTER_PORT,
        kind="start",
        title="The nodes have different master ports",
        explanation="Some dial a port on which the master does not listen.",
        remedies=("Choose the port once, and give it to every node.",),
        remedies_if=(_RIGHT_VALUE,),
        restart="never",
    ),
    Cause(
        code=codes.WRONG_MASTER_ADDRESS,
        kind="start",
        title="The master's address does not lead to the master",
        explanation="It is mistyped, is localhost, or is a name that some node does not know or "
        "takes for another machine.",
        remedies=("Give every node an address of the first node that all of them can reach.",),
        remedies_if=(
            Remedy(
                condition="torchrun gave the ranks that name",
                needs=Facts(named_by_launcher=True),
                text="Make the name resolve on {host}, or start the master's torchrun with --local-addr {address}.",
            ),
            _RIGHT_VALUE,
        ),
        restart="never",
    ),
    Cause(
        code=codes.MASTER_UNREACHABLE,
        kind="start",
        title="The master is not reached at an address beyond the nodes' subnets",
        explanation="The address is mistyped or out of date, or it is that of a service, a load balancer or NAT "
        "that does not forward the port. The nodes cannot show which.",
        remedies=("Check what that address leads to, or give every node an address of the master's own.",),
        remedies_if=(
            Remedy(
                condition="torchrun gave the ranks that name",
                needs=Facts(named_by_launcher=True),
                text="Check what that name leads to on {host}, or start the master's torchrun with "
                "--local-addr {address}.",
            ),
            Remedy(
                condition="the master's own address is known",
                text="If a service or NAT should lead from there to the master, check that it forwards the port. "
                "Otherwise start the job again, with {setting} on {host}.",
            ),
        ),
        restart="once",
    ),
    Cause(
        code=codes.NO_MASTER,
        kind="start",
        title="No node takes itself for the master",
        explanation="The store is opened by node 0, or with --rdzv-backend c10d by the node that knows the "
        "endpoint for its own name. Here every node waits for another to do it.",
        remedies=("Number the nodes from 0, and give 0 to the one that has the master's address.",),
        remedies_if=(
            _RIGHT_VALUE,
            Remedy(
                condition="the endpoint is no node's own",
                text="If a service or NAT leads from {address} to a node, start that node with --rdzv-conf "
                "is_host=1. Otherwise give --rdzv-endpoint a node's own name.",
            ),
        ),
        restart="never",
    ),
    Cause(
        code=codes.MASTER_PORT_TAKEN,
        kind="start",
        title="Another program holds the master's port",
        explanation="The master cannot listen there and exits, and the other nodes talk to the wrong program.",
        remedies=("Choose another port.",),
        remedies_if=(
            Remedy(
                condition="the port is known",
                text="Choose another port, or see who holds this one with `ss -ltnp sport = :{port}` on {host}.",
            ),
        ),
        restart="once",
    ),
    Cause(
        code=codes.MASTER_PORT_BLOCKED,
        kind="start",
        title="The master's port cannot be reached",
        explanation="The master listens, but a firewall, a security group or a missing route keeps a node out.",
        remedies=("Open the master's port to the job's nodes.",),
        remedies_if=(
            Remedy(
                condition="the nodes are known",
                text="Let TCP port {port} through the firewall {route}. The ranks will then need every high port too.",
            ),
        ),
        restart="never",
    ),
    Cause(
        code=codes.PEER_PORTS_BLOCKED,
        kind="start",
        title="The ranks' own ports cannot be reached",
        explanation="After the master's port, gloo and NCCL connect on ports that the kernel picks at random.",
        remedies=("Open all ports of net.ipv4.ip_local_port_range between the job's nodes.",),
        remedies_if=(
            Remedy(
                condition="the nodes are known",
                text="Let all TCP ports of net.ipv4.ip_local_port_range through the firewall {route}.",
            ),
        ),
        restart="never",
    ),
    Cause(
        code=codes.LOOPBACK_HOST_NAME,
        kind="start",
        title="A node awaits its peers on a loopback address",
        explanation="gloo listens where the node's host name points, or on 127.0.0.1 if that is not the node. "
        "Debian and Ubuntu put the name on 127.0.1.1.",
        remedies=("Give the host name its real address in /etc/hosts, or set GLOO_SOCKET_IFNAME.",),
        remedies_if=(
            Remedy(
                condition="one interface faces the other nodes",
                text="Set GLOO_SOCKET_IFNAME={interface} on {host}, or give the host name its real address in "
                "/etc/hosts.",
            ),
        ),
        restart="never",
    ),
    Cause(
        code=codes.WRONG_INTERFACE,
        kind="start",
        title="A node awaits its peers on the wrong interface",
        explanation="gloo or NCCL has chosen, or was given, an interface that the other nodes cannot reach, such "
        "as Docker's bridge.",
        remedies=("Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to the interface that joins the nodes.",),
        remedies_if=(_RIGHT_INTERFACE,),
        restart="never",
    ),
    Cause(
        code=codes.LARGE_PACKETS_LOST,
        kind="start",
        title="Packets of full size are lost",
        explanation="Something between the nodes has a smaller MTU than they have, and drops what is larger. The "
        "ranks connect, and hang at their first large message.",
        remedies=(
            "Lower the nodes' MTU to that of the path, or raise it on the switch or tunnel between them.",
        ),
        restart="once",
    ),
    Cause(
        code=codes.NODES_DIFFER,
        kind="start",
        title="A node is not like the others",
        explanation="Ranks with different versions or settings of NCCL may choose different protocols, and then "
        "fail or hang. Other differences seldom stop a job, but make one node slow or its log hard to line up.",
        remedies=("Make the odd node like the others, or leave it out of the job.",),
    ),
    Cause(
        code=codes.ALL_REDUCE_FAILED,
        kind="start",
        title="A test all-reduce fails, hangs or gives wrong sums",
        explanation="The nodes reach each other over TCP, so the fault is in an installation, a GPU or the fabric. "
        "If it works without P2P, suspect ACS, the IOMMU or NVLink; if without InfiniBand, the adapter or its port.",
        remedies=("Run `gpudoctor check` on the nodes that are named, and leave them out until they pass.",),
        remedies_if=(
            Remedy(
                condition="it works with a transport switched off",
                text="Run the job with {setting} for now, which is slower, and `gpudoctor check` on {host} to find "
                "the fault.",
            ),
        ),
    ),
    Cause(
        code=codes.SLOW_LINK,
        kind="start",
        title="A node or link is much slower than the others",
        explanation="A job runs at the pace of its slowest link. This one has under a quarter of the usual speed.",
        remedies=(
            "Run `gpudoctor check` there, see whether something else loads it, or leave the node out.",
        ),
    ),
)
