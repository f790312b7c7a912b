"""Replace hosts, users, addresses and folders, each with the same stand-in wherever it appears."""

import ipaddress
import re
from collections.abc import Iterable

from gpudoctor.frameworks.registry.signs import path_patterns

_WORD = r"[^\W_]+"
# Every Linux machine has these, so they tell nothing about this one.
_COMMON_WORDS = (
    "bin data dev etc home lib local mnt nfs opt proc root run scratch shm srv sys tmp usr var venv cgroup slice "
    "scope job step user localhost pid pipe socket pts tty none python python3 bash sh torchrun stdin string "
    "csv json jsonl lock log out err pt pth safetensors tar txt"
)
_PARTS = (
    # A library's files, and the name of a file of code, are what a stack is read by.
    r"(?P<kept>(?:(?:site|dist)-packages|lib(?:64)?/python\d)\S*|[\w.+-]+\.(?:pyx?|so[.\d]*)(?![\w./-])"
    # After one dash, a value may follow the flag at once, as in `-pPASSWORD`.
    r"|(?<!\S)(?:--[A-Za-z][\w-]*|-[A-Za-z]{1,2}\b)"
    r"|^<[\w .-]+>$|/torchinductor_(?=[^/]+/\w\w/)|(?<=/)\w\w(?=/\w{52}\.py))",
    r"(?P<ipv4>(?<![\d.])\d{1,3}(?P<dot>[.-])\d{1,3}(?P=dot)\d{1,3}(?P=dot)\d{1,3}(?!\d))",
    r"(?P<ipv6>(?<![\w:])[\da-f]{0,4}(?::[\da-f]{0,4}){2,7}(?![\w:.]))",
    r"(?P<home>(?<=/home/)[^/\s]+)",
)
# In a sentence: a path, a login, a name with a domain, or a list such as `n[01-16]`.
_NAME_IN_PROSE = r"\S*(?:/|@|\w\.\w|\w\[\d|::)\S*"
# In a job's output or source: a whole path, a login or an address. Any other word may be code.
_NAME_IN_TEXT = r"(?<![\w)\]])/[\w./+-]+|[\w.-]+@[\w.-]+|\d+(?:\.\d+){3}"
_RESERVED_OCTETS = range(240, 255)  # No network uses these, so a stand-in is nobody's address.


class Pseudonyms:
    """A word is kept only if it is known to be public. Numbers are kept too."""

    def __init__(self, hosts: Iterable[str], users: Iterable[str]) -> None:
        machines = (host for host in hosts if host and not host[0].isdigit() and host != "localhost")
        self._known = _numbered("user", users) | _numbered(
            "node", (one.partition(".")[0] for one in machines)
        )
        names = "|".join(map(re.escape, sorted(self._known, key=len, reverse=True))) or "(?!)"
        known = rf"(?P<known>(?<![^\W_])(?:{names})(?![^\W_]))"
        self._in_name = re.compile("|".join((*_PARTS, known, _WORD)), re.IGNORECASE)
        self._in_prose = re.compile(f"{_NAME_IN_PROSE}|{known}", re.IGNORECASE)
        self._in_text = re.compile(f"{_NAME_IN_TEXT}|{known}", re.IGNORECASE)
        patterns = re.sub(r"\\.", " ", " ".join(path_patterns()))
        self._public = set(re.findall(_WORD, f"{patterns} {_COMMON_WORDS}"))
        self._words: dict[str, str] = {}
        self._networks: dict[tuple[str, ...], dict[str, int]] = {}

    def name(self, text: str) -> str:
        """Return a path, address, host or command line with a stand-in for each private word."""
        return self._in_name.sub(self._stand_in, text)

    def prose(self, text: str) -> str:
        """Return one of our own sentences, with a stand-in for each name in it."""
        return self._in_prose.sub(lambda found: self.name(found[0]), text)

    def text(self, line: str) -> str:
        """Return a line of the job's, with a stand-in for what is plainly a name."""
        return self._in_text.sub(lambda found: self.name(found[0]), line)

    def _stand_in(self, found: re.Match[str]) -> str:
        text = found[0]
        if found["ipv4"]:
            return found["dot"].join(self._ipv4(text.split(found["dot"])))
        if found["ipv6"]:
            return self._ipv6(text)
        if found["known"] or found["home"]:
            return self._known.get(text.lower()) or self._word(text)
        return text if found["kept"] or text.isdecimal() or text in self._public else self._word(text)

    def _word(self, word: str) -> str:
        return self._words.setdefault(word, f"name{len(self._words) + 1}")

    def _ipv4(self, octets: list[str]) -> list[str]:
        """Only the network changes, so addresses that shared a subnet still do."""
        first, second, *rest = octets
        if first in ("0", "127"):
            return octets
        reserved = _RESERVED_OCTETS[self._index(first, within=("ipv4",)) % len(_RESERVED_OCTETS)]
        return [str(reserved), str(self._index(second, within=("ipv4", first))), *rest]

    def _ipv6(self, text: str) -> str:
        try:
            address = ipaddress.IPv6Address(text)
        except ValueError:  # Such as a time of day.
            return text
        if address.is_loopback or address.is_unspecified:
            return text
        network, machine = address.exploded[:19], address.exploded[19:]
        start = (
            "fe80::" if address.is_link_local else f"2001:db8:{self._index(network, within=('ipv6',)):x}::"
        )
        return f"{start}{self._index(machine, within=('ipv6', network)) + 1:x}"

    def _index(self, part: str, within: tuple[str, ...]) -> int:
        parts = self._networks.setdefault(within, {})
        return parts.setdefault(part, len(parts))


def _numbered(kind: str, names: Iterable[str]) -> dict[str, str]:
    return {
        name: f"{kind}{number}" for number, name in enumerate(sorted(set(map(str.lower, names))), start=1)
    }
