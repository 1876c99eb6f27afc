"""Which stored record answers a query: by TVM's own rule, or by the device that asks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter, itemgetter
from typing import Any, Literal, NamedTuple

from tophub_server.core.findings import FieldDifference, Finding
from tophub_server.core.operators.signatures import Signature
from tophub_server.core.records import Record
from tophub_server.core.records.hashed import compared, hash_differences
from tophub_server.core.records.index import Entry, Index
from tophub_server.core.records.keys import Key
from tophub_server.core.records.traits import traits_of
from tophub_server.core.registry import Registry
from tophub_server.core.targets import UNKNOWN_MODEL, Target
from tophub_server.core.targets.devices import FITS, Fit, device_of, fit, remoteness
from tophub_server.core.targets.gpu_limits import launch_faults
from tophub_server.core.values import value_class

Status = Literal["hit", "migrated", "miss"]
Match = Literal["model", "key"]
Prefer = Literal["tvm", "device"]
_MOST_PASSED_OVER = 20
_COST = attrgetter("record.cost")


@value_class
class Query:
    target: Target
    key: Key
    signature: Signature
    legacy: Key | None = None
    """The workload, if it was asked in format 0.1's spelling. `key` is that converted."""
    described: Key | None = None
    same_model: bool = False
    tvm_version: str | None = None
    skip_lines: tuple[int, ...] = ()
    """The lines of the records that the asker has tried, and cannot load."""
    prefer: Prefer = "tvm"
    skip_schedules: tuple[int, ...] = ()
    """The schedules to skip, which unlike lines stay the same in later versions."""
    function: Key | None = None
    """The outline of the function that a hash stands for."""

    def stored_in(self, index: Index) -> Sequence[Entry]:
        """The operator's records. Those of a function are found by its signature, or its hash."""
        found = index.with_signature(self.signature)
        if not traits_of(self.key[0]).is_program:
            return found
        return [*found, *(e for e in index.with_hash(self.key) if e.signature != self.signature)]

    @property
    def is_by_device(self) -> bool:
        """TVM has no rule between the targets of a format that ignores them."""
        return self.prefer == "device" or self.same_model or traits_of(self.key[0]).ignores_target

    def fit(self, entry: Entry) -> Fit:
        found = fit(entry.target, self.target)
        exceeds = found == "alike" and launch_faults(
            entry.signature, entry.record.config, self.target
        )
        return "foreign" if exceeds else found

    def refuses(self, stored: Target) -> bool:
        return self.same_model and stored.model != self.target.model

    def reaches(self, stored: Target) -> bool:
        """Whether a record for that target could answer."""
        if stored.kind != self.target.kind and traits_of(self.key[0]).ignores_target:
            return False
        return matches(stored, self.target)


@value_class
class Layer:
    """One version or file to look in."""

    package: str
    version: str | None
    index: Index

    @property
    def name(self) -> str:
        return f"{self.package}@{self.version}" if self.version else self.package


class Located(NamedTuple):
    layer: Layer
    entry: Entry

    @property
    def place(self) -> str:
        return f"{self.layer.name} line {self.entry.record.line}"

    def to_json(self) -> dict[str, object]:
        layer = self.layer
        return {"package": layer.package, "version": layer.version, "line": self.entry.record.line}


Objection = Callable[[Located, Query], str | None]
"""A function that says why a record must not be served for a query, or gives `None`."""


@value_class
class Answer:
    status: Status
    match: Match | None = None
    found: Located | None = None
    record: Record | None = None
    """The found record, keyed as asked and with a target that TVM can load."""
    findings: tuple[Finding, ...] = ()
    fit: Fit | None = None


def matches(stored: Target, asked: Target) -> bool:
    if asked.model != UNKNOWN_MODEL and stored.model == asked.model:
        return True
    return any(map(stored.keys.__contains__, asked.keys))


def in_tvms_order(entries: Sequence[Entry], target: Target) -> Iterator[tuple[Entry, Match]]:
    """Orders one key's valid records as TVM does: by `-model`, then by each target key in turn."""
    left = sorted(entries, key=_COST) if len(entries) > 1 else entries
    if target.model != UNKNOWN_MODEL:
        yield from ((entry, "model") for entry in left if entry.target.model == target.model)
        left = [entry for entry in left if entry.target.model != target.model]
    for key in target.keys:
        yield from ((entry, "key") for entry in left if key in entry.target.keys)
        left = [entry for entry in left if key not in entry.target.keys]


def find(query: Query, layers: Sequence[Layer], registry: Registry, objection: Objection) -> Answer:
    """Finds the first record to which nothing is objected. A miss is left unexplained."""
    findings: list[Finding] = []
    for layer, candidates in _in_order_of_preference(query, layers):
        for entry, match in in_tvms_order(candidates, query.target):
            found = Located(layer, entry)
            reason = objection(found, query)
            if reason is None:
                return _answer(query, found, match, findings, registry)
            if len(findings) < _MOST_PASSED_OVER:
                message = f"{found.place} was passed over: {reason}"
                findings.append(Finding("refuted", "warning", message, entry.record.line))
    return Answer("miss", findings=tuple(findings))


def _in_order_of_preference(
    query: Query, layers: Sequence[Layer]
) -> Iterator[tuple[Layer, list[Entry]]]:
    """Groups of records within which TVM's rule picks.

    By TVM's rule the order is the layer, then the spelling. By device, the fit comes before both,
    and each group is of one device, so that costs of different devices never compete.
    """
    groups: dict[tuple[Any, ...], tuple[Layer, list[Entry]]] = {}
    is_by_device = query.is_by_device
    for depth, layer in enumerate(layers):
        for entry in query.stored_in(layer.index):
            record, target = entry.record, entry.target
            if record.failed or record.line in query.skip_lines:
                continue
            if query.skip_schedules and entry.schedule in query.skip_schedules:
                continue
            if not query.reaches(target) or query.refuses(target):
                continue
            rank: tuple[Any, ...] = (depth, not _spelled_as_asked(record, query))
            device = None
            if is_by_device:
                device, fits = device_of(target), FITS.index(query.fit(entry))
                rank = (fits, depth, remoteness(target, query.target), rank[1])
            groups.setdefault((rank, device), (layer, []))[1].append(entry)
        if not is_by_device:  # Later layers are read only if these do not answer.
            for key in sorted(groups):
                yield groups.pop(key)
    for key in sorted(groups, key=itemgetter(0)):
        yield groups[key]


def _spelled_as_asked(record: Record, query: Query) -> bool:
    if record.legacy_key is not None or query.legacy:
        return False
    return record.key == query.key or compared(record.key) == compared(query.key)


def _answer(
    query: Query, found: Located, match: Match, findings: list[Finding], registry: Registry
) -> Answer:
    record, target = found.entry.record, found.entry.target
    status: Status = "hit" if _spelled_as_asked(record, query) else "migrated"
    if status == "migrated":
        is_function = record.traits.is_program
        findings.append(
            _rehashed(query, found) if is_function else _mismatch(query, found, registry)
        )
        record = replace(record, key=query.key, legacy_key=None)
    if not record.traits.hashed and target.retired:
        record = replace(record, target=target.loadable())
    return Answer(status, match, found, record, tuple(findings), query.fit(found.entry))


def _rehashed(query: Query, found: Located) -> Finding:
    record = found.entry.record
    fields = hash_differences(record, query.key, query.tvm_version)
    message = (
        f"TVM {query.tvm_version or 'itself'} would miss: {found.place} holds this function under "
        f"another hash, from TVM {record.tvm_version or 'of an unknown version'}. Its trace is "
        "brought over; `tophub migrate` repairs a whole database."
    )
    return Finding("signature_mismatch", "warning", message, record.line, fields)


def _mismatch(query: Query, found: Located, registry: Registry) -> Finding:
    record = found.entry.record
    fields = registry.key_differences(record.key, query.key)
    stored_legacy = record.legacy_key is not None
    if stored_legacy != bool(query.legacy):
        formats = {True: "0.1", False: "0.2"}
        fields += (FieldDifference("format", formats[stored_legacy], formats[not stored_legacy]),)
    elif stored_legacy and not fields and record.legacy_key != query.legacy:
        fields = (FieldDifference("workload", record.legacy_key, query.legacy),)
    message = (
        f"TVM would miss: {found.place} holds this operator under another key "
        f"({'; '.join(map(str, fields))}). "
        "The record is re-keyed as asked; `tophub migrate` repairs a whole log."
    )
    if not fields:
        message = (
            f"{found.place} has this key in format 0.1, which TVM 0.7 and later skip. "
            "The record is given in format 0.2."
        )
    return Finding("signature_mismatch", "warning", message, record.line, fields)
