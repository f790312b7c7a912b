"""One stack frame, as each tool prints it."""

import re
from functools import lru_cache
from typing import Literal

from gpudoctor.model.stacks import Frame

Style = Literal["faulthandler", "traceback", "pystack", "py-spy", "debugger"]

_LINE = r"(?P<line>\d{1,9})"
_SHAPES: tuple[tuple[Style, str], ...] = (
    ("faulthandler", rf'File "(?P<file>[^"]+)", line (?:{_LINE}|\?+) in (?P<function>[\w<>.\\]+)$'),
    ("traceback", rf'File "(?P<file>[^"]+)", line {_LINE}(?:, in (?P<function>[\w<>.]+)|$)'),
    ("pystack", rf'\(Python\) File "(?P<file>[^"]+)", line {_LINE}, in (?P<function>\S+)'),
    (
        "pystack",
        rf'\(C\) File "(?P<file>[^"]+)", line {_LINE}, in (?P<function>.+?)(?: \((?P<library>\S+)\))?$',
    ),
    # IPython's two layouts
    (
        "traceback",
        rf"(?:File|Cell) (?P<file>[^\s\",]+|In ?\[\d+\])(?::|, line ){_LINE}(?:, in (?P<function>[\w<>.]+)"
        rf"|$)",
    ),
    ("traceback", r"(?P<file>\S+\.py|<ipython-input-\S+>) in (?P<function>[\w<>.]+)(?:\(.*\))?$"),
    # lldb, then gdb
    (
        "debugger",
        r"(?:\* )?frame #\d+: 0x[\da-f]+ (?P<library>[^`\s]+)`(?P<function>[^(]+?)(?:\(.*| \+ \d+| at \S+)?$",
    ),
    (
        "debugger",
        rf"#\d+ +(?:0x[\da-f]+ in )?(?P<function>(?!0x).+?) \(.*?(?: at (?P<file>\S+):{_LINE}"
        rf"| from (?P<library>\S+))?$",
    ),
    ("py-spy", rf"(?P<function>[\w<>.]+) \((?P<file>[^()\s]+\.py[xi]?|<[^()]+>)(?::{_LINE})?\)$"),
    (
        "py-spy",
        rf"(?P<function>\S.*) \((?P<library>[^()\s]+\.(?:so[.\d]*|cc?|cpp|cu|h|hpp|S)"
        rf"|python[.\d]*)(?::{_LINE})?\)$",
    ),
)
_PATTERNS = [(style, re.compile(shape)) for style, shape in _SHAPES]
_MARKS = ("File ", "Cell ", "(", "#", "frame #", "* frame #")
# In a long log, a line that holds one of these is tried as a frame, and then so are its neighbours.
SKIM_MARKS = (
    r'File \\?"',
    r"Cell In|\.py in |<ipython-input-",
    "frame #",
    "#0  ",
    r"<module> \(",
)
_LONGEST = 1500
# With glibc's debug symbols installed, a debugger shows its internal names for public functions.
_GLIBC_ALIAS = re.compile(r"^(?:__GI_)?(?:_{2,3}(?=pthread_))?")


def read_frame(text: str) -> tuple[Style, Frame] | None:
    """`text` has no indentation."""
    if not (text.startswith(_MARKS) or text.endswith(")") or ".py in " in text or "> in " in text):
        return None
    if len(text) > _LONGEST:  # C++ templates; what we need is at the two ends.
        text = text[: _LONGEST // 2] + text[-_LONGEST // 2 :]
    return _read_frame(text)


@lru_cache(maxsize=4096)  # Ranks print the same frames: sharing them saves both time and memory.
def _read_frame(text: str) -> tuple[Style, Frame] | None:
    for style, shape in _PATTERNS:
        if found := shape.match(text):
            part = found.groupdict()
            native = "library" in part
            file = part.get("file")
            if file in (None, "???") or (native and ".so" in (part["library"] or "")):
                file = part.get("library")
            line = int(part.get("line") or 0) or None
            function = _GLIBC_ALIAS.sub("", part["function"]) if native else part["function"]
            return style, Frame(function or "<module>", file or "", line, native)
    return None
