"""The catalogue as the page docs/causes.md."""

from collections.abc import Iterable

from gpudoctor.causes.entry import Cause
from gpudoctor.render.causes import by_kind, describe_cause


def causes_page(causes: Iterable[Cause]) -> str:
    parts = [
        "# Causes",
        "`make generated` writes this page from the catalogue. `gpudoctor causes CODE` prints an entry.",
    ]
    for heading, members in by_kind(causes).items():
        parts.append(f"## {heading}")
        for cause in members:
            about = f"**{cause.title}.** {describe_cause(cause)}"
            parts += [
                f"### `{cause.code}`",
                _escaped(about),
                "\n".join(f"- {_escaped(one)}" for one in cause.all_remedies),
            ]
    return "\n\n".join(parts) + "\n"


def _escaped(prose: str) -> str:
    return prose.replace("__", r"\_\_").replace("<", "&lt;")
