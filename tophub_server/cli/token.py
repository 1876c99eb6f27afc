import time
from typing import Annotated, Any
from urllib.parse import quote

import typer

from tophub_server.cli.common import Json, note, print_json, say

token = typer.Typer(help="Create, list and revoke tokens.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="Versions are signed with it.")]


@token.command()
def create(
    name: Name,
    package: Annotated[
        list[str] | None,
        typer.Option(
            "--package",
            "-p",
            help="A package that it may write, or a pattern such as 'team-*'. Repeat for more; "
            "with none, it only reads.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Make a token, and print it this once."""
    from tophub_server.cli import remote

    made = remote.transport().json("POST", "/v1/tokens", {"name": name, "packages": package or []})
    if as_json:
        print_json(made)
    else:
        note("Set TOPHUB_TOKEN to this. It is not shown again.")
        say(made["token"])


@token.command("list")
def list_tokens(as_json: Json = False) -> None:
    """List tokens, without their secrets."""
    from tophub_server.cli import remote
    from tophub_server.cli.display import print_table

    document = remote.transport().json("GET", "/v1/tokens")
    if as_json:
        print_json(document)
    else:
        print_table(("Name", "May write", "Created", "State"), map(_row, document["tokens"]))


def _row(listed: dict[str, Any]) -> tuple[str, ...]:
    return (
        listed["name"],
        ", ".join(listed["packages"]) or "nothing",
        time.strftime("%Y-%m-%d", time.gmtime(listed["created"])),
        "revoked" if listed["revoked"] else "in force",
    )


@token.command()
def revoke(name: Name, as_json: Json = False) -> None:
    """End a token for good."""
    from tophub_server.cli import remote

    remote.transport().json("DELETE", f"/v1/tokens/{quote(name, safe='')}")
    if as_json:
        print_json({"name": name, "revoked": True})
    else:
        say(f"The token {name} is revoked.")
