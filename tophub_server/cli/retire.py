from typing import Annotated

import typer

from tophub_server.cli.common import Json, print_json, say


def retire(
    source: Annotated[str, typer.Argument(metavar="PACKAGE[@VERSION]")],
    line: Annotated[int, typer.Option(min=1, help="The record's line in that version.")],
    reason: Annotated[str, typer.Option(help="Shown wherever the record is passed over.")],
    as_json: Json = False,
) -> None:
    """Stop serving one record, and publish the runner-up."""
    from tophub_server.cli import remote
    from tophub_server.client.api import version_path
    from tophub_server.core.versions import parse_source

    parse_source(source)
    version = remote.client().version(source)
    # Pinned, so that a retry cannot retire the same line of the version that it has just made.
    route = version_path(f"{version['package']}@{version['version']}") + "/retirements"
    version = remote.transport().json("POST", route, {"line": line, "reason": reason})
    name = f"{version['package']}@{version['version']}"
    if as_json:
        print_json(version)
    elif version["new"]:
        say(f"{version['findings'][0]['message']} Published {name}.")
    else:
        say(f"The record is retired. {name} does not hold it, so nothing was published.")
