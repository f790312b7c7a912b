"""The catalogue, in the terminal and as the page docs/causes.md."""

from collections.abc import Iterable

from rich.text import Text

from gpudoctor.causes.entry import Cause, Restart
from gpudoctor.causes.site import SITE_CAUSES
from gpudoctor.render.terminal import Screen

_KINDS = {"wait": "Waits", "death": "Deaths", "slow": "Slowness", "node": "Node"}
_SITES = "This site's"
_RESTART: dict[Restart | None, str] = {
    "yes": "A restart can help.",
    "once": "It usually returns after a restart, but one more try will tell.",
    "resubmit": "A new job can help, but a restart inside this one cannot.",
    "never": "A restart will not help.",
    None: "",
}


def print_causes(screen: Screen, causes: Iterable[Cause]) -> None:
    for heading, members in _by_kind(causes).items():
        screen.print(Text(heading, "bold"))
        for cause in members:
            screen.hanging(Text(f"  {cause.code:23} ", "cyan"), Text(cause.title))


def print_cause(screen: Screen, cause: Cause) -> None:
    screen.hanging(Text(f"{cause.code}  ", "bold cyan"), Text(cause.title, "bold"))
    screen.print()
    screen.hanging(Text("  "), Text(f"{cause.explanation} {_RESTART[cause.restart]}"))
    screen.print()
    for remedy in cause.all_remedies:
        screen.hanging(Text("  - "), Text(remedy))


def causes_page(causes: Iterable[Cause]) -> str:
    parts = [
        "# Causes",
        "`make generated` writes this page from the catalogue. `gpudoctor causes CODE` prints an entry.",
    ]
    for heading, members in _by_kind(causes).items():
        parts.append(f"## {heading}")
        for cause in members:
            about = f"**{cause.title}.** {cause.explanation} {_RESTART[cause.restart]}".strip()
            parts += [
                f"### `{cause.code}`",
                _escaped(about),
                "\n".join(f"- {_escaped(one)}" for one in cause.all_remedies),
            ]
    return "\n\n".join(parts) + "\n"


def _escaped(prose: str) -> str:
    return prose.replace("__", r"\_\_").replace("<", "&lt;")


def _by_kind(causes: Iterable[Cause]) -> dict[str, list[Cause]]:
    groups: dict[str, list[Cause]] = {heading: [] for heading in (*_KINDS.values(), _SITES)}
    for cause in causes:
        groups[_SITES if cause.code in SITE_CAUSES else _KINDS[cause.kind]].append(cause)
    return {heading: members for heading, members in groups.items() if members}
