"""AutoTVM logs: format 0.2, and format 0.1, which TVM wrote up to 0.6. One log may mix them."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tophub_server.core.findings import Finding
from tophub_server.core.records import DEFAULT_FORMAT, Record
from tophub_server.core.records.traits import TEMPLATE_TRAITS
from tophub_server.core.registry import Release
from tophub_server.core.targets import parse_target
from tophub_server.formats.autotvm import format01, format02
from tophub_server.formats.autotvm.format02 import to_json
from tophub_server.formats.base import LogFormat
from tophub_server.formats.json_lines import load

__all__ = ["AutoTVM", "decode", "encode", "to_json"]

_MANGLED_OPTION = "target_device_type"
"""TVM's reader replaces `-target` by `-mtriple` wherever it stands, and then lacks this option."""


def decode(text: bytes, line: int) -> Record:
    if record := format02.decode_usual(text, line):
        return record
    document = load(text)
    if isinstance(document, dict) and "i" in document and "input" not in document:
        return format01.decode(document, text, line)
    return format02.decode(text, line)


def encode(record: Record) -> bytes:
    """The line as TVM writes it, without its ending."""
    return format02.encode(record) if record.legacy_key is None else format01.encode(record)


def _obstacle(record: Record) -> str | None:
    if f"-{_MANGLED_OPTION}" in record.target:
        return f"the target option -{_MANGLED_OPTION}"
    if record.text and not (b'"index"' in record.text and b'"code_hash"' in record.text):
        return 'a config without "index" or "code_hash"'
    return None


class AutoTVM(LogFormat):
    name = DEFAULT_FORMAT
    traits = TEMPLATE_TRAITS
    decode = staticmethod(decode)
    to_json = staticmethod(to_json)
    contenders = staticmethod(format02.contenders)

    def detect(self, text: bytes) -> bool:
        return text.startswith(b"{")

    def retargeted(self, record: Record, target: str) -> Record:
        document: Any = load(record.text)
        document["input" if record.legacy_key is None else "i"][0] = target
        return decode(json.dumps(document).encode(), record.line)

    def respelled(self, record: Record, like: Record) -> Record:
        if (record.key, record.legacy_key) == (like.key, like.legacy_key):
            return record
        respelled = replace(record, key=like.key, legacy_key=like.legacy_key)
        return replace(respelled, text=encode(respelled))

    def obstacles(self, record: Record, release: Release) -> Sequence[Finding]:
        if record.legacy_key is not None or not (cause := _obstacle(record)):
            return ()
        message = (
            f"TVM aborts the load of the whole log on {cause}; "
            f"`tophub migrate --for-tvm {release}` mends it"
        )
        return [Finding("unloadable", "warning", message)]

    def loadable(self, record: Record, release: Release) -> Record:
        if record.text and not self.obstacles(record, release):
            return record
        if _MANGLED_OPTION in (target := parse_target(record.target)).options:
            record = replace(record, target=target.edited({_MANGLED_OPTION: None}))
        return replace(record, text=encode(record))
