from typing import Annotated

import typer

from tophub_server.cli.common import Json, print_json, say
from tophub_server.core.errors import BadInput


def yank(
    source: Annotated[str, typer.Argument(metavar="PACKAGE@VERSION")],
    reason: Annotated[str, typer.Option(help="Shown to those who still pin it.")] = "",
    undo: Annotated[bool, typer.Option("--undo", help="Take a yank back.")] = False,
    as_json: Json = False,
) -> None:
    """Make "newest" skip a version. Those who pin it still get it."""
    from tophub_server.cli import remote
    from tophub_server.client.api import version_path
    from tophub_server.core.versions import parse_source

    if parse_source(source)[1] is None:
        raise BadInput(f"name the version, as in {source}@v0.02")
    if not undo and not reason:
        raise BadInput("say why, with --reason")
    route, transport = version_path(source) + "/yank", remote.transport()
    version = (
        transport.json("DELETE", route)
        if undo
        else transport.json("POST", route, {"reason": reason})
    )
    if as_json:
        print_json(version)
    else:
        say(f"{source} is {'no longer ' if undo else ''}yanked.")
