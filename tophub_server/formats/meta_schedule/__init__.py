"""MetaSchedule's JSON database, as one stream: the workload file's lines, then the record file's.

A workload line is `[hash, module]`, where the module is base64 of an 8-byte length and TVM's JSON.
A stored one may have a third element, the key of the module's operator; TVM rejects it, so `split`
takes it out. A record line is `[workload index, [trace, costs, target, arguments]]`.
A workload line that follows a record starts another database, so streams can be concatenated.

A module is a program. It is read as data, for its signature, and never run.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from tophub_server.core.errors import BadInput
from tophub_server.core.findings import FieldDifference, Finding
from tophub_server.core.lint import allowed
from tophub_server.core.records import Config, Knob, Record, line_digest
from tophub_server.core.records.hashed import FUNCTION, INSTRUCTIONS, release_of
from tophub_server.core.records.keys import Key, checked_text, freeze
from tophub_server.core.records.traits import Traits
from tophub_server.core.registry import Release
from tophub_server.formats.base import GAP, Decoder, LogFormat
from tophub_server.formats.json_lines import load
from tophub_server.formats.meta_schedule.workloads import (
    WORKLOAD_START,
    Workload,
    parse,
    read_workload,
    without_description,
    workload_line,
)

META_SCHEDULE = "meta_schedule"
WORKLOAD_FILE = "database_workload.json"
RECORD_FILE = "database_tuning_record.json"
OTHER_RELEASE = "other_release"
FAILED_COST = 1e10
UNKNOWN_TARGET = '{"keys":["unknown"],"kind":"unknown"}'

_RECORD_START = re.compile(rb"\s*\[\s*(-?\d{1,18})")

_Instruction = tuple[str, list[Any], list[Any], list[Any]]
_Trace = tuple[list[_Instruction], list[tuple[int, Any]]]


class _Trial(NamedTuple):
    trace: _Trace
    run_secs: list[float | None] | None
    target: dict[str, Any] | str | None
    arguments: list[Any] | None


class _Stored(msgspec.Struct):
    """A record's `text`, which needs no other line to be read."""

    workload: Workload
    trial: msgspec.Raw


class _DatabaseDecoder(Decoder):
    """Reads a database. Its attachments are the workload lines, as TVM reads them."""

    def __init__(self) -> None:
        super().__init__(decode)
        self._place = 0
        self._workloads: list[Workload | None] = []
        self._countable: int | None = None
        self._in_records = False
        self._workload_lines = 0
        self._last_line = 0

    def place(self, line: int) -> int:
        """Each of the two files counts its own lines."""
        return self._place

    def feed(self, text: bytes, line: int) -> Record | None:
        if WORKLOAD_START.match(text):
            self._feed_workload(text, line)
            return None
        if self._in_records or _RECORD_START.match(text):
            return self._feed_record(text, line)
        # Records point to workloads by position, and this line may or may not have been one.
        if self._countable is None:
            self._countable = len(self._workloads)
        self._place = line
        load(text)
        raise BadInput("neither a MetaSchedule workload nor a tuning record")

    def _feed_workload(self, text: bytes, line: int) -> None:
        if self._in_records:
            self._workloads, self._countable, self._in_records = [], None, False
        self._workload_lines += line - self._last_line
        self._last_line, self._place = line, self._workload_lines
        self._workloads.append(None)
        try:
            workload, module = read_workload(text)
        except BadInput as error:
            raise type(error)(f"in {WORKLOAD_FILE}: {error}") from None
        self._workloads[-1] = workload
        self.attachments[bytes.fromhex(workload.module)] = module

    def _feed_record(self, text: bytes, line: int) -> Record:
        self._in_records = True
        self._last_line, self._place = line, line - self._workload_lines
        index, trial = parse(text, tuple[int, msgspec.Raw], "tuning record")
        if not self._workloads:
            raise BadInput(f"a tuning record needs the lines of {WORKLOAD_FILE} before it")
        if self._countable is not None and index >= self._countable:
            raise BadInput(
                f"the record points to workload {index}, "
                f"but a stray line in {WORKLOAD_FILE} leaves it unclear which that is"
            )
        if not 0 <= index < len(self._workloads):
            raise BadInput(
                f"the record points to workload {index}, "
                f"but {WORKLOAD_FILE} ends at workload {len(self._workloads) - 1}"
            )
        workload = self._workloads[index]
        if workload is None:
            raise BadInput(f"the record points to workload {index}, which cannot be read")
        return decode(msgspec.json.encode(_Stored(workload, trial)), self._place)


def decode(text: bytes, line: int = 0) -> Record:
    """Read a record's `text` back."""
    stored = _stored(text)
    trace, run_secs, target, arguments = parse(stored.trial, _Trial, "tuning record")
    costs = tuple(FAILED_COST if cost is None else cost for cost in run_secs or ())
    if any(cost < 0 for cost in costs):
        raise BadInput("a cost is negative")
    outline = stored.workload.outline
    function, described = freeze(outline) if isinstance(outline, tuple) else (None, None)
    return Record(
        target=_target_text(target),
        key=(META_SCHEDULE, stored.workload.hash),
        config=_config(trace),
        costs=costs,
        error_no=0 if any(cost < FAILED_COST for cost in costs) else 1,
        tvm_version=stored.workload.tvm_version,
        format=META_SCHEDULE,
        described_key=freeze(stored.workload.described) or described or _function_key(arguments),
        function=function,
        line=line,
        text=text,
    )


def module_digest(record: Record) -> bytes:
    return bytes.fromhex(_stored(record.text).workload.module)


def forbidden(record: Record) -> Finding | None:
    """An error if the record, of whichever format, has a trace that must not be replayed."""
    fault = _forbidden(record.text) if record.format == META_SCHEDULE else None
    return Finding(allowed.FORBIDDEN, "error", fault, record.line) if fault else None


@lru_cache(maxsize=1024)
def _forbidden(text: bytes) -> str | None:
    return allowed.forbidden(parse(_stored(text).trial, _Trial, "tuning record").trace)


def to_json(record: Record) -> dict[str, Any]:
    """`tuning_record` is what `TuningRecord.from_json` takes."""
    stored = _stored(record.text)
    return {
        "hash": stored.workload.hash,
        "module": stored.workload.module,
        "tvm_version": stored.workload.tvm_version,
        "described": record.described_key,
        "function": record.function,
        "tuning_record": msgspec.json.decode(stored.trial),
    }


def retargeted(record: Record, target: str) -> Record:
    """The same trial for another target, given as JSON text."""
    stored = _stored(record.text)
    parts = parse(stored.trial, list[msgspec.Raw], "tuning record")
    parts[2] = msgspec.Raw(msgspec.json.encode(parse(target.encode(), dict[str, Any], "target")))
    trial = msgspec.Raw(msgspec.json.encode(parts))
    return decode(msgspec.json.encode(_Stored(stored.workload, trial)), record.line)


def record_line(index: int, trial: Any) -> bytes:
    return msgspec.json.encode((index, trial))


def join(
    texts: Callable[[], Iterable[bytes]], attachment: Callable[[bytes], bytes]
) -> Iterator[bytes]:
    """The lines of a stream that holds these records, in order, without line ends."""
    described: dict[str, Key | None] = {}
    for workload in (_stored(text).workload for text in texts() if text != GAP):
        described[workload.module] = workload.described or described.get(workload.module)
    indices = {name: index for index, name in enumerate(described)}
    for name, key in described.items():
        line = attachment(bytes.fromhex(name))
        if key:
            structural_hash, encoded = msgspec.json.decode(line)
            line = workload_line(structural_hash, encoded, key)
        yield line
    for text in texts():
        entry = None if text == GAP else _stored(text)
        yield record_line(indices[entry.workload.module], entry.trial) if entry else GAP


def split(stream: bytes) -> tuple[bytes, bytes]:
    """The workload file and the record file, as TVM reads them."""
    workloads: list[bytes] = []
    records: list[bytes] = []
    first_index, in_records = 0, False
    for text in stream.splitlines(keepends=True):
        if WORKLOAD_START.match(text):
            if in_records:
                first_index, in_records = sum(1 for line in workloads if line.strip()), False
            workloads.append(without_description(text))
        elif start := _RECORD_START.match(text):
            in_records = True
            if first_index:
                text = b"[%d%s" % (first_index + int(start[1]), text[start.end() :])
            records.append(text)
        elif not text.startswith(GAP):  # TVM's reader knows no comments.
            (records if in_records else workloads).append(text)
    return b"".join(workloads), b"".join(records)


def database_files(path: Path) -> tuple[Path, ...]:
    """Both files of the database that `path` is the folder or a file of, if it is."""
    if path.is_dir():
        found = [
            path / (name + end) for name in (WORKLOAD_FILE, RECORD_FILE) for end in ("", ".gz")
        ]
        return next((database_files(file) for file in found if file.is_file()), ())
    name = path.name.removesuffix(".gz")
    for part in ("workload", "tuning_record"):
        before, found_part, after = name.rpartition(part)
        if found_part and after == ".json":
            return (
                _plain_or_zipped(path.with_name(f"{before}workload.json")),
                _plain_or_zipped(path.with_name(f"{before}tuning_record.json")),
            )
    return ()


def write_database(folder: Path, stream: bytes) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in zip((WORKLOAD_FILE, RECORD_FILE), split(stream), strict=True):
        (folder / name).write_bytes(content)


class MetaSchedule(LogFormat):
    name = META_SCHEDULE
    traits = Traits(
        "MetaSchedule",
        hashed=True,
        is_program=True,
        ignores_target=True,
        numbers_errors=False,
        tuning="If these functions are tuned, give the build their database. Otherwise tune a "
        "Relax or ONNX model with `tophub tune MODEL --package {package}`, and build it with "
        "`tophub build MODEL --package {package}`. Tune a Relay model with "
        "`meta_schedule.relay_integration.tune_relay`, and give its result to `compile_relay`.",
        release=(0, 27),
        renamed_instructions={"GetBlock": ("GetSBlock", "0.24")},
    )
    is_folder = True
    decode = staticmethod(decode)
    to_json = staticmethod(to_json)
    retargeted = staticmethod(retargeted)
    attachment = staticmethod(module_digest)
    write = staticmethod(join)
    files = staticmethod(database_files)
    save = staticmethod(write_database)

    def detect(self, text: bytes) -> bool:
        return bool(WORKLOAD_START.match(text) or _RECORD_START.match(text))

    def decoder(self) -> Decoder:
        return _DatabaseDecoder()

    def obstacles(self, record: Record, release: Release) -> Sequence[Finding]:
        found = forbidden(record), _unsigned(record), _of_another_release(record, release)
        return [*filter(None, found)]

    def renewed(self, text: bytes, attachment: Callable[[bytes], bytes]) -> bytes:
        stored = _stored(text)
        workload, _ = read_workload(attachment(bytes.fromhex(stored.workload.module)))
        renewed = msgspec.structs.replace(stored.workload, outline=workload.outline)
        return msgspec.json.encode(_Stored(renewed, stored.trial))


def _unsigned(record: Record) -> Finding | None:
    if record.function or not isinstance(flaw := _stored(record.text).workload.outline, str):
        return None
    message = f"its module has no signature, so it is found only by its hash: {flaw}"
    return Finding("no_signature", "warning", message)


def _of_another_release(record: Record, release: Release) -> Finding | None:
    writer = record.tvm_version
    if record.failed or writer is None or release_of(writer) == release:
        return None
    cure = (
        f"`tophub migrate --for-tvm {release} --model MODEL` brings it over, as a build does"
        if record.function
        else "tune it again"
    )
    message = (
        f"TVM {release} cannot find it: TVM {writer} wrote it, and each release hashes a "
        f"function anew; {cure}"
    )
    fields = (FieldDifference("tvm_version", writer, str(release)),)
    return Finding(OTHER_RELEASE, "error", message, None, fields)


def _plain_or_zipped(path: Path) -> Path:
    zipped = path.with_name(path.name + ".gz")
    return zipped if zipped.is_file() and not path.is_file() else path


def _stored(text: bytes) -> _Stored:
    return parse(text, _Stored, "record")


def _target_text(target: dict[str, Any] | str | None) -> str:
    if target is None:
        return UNKNOWN_TARGET
    if isinstance(target, str):
        return checked_text(target)
    return msgspec.json.encode(target, order="sorted").decode()


def _config(trace: _Trace) -> Config:
    """The sampling decisions by name, and a digest that stands for the instructions."""
    instructions, decisions = trace
    digest = line_digest(msgspec.json.encode(instructions)).hex()[:12]
    knobs = [
        Knob("trace", "ot", f"{len(instructions)} instructions, {digest}"),
        Knob(INSTRUCTIONS, "ot", freeze(sorted({kind for kind, *_ in instructions}))),
    ]
    for index, decision in decisions:
        if not 0 <= index < len(instructions):
            raise BadInput(f"a decision is for instruction {index}, which the trace lacks")
        knobs.append(Knob(f"{index} {instructions[index][0]}", "ot", freeze(decision)))
    return Config(tuple(knobs))


def _function_key(arguments: list[Any] | None) -> Key | None:
    """The function's arguments, with each tensor spelled as in an AutoTVM key."""
    tensors = []
    for argument in arguments or ():
        match argument:
            case ["TENSOR", str(dtype), list(shape)]:
                tensors.append(("TENSOR", shape, dtype))
            case _:
                raise BadInput('an argument is not ["TENSOR", dtype, shape]')
    return freeze((FUNCTION, *tensors)) if tensors else None
