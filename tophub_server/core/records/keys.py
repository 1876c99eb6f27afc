"""Keys: a template name and its positional arguments, exactly as TVM compares them."""

import json
import math
import re
from contextlib import suppress
from hashlib import blake2b
from typing import Any

import msgspec

from tophub_server.core.errors import BadInput, TooLarge
from tophub_server.core.records.literals import read_literal
from tophub_server.core.records.traits import traits_of

Key = tuple[Any, ...]
"""`(template, *arguments)`, made of numbers, strings, `None` and tuples."""

Scalar = int | float | str | bool | None
UsualArgument = Scalar | tuple[Scalar | tuple[Scalar, ...], ...]
"""An argument nested no deeper than a tensor. JSON of this form decodes straight into a key."""

MAX_DEPTH = 32
MAX_WORKLOAD_CHARS = 65_536

_TOO_LONG = f"the workload is longer than {MAX_WORKLOAD_CHARS:,} characters"
_decode_usual = msgspec.json.Decoder(tuple[UsualArgument, ...]).decode
_TYPOGRAPHY = str.maketrans(
    dict.fromkeys("\u00a0\u2002\u2003\u2007\u2009\u202f\u3000", " ")
    | dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u201c\u201d", '"')
    | dict.fromkeys("\u200b\u2060\ufeff", "")
)
_MAY_NOT_BE_PLAIN = re.compile(rb"e[],+0-9]|\.0")
"""Finds, in JSON, the end of `true` or `false`, an exponent, or a whole float."""
_SHOWN = re.compile(r"\(\s*[\w.-]+\s*[,)]")
_SHOWN_TOKEN = re.compile(r"(?P<dtype>\w+)\[(?P<shape>[^][()]*)\]|[(),]|[^(),\s]+(?: +[^(),\s]+)*")
_SHOWN_WORDS = {"absent": None, "None": None, '""': "", "True": True, "False": False}


def freeze(value: Any, depth: int = 0) -> Any:
    """Turn decoded JSON into a hashable key value."""
    kind = type(value)
    if kind is list or kind is tuple:
        if depth >= MAX_DEPTH:
            raise BadInput(f"lists are nested more than {MAX_DEPTH} deep")
        return tuple([item if type(item) is int else freeze(item, depth + 1) for item in value])
    if kind is str:
        return value if value.isascii() and "\0" not in value else checked_text(value)
    if value is None or kind is int or kind is bool:
        return value
    if kind is float:
        if not math.isfinite(value):
            raise BadInput(f"{value} is not a finite number")
        return value
    raise BadInput(f"a {kind.__name__} cannot be part of a key; use lists, numbers and strings")


def checked_text(text: str) -> str:
    """Refuse the strings that JSON can spell but UTF-8 or a database cannot hold."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadInput("text holds a lone surrogate, which is not valid Unicode") from None
    if "\0" in text:
        raise BadInput("text holds a NUL character")
    return text


def as_typed(pasted: str) -> str:
    """Undoes the no-break spaces and curly quotes that forums and chats put into a text."""
    return pasted if pasted.isascii() else pasted.translate(_TYPOGRAPHY)


def parse_workload(workload: Any) -> Key:
    """Read a JSON list, that list as JSON text, or the tuple as TVM or `show_value` prints it."""
    if isinstance(workload, str):
        workload = _parse_text(workload.strip())
    if not isinstance(workload, list | tuple) or not workload or not isinstance(workload[0], str):
        raise BadInput(
            "a workload is a list that starts with a template name, such as "
            '["dense_nopack.x86", ["TENSOR", [1, 512], "float32"], …]'
        )
    key: Key = freeze(workload)
    return key


def decode_workload(text: bytes) -> Key:
    """Reads a workload from JSON. The limit is on the workload, however it is indented."""
    if len(text) > 2 * MAX_WORKLOAD_CHARS:
        raise TooLarge(_TOO_LONG)
    try:
        if key := _usual_key(text):
            return key
        workload = msgspec.json.decode(text)
        if isinstance(workload, str):
            return _usual_key(workload.encode()) or parse_workload(workload)
        if len(msgspec.json.encode(workload).decode()) > MAX_WORKLOAD_CHARS:
            raise TooLarge(_TOO_LONG)
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise BadInput(f"the workload cannot be read: {error}") from None
    except RecursionError:
        raise BadInput("the workload is nested too deep") from None
    return parse_workload(workload)


def _usual_key(text: bytes) -> Key | None:
    """Decodes a plain key quickly. Only an escape can spell a character that `freeze` refuses."""
    if not text.startswith(b'["') or b"\\" in text or len(text) > MAX_WORKLOAD_CHARS:
        return None
    try:
        return _decode_usual(text)
    except msgspec.MsgspecError:
        return None


def _parse_text(text: str) -> Any:
    if len(text) > MAX_WORKLOAD_CHARS:
        raise TooLarge(_TOO_LONG)
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        text = as_typed(text).strip()
    if _SHOWN.match(text):
        return _parse_shown(text)
    try:
        return read_literal(text)
    except ValueError as error:
        raise BadInput(f"the workload is neither JSON nor a Python tuple: {error}") from None


def _parse_shown(text: str) -> list[Any]:
    """Reads a key as we show it: `(dense_pack.x86, float32[1, 8], float32[4, 8], absent)`."""
    open_tuples: list[list[Any]] = [[]]
    for token in _SHOWN_TOKEN.finditer(text):
        if not open_tuples:
            break
        if token[0] == "(":
            open_tuples[-1].append([])
            open_tuples.append(open_tuples[-1][-1])
        elif token[0] == ")":
            closed = open_tuples.pop()
            if len(open_tuples) == 1 and token.end() == len(text):
                # A hash is text, even if it is all digits.
                hashes = 2 if traits_of(closed[0]).hashed else 0
                return [*map(str, closed[:hashes]), *closed[hashes:]]
        elif token["dtype"]:
            extents = filter(None, map(str.strip, token["shape"].split(",")))
            open_tuples[-1].append(["TENSOR", [*map(_shown_value, extents)], token["dtype"]])
        elif token[0] != ",":
            open_tuples[-1].append(_shown_value(token[0]))
        if len(open_tuples) == 1:
            break
    raise BadInput("the workload's parentheses do not match")


def _shown_value(word: str) -> Any:
    if re.search(r"""[]['"…]""", word) and word != '""':
        raise BadInput(f"the workload holds {word[:40]}, which is cut short or is no value")
    with suppress(ValueError):
        if repr(number := float(word) if "." in word or "e-" in word else int(word)) == word:
            return number
    return _SHOWN_WORDS.get(word, word)


def plain(value: Any) -> Any:
    """One spelling for values that Python holds equal: `False` and `0.0` become `0`."""
    kind = type(value)
    if kind is tuple:
        return tuple([item if type(item) is int else plain(item) for item in value])
    if kind is bool or (kind is float and value.is_integer()):
        return int(value)
    return value


def fingerprint(*values: Any) -> int:
    """A signed 64-bit hash of key values: the same in every process, and for equal values.

    Stored trials and drafts hold such hashes, and no rebuild renews those.
    """
    text = msgspec.json.encode(values)
    if _MAY_NOT_BE_PLAIN.search(text):
        text = msgspec.json.encode(plain(values))
    return int.from_bytes(blake2b(text, digest_size=8).digest(), signed=True)


def is_tensor(value: Any) -> bool:
    return (
        type(value) is tuple
        and len(value) == 3
        and value[0] == "TENSOR"
        and type(value[1]) is tuple
        and type(value[2]) is str
    )
