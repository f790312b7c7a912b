"""Why a job ended."""

from gpudoctor.causes.entry import Cause

CAUSES: tuple[Cause, ...] = ()
