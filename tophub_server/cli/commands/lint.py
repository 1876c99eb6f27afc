from functools import partial
from pathlib import Path

import typer

from tophub_server.cli import remote
from tophub_server.cli.findings import counted, print_grouped, tally
from tophub_server.cli.options import ForTvm, Json, Source, Templates
from tophub_server.cli.output import ANSWER_IS_NO, errors_name, print_json, say
from tophub_server.cli.sources import FileSource, open_source
from tophub_server.collection import collect_rarely
from tophub_server.core.findings import Finding, has_error
from tophub_server.core.registry import Registry, Release
from tophub_server.core.registry.releases import parse_any_release
from tophub_server.formats import LogFormat, loading, log, text
from tophub_server.service.packages.log_findings import Linted, lint_log, lint_version
from tophub_server.service.templates import load_registry


def lint(
    source: Source, for_tvm: ForTvm = None, templates: Templates = None, as_json: Json = False
) -> None:
    asked = None if for_tvm is None else parse_any_release(for_tvm)
    count, findings, release = lint_source(source, load_registry(templates), asked)
    if as_json:
        print_json({"findings": [finding.to_json() for finding in findings]})
    else:
        print_grouped(findings)
        say(f"{source}: {counted(count, 'record')} for TVM {release}; {tally(findings)}.")
    if has_error(findings):
        raise typer.Exit(ANSWER_IS_NO)


def lint_source(name: str, registry: Registry, release: Release | None) -> Linted:
    """The findings are in line order."""
    collect_rarely()
    source = open_source(name, registry)
    withdrawn = source.withdrawn()
    with errors_name(name):
        if isinstance(source, FileSource):
            obstacles = partial(_obstacles, name)
            linted = lint_log(log.source_chunks(Path(name)), registry, release, obstacles)
        else:
            download = [remote.client().download(name)]
            linted = lint_version(name, lambda: download, registry, release)
    findings = sorted([*withdrawn, *linted.findings], key=lambda finding: finding.line or 0)
    return linted._replace(findings=findings)


def _obstacles(name: str, log_format: LogFormat, release: Release) -> list[Finding]:
    """What stops TVM from loading the file as it is saved."""
    traits = log_format.traits
    found = []
    for file in log.files_of(Path(name)) or [Path(name)]:
        cure = f"`tophub migrate --for-tvm {release}` writes one that it loads"
        if log_format.is_folder:
            cure = f"save {file.name} as plain UTF-8, with nothing but its JSON lines"
        if file.is_file():  # A pipe cannot be read twice.
            found += loading.obstacles(text.file_chunks(file), traits, cure)
    return found
