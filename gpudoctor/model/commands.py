"""The commands that we suggest. They are printed, and never run."""

import shlex
from typing import NewType

# For the few that need a shell's own syntax, such as a pipe. Whoever makes one quotes what goes into it.
ShellLine = NewType("ShellLine", str)
Command = list[str] | ShellLine


def as_typed(command: Command) -> str:
    """The line that a person would type, which is also how JSON and other nodes carry a command."""
    return command if isinstance(command, str) else shlex.join(command)


def words_of(line: str) -> list[str] | None:
    """The words that `as_typed` made a line from. None if it needs a shell."""
    try:
        words = shlex.split(line)
    except ValueError:
        return None
    return words if shlex.join(words) == line else None
