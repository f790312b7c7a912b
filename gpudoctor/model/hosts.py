"""Host names as cluster people write them, and which nodes can share a line."""

import re
from collections import defaultdict
from collections.abc import Iterable

from gpudoctor.model.findings import Gap
from gpudoctor.model.wording import runs

_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,9})([^0-9]*)")
_NUMBERS = re.compile(r"[0-9]+(?:(?:\.|, | and )[0-9]+)*")
_WORD = re.compile(r"[\w.@-]+")


def fold_hosts(hosts: Iterable[str]) -> str:
    """`m3,n[01-16]`, in full: Slurm and `--hosts` both read it."""
    return ",".join(_folded(hosts))


def host_list(hosts: Iterable[str], most: int = 60) -> str:
    """The same for people, cut to about `most` characters."""
    unique = set(hosts)
    text = fold_hosts(unique)
    if len(text) > most and (cut := text.rfind(",", 0, most)) > 0:
        text = text[:cut] + ",..." + "]" * (text.count("[", 0, cut) - text.count("]", 0, cut))
    return f"{text} ({len(unique):,} nodes)" if len(unique) > 8 or "..." in text else text


def gap_group(host: str, gap: Gap) -> tuple[str, str, str]:
    """A key that is equal for the gaps of nodes that have the same trouble."""
    if gap.what in ("", host):  # The whole node, for a reason that quotes ssh or srun.
        return "", _without_particulars(host, gap.why), gap.fix
    return gap.kind or gap.what, gap.why, gap.fix


def _without_particulars(host: str, complaint: str) -> str:
    """Another program's complaint, without the host, address and step that it names."""
    return _NUMBERS.sub("", _WORD.sub(lambda word: "" if word[0] == host else word[0], complaint))


def _folded(hosts: Iterable[str]) -> list[str]:
    families: dict[tuple[str, str], set[str]] = defaultdict(set)
    words = []
    for host in set(hosts):
        if found := _LAST_NUMBER.fullmatch(host):
            families[found[1], found[3]].add(found[2])
        else:
            words.append(host)
    for (prefix, suffix), numbers in families.items():
        spans = _spans(numbers)
        words.append(f"{prefix}[{spans}]{suffix}" if len(numbers) > 1 else prefix + spans + suffix)
    return sorted(words)


def _spans(numbers: set[str]) -> str:
    """A range pads to the width of its first number, so 08-10 is one range and 8, 09 are two."""
    padded = {len(number) for number in numbers if number.startswith("0")}
    by_width: dict[int, list[int]] = defaultdict(list)
    for number in numbers:
        by_width[len(number) if len(number) in padded else 1].append(int(number))
    return ",".join(
        f"{first:0{width}}" + (f"-{last:0{width}}" if last > first else "")
        for width, values in sorted(by_width.items())
        for first, last in runs(values)
    )
