import difflib
from typing import Annotated

import msgspec
import typer

from gpudoctor.causes.catalogue import CATALOGUE
from gpudoctor.causes.entry import Cause
from gpudoctor.cli.options.common import Json
from gpudoctor.model.causes import CauseEntry, Causes
from gpudoctor.model.errors import UserError
from gpudoctor.render.causes import print_cause, print_causes
from gpudoctor.render.json import print_json
from gpudoctor.render.terminal import Screen

EXAMPLES = ["gpudoctor causes", "gpudoctor causes dataloader-wait"]


def command(
    code: Annotated[str | None, typer.Argument(metavar="[CODE]", help="The code that a report gave.")] = None,
    json: Json = False,
) -> None:
    """List the causes, or explain one and its remedies."""
    if code is not None and code not in CATALOGUE:
        close = difflib.get_close_matches(code, CATALOGUE, 1)
        raise UserError(
            f"there is no cause {code!r}", f"try {close[0]}" if close else "`gpudoctor causes` lists them"
        )
    causes = [CATALOGUE[code]] if code else list(CATALOGUE.values())
    if json:
        print_json(Causes(causes=[_entry(cause) for cause in causes]))
    elif code:
        print_cause(Screen(), causes[0])
    else:
        print_causes(Screen(), causes)


def _entry(cause: Cause) -> CauseEntry:
    entry = msgspec.convert(cause, CauseEntry, from_attributes=True)
    entry.remedies = cause.all_remedies
    return entry
