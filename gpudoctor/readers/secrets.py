"""Keep credentials out of everything that we print or save."""

import re
from collections.abc import Sequence

MASK = "***"

_NAME = r"[\w.-]{0,40}?(?:token|secret|passw(?:or)?d|passphrase|credentials?|auth|[_-]key|apikey)"
_FLAG = re.compile(rf"--?(?:{_NAME}|key|pass)", re.IGNORECASE)
_ASSIGNMENT = re.compile(
    rf"""((?:(?<![\w.-]){_NAME}["']?\s?[=:]\s?|--(?:{_NAME}|key|pass)[ =]|Bearer\ )["']?)"""
    r"""(?:Bearer )?[^\s"'&,)]+""",
    re.IGNORECASE,
)
_URL_PASSWORD = re.compile(r"(://[^/\s:@]*:)[^/\s]+(?=@)")
_URL_SIGNATURE = re.compile(r"([?&][\w-]*(?:sig|signature)=)[^\s&\"']+", re.IGNORECASE)
_KNOWN_TOKEN = re.compile(r"\b(?:hf_|gh[pousr]_|github_pat_|sk-|xox[abp]-|AKIA)(?=[a-z_-]*[A-Z\d])[\w-]{16,}")


def mask_text(text: str) -> str:
    for pattern in (_URL_PASSWORD, _URL_SIGNATURE, _ASSIGNMENT):
        text = pattern.sub(rf"\g<1>{MASK}", text)
    return _KNOWN_TOKEN.sub(MASK, text)


def mask_command(words: Sequence[str]) -> list[str]:
    return [
        MASK if _FLAG.fullmatch(before) and not word.startswith("--") else mask_text(word)
        for before, word in zip(["", *words], words, strict=False)
    ]
