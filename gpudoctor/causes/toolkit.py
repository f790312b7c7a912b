"""What can be wrong with a CUDA installation."""

from gpudoctor.causes.entry import Cause

CAUSES: tuple[Cause, ...] = ()
