"""Waits of an inference server."""

from gpudoctor.causes.entry import Cause

CAUSES = (
    Cause(
        code="engine-stalled",
        kind="wait",
        waits_for="signal",
        title="A server has work outstanding and completes no step",
        doing="{is} in a step that does not complete",
        explanation=(
            "The engine of an inference server has taken requests and finishes none, and nothing shows why. "
            "vLLM's /health still answers 200, and its gauges can still show no requests."
        ),
        remedies=(
            "Save the workers' stacks (`gpudoctor stacks`), and look in the server's log for a worker's "
            "exception. Then restart the server.",
            "Probe a server's health with a real request that has a deadline.",
        ),
        restart="yes",
    ),
)
