"""Receiving a log ahead of its transaction, on disk, so that the lock is short and memory small."""

import hashlib
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import islice
from multiprocessing import reduction
from typing import IO, Any

import msgspec

from tophub_server.core.findings import Finding, has_error
from tophub_server.core.records import Record
from tophub_server.core.records.index import Staged
from tophub_server.core.registry import Registry
from tophub_server.formats.compression import compressed, decompressed
from tophub_server.formats.text import unpacked
from tophub_server.service.checks import Signatures, capped
from tophub_server.service.errors import Refused


class TempList(AbstractContextManager["TempList"]):
    """Byte strings in a nameless temporary file, which no crash can leave behind."""

    def __init__(self, file: IO[bytes] | None = None) -> None:
        self._file = file or tempfile.SpooledTemporaryFile(4 << 20)  # noqa: SIM115
        self._end, self._has_read = 0, True

    def add(self, item: bytes) -> int:
        """Appends an item, and returns where `get` finds it."""
        place = self._end
        if self._has_read:  # A seek empties the file's buffer.
            self._file.seek(place)
            self._has_read = False
        self._end += self._file.write(len(item).to_bytes(4) + item)
        return place

    def get(self, place: int) -> bytes:
        self._has_read = True
        self._file.seek(place)
        return self._file.read(int.from_bytes(self._file.read(4)))

    def __iter__(self) -> Iterator[bytes]:
        place = 0
        while item := self.get(place):
            place += 4 + len(item)
            yield item

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process is given the same open file."""
        descriptor = self._file.fileno()
        self._file.flush()
        return _reopened, (reduction.DupFd(descriptor),)

    def __exit__(self, *_: object) -> None:
        self._file.close()


def _reopened(descriptor: Any) -> TempList:
    return TempList(os.fdopen(descriptor.detach(), "r+b", buffering=0))


class Received:
    """A log, unzipped, hashed and held compressed. Its size is settled before any parsing."""

    def __init__(self, body: Iterable[bytes], limit: int, spool: TempList) -> None:
        self.compressed, self.size = spool, 0
        digest = hashlib.sha256()
        # Both libraries let go of the interpreter, so hashing and compressing overlap.
        with ThreadPoolExecutor(1) as compressor:
            for chunk in unpacked(body, limit):
                pending = compressor.submit(compressed, chunk)
                digest.update(chunk)
                self.size += len(chunk)
                spool.add(pending.result())
        self.sha256 = digest.hexdigest()

    def chunks(self) -> Iterator[bytes]:
        return map(decompressed, self.compressed)

    def as_logs(self, device: str | None) -> "Logs":
        return Logs(self.compressed, [(sys.maxsize, device)], self.size)


@dataclass
class Logs:
    """Several logs, compressed, one after another."""

    compressed: TempList
    parts: list[tuple[int, str | None]] = field(default_factory=list)
    """For each log, how many chunks it has, and the device of its records that name none."""
    size: int = 0

    def add(self, chunks: Iterable[bytes], device: str | None, size: int) -> None:
        self.parts.append((len(list(map(self.compressed.add, chunks))), device))
        self.size += size

    def __iter__(self) -> Iterator[tuple[Iterator[bytes], str | None]]:
        """Each log must be read to its end before the next."""
        chunks = map(decompressed, self.compressed)
        return ((islice(chunks, count), device) for count, device in self.parts)


def pack(
    records: Sequence[Record], findings: Sequence[Finding], registry: Registry, read: Signatures
) -> bytes:
    """Encodes records and their findings, using up the signatures that lint has `read`."""
    staged = (Staged.of(record, registry, read.pop(record.line, None)) for record in records)
    return msgspec.msgpack.encode((list(staged), msgspec.json.encode(findings)))


_decode_batch = msgspec.msgpack.Decoder(tuple[list[Staged], bytes]).decode


def unpack(batch: bytes) -> tuple[list[Staged], list[Finding]]:
    staged, findings = _decode_batch(batch)
    return staged, [Finding.from_json(item) for item in msgspec.json.decode(findings)]


def refuse_broken_lines(findings: Sequence[Finding], force: bool) -> None:
    if has_error(findings) and not force:
        first = next(finding for finding in findings if finding.severity == "error")
        raise Refused(
            f"line {first.line}: {first.message}. Nothing was stored; mend the log, or force it "
            "to keep the other lines.",
            capped(findings),
        )
