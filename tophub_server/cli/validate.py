from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tophub_server.cli.common import Json, Source, Templates
from tophub_server.core.errors import BadInput

TIMEOUT = 300.0


class EngineName(StrEnum):
    current = "current"
    legacy = "legacy"


def validate(
    source: Source,
    lines: Annotated[
        list[int] | None,
        typer.Option("--line", metavar="N", help="Only this line. May be repeated."),
    ] = None,
    engine: Annotated[
        EngineName | None,
        typer.Option(help="current (the default), or legacy: your own TVM, up to 0.19."),
    ] = None,
    python: Annotated[
        str | None,
        typer.Option(
            metavar="EXE", help="The legacy engine's interpreter. Default: TOPHUB_LEGACY_PYTHON."
        ),
    ] = None,
    rpc: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Run on this TVM RPC server.")
    ] = None,
    device_model: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="This machine, or the RPC server, is that -model."),
    ] = None,
    vta_config: Annotated[
        Path | None, typer.Option(help="A vta_config.json, in place of the target's model.")
    ] = None,
    listing: Annotated[bool, typer.Option("--listing", help="Show the generated program.")] = False,
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", min=1, max=1024, help="Default: one a core.")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds for one record.")] = TIMEOUT,
    memory: Annotated[
        int | None, typer.Option(min=1, metavar="MIB", help="Memory for one child process.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Chooses the inputs.")] = 0,
    journal: Annotated[
        Path | None, typer.Option(help="Keep verdicts in this file, and resume from it.")
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with 1 if a record is unsupported, too.")
    ] = False,
    on_server: Annotated[
        bool,
        typer.Option("--on-server", help="Have the server run them, and store the verdicts."),
    ] = False,
    templates: Templates = None,
    as_json: Json = False,
) -> None:
    """Build and run each record, and compare its output with a NumPy reference."""
    from tophub_server.cli import validating
    from tophub_server.cli.sources import FileSource, open_source, readable_log
    from tophub_server.service.templates import load_registry
    from tophub_server.validation.case import Options
    from tophub_server.validation.runner import Runner, Settings

    registry = load_registry(templates)
    opened = open_source(source, registry)
    if on_server:
        if isinstance(opened, FileSource):
            raise BadInput("--on-server takes package[@version]; for a file, upload --validate")
        local = (python, rpc, device_model, vta_config, listing, jobs, memory, seed, journal)
        if any(local) or timeout != TIMEOUT:
            raise BadInput("--on-server goes with --line, --engine and --strict alone")
        records, verdicts = validating.on_server(source, engine, lines)
    else:
        options = Options(
            seed=seed,
            rpc=rpc,
            listing=listing,
            vta_config=validating.read_vta_config(vta_config) if vta_config else None,
            model=device_model,
            python=validating.interpreter(engine, python),
        )
        log = readable_log(opened)
        records = validating.chosen(source, log, lines)
        with Runner(Settings(options, jobs, timeout, memory, journal), registry) as runner:
            verdicts = validating.with_progress(runner, records, log.modules)
    validating.report(records, verdicts, as_json)
    raise typer.Exit(validating.exit_status(verdicts, strict))
