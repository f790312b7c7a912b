"""Find the long words that were drawn at random, as keys are, and that nothing shows to be public."""

import re

_SHORTEST_KEY = 20
_LONG_WORD = re.compile(rf"(?<![\w+/.~-])[\w+/.~-]{{{_SHORTEST_KEY},}}={{0,2}}", re.ASCII)
_RUN = re.compile(r"[A-Za-z\d]+")
_ONE_CASE_KEY = re.compile(r"(?=\D*\d)(?=\d*\D)(?:[a-z\d]{24,}|[A-Z\d]{24,})")
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_SHORTEST_RUN = 12
_FEWEST_PIECES = 7
# A name such as `Wav2Vec2ConformerForCTC` changes its case or kind less often than chance does.
_LONGEST_MEAN_PIECE = 2.9

# A path, a file's name, an address in memory, a C++ symbol or a MIG device.
_NOT_A_KEY = re.compile(r"[./~]|.*\.[a-z][a-z\d]{0,10}\.?$|0x|_Z|MIG-")
# A commit and a key may both be 40 hex digits, so only the words before them tell.
_PUBLIC_THING = (
    r"u?u?id|commit|rev(?:ision)?|git|version|sha\d*|md5|hash|digest|checksum|container|job|run|actor|task"
    r"|node|worker|host(?:name)?|addr(?:ess)?|endpoint|name|dir|path|folder|file"
)
_CALLED_PUBLIC = re.compile(rf"(?:(?:(?<![A-Za-z])(?i:{_PUBLIC_THING})|[a-z]I[Dd])\W{{0,4}}|@)$")
_LEAD = 24  # Characters.


def replace_random_words(text: str, mask: str, before: str = "") -> str:
    """`before` leads up to `text`, and may say what its first word is."""

    def replacement(found: re.Match[str]) -> str:
        word = found[0]
        lead = f"{before} {text[max(0, found.start() - _LEAD) : found.start()]}"
        if word.startswith("//") and lead.endswith(("http:", "https:")):  # A webhook's key is in its path.
            return "/".join(mask if _is_jumbled(part) else part for part in word.split("/"))
        is_public = _NOT_A_KEY.match(word) or _CALLED_PUBLIC.search(lead[-_LEAD:])
        return mask if not is_public and _is_random(word) else word

    return _LONG_WORD.sub(replacement, text)


def _is_random(word: str) -> bool:
    if "/" in word:  # Base64 has slashes, and so has a relative path with a hash in it.
        return _is_jumbled(word)
    return _is_jumbled(word) or any(map(_is_a_key_of_one_case, _RUN.findall(word)))


def _is_a_key_of_one_case(run: str) -> bool:
    """A name has a number or two in it, as `resnet50` has. A key has them all through."""
    return bool(_ONE_CASE_KEY.fullmatch(run)) and len(_PIECE.findall(run)) >= _FEWEST_PIECES


def _is_jumbled(word: str) -> bool:
    runs = [
        run
        for run in _RUN.findall(word)
        if len(run) >= _SHORTEST_RUN and run not in (run.lower(), run.upper())
    ]
    return len(word) >= _SHORTEST_KEY and bool(runs) and _has_short_pieces(word)


def _has_short_pieces(word: str) -> bool:
    pieces = _PIECE.findall(word)
    return sum(map(len, pieces)) < _LONGEST_MEAN_PIECE * len(pieces)
