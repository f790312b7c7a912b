"""Find the users of files exactly as fuser does: by inode, and only in each process's main thread."""

from collections.abc import Sequence
from typing import NamedTuple

from gpudoctor.collect.node.holders import scan_gaps, user_names
from gpudoctor.collect.node.selection import resolve
from gpudoctor.model.file_users import FileUser, UsedFile
from gpudoctor.model.findings import Gap
from gpudoctor.probes.deadline import leftover_gaps
from gpudoctor.probes.holders.devices import Files
from gpudoctor.probes.holders.scan import Scan, scan
from gpudoctor.probes.proc.procfs import ProcFs
from gpudoctor.readers.proc.procfs import parse_status


class FileUsers(NamedTuple):
    files: list[UsedFile]
    gaps: list[Gap]
    finished: bool  # Every process that we have the right to inspect was inspected.


def find_file_users(names: Sequence[str]) -> FileUsers:
    proc = ProcFs()
    files = resolve(names)
    wanted = Files({path: file for path, file in files if file})
    found = scan(proc, wanted, threads=False) if wanted.files else Scan()
    # fuser names the effective user, as the owner of /proc/PID does.
    uids = {
        pid: int(parse_status(proc.read(pid, "status") or b"").get("Uid", [0, -1])[1]) for pid in found.holds
    }
    users = user_names(uids.values())
    used = [
        UsedFile(
            path,
            file is not None,
            [
                FileUser(found.processes[pid], users.get(uids[pid], str(uids[pid])), hold)
                for pid in sorted(found.holds)
                for hold in found.holds[pid]
                if file and hold.device == wanted.names[file.inode]
            ],
        )
        for path, file in files
    ]
    return FileUsers(used, scan_gaps(found, proc.hides_processes()) + leftover_gaps(), not found.unfinished)
