from pathlib import Path
from typing import Annotated

import typer

from tophub_server.cli.common import ANSWER_IS_NO, Json, note, print_json, say


def sync(
    packages: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PACKAGE[@VERSION]]...",
            help="By default, all that the release downloads.",
            show_default=False,
        ),
    ] = None,
    for_tvm: Annotated[
        str | None,
        typer.Option(
            metavar="X.Y",
            help="The TVM release that will read it.  [default: TOPHUB_LOCATION's, or 0.19]",
        ),
    ] = None,
    folder: Annotated[
        Path | None, typer.Option(help="TVM's cache.  [default: ~/.tvm/tophub]")
    ] = None,
    offline: Annotated[
        bool,
        typer.Option(
            "--offline",
            help="Leave an empty file for a package that the server lacks, "
            "so that TVM does not try to download it.",
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """Fill or refresh TVM's own TopHub cache, for an unmodified TVM."""
    from tophub_server.cli import tvm_cache
    from tophub_server.core.registry import DEFAULT_RELEASE, parse_release

    channel = tvm_cache.channel()
    named = for_tvm or (channel.release if channel else None)
    release = parse_release(named) if named else DEFAULT_RELEASE
    folder = (folder or tvm_cache.DEFAULT_FOLDER).expanduser().absolute()
    files = tvm_cache.fill(tvm_cache.client(channel), folder, release, packages or [], offline)
    if as_json:
        document = [file._asdict() for file in files]
        print_json({"folder": str(folder), "for_tvm": str(release), "files": document})
    else:
        say(f"{folder}, for TVM {release}:")
        for file in files:
            say(f"  {file}")
    if tvm_cache.is_switched_off():
        note("TOPHUB_LOCATION is NONE, and while it is, TVM takes no records from its cache.")
    if not packages and any(file.status == "missing" for file in files):
        note("TVM will try to download what is missing; --offline prevents that.")
    served = [file.source is not None for file in files]
    if not (all(served) if packages else any(served)):
        raise typer.Exit(ANSWER_IS_NO)
