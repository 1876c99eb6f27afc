"""Whole logs in any format. The content decides the format, never the file's name."""

import codecs
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tophub_server.core.errors import BadInput
from tophub_server.core.findings import Finding
from tophub_server.core.records import Format, Record
from tophub_server.formats import ansor, autotvm, autotvm01, meta_schedule, text
from tophub_server.formats.json_lines import NotJson, load

MAX_BROKEN_LINES = 1000
"""A file with more is no log, and reading stops."""

FORMAT_NAMES = {"autotvm": "AutoTVM", "ansor": "Ansor", "meta_schedule": "MetaSchedule"}


@dataclass
class Log:
    records: list[Record]
    findings: list[Finding]
    """One `unreadable_line` for each line that is not a record."""
    format: Format = "autotvm"
    modules: dict[bytes, bytes] = field(default_factory=dict)
    """MetaSchedule's workload lines, by digest."""


def read_file(path: Path | str) -> Log:
    return read(source_chunks(Path(path)))


def read(chunks: Iterable[bytes]) -> Log:
    reader = Reader()
    records = list(reader.records(text.unpacked(chunks)))
    return Log(records, reader.findings, reader.format or "autotvm", reader.modules)


def source_chunks(path: Path) -> Iterable[bytes]:
    """A file's bytes; for a MetaSchedule database, those of both its files."""
    if is_database(path):
        return [meta_schedule.read_database(path)]
    return text.file_chunks(path)


def is_database(path: Path) -> bool:
    """Whether this is a MetaSchedule database's folder, or one of its two files."""
    if path.is_dir():
        return any(path.glob("*workload.json*"))
    name = path.name.removesuffix(".gz")
    return name.endswith(("database_workload.json", "database_tuning_record.json"))


def decode_stored(stored: bytes, line: int, format: Format) -> Record:
    """Read back the `text` of a record."""
    if format == "meta_schedule":
        return meta_schedule.decode(stored, line)
    if format == "ansor":
        return ansor.decode(stored, line)
    return autotvm.decode_usual(stored, line) or _decode_autotvm(load(stored), stored, line)


def to_json(record: Record) -> Any:
    """The record as a lookup returns it."""
    modules = {"autotvm": autotvm, "ansor": ansor, "meta_schedule": meta_schedule}
    return modules[record.format].to_json(record)


class Reader:
    """Reads one log as a stream. Lines that are not records become `findings`."""

    def __init__(self) -> None:
        self.format: Format | None = None
        self.findings: list[Finding] = []
        self.lines = 0
        self._database = meta_schedule.Reader()

    @property
    def modules(self) -> dict[bytes, bytes]:
        return self._database.modules

    def records(
        self, chunks: Iterable[bytes], skip: Callable[[bytes], bool] | None = None
    ) -> Iterator[Record]:
        """`skip` may pass over AutoTVM lines that it has checked, to save building them."""
        for block, unended in text.line_blocks(chunks):
            for number, line in enumerate(block, self.lines + 1):
                if skip is not None and self.format == "autotvm" and skip(line):
                    continue
                try:
                    record = self._decode(line, number)
                except BadInput as error:
                    self._report(error, line, number, unended)
                else:
                    if record is not None:
                        yield record
            self.lines += len(block)

    def _decode(self, line: bytes, number: int) -> Record | None:
        # Files joined with `cat` have a BOM in the middle.
        line = line.removeprefix(codecs.BOM_UTF8).strip()
        if not line or line.startswith(b"#"):
            return None
        if self.format == "autotvm" and (record := autotvm.decode_usual(line, number)):
            return record
        if self.format == "meta_schedule" and line.startswith(b"[") and line.endswith(b"]"):
            return self._database.feed(line, number)
        document = load(line)
        format = _format_of(document)
        if self.format not in (None, format):
            raise BadInput(
                f"a line in {FORMAT_NAMES[format]}'s format, in a log of "
                f"{FORMAT_NAMES[self.format]}'s; keep each format in a file of its own"
            )
        if format == "meta_schedule":
            record = self._database.feed(line, number)
        elif format == "ansor":
            record = ansor.decode(line, number)
        else:
            record = _decode_autotvm(document, line, number)
        self.format = format
        return record

    def _report(self, error: BadInput, line: bytes, number: int, unended: bool) -> None:
        if unended and isinstance(error, NotJson) and line.lstrip().startswith((b"{", b"[")):
            message = "the last line is cut short, as when a tuner is killed; it was left out"
            self.findings.append(Finding("unreadable_line", "warning", message, number))
            return
        self.findings.append(Finding("unreadable_line", "error", str(error), number))
        if len(self.findings) > MAX_BROKEN_LINES:
            first = self.findings[0]
            raise BadInput(
                f"more than {MAX_BROKEN_LINES:,} lines are not records, so this is no tuning log; "
                f"line {first.line}: {first.message}"
            )


def _format_of(document: Any) -> Format:
    match document:
        case [str(), str(), *_] | [int(), list()]:
            return "meta_schedule"
        case {"i": [list(), *_]} | {"i": _, "v": str()}:
            return "ansor"
        case dict():
            return "autotvm"
    raise BadInput("valid JSON, but no AutoTVM, Ansor or MetaSchedule record")


def _decode_autotvm(document: dict[str, Any], line: bytes, number: int) -> Record:
    if "i" in document and "input" not in document:
        return autotvm01.decode(document, line, number)
    return autotvm.decode(line, number)
