"""Bytes to lines, for files as people really save them: gzip, UTF-16, a BOM, any line ending."""

import codecs
import itertools
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from tophub_server.core.errors import BadInput, TooLarge

CHUNK_BYTES = 1 << 20
MAX_LINE_BYTES = 16 << 20
MAX_LOG_BYTES = 1 << 30

_GZIP = b"\x1f\x8b"
_OTHER_ARCHIVES = {
    b"PK\x03\x04": "zip",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"BZh91AY": "bzip2",
}


def chunks_of(file: IO[bytes]) -> Iterator[bytes]:
    while chunk := file.read(CHUNK_BYTES):
        yield chunk


def file_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from chunks_of(file)


def unpacked(chunks: Iterable[bytes], limit: int = MAX_LOG_BYTES) -> Iterator[bytes]:
    """The content of a file that may be gzipped, refused as soon as it passes `limit` bytes."""
    head, stream = _peek(chunks)
    for magic, name in _OTHER_ARCHIVES.items():
        if head.startswith(magic):
            raise BadInput(f"this is a {name} archive; unpack it, or use gzip")
    size = 0
    for chunk in _gunzipped(stream) if head.startswith(_GZIP) else stream:
        size += len(chunk)
        if size > limit:
            raise TooLarge(f"the log is larger than the limit of {limit:,} bytes")
        yield chunk


def line_blocks(chunks: Iterable[bytes]) -> Iterator[tuple[list[bytes], bool]]:
    """UTF-8 lines without their endings, a block at a time.

    The flag is set on a last block whose one line has no ending.
    """
    pending, seen = b"", 0
    for chunk in _as_utf8(chunks):
        pending += chunk
        # A final CR is held back, since the next chunk may start with its LF.
        end = max(pending.rfind(b"\n"), pending.rfind(b"\r", 0, -1)) + 1
        if end:
            lines = _split(pending[:end])
            seen += len(lines)
            pending = pending[end:]
            yield lines, False
        if len(pending) > MAX_LINE_BYTES:
            raise TooLarge(f"line {seen + 1} is longer than {MAX_LINE_BYTES:,} bytes")
    if pending:
        yield [pending.rstrip(b"\r")], not pending.endswith(b"\r")


def lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Every line of a file, gzipped or not, as UTF-8 without its ending."""
    for block, _ in line_blocks(unpacked(chunks)):
        yield from block


def read_text(path: Path) -> str:
    """A text file with LF endings. Bytes that are not UTF-8 become U+FFFD."""
    return b"\n".join(lines(file_chunks(path))).decode(errors="replace")


def encoding_of(head: bytes) -> str:
    """The codec of a file, from its first four bytes."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if head.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    zeros = tuple(byte == 0 for byte in head[:4])
    unmarked = {(False, True, False, True): "utf-16-le", (True, False, True, False): "utf-16-be"}
    return next((codec for pattern, codec in unmarked.items() if zeros == pattern), "utf-8")


def _split(block: bytes) -> list[bytes]:
    return block.splitlines() if b"\r" in block else block.split(b"\n")[:-1]


def _peek(chunks: Iterable[bytes]) -> tuple[bytes, Iterator[bytes]]:
    stream, head = iter(chunks), b""
    for chunk in stream:
        head += chunk
        if len(head) >= 8:
            break
    return head[:8], itertools.chain([head] if head else [], stream)


def _gunzipped(chunks: Iterator[bytes]) -> Iterator[bytes]:
    member = zlib.decompressobj(wbits=31)
    try:
        for data in chunks:
            while data:
                if member.eof:
                    member = zlib.decompressobj(wbits=31)
                yield member.decompress(data, CHUNK_BYTES)
                data = member.unused_data if member.eof else member.unconsumed_tail
        yield member.flush()
    except zlib.error as error:
        raise BadInput(f"the gzip data is damaged ({error})") from None
    if not member.eof:
        raise BadInput("the gzip data ends too early; the file was cut short")


def _as_utf8(chunks: Iterable[bytes]) -> Iterator[bytes]:
    head, stream = _peek(chunks)
    encoding = encoding_of(head)
    if encoding.startswith("utf-8"):
        yield next(stream, b"").removeprefix(codecs.BOM_UTF8)
        yield from stream
        return
    for text in codecs.iterdecode(stream, encoding, errors="replace"):
        yield text.encode()
