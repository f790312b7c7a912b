"""Tell words that state an ending from words that only mention one, as code, a setting or a promise does."""

import re

# A traced or copied command, a comment, or a call that prints.
_CODE = re.compile(
    r"^\s*\++ \S|^\s*(?:#|//) (?!.*#\s*$)|(?:^|[;&|({]|\bthen|\bdo)\s*(?:echo|printf) |\w\(f?[\"']"
)
_OPEN_QUOTE = re.compile(r"(?<!\w)f?([\"'])(?:(?!\1).)*$")
# Structured loggers quote what they say, under one of these keys.
_MESSAGE_KEY = re.compile(r"\b(?:msg|message|event|text|log)[\"']? ?[:=] ?$")
_CLAUSE_END = re.compile(r"[,.;!|] | - | so ")
_UNREAL = re.compile(
    r"\b(?:if|when|once|until|unless|whether|will|would|should|must|to be|no|not|cannot"
    r"|estimated|expected|remaining)\b|n't\b"
)
_DENIED = re.compile(r"\w*(?:\?|[\"']? ?[:=] ?(?:false|no|none|null|0)\W*$|[ :]+[\d.]+ ?%(?! \w))")


def is_code(text: str) -> bool:
    return bool(_CODE.search(text, 0, 400))


def is_stated(words: re.Match[str]) -> bool:
    """Whether the line in which `words` were found, in lower case, says that they have come true."""
    line, before = words.string, words.string[: words.start()]
    if is_code(line) or _DENIED.match(line, words.end()):
        return False
    if (quote := _OPEN_QUOTE.search(before)) and not _MESSAGE_KEY.search(before, 0, quote.start()):
        end_of_a_key = f"{quote[1]}:"  # As in a summary that is printed as a dict.
        return line.startswith(end_of_a_key, words.end()) or end_of_a_key in words[0]
    return not _UNREAL.search(_CLAUSE_END.split(before)[-1] + words[0])
