"""Turn what the user typed into files and user ids. Both look-ups can block on a sick node."""

import os
import pwd
from collections.abc import Sequence

from gpudoctor.model.errors import UserError
from gpudoctor.probes.deadline import NoAnswer, in_child
from gpudoctor.probes.holders.devices import GPU_DEVICE, FileId, identify

_SECONDS = 3.0


class PathStalled(UserError):
    """A path could not be looked up, so nothing is known of its users."""


def uid_of(user: str | None) -> int | None:
    if user is None or (user.isascii() and user.isdigit()):
        return None if user is None else int(user)
    try:
        return in_child(lambda: pwd.getpwnam(user).pw_uid, _SECONDS)
    except (KeyError, ValueError):
        raise UserError(f"there is no user '{user}'", "give a login name or a numeric id") from None
    except NoAnswer:
        raise UserError(f"looking up user '{user}' gave no answer", "give the numeric id") from None


def resolve(names: Sequence[str]) -> list[tuple[str, FileId | None]]:
    """Each name's real path, and its file if there is one."""

    def look() -> list[tuple[str, FileId | None]]:
        return [
            (os.path.realpath(name), file) if (file := identify([name]).get(name)) else (name, None)
            for name in names
        ]

    try:
        return in_child(look, _SECONDS) if names else []
    except NoAnswer:
        raise PathStalled(
            "one of those paths is on a mount that does not answer", "name only devices"
        ) from None


def named_devices(names: Sequence[str]) -> dict[str, FileId | None]:
    """A GPU device need not exist: its node may have been deleted while it was held."""
    devices = dict(resolve(names))
    for path, file in devices.items():
        # A shell passes a pattern on as it is when nothing matches it.
        if file is None and not (GPU_DEVICE.fullmatch(path) or path.startswith("/dev/nvidia")):
            raise UserError(f"{path} does not exist", "name a device such as /dev/nvidia0, or none for all")
    return devices
