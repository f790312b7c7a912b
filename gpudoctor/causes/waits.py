"""Why a live process stands still."""

from gpudoctor.causes import waits_local, waits_peers, waits_phases

CAUSES = waits_phases.CAUSES + waits_peers.CAUSES + waits_local.CAUSES
