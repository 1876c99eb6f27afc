"""What a log offers to a version: all its records, or the best trial of each key and target.

This is the work of the parsing processes, so it touches no database.
"""

from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import starmap

import msgspec

from tophub_server.core.findings import Finding
from tophub_server.core.lint import looks_like_graph_tuner
from tophub_server.core.lint.costs import is_glitch
from tophub_server.core.records import DEFAULT_FORMAT, Format, Record
from tophub_server.core.records.identity import config_hash, key_hash
from tophub_server.core.records.index import Entry
from tophub_server.core.records.keys import Key
from tophub_server.core.registry import Registry
from tophub_server.core.targets import UNKNOWN_MODEL, parse_target
from tophub_server.formats import FORMATS
from tophub_server.formats.base import Attachments
from tophub_server.formats.log import Reader
from tophub_server.formats.meta_schedule import forbidden
from tophub_server.service import checks
from tophub_server.service.batching import batches
from tophub_server.service.eligibility import Barred
from tophub_server.service.publishing.receive import Logs, Received, TempList, pack

GRAPH_TUNER_LINES = 5000
"""The graph tuner writes a line for each layer; a longer log is no output of its."""
_MAX_FAILURES = 10_000
_GRAPH_TUNER = (
    "This looks like the graph tuner's output, which depends on its order and repeats. "
    "An upload keeps one record a key; only `tophub import` keeps the order."
)
_ZERO = (
    "implausible_cost",
    "This trial has a cost of zero, which would win forever; it was left out.",
)
_GLITCH = (
    "implausible_cost",
    "This trial is over ten times as fast as its schedule was in an earlier log; it was left out.",
)
_BARRED = "refuted", "This trial was refuted or retired, and was left out."
_OTHER_DEVICE = (
    "other_model",
    "This trial names another device than the upload does, and keeps that name.",
)


@dataclass
class Selection:
    """The outcome of a selection, but for its records, which are staged in a `TempList`."""

    format: Format = DEFAULT_FORMAT
    tvm_version: str | None = None
    records: int = 0
    size: int = 0
    """The size of the best trials, in bytes."""
    last_line: int = 0
    attachments: Attachments = field(default_factory=dict)
    broken: list[Finding] = field(default_factory=list)
    """The lines that are not records, or whose traces are not allowed."""
    findings: list[Finding] = field(default_factory=list)
    failures: list[tuple[Key, str]] = field(default_factory=list)
    """The key and target of each operator whose trials all failed."""


def every_record(registry: Registry, log: Received, staged: TempList) -> Selection:
    """Lints and stages every record of a log in one pass."""
    reader, found, signatures = Reader(), Selection(), checks.Signatures()
    not_allowed = checks.FindingList()

    def staging() -> Iterator[Record]:
        for batch in batches(reader.records(log.chunks())):
            found.records, found.last_line = found.records + len(batch), batch[-1].line
            found.tvm_version = found.tvm_version or batch[0].tvm_version
            not_allowed.add([*filter(None, map(forbidden, batch))])
            yield from batch
            staged.add(pack(batch, (), registry, signatures))

    found.findings = checks.lint_to_store(staging(), registry, reader.findings, signatures)
    return _with_reading(found, reader, not_allowed.findings())


def best_trials(
    registry: Registry, logs: Logs, barred: Barred, force: bool, chosen: TempList
) -> Selection:
    """Adds the best trials to `chosen`, in batches for `stage`. Lines count on from log to log."""
    found, lines_before = Selection(), 0
    with TempList() as texts:
        best = _BestTrials(registry, barred, texts)
        for chunks, device in logs:
            reader, not_allowed = Reader(), list[Finding]()
            best.bars.clear()
            best.settled = 0 if force else lines_before
            for trial in reader.records(chunks, best.bars):
                found.tvm_version = found.tvm_version or trial.tvm_version
                if finding := forbidden(trial):
                    not_allowed.append(finding)
                    continue
                renumbered = (
                    replace(trial, line=trial.line + lines_before) if lines_before else trial
                )
                best.consider(renumbered, device)
            found = _with_reading(found, reader, not_allowed)
            lines_before += reader.lines
        for batch in batches(best.lines()):
            chosen.add(msgspec.msgpack.encode(batch))
            found.records += len(batch)
            found.size += sum(len(text) for text, _ in batch)
    found.findings = best.findings()
    if best.failed and not found.records:
        # Losing trials were passed over unread, so they are counted now.
        census = checks.Census()
        for chunks, _ in logs:
            deque(census.counting(Reader().records(chunks)), maxlen=0)
        found.findings += census.findings()
    if len(logs.parts) == 1 and lines_before <= GRAPH_TUNER_LINES:
        [(chunks, _)] = logs
        if looks_like_graph_tuner(Reader().records(chunks)):
            found.findings.append(Finding("graph_tuner_log", "warning", _GRAPH_TUNER))
    found.failures = [(record.key, record.target) for record in best.failed.values()]
    return found


def stage(registry: Registry, format: Format, batch: bytes) -> bytes:
    """The trials with all that is derived from them, and with what the gate finds in them."""
    lines = msgspec.msgpack.decode(batch, type=list[tuple[bytes, int]])
    trials, signatures = list(starmap(FORMATS[format].decode, lines)), checks.Signatures()
    return pack(trials, checks.gate(trials, registry, signatures), registry, signatures)


def with_device(record: Record, device: str | None) -> Record:
    """Gives a record the upload's device, unless it names the one on which it was measured."""
    target = parse_target(record.target)
    if not device or target.model != UNKNOWN_MODEL:
        return record
    return FORMATS[record.format].retargeted(record, target.edited({"model": device}))


def _with_reading(found: Selection, reader: Reader, not_allowed: list[Finding]) -> Selection:
    format, attachments = reader.format or found.format, {**found.attachments, **reader.attachments}
    broken = [*reader.findings, *not_allowed]
    return replace(found, format=format, attachments=attachments, broken=broken)


class _BestTrials:
    """Holds a few numbers for each key and target; the lines themselves wait in `texts`."""

    def __init__(self, registry: Registry, barred: Barred, texts: TempList) -> None:
        self.bars: dict[bytes, float] = {}
        self.settled = 0
        """The last line of the earlier logs, whose costs a glitch must not displace."""
        self.failed: dict[int, Record] = {}
        self._registry, self._barred, self._texts = registry, barred, texts
        self._slots: dict[int, int] = {}
        self._costs, self._places, self._lines = array("d"), array("q"), array("q")
        self._notes: dict[tuple[str, str], tuple[int, int]] = {}

    def consider(self, trial: Record, device: str | None) -> None:
        record = with_device(trial, device) if device else trial
        target = parse_target(record.target)
        if device and target.model != device:
            self._note(_OTHER_DEVICE, record)
        slot = hash((key_hash(record), target.identity))
        index = self._slots.get(slot)
        if record.failed:
            if index is None and len(self.failed) < _MAX_FAILURES:
                self.failed.setdefault(slot, record)
        elif index is not None and record.cost >= self._costs[index]:
            pass
        elif record.cost == 0 or self._is_barred(record):
            self._leave_out(_ZERO if record.cost == 0 else _BARRED, record)
        elif index is not None and self._contradicts(record, index):
            self._leave_out(_GLITCH, record)
        elif index is None:
            self._slots[slot] = len(self._lines)
            self.failed.pop(slot, None)
            self._costs.append(record.cost)
            self._places.append(self._texts.add(record.text))
            self._lines.append(record.line)
        else:
            self._costs[index], self._lines[index] = record.cost, record.line
            self._places[index] = self._texts.add(record.text)

    def lines(self) -> Iterable[tuple[bytes, int]]:
        """Gives the best lines with their numbers, in the order of each key's first valid trial."""
        return zip(map(self._texts.get, self._places), self._lines, strict=True)

    def findings(self) -> list[Finding]:
        found = [
            Finding("failed_trial", "info", f"Every trial of this {r.template} failed.", r.line)
            for r in self.failed.values()
        ]
        for (code, message), (line, count) in self._notes.items():
            others = " Later trials are alike." if count > 1 else ""
            found.append(Finding(code, "warning", message + others, line))
        return found

    def _is_barred(self, record: Record) -> bool:
        return bool(self._barred) and Entry.of(record, self._registry) in self._barred

    def _contradicts(self, record: Record, index: int) -> bool:
        if self._lines[index] > self.settled or not is_glitch(record.cost, self._costs[index]):
            return False
        earlier = FORMATS[record.format].decode(self._texts.get(self._places[index]), 0)
        return config_hash(earlier.config) == config_hash(record.config)

    def _leave_out(self, note: tuple[str, str], record: Record) -> None:
        self._note(note, record)
        self.bars.clear()  # It has set a bar that the next trial need not pass.

    def _note(self, note: tuple[str, str], record: Record) -> None:
        line, count = self._notes.get(note, (record.line, 0))
        self._notes[note] = line, count + 1
