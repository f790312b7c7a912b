"""The filters that `fds` and `reap` share."""

from typing import Annotated

import typer

Gpus = Annotated[
    list[int] | None,
    typer.Option(
        "--gpu", metavar="N", min=0, help="Only this GPU, as nvidia-smi numbers them. May be repeated."
    ),
]
User = Annotated[str | None, typer.Option("--user", metavar="USER", help="Only this user's processes.")]
