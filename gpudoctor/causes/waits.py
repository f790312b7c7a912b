"""Why a live process stands still. Only the standard library's frames are here; others are in `frameworks/`."""

from gpudoctor.causes import waits_local, waits_peers, waits_phases, waits_servers

CAUSES = waits_phases.CAUSES + waits_peers.CAUSES + waits_local.CAUSES + waits_servers.CAUSES
