"""Log lines that signal a cause."""

from msgspec import Struct

from gpudoctor.model.logs import Weight


class LineSign(Struct, frozen=True):
    """A line that holds `literal`. Of several signs on a line, the heaviest wins, then the first listed."""

    literal: str
    pattern: str = ""  # A regular expression that the line must match too. Its group `ranks` names culprits.
    weight: Weight = "cause"
    inside: str = ""  # The line must be an exception with a frame whose `file:function` matches this.
    overrides: bool = False  # It is an exception to heavier signs.
    remedy: str | None = None  # Where this line calls for other advice than its cause does.
    restart_helps: bool | None = None  # Where this line overrules its cause's restart policy.

    def __post_init__(self) -> None:
        if self.inside and self.weight in ("wait", "noise"):
            raise ValueError(
                f"sign {self.literal!r}: `inside` needs an exception, which is never {self.weight}"
            )


# For a sign whose words are plain English, which a database or a web service might print too.
ABOUT_A_GPU = r"(?i)cu(?:da|blas|dnn)|gpu|nccl|nvidia|\bhip|\.cuh?\b"


def signs(weight: Weight, *literals: str, pattern: str = "") -> tuple[LineSign, ...]:
    return tuple(LineSign(literal, pattern, weight) for literal in literals)
