"""`gpudoctor fuser`"""

import contextlib
import sys
from typing import Annotated

import typer

from gpudoctor.act.signals import Handle
from gpudoctor.collect.file_users import find_file_users
from gpudoctor.model.errors import UserError
from gpudoctor.model.file_users import UsedFile
from gpudoctor.readers.fuser_flags import FuserFlags, parse_fuser_flags
from gpudoctor.render.fuser import print_file, print_heading, say
from gpudoctor.render.terminal import harmless

EXAMPLES = ["gpudoctor fuser -v /dev/nvidia*", "gpudoctor fuser -k -TERM /dev/nvidia0"]
# With -h as an option, click would find it inside fuser's own clusters of flags.
SETTINGS = {"ignore_unknown_options": True, "help_option_names": ["--help"]}


def command(
    words: Annotated[list[str] | None, typer.Argument(metavar="[-vasuki] [-SIGNAL] DEVICE...")] = None,
) -> None:
    """Stand in for fuser on device files, in scripts.

    \b
      -v  a table with user, access and command    -k  signal every holder (SIGKILL)
      -a  list unused devices too                  -i  ask before each signal
      -s  print nothing                            -SIGNAL  send this one instead
      -u  add each holder's user

    Pids go to stdout and the rest to stderr. Exits 0 if a device is in use, and otherwise 1, as fuser
    does. -k ends live jobs too: `gpudoctor reap` ends only orphans.
    """
    try:
        in_use = _run(parse_fuser_flags(words or []))
    except UserError as error:
        say(f"gpudoctor: {harmless(str(error))}\n")
        in_use = False
    raise typer.Exit(0 if in_use else 1)


def _run(flags: FuserFlags) -> bool:
    files, gaps = find_file_users(flags.names)
    for file in files:
        if not file.exists:
            say(f"Specified filename {harmless(file.path)} does not exist.\n")
    silent, verbose = "s" in flags.letters, "v" in flags.letters
    listed = [file for file in files if file.users or "a" in flags.letters]
    if listed and verbose and not silent:
        print_heading()
    for file in listed:
        if not silent:
            print_file(file, verbose=verbose, with_users="u" in flags.letters)
        if "k" in flags.letters:
            _signal_users(file, flags)
    for gap in [] if silent else gaps:
        say(harmless(f"Not seen: {gap.what}: {gap.why}.") + "\n")
    return any(file.users for file in files)


def _signal_users(file: UsedFile, flags: FuserFlags) -> None:
    for process in (user.process for user in file.users):
        with contextlib.closing(Handle(process.pid, process.start_ticks)) as handle:
            if "i" in flags.letters:
                say(f"Kill process {process.pid} ? (y/N) ")
                if not (sys.stdin and sys.stdin.readline().lower().startswith("y")):
                    continue
            try:
                handle.send(flags.signal)
            except ProcessLookupError:
                continue
            except PermissionError as error:
                say(f"Could not kill process {process.pid}: {error.strerror}\n")
