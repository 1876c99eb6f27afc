from pathlib import Path
from typing import Annotated

import typer

from tophub_server.cli import migrating
from tophub_server.cli.options import ForTvm, Json, MigratedModel, Shapes, Templates
from tophub_server.cli.output import ANSWER_IS_NO, errors_name, print_json, write_whole
from tophub_server.cli.sources import FileSource, readable_log
from tophub_server.core.errors import BadInput
from tophub_server.core.findings import has_error
from tophub_server.core.records import DEFAULT_FORMAT
from tophub_server.core.registry.releases import parse_any_release
from tophub_server.formats.log import files_of, source_chunks
from tophub_server.service.checks import release_for
from tophub_server.service.packages.rewrite import rewrite_file
from tophub_server.service.templates import load_registry


def migrate(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A log, or a MetaSchedule database's folder.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The log or folder to write.")],
    for_tvm: ForTvm = None,
    model: MigratedModel = None,
    shape: Shapes = None,
    overwrite_input: Annotated[
        bool, typer.Option("--overwrite-input", help="Allow the output to be FILE itself.")
    ] = False,
    templates: Templates = None,
    as_json: Json = False,
) -> None:
    """Exits 1 if any is left out."""
    asked, registry = parse_any_release(for_tvm) if for_tvm else None, load_registry(templates)
    inputs = [file, *(each.parent for each in files_of(file))]
    if output.exists() and any(map(output.samefile, inputs)) and not overwrite_input:
        raise BadInput(f"{output} is the input; name another output, or add --overwrite-input")
    if files_of(file):
        log = readable_log(FileSource(str(file), registry))
        release = release_for(log.format, asked)
        written, findings = migrating.write_database(log, release, model, shape or (), output)
    elif model or shape:
        raise BadInput(f"--model and --shape are for a MetaSchedule database, and {file} is none")
    else:
        release = release_for(DEFAULT_FORMAT, asked)
        with errors_name(file):
            lines, findings = rewrite_file(source_chunks(file), registry, release)
        write_whole(output, lines)
        written = sum(not line.startswith(b"#") for line in lines)
    if as_json:
        print_json({"findings": [finding.to_json() for finding in findings]})
    else:
        migrating.show(written, findings, release, output)
    if has_error(findings):
        raise typer.Exit(ANSWER_IS_NO)
