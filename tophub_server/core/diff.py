"""What changed between two versions: the record that a compiler gets for each key and target.

`compare` works on summaries alone, so that large versions are quick; `describe` reads the two
records of one change.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import msgspec

from tophub_server.core.findings import FieldDifference, Finding
from tophub_server.core.records import Record
from tophub_server.core.records.hashed import hash_differences, is_hashed
from tophub_server.core.records.identity import effective_knobs
from tophub_server.core.records.index import Entry, Summary
from tophub_server.core.registry import RELEASES, Registry
from tophub_server.core.targets import Target, parse_target

Kind = Literal["added", "removed", "changed", "rekeyed"]
KINDS: tuple[Kind, ...] = ("removed", "rekeyed", "changed", "added")
Identity = tuple[int, str]
"""The hash of a key or of a signature, and a target's identity."""

Asked = Callable[[list[Summary]], list[Summary]]
"""A function that keeps the old version's records whose key some compiler asks for."""


class Change(msgspec.Struct, frozen=True, gc=False):
    kind: Kind
    old: Summary | None
    new: Summary | None
    ratio: float | None = None
    """The new cost over the old, or `None` unless both are there and above zero."""
    lost: bool = False
    """Whether a compiler that hit the old key on this target now misses."""

    @property
    def latest(self) -> Summary:
        summary = self.new or self.old
        assert summary is not None
        return summary

    def sides(self, old: Mapping[int, Entry], new: Mapping[int, Entry]) -> "Sides":
        """Joins the change with its old and new record, which are given by line."""
        before = old[self.old.line] if self.old else None
        return Sides(self, before, new[self.new.line] if self.new else None)


class Sides(NamedTuple):
    change: Change
    old: Entry | None
    new: Entry | None


@dataclass(frozen=True)
class Comparison:
    changes: list[Change]
    """The changes that lose a key come first, and the rest follow by kind, then by line."""
    unchanged: int
    lost: list[Summary]
    """The old version's records whose key the new one does not answer for their target."""

    @property
    def summary(self) -> dict[str, int]:
        kinds = Counter(map(attrgetter("kind"), self.changes))
        counts = {kind: kinds[kind] for kind in ("added", "removed", "changed", "rekeyed")}
        return {**counts, "unchanged": self.unchanged}


class Diff(NamedTuple):
    comparison: Comparison
    shown: Iterable[Sides]
    """The changes on the page, which may be read only once."""
    total: int
    """How many changes pass the filter, on all pages."""

    def counts(self) -> dict[str, Any]:
        lost = len(self.comparison.lost)
        return {"summary": self.comparison.summary, "lost_keys": lost, "total": self.total}

    def entries(self, registry: Registry) -> Iterator[dict[str, Any]]:
        return (describe(*sides, registry) for sides in self.shown)

    def to_json(self, registry: Registry) -> dict[str, Any]:
        return self.counts() | {"entries": list(self.entries(registry))}


def diff_records(old: Sequence[Record], new: Sequence[Record], registry: Registry) -> Diff:
    before, after = ({r.line: Entry.of(r, registry) for r in side} for side in (old, new))
    was, now = ([Summary.of(entry) for entry in side.values()] for side in (before, after))
    comparison = compare(was, now, lambda lost: asked_by_any_release(lost, before, registry))
    shown = [change.sides(before, after) for change in comparison.changes]
    return Diff(comparison, shown, len(shown))


def compare(old: Sequence[Summary], new: Sequence[Summary], asked: Asked) -> Comparison:
    """Compares the records of two versions, each given in line order."""
    targets = {text: parse_target(text) for text in {s.target for side in (old, new) for s in side}}
    before, after = _best(old, targets), _best(new, targets)
    _follow_respelling(before, after)
    groups: dict[Kind, list[Change]] = {kind: [] for kind in KINDS}
    # Most keys are seen here to be kept, which spares `lost_keys` a look at them.
    in_doubt = []
    for identity, was in before.items():
        now = after.pop(identity, None)
        if now is None or was.key != now.key or was.target != now.target:
            in_doubt.append(was)
        if now is None:
            groups["removed"].append(Change("removed", was, None))
        elif was.cost != now.cost or was.config != now.config:
            ratio = now.cost / was.cost if was.cost and now.cost else None
            # Each release writes other traces too, so a function's new hash is what counts.
            is_rehashed = was.key != now.key and is_hashed((was.template,))
            kind: Kind = "rekeyed" if is_rehashed else "changed"
            groups[kind].append(Change(kind, was, now, ratio))
        elif was.key != now.key or targets[was.target].spelling != targets[now.target].spelling:
            groups["rekeyed"].append(Change("rekeyed", was, now, 1.0 if was.cost else None))
    unchanged = len(before) - sum(map(len, groups.values()))
    groups["added"] = [Change("added", None, now) for now in after.values()]
    lost = asked(lost_keys(sorted(in_doubt), new))
    return Comparison(_lost_first(chain(*groups.values()), lost), unchanged, lost)


def asked_by_any_release(
    lost: Sequence[Summary], entries: Mapping[int, Entry], registry: Registry
) -> list[Summary]:
    """Keeps the records that some release finds, since no other key can be lost."""
    return [
        summary
        for summary in lost
        if any(registry.finds(entries[summary.line].record, r) for r in reversed(RELEASES))
    ]


def _lost_first(changes: Iterable[Change], lost: Sequence[Summary]) -> list[Change]:
    lines = {summary.line for summary in lost}
    if not lines:
        return list(changes)
    losing, others = [], []
    for change in changes:
        if change.old and change.old.line in lines:
            losing.append(msgspec.structs.replace(change, lost=True))
        else:
            others.append(change)
    return losing + others


def _follow_respelling(before: dict[Identity, Summary], after: dict[Identity, Summary]) -> None:
    """Files a key that arrived under the one that it takes over from, if one went.

    First a measurement is followed, to another spelling or hash, and then any key of its operator.
    """

    def measurement(summary: Summary) -> object:
        operator = None if is_hashed((summary.template,)) else summary.signature
        return operator, summary.config, summary.cost

    for likeness in (measurement, attrgetter("signature")):
        arrived = defaultdict(list)
        for identity in after.keys() - before.keys():
            arrived[likeness(after[identity]), identity[1]].append(identity)
        for rivals in arrived.values():
            rivals.sort(key=after.__getitem__, reverse=True)
        gone = before.keys() - after.keys() if arrived else ()
        for identity in sorted(gone, key=before.__getitem__):
            if heirs := arrived.get((likeness(before[identity]), identity[1])):
                after[identity] = after.pop(heirs.pop())


def lost_keys(old: Sequence[Summary], new: Sequence[Summary]) -> list[Summary]:
    """The best old record of each key and target that no new record answers, in line order."""
    keys = {summary.key for summary in old}
    offered: dict[int, set[str]] = defaultdict(set)
    for summary in new if keys else ():
        if summary.key in keys and summary.cost is not None:
            offered[summary.key].update(parse_target(summary.target).tables)
    lost: dict[tuple[int, str], Any] = {}
    for summary in old:
        tables = parse_target(summary.target).tables
        if summary.cost is None or not offered[summary.key].isdisjoint(tables):
            continue
        if summary.cost < lost.setdefault((summary.key, summary.target), summary).cost:
            lost[summary.key, summary.target] = summary
    return sorted(lost.values())


def _best(summaries: Sequence[Summary], targets: dict[str, Target]) -> dict[Identity, Summary]:
    identities = {text: target.identity for text, target in targets.items()}
    best: dict[Identity, Any] = {}
    for summary in summaries:
        if summary.cost is not None:
            identity = summary.key, identities[summary.target]
            if summary.cost < best.setdefault(identity, summary).cost:
                best[identity] = summary
    return best


def describe(
    change: Change, old: Entry | None, new: Entry | None, registry: Registry
) -> dict[str, Any]:
    """A diff entry. In `fields` and `knobs`, `stored` is the old value and `asked` the new."""
    latest = new or old
    assert latest is not None
    described = latest.record.described_key
    both = (old, new) if old and new else None
    return {
        "kind": change.kind,
        "template": latest.signature.template,
        "signature": (registry.signature(described) if described else latest.signature).to_json(),
        "target": latest.record.target,
        "device": latest.target.device,
        "lost": change.lost,
        "from": _side(old),
        "to": _side(new),
        "cost_ratio": change.ratio,
        "fields": msgspec.to_builtins(_respelled(*both, registry)) if both else [],
        "knobs": msgspec.to_builtins(_retuned(*both)) if both else [],
        "findings": [finding.to_json() for finding in _broken(old, new, registry)],
    }


def _side(entry: Entry | None) -> dict[str, Any] | None:
    if entry is None:
        return None
    record = entry.record
    return {"line": record.line, "cost": record.cost, "target": record.target, "key": record.key}


def _respelled(old: Entry, new: Entry, registry: Registry) -> list[FieldDifference]:
    was, now = old.record.key, new.record.key
    if is_hashed(now):
        fields = [*hash_differences(old.record, now, new.record.tvm_version)] if was != now else []
    else:
        fields = list(registry.key_differences(was, now))
    formats = ["0.2" if entry.record.legacy_key is None else "0.1" for entry in (old, new)]
    if formats[0] != formats[1]:
        fields.append(FieldDifference("format", *formats))
    if old.target.spelling != new.target.spelling:
        fields.append(FieldDifference("target", old.record.target, new.record.target))
    return fields


def _retuned(old: Entry, new: Entry) -> list[FieldDifference]:
    before, after = old.record.config, new.record.config
    was, now = effective_knobs(before), effective_knobs(after)
    return [
        FieldDifference(name, before.get(name), after.get(name))
        for name in {**was, **now}
        if was.get(name) != now.get(name)
    ]


def _broken(old: Entry | None, new: Entry | None, registry: Registry) -> list[Finding]:
    """What the new version broke that the old one had right."""
    flaw = registry.flaw(new.record.key) if new else None
    if new is None or flaw is None or (old and registry.flaw(old.record.key)):
        return []
    message = f"The new key is malformed, so no TVM finds it: {flaw}"
    return [Finding("malformed_signature", "error", message, new.record.line)]
