"""What can be wrong with a node's GPUs and their holders."""

from gpudoctor.causes.entry import Cause

CAUSES: tuple[Cause, ...] = ()
