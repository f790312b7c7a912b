"""Keep credentials out of everything that we print or save.

A credential is known by the name before it, by the program that takes it, by its prefix, or by looking random.
"""

import re
from collections.abc import Sequence

from gpudoctor.readers.text.random_words import replace_random_words

MASK = "***"

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_ENDINGS = (
    "token", "secret", "password", "passwd", "passphrase", "passcode", "credential", "credentials", "creds",
    "authorization", "cookie", "apikey", "accesskey", "secretkey", "authkey", "privatekey",
)  # fmt: skip
# These also end ordinary words, so they count only as words of their own.
_SECRET_WORDS = ("key", "pass", "pwd", "pw", "auth", "pat")
# Words that may follow the telling one, as in `SECRET_KEY_BASE`.
_SUFFIXES = ("value", "string", "data", "base", "hash", "read", "write")
# What these words mean in machine learning, by the word before them.
_ORDINARY = {
    "token": "eos bos eot pad unk sep cls mask special image audio video start end stop first last next "
    "per max min num",
    "key": "sort text label input output image target prompt answer json metric monitor cache group "
    "primary partition column dict missing unexpected rng prng",
    "pass": "forward backward fwd bwd first second single multi two per low high",
}
_NO_SECRET = ("true", "false", "none", "null", "")
_MEASUREMENT = re.compile(r"\d{1,4}\.\d{1,6}(?:ms|s)?")  # As in "time to first token: 0.3s".

_GAP = r"""(?:[ \t]+|\\?["'],\s*b?\\?["'])"""  # Between two arguments, in a shell's line or a printed list.
_NAME = r"(?<![\w.-])(?P<name>[\w.-]{2,80})"
_ASSIGNED = re.compile(rf"""{_NAME}(?:\\?["']\]?)?(?:[ \t]*(?:=>|=(?!=)|:(?!:))[ \t]*| \.{{3,}} )""")
_FLAGGED = re.compile(rf"""{_NAME}(?:(?<=\w)[ \t]+|\\?["'],\s*)(?!b?\\?["']?--)""")
_QUOTED = re.compile(r"""(?:\w{1,20}\(|\[)?[bru]?(\\?["'])(?P<value>(?:\\.|[^\n])*?)(?:\1|$)""", re.MULTILINE)
# Punctuation ends a value only where a space or another name follows, as passwords hold any of it.
_BARE = re.compile(r"""(?P<value>\S*?)(?=["',;)\]}]*(?:\s|$)|[,;&][\w-]+=|\\?["'][,\]})])""")
_REST_OF_HEADER = re.compile(r"""(?P<value>(?:=\\?"[^"\n]*"|[^"'\n])*)""")
_REST_OF_ITEM = {mark: re.compile(rf"(?P<value>[^{mark}\n]*)") for mark in "\"'"}  # Of a quoted argument.
_HEADERS = ("authorization", "cookie")  # Their values are several words.
_WHOLE_ASSIGNMENT = re.compile(r"([\w.+-]{2,80})=(.+)", re.DOTALL)
_EXPRESSION = re.compile(r"[A-Za-z_][\w.]*[(\[]")
_LOGS_IN = re.compile(r"(?i)log_?[io]n|sign_?in|auth(?!or)|connect|passw|secret|credential")
_RUNS_A_SCRIPT = re.compile(r"-[a-z]{0,3}c")

# Arguments after which a credential follows, though no name says so.
_OTHER_ARGUMENTS = r"[^|;&\n]{0,200}?"
_LEAD_IN = (
    rf"(?:\bwandb{_GAP}login(?:{_GAP}--[\w=:/.-]{{1,100}}){{0,4}}"
    rf"|\bsshpass{_GAP}-p|\blogin\b{_OTHER_ARGUMENTS}(?<![\w-])-p"
    rf"|\bredis-cli\b{_OTHER_ARGUMENTS}(?<![\w-])-a"
    rf"|\bset{_GAP}aws_(?:secret_access_key|session_token))"
)
_ENDS_IN_LEAD_IN = re.compile(rf"{_LEAD_IN}$")
_LEAD_IN_WORDS = 8
_USER_FLAG = r"(?<![\w-])(?:-u|--user|--proxy-user)"
_USER = r"(?!\d+:\d+\b)[\w.@+-]{1,80}:(?!//)"  # Docker's `--user 1000:1000` has no password.

# The first group is kept, and the rest of the match is masked.
_BY_CONTEXT = [
    re.compile(shape)
    for shape in (
        r"""(https?://)[^/\s"']+(?=@)""",  # A token may stand in place of the user.
        r"""(://[^/\s:@"']*:)(?!\d+/)[^\s"']{1,200}(?=@)""",
        r"""(?i)([?&][\w-]{0,40}(?:sig|signature|(?<=[?&])key)=)[^\s&"']+""",
        r"""(\bkey ?= ?\\?["'])(?=[\w-]*\d)[\w-]{16,}""",  # Alone, `key` is as often a dictionary's.
        r"""(hooks\.slack\.com/\w+/|discord(?:app)?\.com/api/webhooks/)[^\s"']+""",
        r"""(?i)(\bBearer )(?!token\b)[^\s"',)]+""",
        rf"""({_LEAD_IN}{_GAP})(?!-)[^\s"'`]+""",
        rf"""({_USER_FLAG}(?:=|{_GAP}["']?){_USER})[^\s"']+""",
        r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----)[\s\S]+",
    )
]
_KNOWN_TOKEN = re.compile(
    r"\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|nvapi-|wandb_v1_|pypi-|AKIA|ASIA|AIza|ya29\.)"
    r"(?=[a-z_-]*[A-Z\d])[\w-]{16,}"
    r"|\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*"  # A JSON Web Token.
)


def mask_text(text: str, *, is_code: bool = False, before: str = "") -> str:
    """`before` is the argument that comes before `text` in a command.

    In code, a call is no secret even where its result is one, as in `token = logits.argmax().item()`.
    """
    for pattern in _BY_CONTEXT:
        text = pattern.sub(rf"\g<1>{MASK}", text)
    for pattern in (_ASSIGNED, _FLAGGED):
        text = _mask_named_values(text, pattern, is_code)
    return replace_random_words(_KNOWN_TOKEN.sub(MASK, text), MASK, before)


def speaks_of_credentials(code: str) -> bool:
    """Whether a line of code logs in, or has a name that a credential could have."""
    names = re.findall(r"[A-Za-z_][\w-]*", code)
    return bool(_LOGS_IN.search(code)) or any(_is_secret_name(f"--{name}") for name in names)


def mask_command(words: Sequence[str]) -> list[str]:
    return [
        _mask_word(word, words[max(0, index - _LEAD_IN_WORDS) : index]) for index, word in enumerate(words)
    ]


def _mask_word(word: str, earlier: Sequence[str]) -> str:
    """Mask one argument. Its end is known, so a value is masked whole, whatever it holds."""
    before = earlier[-1] if earlier else ""
    if not word.startswith("--"):
        if _is_secret_flag(before) and _may_be_secret(before, word):
            return MASK
        if _ENDS_IN_LEAD_IN.search(" ".join(one[-100:] for one in earlier)):
            return MASK
    if re.fullmatch(_USER_FLAG, before) and (user := re.match(_USER, word)):
        return user[0] + MASK
    found = _WHOLE_ASSIGNMENT.fullmatch(word)
    if found and not _RUNS_A_SCRIPT.fullmatch(before):
        name, value = found.groups()
        if _is_secret_name(name) and _may_be_secret(name, value):
            return f"{name}={MASK}"
    return mask_text(word, before=before)


def _mask_named_values(text: str, introduction: re.Pattern[str], is_code: bool) -> str:
    pieces, done = [], 0
    for found in introduction.finditer(text):
        if found.start() < done or not _introduces_secret(found):
            continue
        value = _value_after(found)
        if is_code and _EXPRESSION.match(text, found.end()):
            continue
        if value and _may_be_secret(found["name"], value["value"]):
            pieces += [text[done : value.start("value")], MASK]
            done = value.end("value")
    return "".join(pieces) + text[done:]


def _introduces_secret(found: re.Match[str]) -> bool:
    if found.re is _ASSIGNED:
        return _is_secret_name(found["name"])
    in_pair = found.string.endswith(("('", '("', "(b'"), 0, found.start())  # As in ('password', 'x').
    return _is_secret_flag(found["name"]) or (in_pair and "," in found[0] and _is_secret_name(found["name"]))


def _value_after(name: re.Match[str]) -> re.Match[str] | None:
    text, start = name.string, name.end()
    if quoted := _QUOTED.match(text, start):
        return quoted
    if name["name"].lower().endswith(_HEADERS):
        return _REST_OF_HEADER.match(text, start)
    opening = text[name.start() - 1 : name.start()]
    if name["name"].startswith("-") and name[0].endswith("=") and opening in _REST_OF_ITEM:
        return _REST_OF_ITEM[opening].match(text, start)
    return _BARE.match(text, start)


def _is_secret_flag(word: str) -> bool:
    return bool(re.fullmatch(r"--?[\w.-]{2,80}", word)) and _is_secret_name(word)


def _is_secret_name(name: str) -> bool:
    """Judge a name by its last word, so that `--tokenizer`, `max_tokens` and `--token-file` are ordinary."""
    words = [word.lower() for word in _WORDS.findall(name)]
    while words and words[-1] in _SUFFIXES:
        words.pop()
    if not words:
        return False
    last = words[-1]
    if len(words) > 1 and words[-2] in _ORDINARY.get(last, "").split():
        return False
    if words in (["key"], ["pass"], ["pat"]):
        return name.startswith("-")  # In a sentence, these are plain English.
    return last in _SECRET_WORDS or last.endswith(_SECRET_ENDINGS)


def _may_be_secret(name: str, value: str) -> bool:
    is_directory = name == "PWD" and value.startswith("/")
    return not (value.lower() in _NO_SECRET or is_directory or _MEASUREMENT.fullmatch(value))
