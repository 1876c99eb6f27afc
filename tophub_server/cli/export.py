from pathlib import Path
from typing import Annotated

import typer

from tophub_server.cli.common import Json, print_json, say, write_whole


def export(
    output: Annotated[Path, typer.Option("--output", "-o", help="The archive to write.")] = Path(
        "tophub.archive"
    ),
    as_json: Json = False,
) -> None:
    """Save everything that the server holds; `tophub import` restores it."""
    from tophub_server.cli import remote
    from tophub_server.formats.text import chunks_of

    with remote.transport().open("GET", "/v1/archive", timeout=3600) as reply:
        write_whole(output, chunks_of(reply.body), mode=0o600)
    size = output.stat().st_size
    if as_json:
        print_json({"file": str(output), "bytes": size})
    else:
        say(f"Wrote {size:,} bytes to {output}.")
