"""AutoTVM log format 0.2: one JSON object a line."""

import json
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Annotated, Any, Literal

import msgspec

from tophub_server.core.errors import BadInput, TooLarge
from tophub_server.core.records import DEFAULT_FORMAT, Config, Knob, Record
from tophub_server.core.records.keys import (
    MAX_WORKLOAD_CHARS,
    Key,
    Scalar,
    UsualArgument,
    checked_text,
    freeze,
)
from tophub_server.core.targets import parse_target
from tophub_server.formats.json_lines import load

# A bound keeps the mean of any number of costs finite.
_Cost = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
_KnobKind = Literal["sp", "re", "an", "ot"]


class _Config(msgspec.Struct, gc=False):
    entity: list[msgspec.Raw]
    index: int | None = 0
    code_hash: str | None = None


class _Line(msgspec.Struct, gc=False):
    input: msgspec.Raw
    config: _Config
    result: tuple[tuple[_Cost, ...], int, int | float, int | float]
    tvm_version: str | None = None


class _NestedConfig(_Config):
    entity: list[tuple[str, _KnobKind, Any]]  # type: ignore[assignment]


class _NestedLine(_Line):
    """The general form of a line, in which a knob's value may be a list of lists."""

    config: _NestedConfig


class _SkimmedLine(_Line):
    config: msgspec.Raw  # type: ignore[assignment]


_skim_line = msgspec.json.Decoder(_SkimmedLine).decode
_decode_line = msgspec.json.Decoder(_Line).decode
_decode_knob = msgspec.json.Decoder(tuple[str, _KnobKind, tuple[Scalar, ...] | Scalar]).decode
_decode_nested_line = msgspec.json.Decoder(_NestedLine).decode
_decode_usual_input = msgspec.json.Decoder(
    tuple[str, str, tuple[UsualArgument, ...], msgspec.Raw]
).decode
_decode_input = msgspec.json.Decoder(tuple[str, str, list[Any], msgspec.Raw]).decode
_REFUSALS = (msgspec.MsgspecError, UnicodeError, RecursionError)
_MAX_BARS = 10_000
_USUAL_LINE_BYTES = 4096


def decode(text: bytes, line: int) -> Record:
    """Read one format 0.2 line. Raises `BadInput` with the cause."""
    document = load(text)
    try:
        parsed = _decode_nested_line(text)
    except _REFUSALS as error:
        raise BadInput(_cause(document, error)) from None
    knobs = tuple(Knob(name, kind, freeze(value)) for name, kind, value in parsed.config.entity)
    return _record(parsed, knobs, text, line)


def decode_usual(text: bytes, line: int) -> Record | None:
    """Quickly reads a short line whose knobs are flat lists. `None` leaves it to `decode`."""
    if len(text) > _USUAL_LINE_BYTES:
        return None
    try:
        parsed = _decode_line(text)
        knobs = tuple(map(_shared_knob, map(bytes, parsed.config.entity)))
    except _REFUSALS:
        return None
    return _record(parsed, knobs, text, line)


@lru_cache(maxsize=8192)
def _shared_knob(text: bytes) -> Knob:
    """A log's knobs take few values. Records share them, and so can what is worked out of them."""
    return tuple.__new__(Knob, _decode_knob(text))


def contenders(bars: dict[bytes, float], lines: Sequence[bytes]) -> Iterator[int]:
    """The index of each line but the sound ones that lose to an earlier trial of the same task.

    Those are checked, and never built. `bars` holds the lowest cost of each task so far.
    """
    forms: set[bytes] = set()
    raw_task, task = None, b""
    for index, text in enumerate(lines):
        try:
            parsed = _skim_line(text)
            # Reading a config takes as long as all the rest, and most differ in digits alone.
            form = bytes(parsed.config).translate(None, b"0123456789")
            if form not in forms:
                if decode_usual(text, 0) is None:
                    decode(text, 0)
                forms.add(form)
            if parsed.input != raw_task:
                _task(bytes(parsed.input))
                raw_task, task = parsed.input, bytes(parsed.input)
            costs, error_no, _, _ = parsed.result
            cost = math.inf if error_no or not costs else sum(costs) / len(costs)
            if task in bars and cost >= bars[task]:
                continue
        except (*_REFUSALS, BadInput):
            pass
        else:
            if len(bars) >= _MAX_BARS:
                bars.clear()
            bars[task] = cost
        yield index


def to_json(record: Record) -> dict[str, Any]:
    config = record.config
    document = {
        "input": [record.target, record.key[0], record.key[1:], msgspec.json.decode(record.kwargs)],
        "config": {"index": config.index, "code_hash": config.code_hash, "entity": config.knobs},
        "result": [record.costs, record.error_no, record.all_cost, record.timestamp],
        "version": 0.2,
    }
    if record.tvm_version is not None:
        document["tvm_version"] = record.tvm_version
    return document


def encode(record: Record) -> bytes:
    """The line as TVM writes it, without its ending."""
    return json.dumps(to_json(record)).encode()


def _record(parsed: _Line, knobs: tuple[Knob, ...], text: bytes, line: int) -> Record:
    target, key, kwargs = _task(bytes(parsed.input))
    config = parsed.config
    costs, error_no, all_cost, timestamp = parsed.result
    return Record(
        target,
        key,
        Config(knobs, config.index or 0, config.code_hash),
        costs,
        error_no,
        all_cost,
        timestamp,
        parsed.tvm_version and checked_text(parsed.tvm_version),
        DEFAULT_FORMAT,
        None,
        None,
        kwargs,
        line,
        text,
    )


@lru_cache(maxsize=1024)
def _task(task: bytes) -> tuple[str, Key, bytes]:
    """The result is cached, since a tuning log repeats each task for all its trials."""
    if len(task) > MAX_WORKLOAD_CHARS:
        raise TooLarge(f"the task is longer than {MAX_WORKLOAD_CHARS:,} bytes")
    try:
        target, key, kwargs = _split_task(task)
        if kwargs != b"{}":
            _check_nesting(msgspec.json.decode(kwargs, type=dict[str, Any]))
    except RecursionError:
        raise BadInput("the task's arguments are nested too deep") from None
    except _REFUSALS as error:
        raise BadInput(
            f'"input" must be [target, template, arguments, keyword arguments]: {error}'
        ) from None
    parse_target(target)
    return target, key, kwargs


def _split_task(task: bytes) -> tuple[str, Key, bytes]:
    # Only an escape can spell the characters that `freeze` refuses.
    if b"\\u" not in task:
        try:
            target, name, frozen, kwargs = _decode_usual_input(task)
            return target, (name, *frozen), bytes(kwargs)
        except msgspec.ValidationError:
            pass
    target, name, arguments, kwargs = _decode_input(task)
    return target, freeze([name, *arguments]), bytes(kwargs)


def _check_nesting(value: Any, depth: int = 0) -> None:
    if depth > 32:
        raise RecursionError
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_nesting(item, depth + 1)


def _cause(document: Any, error: Exception) -> str:
    match document:
        case {"result": [[*costs], *_]}:
            for cost in costs:
                if isinstance(cost, int | float) and not 0 <= cost <= 1e30:
                    shown = "NaN" if cost != cost else cost
                    return f"a cost is {shown}; costs are seconds, finite and not negative"
    return f"not an AutoTVM record: {error}"
