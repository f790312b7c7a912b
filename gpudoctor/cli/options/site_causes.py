"""The option that adds a site's own causes. Without it, none of their code is imported."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

VARIABLE = "GPUDOCTOR_CAUSES"

_OPTION = inspect.Parameter(
    "causes_file",
    inspect.Parameter.KEYWORD_ONLY,
    default=None,
    annotation=Annotated[
        str | None,
        typer.Option("--causes", metavar="FILE", help=f"Add your site's own causes.  [default: ${VARIABLE}]"),
    ],
)


def with_site_causes(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the option --causes."""

    @functools.wraps(command)
    def with_option(causes_file: str | None, **arguments: object) -> None:
        _load(causes_file)
        command(**arguments)

    parameters = [*inspect.signature(command).parameters.values(), _OPTION]
    with_option.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_option.__annotations__ = {one.name: one.annotation for one in parameters}
    return with_option


def _load(named: str | None) -> None:
    path = os.environ.get(VARIABLE) if named is None else named
    if not path:
        return
    from gpudoctor.collect.site_causes import LeftOut, load_site_causes
    from gpudoctor.render.terminal import harmless

    try:
        load_site_causes(path, inherited=named is None)
    except LeftOut as error:
        if named is not None:
            raise
        # The mount that has stalled may be the very thing that the command is about to find.
        print(f"gpudoctor: going on without {VARIABLE}: {harmless(str(error))}", file=sys.stderr)
