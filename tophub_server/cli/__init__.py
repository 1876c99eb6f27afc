"""The `tophub` command. Each command imports what it needs when it runs, so `--help` is quick."""

import io
import json
import os
import sys
from importlib import import_module
from typing import Annotated

import typer

from tophub_server import __version__
from tophub_server.cli.common import COULD_NOT_RUN, printable
from tophub_server.core.errors import BadInput

COMMANDS = (
    "serve",
    "import",
    "upload",
    "pull",
    "lookup",
    "diff",
    "lint",
    "migrate",
    "audit",
    "validate",
    "misses",
    "sync",
    "port",
    "yank",
    "retire",
    "token",
    "worker",
    "export",
)

app = typer.Typer(
    help="Versioned, explained and validated tuning records for TVM.\n\n"
    "A SOURCE is a file or package[@version]. Exit status: 0 fine; 1 the answer is no; "
    "2 could not run.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"tophub-server {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def _register(name: str) -> None:
    """Module `cli.NAME` has a function NAME, or a Typer of that name for a group."""
    identifier = "import_" if name == "import" else name
    command = getattr(import_module(f"{__name__}.{identifier}"), identifier)
    if isinstance(command, typer.Typer):
        app.add_typer(command, name=name)
    else:
        app.command(name)(command)


for _name in COMMANDS:
    _register(_name)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Messages have arrows and dashes, which ASCII and Latin-1 lack. stderr does this already.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="tophub")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(COULD_NOT_RUN)
    except Exception as error:
        message = _explained(error)
        if message is None:
            raise
        print(f"tophub: {printable(message)}", file=sys.stderr)
        if "--json" in sys.argv:
            print(json.dumps({"error": message}))
        sys.exit(COULD_NOT_RUN)


def _explained(error: Exception) -> str | None:
    """The message for an error that is not a fault in this program."""
    from tophub_server.client import ServerError, TopHubError, Unreachable

    if isinstance(error, Unreachable):
        return f"{error}. Start one with `tophub serve`, or set TOPHUB_URL."
    if isinstance(error, ServerError) and error.status == 401:
        return f"{error}. Set TOPHUB_TOKEN."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) if isinstance(error, BadInput | TopHubError | OSError) else None
