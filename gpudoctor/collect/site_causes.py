"""Load a site's causes from their file."""

import os
import stat

from gpudoctor.causes.site import add_site_causes
from gpudoctor.causes.site_file import read_site_causes
from gpudoctor.model.errors import UserError
from gpudoctor.probes.deadline import NoAnswer, in_child
from gpudoctor.readers.text.decoding import decode

_SECONDS_TO_READ = 5.0
_MOST_BYTES = 128 * 1024  # It travels to other nodes with each request.


class LeftOut(UserError):
    """The file was not read, through no fault in its text. A command can go on without it."""


def load_site_causes(path: str, *, inherited: bool) -> None:
    """`inherited` is for a path from the environment, which a job may have handed to a script of root's."""
    try:
        data = in_child(lambda: _read(path, only_roots=inherited and os.geteuid() == 0), _SECONDS_TO_READ)
    except NoAnswer as error:
        raise LeftOut(f"cannot read {path} ({error})", "check its mount") from error
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror})", "name a TOML file of causes") from error
    if len(data) > _MOST_BYTES:
        raise UserError(f"{path} is over {_MOST_BYTES >> 10} KiB", "name a TOML file of causes")
    add_site_causes(read_site_causes(decode(data), path))


def _read(path: str, only_roots: bool) -> bytes:
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if only_roots and (status.st_uid != 0 or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)):
            raise LeftOut(f"others than root can write to {path}", "name it with --causes if you trust it")
        return file.read(_MOST_BYTES + 1)
