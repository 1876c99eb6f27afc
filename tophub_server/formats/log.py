"""Whole logs in any format. The content decides the format, never the file's name."""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tophub_server.core.errors import BadInput
from tophub_server.core.findings import Finding
from tophub_server.core.records import DEFAULT_FORMAT, Format, Record
from tophub_server.formats import text
from tophub_server.formats.base import FORMATS, Attachments, LogFormat
from tophub_server.formats.json_lines import NotJson, load

MAX_BROKEN_LINES = 1000
"""A file with more broken lines than this is no log, and reading stops."""


@dataclass
class Log:
    records: list[Record]
    findings: list[Finding]
    """One `unreadable_line` for each line that is not a record."""
    format: Format = DEFAULT_FORMAT
    modules: Attachments = field(default_factory=dict)


def read_file(path: Path | str) -> Log:
    return read(source_chunks(Path(path)))


def read(chunks: Iterable[bytes]) -> Log:
    reader = Reader()
    records = list(reader.records(text.unpacked(chunks)))
    return Log(records, reader.findings, reader.format or DEFAULT_FORMAT, reader.attachments)


def files_of(path: Path) -> Sequence[Path]:
    """Gives all files of a log that has several, if `path` is its folder or one of them."""
    return next(filter(None, (each.files(path) for each in FORMATS.values())), ())


def source_chunks(path: Path) -> Iterator[bytes]:
    """A file's bytes. The files of a folder are joined as UTF-8, however each was saved."""
    files = files_of(path)
    if not files:
        yield from text.file_chunks(path)
    for file in files:
        try:
            content = b"".join(text.as_utf8(text.unpacked(text.file_chunks(file)), newline=""))
        except OSError as error:
            names = " and ".join(each.name for each in files)
            raise BadInput(f"{file}: {error.strerror}; this log is made of {names}") from None
        except BadInput as error:
            raise type(error)(f"{file}: {error}") from None
        # Blank lines at the end of one file would count as the first lines of the next.
        words = content.rstrip()
        ending = b"\r\n" if content.startswith(b"\r\n", len(words)) else b"\n"
        yield content if file == files[-1] else words and words + ending


def attachments_of(records: Iterable[Record]) -> set[bytes]:
    """The digests of the attachments that these records need."""
    return set(filter(None, (FORMATS[record.format].attachment(record) for record in records)))


class Reader:
    """Reads one log as a stream. Lines that are not records become `findings`."""

    def __init__(self) -> None:
        self.format: Format | None = None
        """The format of the first sound line."""
        self.findings: list[Finding] = []
        self.lines = 0
        self._decoders = {name: each.decoder() for name, each in FORMATS.items()}

    @property
    def attachments(self) -> Attachments:
        return self._decoders[self.format].attachments if self.format else {}

    def records(
        self, chunks: Iterable[bytes], bars: dict[bytes, float] | None = None
    ) -> Iterator[Record]:
        """With `bars`, sound trials that lose to an earlier one of their task may be left out."""
        for block, unended in text.line_blocks(chunks):
            wanted: Iterable[int] = range(len(block)) if any(block) else ()
            if bars is not None and wanted and self.format:
                wanted = FORMATS[self.format].contenders(bars, block)
            for index in wanted:
                # Files joined with `cat` have a BOM in the middle.
                line = block[index].removeprefix(codecs.BOM_UTF8).strip()
                is_remark = not line or line.startswith(b"#")
                if not is_remark and (record := self._read(line, self.lines + index + 1, unended)):
                    yield record
            self.lines += len(block)

    def _read(self, line: bytes, number: int, unended: bool) -> Record | None:
        name = self.format or (_detected(line) or FORMATS[DEFAULT_FORMAT]).name
        try:
            record = self._decoders[name].feed(line, number)
        except BadInput as error:
            cause = _cause(line, FORMATS[name], error)
            self._report(cause, line, self._decoders[name].place(number), unended)
            # It may be another format's damaged first line, and later lines may count it.
            for other in () if self.format else self._decoders.keys() - {name}:
                with suppress(BadInput):
                    self._decoders[other].feed(line, number)
            return None
        self.format = name
        return record

    def _report(self, cause: str, line: bytes, number: int, unended: bool) -> None:
        warning = cut_short(line, number) if unended else None
        self.findings.append(warning or Finding("unreadable_line", "error", cause, number))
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


def _detected(line: bytes) -> LogFormat | None:
    return next((each for each in reversed(FORMATS.values()) if each.detect(line)), None)


def _cause(line: bytes, expected: LogFormat, error: BadInput) -> str:
    detected = _detected(line)
    if detected is expected:
        return str(error)
    try:
        load(line)
    except BadInput:
        return str(error)
    if detected is None:
        *titles, last = (each.traits.title for each in FORMATS.values())
        return f"valid JSON, but no {', '.join(titles)} or {last} record"
    return (
        f"this line looks like {detected.traits.title}'s, but the log is "
        f"{expected.traits.title}'s; keep each format in a file of its own"
    )
