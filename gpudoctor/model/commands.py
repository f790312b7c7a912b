"""Commands as words and as lines. Those that we suggest are printed, and never run."""

import shlex
from typing import NewType

from gpudoctor.model.errors import UserError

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


def split_command(option: str, command: str) -> list[str]:
    """The words of a command that the user gave to an option."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise UserError(f"{option} cannot be read ({error})", "check its quotes") from error
    if not words:
        raise UserError(f"{option} is empty", "give a command")
    return words
