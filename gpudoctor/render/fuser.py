"""fuser's layout. Only pids go to stdout, so the two streams are written in turns."""

import sys
from typing import TextIO

from gpudoctor.model.file_users import FileUser, UsedFile
from gpudoctor.model.holders import Hold
from gpudoctor.render.terminal import harmless

_NAME_WIDTH = 20


def say(text: str, stream: TextIO | None = None) -> None:
    print(text, end="", file=stream or sys.stderr, flush=True)


def print_heading() -> None:
    say(f"{'':{_NAME_WIDTH}} USER        PID ACCESS COMMAND\n")


def print_file(file: UsedFile, *, verbose: bool, with_users: bool) -> None:
    label = f"{harmless(file.path)}:"
    if not file.users:
        say(f"{label}\n")
    elif verbose:
        say(f"{label}\n{'':{_NAME_WIDTH}}" if len(label) > _NAME_WIDTH else f"{label:{_NAME_WIDTH}}")
        for number, user in enumerate(file.users):
            say(" " * _NAME_WIDTH if number else "")
            _print_row(user, with_users)
    else:
        say(f"{label:{_NAME_WIDTH}}")
        for user in file.users:
            say(f" {user.process.pid:5}", sys.stdout)
            say(_access(user.hold)[1:].replace(".", "") + (f"({harmless(user.user)})" if with_users else ""))
        say("\n")


def _print_row(user: FileUser, with_users: bool) -> None:
    say(f" {harmless(user.user):8} ")
    say(f" {user.process.pid:5}", sys.stdout)
    owner = f"({user.user})" if with_users else ""
    say(harmless(f" {_access(user.hold)} {owner}{user.process.name}") + "\n")


def _access(hold: Hold) -> str:
    opened = "F" if hold.writes else "f" if hold.fds else "."
    links = (link[0] if link in hold.links else "." for link in ("root", "cwd", "exe"))
    return opened + "".join(links) + ("m" if hold.mapped and "exe" not in hold.links else ".")
