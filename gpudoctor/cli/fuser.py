"""`gpudoctor fuser`"""

import contextlib
import sys
from typing import Annotated

import typer

from gpudoctor.act.reap.safe_kill import Handle
from gpudoctor.cli.fuser_flags import FuserFlags, parse_fuser_flags
from gpudoctor.collect.node.file_users import find_file_users
from gpudoctor.collect.node.selection import PathStalled
from gpudoctor.model.errors import UserError
from gpudoctor.model.findings import Exit
from gpudoctor.model.process import Process
from gpudoctor.render.fuser import print_file, print_heading, say
from gpudoctor.render.terminal import harmless

EXAMPLES = ["gpudoctor fuser -v /dev/nvidia*", "gpudoctor fuser -k -TERM /dev/nvidia0"]
# With -h as an option, click would find it inside fuser's own clusters of flags.
SETTINGS = {"ignore_unknown_options": True, "help_option_names": ["--help"]}
_FOUND, _NONE_FOUND = 0, 1  # fuser's exit statuses.


def command(
    words: Annotated[list[str] | None, typer.Argument(metavar="[-vasuki] [-SIGNAL] DEVICE...")] = None,
) -> None:
    """Stand in for fuser on device files, in scripts.

    \b
      -v  a table with user, access and command    -k  signal every holder (SIGKILL)
      -a  list unused devices too                  -i  ask before each signal
      -s  print nothing                            -SIGNAL  send this one instead
      -u  add each holder's user

    Pids go to stdout and the rest to stderr. As with fuser, the exit status is 0 if a device is in use
    (with -k: if a signal was sent), and otherwise 1. It is 3 instead of 1 if the search could not be finished.
    -k ends live jobs too; `gpudoctor reap` does not.
    """
    try:
        status = _run(parse_fuser_flags(words or []))
    except UserError as error:
        say(f"gpudoctor: {harmless(str(error))}\n")
        status = Exit.UNCLEAR if isinstance(error, PathStalled) else _NONE_FOUND
    raise typer.Exit(status)


def _run(flags: FuserFlags) -> int:
    files, gaps, finished = find_file_users(flags.names)
    for file in files:
        if not file.exists:
            say(f"Specified filename {harmless(file.path)} does not exist.\n")
    silent, verbose = "s" in flags.letters, "v" in flags.letters
    listed = [file for file in files if file.users or "a" in flags.letters]
    if listed and verbose and not silent:
        print_heading()
    signalled = 0
    for file in listed:
        if not silent:
            print_file(file, verbose=verbose, with_users="u" in flags.letters)
        if "k" in flags.letters:
            signalled += sum(_signal(user.process, flags) for user in file.users)
    for gap in [] if silent else gaps:
        say(harmless(f"Not seen: {gap.what}: {gap.why}.") + "\n")
    succeeded = signalled > 0 if "k" in flags.letters else any(file.users for file in files)
    if succeeded:
        return _FOUND
    return _NONE_FOUND if finished else Exit.UNCLEAR


def _signal(process: Process, flags: FuserFlags) -> bool:
    with contextlib.closing(Handle(process.pid, process.start_ticks)) as handle:
        if "i" in flags.letters:
            say(f"Kill process {process.pid} ? (y/N) ")
            if not (sys.stdin and sys.stdin.readline().lower().startswith("y")):
                return False
        try:
            handle.send(flags.signal)
        except PermissionError as error:
            say(f"Could not kill process {process.pid}: {error.strerror}\n")
            return False
        except ProcessLookupError:
            return False
    return True
