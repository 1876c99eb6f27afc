import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from tophub_server.cli import migrating, remote
from tophub_server.cli.options import Json, MigratedModel, Shapes
from tophub_server.cli.output import ANSWER_IS_NO, note, print_json, write_whole
from tophub_server.cli.sources import StoredSource
from tophub_server.core.errors import BadInput
from tophub_server.core.findings import has_error
from tophub_server.core.records.traits import traits_of
from tophub_server.core.registry.releases import parse_any_release
from tophub_server.core.versions import parse_source
from tophub_server.formats import FORMATS
from tophub_server.formats.log import Log
from tophub_server.service.checks import release_for


def pull(
    source: Annotated[str, typer.Argument(metavar="PACKAGE[@VERSION]")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="A file; for MetaSchedule a folder.  [default: stdout]"
        ),
    ] = None,
    for_tvm: Annotated[
        str | None,
        typer.Option(metavar="X.Y", help="Key it for this release, without refuted records."),
    ] = None,
    model: MigratedModel = None,
    shape: Shapes = None,
    as_json: Json = False,
) -> None:
    parse_source(source)
    if as_json and output is None:
        raise BadInput("--json prints the Version, so the log needs -o FILE")
    client = remote.client()
    version = client.version(source)
    pinned = f"{version['package']}@{version['version']}"
    if version["yanked"]:
        note(f"{pinned} is yanked: {version['yanked']}")
    if traits_of(version["format"]).is_program and (for_tvm or model):
        if output is None:
            raise BadInput("a MetaSchedule database is a folder, so --for-tvm needs -o FOLDER")
        release = release_for(version["format"], parse_any_release(for_tvm) if for_tvm else None)
        written, findings = migrating.write_database(
            _served(pinned), release, model, shape or (), output
        )
        if as_json:
            print_json(version | {"findings": [finding.to_json() for finding in findings]})
        else:
            migrating.show(written, findings, release, output)
        raise typer.Exit(ANSWER_IS_NO if has_error(findings) else 0)
    if model or shape:
        raise BadInput(f"--model and --shape are for a MetaSchedule database, and {pinned} is none")
    content = client.download(pinned, for_tvm=for_tvm)
    if output is None:
        sys.stdout.buffer.write(content)
        return
    if (log_format := FORMATS.get(version["format"])) and log_format.is_folder:
        log_format.save(output, content)
    else:
        if output.is_dir():
            output /= f"{version['package']}_{version['version']}.log"
        write_whole(output, [content])
    note(f"Wrote {pinned} to {output}.")
    if as_json:
        print_json(version)


def _served(pinned: str) -> Log:
    source = StoredSource(pinned)
    log, withdrawn = source.log(), {finding.line for finding in source.withdrawn()}
    return replace(log, records=[each for each in log.records if each.line not in withdrawn])
