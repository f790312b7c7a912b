"""Every cause, by its code."""

from gpudoctor.causes import deaths, node, toolkit, waits
from gpudoctor.causes.entry import Cause

CATALOGUE: dict[str, Cause] = {
    cause.code: cause for table in (waits, deaths, node, toolkit) for cause in table.CAUSES
}
