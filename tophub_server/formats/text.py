"""Bytes to lines, for files as people really save them: gzip, UTF-16, a BOM, any line ending."""

import gzip
import io
import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from tophub_server.core.errors import BadInput, TooLarge

CHUNK_BYTES = 1 << 18
MAX_LINE_BYTES = 16 << 20
MAX_LOG_BYTES = 1 << 30

GZIP = b"\x1f\x8b"


def chunks_of(file: IO[bytes] | io.BufferedIOBase) -> Iterator[bytes]:
    while chunk := file.read(CHUNK_BYTES):
        yield chunk


def emptied(file: IO[bytes]) -> Iterator[bytes]:
    """Gives a file's chunks, and then closes it."""
    with file:
        yield from chunks_of(file)


def file_chunks(path: Path) -> Iterator[bytes]:
    yield from emptied(path.open("rb"))


def rechunked(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes in chunks of one size, however small or large the pieces are."""
    return chunks_of(io.BufferedReader(_ChunkFile(pieces)))


def unpacked(chunks: Iterable[bytes], limit: int = MAX_LOG_BYTES) -> Iterator[bytes]:
    """The content of a file that may be gzipped, refused as soon as it passes `limit` bytes."""
    file = io.BufferedReader(_ChunkFile(chunks))
    is_gzipped, size = file.peek().startswith(GZIP), 0
    try:
        for chunk in chunks_of(gzip.GzipFile(fileobj=file) if is_gzipped else file):
            size += len(chunk)
            if size > limit:
                raise TooLarge(f"the log is larger than the limit of {limit:,} bytes")
            yield chunk
    except EOFError:
        raise BadInput("the gzip data ends too early; the file was cut short") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise BadInput(f"the gzip data is damaged ({error})") from None


def as_utf8(chunks: Iterable[bytes], newline: str | None = None) -> Iterator[bytes]:
    """Recodes text as UTF-8, keeping bad bytes for a reader to name. `newline` is `open`'s."""
    file = io.BufferedReader(_ChunkFile(chunks))
    encoding = json.detect_encoding(file.peek(4)[:4])
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    text = io.TextIOWrapper(file, encoding, errors, newline)
    while block := text.read(CHUNK_BYTES):
        yield block.encode(errors=errors)


def line_blocks(chunks: Iterable[bytes]) -> Iterator[tuple[list[bytes], bool]]:
    """UTF-8 lines without their endings, a block at a time.

    The flag is set on a last block whose one line has no ending.
    """
    seen, unended = 0, b""
    for block in as_utf8(chunks):
        *ended, unended = (unended + block).split(b"\n")
        seen += len(ended)
        yield ended, False
        if len(unended) > MAX_LINE_BYTES:
            raise TooLarge(f"line {seen + 1} is longer than {MAX_LINE_BYTES:,} bytes")
    if unended:
        yield [unended], True


def lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Every line of a file, gzipped or not, as UTF-8 without its ending."""
    for block, _ in line_blocks(unpacked(chunks)):
        yield from block


def read_text(path: Path) -> str:
    """A text file with LF endings. Bytes that are not UTF-8 become U+FFFD."""
    return b"\n".join(lines(file_chunks(path))).decode(errors="replace")


def read_document(path: Path) -> str:
    """Reads a text with no limit on a line, which in a model's JSON holds all of a weight."""
    try:
        return b"".join(as_utf8(unpacked(file_chunks(path)))).decode(errors="replace")
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


class _ChunkFile(io.RawIOBase):
    """Chunks as a file. A read falls short only at the end, so that a peek sees the whole head."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks, self._rest = filter(None, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        filled = 0
        while filled < len(buffer) and (rest := self._rest or memoryview(next(self._chunks, b""))):
            size = min(len(rest), len(buffer) - filled)
            buffer[filled : filled + size], self._rest = rest[:size], rest[size:]
            filled += size
        return filled
