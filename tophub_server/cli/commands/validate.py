import os
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from tophub_server.cli import remote
from tophub_server.cli.display import print_table, progress_bar, progress_with_notes
from tophub_server.cli.options import Json, Rpc, Source, Templates
from tophub_server.cli.output import ANSWER_IS_NO, COULD_NOT_RUN, errors_name, note, print_json, say
from tophub_server.cli.sources import FileSource, StoredSource, open_source, readable_log
from tophub_server.core.errors import BadInput
from tophub_server.core.records import Record
from tophub_server.core.verdicts import Engine, Verdict
from tophub_server.formats.log import Log
from tophub_server.formats.text import read_text
from tophub_server.service.templates import load_registry
from tophub_server.validation.case import ValidationOptions
from tophub_server.validation.packing import write_archive
from tophub_server.validation.runner import DEFAULT_TIMEOUT, Runner, RunnerSettings
from tophub_server.vta.hardware import from_config

_POLL_SECONDS = 1


def validate(
    source: Source,
    lines: Annotated[
        list[int] | None,
        typer.Option("--line", metavar="N", help="Only this line. May be repeated."),
    ] = None,
    engine: Annotated[
        Engine | None,
        typer.Option(help="current, or legacy: your own TVM, up to 0.19. Default: both, in turn."),
    ] = None,
    python: Annotated[
        str | None,
        typer.Option(
            metavar="EXE", help="The legacy engine's interpreter. Default: TOPHUB_LEGACY_PYTHON."
        ),
    ] = None,
    rpc: Rpc = None,
    device_model: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="This machine, or the RPC server, is that -model."),
    ] = None,
    vta_config: Annotated[
        Path | None, typer.Option(help="A vta_config.json, in place of the target's model.")
    ] = None,
    listing: Annotated[bool, typer.Option("--listing", help="Show the generated program.")] = False,
    pack: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Pack the CUDA kernels; `python FILE` runs them on a GPU."
        ),
    ] = None,
    pack_arch: Annotated[
        str | None,
        typer.Option(metavar="sm_NN", help="That GPU's architecture. Default: each record's own."),
    ] = None,
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", min=1, max=1024, help="Default: one a core.")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds for one record.")] = DEFAULT_TIMEOUT,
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
    registry = load_registry(templates)
    opened = open_source(source, registry)
    if pack_arch and not pack:
        raise BadInput("--pack-arch goes with --pack")
    if on_server:
        if isinstance(opened, FileSource):
            raise BadInput("--on-server takes package[@version]; for a file, upload --validate")
        local = (python, rpc, device_model, vta_config, listing, jobs, memory, seed, journal)
        if any(local) or pack or timeout != DEFAULT_TIMEOUT:
            raise BadInput("--on-server goes with --line, --engine and --strict alone")
        records, verdicts = _on_server(source, engine, lines)
    else:
        options = ValidationOptions(
            seed=seed,
            rpc=rpc,
            listing=listing,
            vta_config=_read_vta_config(vta_config) if vta_config else None,
            device=device_model,
            python=_interpreter(engine, python),
            spare_python=_spare_interpreter(engine, python),
            pack_arch=pack_arch,
        )
        log = readable_log(opened)
        records = _chosen(source, log, lines)
        with tempfile.TemporaryDirectory() as folder:
            options = replace(options, pack=folder if pack else None)
            with Runner(
                RunnerSettings(options, jobs, timeout, memory, journal), registry
            ) as runner:
                verdicts = _with_progress(runner, records, log.modules)
            if pack:
                count = write_archive(pack, Path(folder), verdicts)
                note(f"Packed {count:,} of {len(records):,}. On the GPU machine: python3 {pack}")
    _report(records, verdicts, as_json)
    if verdicts and all(verdict.verdict == "unsupported" for verdict in verdicts):
        note("tophub: nothing was checked, since every record is unsupported; this is not a pass")
    raise typer.Exit(_exit_status(verdicts, strict))


def _interpreter(engine: str | None, python: str | None) -> str | None:
    """The legacy engine's interpreter, or None for the current engine."""
    if engine == "current" and python:
        raise BadInput("--python is for --engine legacy")
    if engine != "legacy" and not python:
        return None
    python = python or os.environ.get("TOPHUB_LEGACY_PYTHON")
    if not python:
        raise BadInput("--engine legacy needs --python EXE: an interpreter with TVM 0.7 to 0.19")
    found = shutil.which(Path(python).expanduser())
    if found is None:
        raise BadInput(f"--python {python}: no such program")
    # Not resolved, since a virtual environment's interpreter is a link that leads out of it.
    return str(Path(found).absolute())


def _spare_interpreter(engine: str | None, python: str | None) -> str | None:
    """With no engine named, a configured interpreter takes what `current` cannot judge."""
    is_configured = engine is None and not python and os.environ.get("TOPHUB_LEGACY_PYTHON")
    return _interpreter("legacy", None) if is_configured else None


def _read_vta_config(path: Path) -> str:
    with errors_name(path):
        text = read_text(path)
        from_config(text)
    return text


def _chosen(source: str, log: Log, lines: Sequence[int] | None) -> list[Record]:
    if not lines:
        return log.records
    wanted = set(lines)
    records = [record for record in log.records if record.line in wanted]
    if missing := wanted - {record.line for record in records}:
        causes = {finding.line: finding.message for finding in log.findings}
        line = min(missing)
        raise BadInput(f"{source}:{line}: {causes.get(line, 'there is no record on this line')}")
    return records


def _with_progress(
    runner: Runner, records: Sequence[Record], modules: Mapping[bytes, bytes]
) -> list[Verdict]:
    counts: Counter[str] = Counter()
    with progress_with_notes("Validating") as show:

        def advance(_: Record, verdict: Verdict) -> None:
            counts[verdict.verdict] += 1
            done, total = counts.total(), len(records)
            show(f"{done:,} of {total:,}: {_tally(counts)}", done / total, "")

        return runner.validate(records, modules, advance)


def _on_server(
    source: str, engine: str | None, lines: Sequence[int] | None
) -> tuple[list[Record], list[Verdict]]:
    """Start a job and wait for it. It goes on if this command is interrupted."""
    client = remote.client()
    version = client.version(source)
    pinned = f"{version['package']}@{version['version']}"
    records = _chosen(pinned, StoredSource(pinned).log(), lines)
    job = client.start_validation(pinned, engine=engine or "current", lines=lines or ())
    with progress_bar() as bar:
        task = bar.add_task("Validating", total=job["total"])
        while job["status"] != "done":
            time.sleep(_POLL_SECONDS)
            job = client.validation(job["id"])
            bar.update(task, completed=job["done"])
    return records, msgspec.convert(job["verdicts"], list[Verdict])


def _report(records: Sequence[Record], verdicts: Sequence[Verdict], as_json: bool) -> None:
    if as_json:
        print_json({"verdicts": [verdict.to_json() for verdict in verdicts]})
        return
    if not verdicts:
        say("There are no records.")
        return
    for verdict in verdicts:
        if "listing" in verdict.metrics:
            say(f"# line {verdict.line}\n{verdict.metrics['listing']}\n")
    print_table(
        ("Line", "Template", "Verdict", "Evidence", "Time", "Reason"),
        (
            (v.line, record.template, v.verdict, v.evidence, _time(v), v.reason)
            for record, v in zip(records, verdicts, strict=True)
        ),
    )
    say(f"\n{_tally(Counter(verdict.verdict for verdict in verdicts))}.")


def _exit_status(verdicts: Sequence[Verdict], strict: bool) -> int:
    """`unsupported` is no bad verdict, but an RPC server that does not answer is a failure."""
    outcomes = {verdict.verdict for verdict in verdicts}
    if outcomes - {"correct", "unsupported"}:
        return ANSWER_IS_NO
    for verdict in verdicts:
        if verdict.code == "unreachable":
            note(f"tophub: {verdict.reason}")
            return COULD_NOT_RUN
    return ANSWER_IS_NO if strict and "unsupported" in outcomes else 0


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {outcome}" for outcome, count in counts.most_common())


def _time(verdict: Verdict) -> str:
    tuned = verdict.metrics.get("time_s")
    if tuned is None:
        return ""
    others = {name: verdict.metrics.get(f"{name}_time_s") for name in ("unscheduled", "default")}
    beside = ", ".join(f"{name} {_milliseconds(time)}" for name, time in others.items() if time)
    return f"{_milliseconds(tuned)} ms" + (f" ({beside})" if beside else "")


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.2f}" if seconds >= 1e-4 else f"{seconds * 1000:.2g}"
