"""What a log format declares. `docs/architecture.md` says how to add one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tophub_server.core.findings import Finding
from tophub_server.core.records import Format, Record
from tophub_server.core.records.traits import DECLARED, Traits
from tophub_server.core.registry import Release

Attachments = Mapping[bytes, bytes]
"""Lines that several records refer to, such as MetaSchedule's workloads, by digest."""
GAP = b"# The record on this line was taken out."


class Decoder:
    """Reads the lines of one log in order. A format whose lines refer to others extends it."""

    def __init__(self, decode: Callable[[bytes, int], Record]) -> None:
        self.attachments: dict[bytes, bytes] = {}
        self._decode = decode

    def feed(self, text: bytes, line: int) -> Record | None:
        """Reads a record, or gives `None` for an attachment. It can go on after `BadInput`."""
        return self._decode(text, line)

    def place(self, line: int) -> int:
        """The number by which users know the line that was fed last."""
        return line


class LogFormat(ABC):
    name: Format
    traits: Traits
    is_folder = False
    """Whether TVM keeps a log as several files, which travel here as one stream."""

    @abstractmethod
    def detect(self, text: bytes) -> bool:
        """Whether this line looks like one of this format's, sound or not."""

    @abstractmethod
    def decode(self, text: bytes, line: int) -> Record:
        """Read the `text` of a record. Raises `BadInput` with the cause."""

    @abstractmethod
    def to_json(self, record: Record) -> Any:
        """The record as a lookup returns it."""

    @abstractmethod
    def retargeted(self, record: Record, target: str) -> Record:
        """The same trial for another target."""

    def respelled(self, record: Record, like: Record) -> Record:
        """Puts a record under the key of `like`, of the same operator. A hash has one spelling."""
        return record

    def obstacles(self, record: Record, release: Release) -> Sequence[Finding]:
        """What aborts that release's load of this line, other than the record's `target`."""
        return ()

    def loadable(self, record: Record, release: Release) -> Record:
        """The record with a `text` that the release loads: itself, if it has one."""
        return record

    def decoder(self) -> Decoder:
        return Decoder(self.decode)

    def contenders(self, bars: dict[bytes, float], lines: Sequence[bytes]) -> Iterable[int]:
        """The indices of the lines that an upload has to decode: a format may rule out losers."""
        return range(len(lines))

    def attachment(self, record: Record) -> bytes | None:
        """The digest of the attachment that the record needs."""
        return None

    def renewed(self, text: bytes, attachment: Callable[[bytes], bytes]) -> bytes:
        """A record's `text`, with whatever it holds of its attachment read again."""
        return text

    def write(
        self, texts: Callable[[], Iterable[bytes]], attachment: Callable[[bytes], bytes]
    ) -> Iterator[bytes]:
        """The lines of a log, without their endings.

        `texts` gives the `text` of each record, or `GAP`, as often as the format has to read them.
        """
        yield from texts()

    def files(self, path: Path) -> Sequence[Path]:
        """For a folder format, gives all files of the log that `path` is the folder or part of."""
        return ()

    def save(self, folder: Path, stream: bytes) -> None:
        """For a folder format: write a log as TVM reads it."""
        raise NotImplementedError


FORMATS: dict[Format, LogFormat] = {}


def declare(log_format: LogFormat) -> None:
    """A format that is declared later is asked first whether it detects a line."""
    FORMATS[log_format.name] = log_format
    DECLARED[log_format.name] = log_format.traits
