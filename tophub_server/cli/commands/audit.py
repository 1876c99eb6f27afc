import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from tophub_server.cli import remote
from tophub_server.cli.findings import counted, print_grouped
from tophub_server.cli.options import Json, Templates
from tophub_server.cli.output import ANSWER_IS_NO, errors_name, print_json, say, write_whole
from tophub_server.cli.sources import FileSource, StoredSource, open_source
from tophub_server.core import audit as auditing
from tophub_server.core.advice import next_steps
from tophub_server.core.audit import CAUSES, Audited, BuildLog, summary
from tophub_server.core.errors import BadInput
from tophub_server.core.findings import Finding
from tophub_server.core.records import DEFAULT_FORMAT
from tophub_server.core.records.traits import traits_of
from tophub_server.core.registry import BUILTIN, Release
from tophub_server.core.registry.releases import parse_any_release
from tophub_server.formats import build_log, text
from tophub_server.formats.junit import encode
from tophub_server.formats.meta_schedule import OTHER_RELEASE
from tophub_server.service.checks import lint
from tophub_server.service.templates import load_registry

_BRING_OVER = {
    is_file: f"Bring the records over with `tophub {command} {{}} --model MODEL -o migrated`."
    for is_file, command in ((True, "migrate"), (False, "pull"))
}


def audit(
    build_log: Annotated[
        Path, typer.Argument(metavar="BUILD_LOG", help="A build's output, or - for stdin.")
    ],
    against: Annotated[str, typer.Option(metavar="SOURCE", help="A file, or package[@version].")],
    junit: Annotated[Path | None, typer.Option(help="Also write a JUnit XML report.")] = None,
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="CAUSE", help="Do not fail on fallbacks of this cause; repeatable."),
    ] = None,
    for_tvm: Annotated[
        str | None,
        typer.Option(metavar="X.Y", help="The TVM of a MetaSchedule build.  [default: 0.27]"),
    ] = None,
    templates: Templates = None,
    as_json: Json = False,
) -> None:
    """Exits 1 if there is any."""
    allowed = allow or []
    if unknown := [cause for cause in allowed if cause not in CAUSES]:
        raise BadInput(f"{unknown[0]!r} is no cause; there are {', '.join(CAUSES)}")
    inputs = filter(Path.exists, (build_log, Path(against)))
    if junit and junit.exists() and any(map(junit.samefile, inputs)):
        raise BadInput(f"{junit} is an input; name another file for the report")
    registry = load_registry(templates)
    source = open_source(against, registry)
    log = _read(build_log)
    audited = auditing.audit(log, source.lookup(log.queries, count=False), registry)
    is_file = isinstance(source, FileSource)
    holds = DEFAULT_FORMAT if is_file else remote.client().version(against)["format"]
    steps = next_steps(audited, against, is_file=is_file, holds=holds, registry=registry)
    searched = auditing.searched(log, audited, against)
    unfound = _unfound(log, source, parse_any_release(for_tvm) if for_tvm else None)
    if unfound:
        steps.insert(0, _BRING_OVER[is_file].format(shlex.quote(against)))
    if junit:
        write_whole(junit, [encode(log, audited, allowed)])
    if as_json:
        results = [each.to_json() for each in audited]
        findings = [each.to_json() for each in (*log.findings, *unfound)]
        document = {"results": results, "findings": findings, "summary": summary(audited)}
        print_json(document | {"next": steps, "searched": searched})
    else:
        _show(log, audited, steps, unfound)
        say(searched["text"])
    if log.findings or any(item.fails(allowed) for item in audited):
        raise typer.Exit(ANSWER_IS_NO)


def _read(path: Path) -> BuildLog:
    chunks = text.chunks_of(sys.stdin.buffer) if str(path) == "-" else text.file_chunks(path)
    with errors_name(path):
        return build_log.parse_lines(line.decode(errors="replace") for line in text.lines(chunks))


def _unfound(
    log: BuildLog, source: FileSource | StoredSource, asked: Release | None
) -> list[Finding]:
    """A build names a function without its hash, so all that can be told is by the release."""
    if not any(traits_of(fallback.key[0]).is_program for fallback in log.fallbacks):
        return []
    stored = source.log()
    if not traits_of(stored.format).is_program:
        return []
    return [each for each in lint(stored.records, BUILTIN, asked) if each.code == OTHER_RELEASE]


def _show(
    log: BuildLog, audited: Sequence[Audited], steps: Sequence[str], unfound: Sequence[Finding]
) -> None:
    for item in audited:
        fallback = item.fallback
        say(f"line {fallback.line}: {item.cause.title}")
        say(f"  {item.subject}")
        if fallback.target:
            say(f"  on {fallback.target}" + f", in {fallback.name}" * bool(fallback.name))
        for detail in item.details:
            say(f"  {detail}")
        say()
    print_grouped([*log.findings, *unfound])
    if audited:
        say(f"{counted(len(audited), 'fallback')}:")
        for name, count in summary(audited).items():
            say(f"  {count:>4}  {CAUSES[name].title} ({name})")
        say("Next:")
        for step in steps:
            say(f"  {step}")
    elif not log.findings:
        say("No fallback is mentioned. TVM reports them on stderr: capture a build with 2>&1.")
        say("Relax reports them only with MetaScheduleApplyDatabase(enable_warning=True).")
