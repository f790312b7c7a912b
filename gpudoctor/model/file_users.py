"""Who uses which file, in fuser's terms."""

from msgspec import Struct

from gpudoctor.model.holders import Hold
from gpudoctor.model.process import Process


class FileUser(Struct):
    process: Process
    user: str
    hold: Hold


class UsedFile(Struct):
    path: str
    exists: bool
    users: list[FileUser]
