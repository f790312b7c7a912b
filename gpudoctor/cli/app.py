"""The command line: loads only the command that was asked for, and is where every error ends."""

import importlib
import io
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand

from gpudoctor.cli.options.site_causes import with_site_causes
from gpudoctor.cli.routing import BY_SYMPTOM, COMMANDS, HIDDEN, with_command
from gpudoctor.model.errors import UserError
from gpudoctor.model.findings import Exit

_NAME_CAUSES = ("glance", "why-hang", "why-slow", "explain", "check", "run", "causes")  # These take --causes.
_HELP = """Find out why a GPU job hangs, crawls, runs out of memory or has died.

Alone, it looks at this node for three seconds and says what is wrong. Given a pid, it looks at that job. Given a
log or a folder, it runs `explain`. `gpudoctor COMMAND --help` has each command's options.

{commands}

Exit status: 0 nothing wrong, 1 a problem found, 2 could not do the job, 3 cannot tell.
"""
_EXAMPLES = ["gpudoctor", "gpudoctor 4242", "gpudoctor slurm-4242.out", "gpudoctor why-slow --slurm-job 4242"]


class _Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Show arguments as we spell them. Newer typers would put a second pair of brackets round each."""
        arguments = (one for one in self.params if one.param_type_name == "argument")
        return ["[OPTIONS]", *(one.metavar or str(one.name).upper() for one in arguments)]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Give an empty value to an option whose value is optional and left out. typer has no such options."""
        optional = {name for one in self.params if (one.metavar or "").startswith("[") for name in one.opts}
        following = [*args[1:], "-"]
        filled = [
            f"{word}=" if word.startswith("--") and word in optional and after.startswith("-") else word
            for word, after in zip(args, following, strict=False)
        ]
        return super().parse_args(ctx, filled)

    def invoke(self, ctx: Any) -> Any:
        """Start-up ends only here: from typer 0.31, reading the options imports pydantic."""
        if loaded := ctx.obj:
            loaded()
        return super().invoke(ctx)


def build_app(names: Sequence[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        subcommand_metavar="[PID | PATH... | COMMAND [ARGS]...]",
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback(help=_HELP.format(commands=_commands_by_symptom()), epilog=_epilog(_EXAMPLES))(_root)
    for name in names:
        module = importlib.import_module(f"gpudoctor.cli.{name.replace('-', '_')}")
        settings = getattr(module, "SETTINGS", None)
        epilog, hidden = _epilog(module.EXAMPLES), name in HIDDEN
        command = with_site_causes(module.command) if name in _NAME_CAUSES else module.command
        app.command(name, cls=_Command, epilog=epilog, context_settings=settings, hidden=hidden)(command)
    return app


def run(loaded: Callable[[], object]) -> None:
    """Run the command in `sys.argv`, calling `loaded` once its modules are imported and its options read."""
    _open_closed_streams()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        try:
            words = with_command(sys.argv[1:])
            app = build_app([name for name in words[:1] if not name.startswith("-")])
            typer.main.get_command(app)(words, prog_name="gpudoctor", obj=loaded)
        except SystemExit as ending:
            # typer turns a closed pipe into status 1, which scripts would read as "a problem was found".
            if isinstance(ending.__context__, BrokenPipeError):
                raise ending.__context__ from None
            raise
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        _discard_output()
        sys.exit(128 + signal.SIGPIPE)
    except UserError as error:
        _fail(str(error))
    except OSError as error:
        _discard_output()
        _fail(f"{error}; check the node's disks, memory and process limits.")
    except Exception as error:
        # Python's own status for a crash is 1, which scripts would read as "a problem was found".
        if os.environ.get("GPUDOCTOR_DEBUG"):
            raise
        _fail(f"internal error ({error!r}); please report it with the output under GPUDOCTOR_DEBUG=1.")


def _open_closed_streams() -> None:
    """After `>&-` Python has no such stream, and the next file that we open would take its number."""
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            null = os.open(os.devnull, os.O_RDWR)
            os.dup2(null, fd)
            os.set_inheritable(fd, True)
            setattr(sys, name, os.fdopen(fd, "w" if fd else "r"))


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"gpudoctor {version('gpudoctor')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """The options that come before any command."""


def _commands_by_symptom() -> str:
    width = max(map(len, COMMANDS))
    return "\n\n".join(
        _unwrapped(f"{symptom}:", [f"{name:{width}}  {answers}" for name, answers in commands.items()])
        for symptom, commands in BY_SYMPTOM.items()
    )


def _epilog(examples: Sequence[str]) -> str:
    return _unwrapped("Examples:", examples)


def _unwrapped(title: str, lines: Sequence[str]) -> str:
    # \b keeps the help formatter from wrapping the lines.
    return "\n  ".join([f"\b\n{title}", *lines])


def _discard_output() -> None:
    """Keep the flush at exit from failing in the same way again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _fail(message: str) -> NoReturn:
    from gpudoctor.render.terminal import harmless

    print(f"gpudoctor: {harmless(message)}", file=sys.stderr)
    sys.exit(Exit.FAILED)
