"""Whole logs in any format. The content decides the format, never the file's name."""

import codecs
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tophub_server.core.errors import BadInput
from tophub_server.core.findings import Finding
from tophub_server.core.records import Format, Record
from tophub_server.formats import ansor, autotvm, autotvm01, meta_schedule, text
from tophub_server.formats.json_lines import NotJson, load

MAX_BROKEN_LINES = 1000
"""A file with more is no log, and reading stops."""

Sift = Callable[[list[bytes]], Iterable[int]]
"""Picks the lines of a block to read. It may pass over AutoTVM lines that it has checked."""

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
    if meta_schedule.database_files(path):
        return [meta_schedule.read_database(path)]
    return text.file_chunks(path)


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


def retargeted(record: Record, target: str) -> Record:
    """The same line with another target."""
    if record.format == "meta_schedule":
        return meta_schedule.retargeted(record, target)
    document = load(record.text)
    if record.format == "ansor":
        document["i"][0][1] = target
    else:
        document["input" if record.legacy_key is None else "i"][0] = target
    return decode_stored(json.dumps(document).encode(), record.line, record.format)


def rekeyed(record: Record, like: Record) -> Record:
    """A record of the same operator as `like`, spelled as that is."""
    if (record.key, record.legacy_key) == (like.key, like.legacy_key):
        return record
    respelled = replace(record, key=like.key, legacy_key=like.legacy_key)
    text = (autotvm if like.legacy_key is None else autotvm01).encode(respelled)
    return replace(respelled, text=text)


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

    def records(self, chunks: Iterable[bytes], sift: Sift | None = None) -> Iterator[Record]:
        for block, unended in text.line_blocks(chunks):
            wanted: Iterable[int] = range(len(block)) if any(block) else ()
            if sift and wanted and self.format in (None, "autotvm"):
                wanted = sift(block)
            for index in wanted:
                line, number = block[index], self.lines + index + 1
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
        if self.format == "meta_schedule" or (
            self.format is None and meta_schedule.is_database_line(line)
        ):
            self.format = "meta_schedule"
            return self._database.feed(line, number)
        document = load(line)
        format = _format_of(document)
        if self.format not in (None, format) or format == "meta_schedule":
            raise BadInput(
                f"this line looks like {FORMAT_NAMES[format]}'s, but the log is "
                f"{FORMAT_NAMES[self.format or 'autotvm']}'s; keep each format in a file of its own"
            )
        is_ansor = format == "ansor"
        record = ansor.decode(line, number) if is_ansor else _decode_autotvm(document, line, number)
        self.format = format
        return record

    def _report(self, error: BadInput, line: bytes, number: int, unended: bool) -> None:
        if self.format == "meta_schedule":
            number = self._database.line
        elif self.format is None:
            # It may be a database's damaged first workload, and records count those.
            with suppress(BadInput):
                self._database.feed(line, number)
        if unended and (warning := cut_short(line, number)):
            self.findings.append(warning)
            return
        self.findings.append(Finding("unreadable_line", "error", str(error), number))
        if len(self.findings) > MAX_BROKEN_LINES:
            first = self.findings[0]
            raise BadInput(
                f"more than {MAX_BROKEN_LINES:,} lines are not records, so this is no tuning log; "
                f"line {first.line}: {first.message}"
            )


def cut_short(last_line: bytes, number: int) -> Finding | None:
    """The warning for a last line, without an ending, that is the start of a record."""
    if not last_line.lstrip().startswith((b"{", b"[")):
        return None
    try:
        load(last_line)
    except NotJson:
        message = "the last line is cut short, as when a tuner is killed; it was left out"
        return Finding("unreadable_line", "warning", message, number)
    except BadInput:
        pass
    return None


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
