"""The parts of `tophub validate`: its arguments, its progress and its report."""

import os
import shutil
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import urlencode

import msgspec

from tophub_server.cli import remote
from tophub_server.cli.common import ANSWER_IS_NO, COULD_NOT_RUN, note, print_json, say
from tophub_server.cli.display import print_table, progress_bar
from tophub_server.cli.sources import StoredSource
from tophub_server.client.api import version_path
from tophub_server.core.errors import BadInput
from tophub_server.core.records import Record
from tophub_server.core.verdicts import Verdict
from tophub_server.formats.log import Log
from tophub_server.formats.text import read_text
from tophub_server.validation.runner import Runner
from tophub_server.vta.hardware import from_config

_POLL_SECONDS = 1
_NOTE_SECONDS = 30
"""Without a terminal for a progress bar, a line on stderr is this far from the next."""


def interpreter(engine: str | None, python: str | None) -> str | None:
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


def read_vta_config(path: Path) -> str:
    try:
        text = read_text(path)
        from_config(text)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    return text


def chosen(source: str, log: Log, lines: Sequence[int] | None) -> list[Record]:
    if not lines:
        return log.records
    wanted = set(lines)
    records = [record for record in log.records if record.line in wanted]
    if missing := wanted - {record.line for record in records}:
        causes = {finding.line: finding.message for finding in log.findings}
        line = min(missing)
        raise BadInput(f"{source}:{line}: {causes.get(line, 'there is no record on this line')}")
    return records


def with_progress(
    runner: Runner, records: Sequence[Record], modules: Mapping[bytes, bytes]
) -> list[Verdict]:
    counts: Counter[str] = Counter()
    last_note = time.monotonic()
    with progress_bar() as bar:
        task = bar.add_task("Validating", total=len(records))

        def advance(_: Record, verdict: Verdict) -> None:
            nonlocal last_note
            counts[verdict.verdict] += 1
            bar.update(task, advance=1, description=_tally(counts))
            if bar.disable and time.monotonic() - last_note > _NOTE_SECONDS:
                note(f"{counts.total():,} of {len(records):,}: {_tally(counts)}")
                last_note = time.monotonic()

        return runner.validate(records, modules, advance)


def on_server(
    source: str, engine: str | None, lines: Sequence[int] | None
) -> tuple[list[Record], list[Verdict]]:
    """Start a job and wait for it. It goes on if this command is interrupted."""
    version, transport = remote.client().version(source), remote.transport()
    pinned = f"{version['package']}@{version['version']}"
    records = chosen(pinned, StoredSource(pinned).log(), lines)
    query = urlencode({"engine": engine or "current", "line": lines or ()}, doseq=True)
    job = transport.json("POST", f"{version_path(pinned)}/validations?{query}")
    with progress_bar() as bar:
        task = bar.add_task("Validating", total=job["total"])
        while job["status"] != "done":
            time.sleep(_POLL_SECONDS)
            job = transport.json("GET", f"/v1/validations/{job['id']}")
            bar.update(task, completed=job["done"])
    return records, msgspec.convert(job["verdicts"], list[Verdict])


def report(records: Sequence[Record], verdicts: Sequence[Verdict], as_json: bool) -> None:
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


def exit_status(verdicts: Sequence[Verdict], strict: bool) -> int:
    """`unsupported` is no bad verdict, but an RPC server that does not answer is a failure."""
    outcomes = {verdict.verdict for verdict in verdicts}
    if outcomes - {"correct", "unsupported"}:
        return ANSWER_IS_NO
    for verdict in verdicts:
        if verdict.verdict == "unsupported" and verdict.reason.startswith("cannot reach"):
            note(f"tophub: {verdict.reason}")
            return COULD_NOT_RUN
    return ANSWER_IS_NO if strict and "unsupported" in outcomes else 0


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {outcome}" for outcome, count in counts.most_common())


def _time(verdict: Verdict) -> str:
    tuned, plain = verdict.metrics.get("time_s"), verdict.metrics.get("unscheduled_time_s")
    if tuned is None:
        return ""
    beside = f" (unscheduled {plain * 1000:,.2f})" if plain else ""
    return f"{tuned * 1000:,.2f} ms{beside}"
