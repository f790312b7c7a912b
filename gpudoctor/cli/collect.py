"""`gpudoctor collect`: what a many-node command runs on each node. It is not for people."""

import sys

from gpudoctor.act.remote_agent import serve

EXAMPLES = ["gpudoctor why-hang --hosts 'n[01-16]'"]


def command(version: int, request: str) -> None:
    """Answer another gpudoctor's question about this node."""
    for line in serve(version, request):
        sys.stdout.write(line)
        sys.stdout.flush()
