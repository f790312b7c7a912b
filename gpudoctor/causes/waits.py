"""Why a live process stands still."""

from gpudoctor.causes.entry import Cause

CAUSES: tuple[Cause, ...] = ()
