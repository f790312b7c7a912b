"""Kubernetes and its operators."""

from gpudoctor.frameworks.registry.entry import FinishLine, Framework

FRAMEWORK = Framework(
    weak_launch_variables=("LWS_LEADER_ADDRESS",),  # Each group of a LeaderWorkerSet is a job of its own.
    finish_lines=(FinishLine("pod status: succeeded"),),
)
