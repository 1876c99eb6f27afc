"""A workload line: its hash, the TVM that wrote its module, and that module's signature."""

import base64
import re
from threading import Lock
from typing import Any, TypeVar

import msgspec
from cachetools import LRUCache, cached

from tophub_server.core.errors import BadInput, TooLarge
from tophub_server.core.functions.graphs import function_of
from tophub_server.core.functions.outlines import outline_of
from tophub_server.core.functions.tree import Unreadable
from tophub_server.core.records import line_digest
from tophub_server.core.records.keys import Key, parse_workload
from tophub_server.formats.json_lines import load

MAX_WORKLOAD_BYTES = 16 << 20
WORKLOAD_START = re.compile(rb'\s*\[\s*"')
_TVM_VERSION = re.compile(rb'"tvm_version":\s*"([\w.+-]{1,64})"')
_T = TypeVar("_T")


class Workload(msgspec.Struct, frozen=True):
    module: str
    """The digest of the workload line, in hexadecimal."""
    hash: str
    tvm_version: str | None
    described: Key | None
    """The third element of the workload line."""
    outline: tuple[Key, Key] | str | None = None
    """That of the module's function, or why it has none."""


def workload_line(structural_hash: str, module: str, described: Key | None = None) -> bytes:
    parts = (structural_hash, module, described) if described else (structural_hash, module)
    return msgspec.json.encode(parts)


def checked_workload(text: bytes) -> tuple[str, bytes]:
    """The hash of a workload line, and the line as TVM reads it."""
    if not WORKLOAD_START.match(text):
        raise BadInput("a workload is a hash and a module, both strings")
    workload, line = read_workload(text)
    return workload.hash, line


def read_workload(text: bytes) -> tuple[Workload, bytes]:
    if len(text) > MAX_WORKLOAD_BYTES:
        raise TooLarge(f"a workload is longer than {MAX_WORKLOAD_BYTES >> 20} MiB")
    parts = parse(text, list[Any], "workload")
    if len(parts) not in (2, 3) or not isinstance(parts[1], str):
        raise BadInput("a workload is a hash and a module, both strings")
    structural_hash, encoded = parts[:2]
    if not re.fullmatch(r"-?[0-9]{1,20}", structural_hash):
        raise BadInput("the workload's hash is not a 64-bit number")
    described = parse_workload(parts[2]) if len(parts) == 3 else None
    module = workload_line(structural_hash, encoded) if described else text
    digest = line_digest(module).hex()
    writer, outline = writer_of(encoded), _outline(encoded)
    return Workload(digest, structural_hash, writer, described, outline), module


def writer_of(encoded: str) -> str | None:
    """The TVM version, which is the last field of a module's JSON."""
    try:
        module = base64.b64decode(encoded, validate=True)
    except ValueError:
        raise BadInput("the module is not base64") from None
    if len(module) < 8 or int.from_bytes(module[:8], "little") != len(module) - 8:
        raise BadInput("the module is not as long as its header says")
    version = _TVM_VERSION.search(module[-512:])
    return version[1].decode() if version else None


def without_description(text: bytes) -> bytes:
    try:
        parts = parse(text, list[Any], "workload")
    except BadInput:
        return text
    return workload_line(parts[0], parts[1]) + b"\n" if len(parts) == 3 else text


def parse(text: bytes | msgspec.Raw, shape: type[_T], what: str) -> _T:
    try:
        return msgspec.json.decode(text, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        load(bytes(text))  # Names the cause if this is not JSON at all.
        raise BadInput(f"not a MetaSchedule {what}: {error}") from None


@cached(LRUCache(4096), key=lambda encoded: line_digest(encoded.encode()), lock=Lock())
def _outline(encoded: str) -> tuple[Key, Key] | str:
    """A log is read several times as it is published."""
    try:
        function, described = outline_of(function_of(encoded))
    except Unreadable as flaw:
        return str(flaw)
    except RecursionError:
        return "the shapes of its buffers nest too deep"
    return function, described
