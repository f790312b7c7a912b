"""Parse fuser's command line, which no option library can: `-9` and `-TERM` are flags."""

import signal
from collections.abc import Sequence

from msgspec import Struct

from gpudoctor.model.errors import UserError

_LONG = {"--verbose": "v", "--all": "a", "--silent": "s", "--user": "u", "--kill": "k", "--interactive": "i"}
_HINT = "gpudoctor fuser takes -v, -a, -s, -u, -k, -i and -SIGNAL; use psmisc's fuser for the rest"


class FuserFlags(Struct):
    letters: set[str]
    signal: int
    names: list[str]


def parse_fuser_flags(words: Sequence[str]) -> FuserFlags:
    flags = FuserFlags(set(), signal.SIGKILL, [])
    for position, word in enumerate(words):
        if word == "--":
            flags.names += words[position + 1 :]
            break
        if word in _LONG:
            flags.letters.add(_LONG[word])
        elif word.startswith("-"):
            _add_cluster(word, flags)
        else:
            flags.names.append(word)
    if not flags.names:
        raise UserError("no device was named", "try `gpudoctor fuser -v /dev/nvidia*`")
    if {"a", "s"} <= flags.letters:
        raise UserError("-a cannot be used with -s", "choose one")
    if ports := [name for name in flags.names if name.endswith(("/tcp", "/udp")) and name[0] != "/"]:
        raise UserError(f"{ports[0]} is a port, not a device", "use psmisc's fuser for sockets")
    return flags


def _add_cluster(word: str, flags: FuserFlags) -> None:
    """`-kv`, `-TERM` or `-k9`. To fuser, -4 and -6 are versions of IP."""
    rest = word[1:].lstrip("".join(_LONG.values()))
    flags.letters.update(word[1 : len(word) - len(rest)])
    if not rest and word != "-":
        return
    if (
        rest.isascii()
        and rest.isdigit()
        and rest[0] not in "46"
        and len(rest) < 3
        and int(rest) < signal.NSIG
    ):
        flags.signal = int(rest)
    elif (name := f"SIG{rest.removeprefix('SIG')}") in signal.Signals.__members__:
        flags.signal = signal.Signals[name]
    else:
        raise UserError(f"{word} is not supported", _HINT)
