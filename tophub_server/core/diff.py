"""What changed between two versions: the best record for each signature and target, compared.

`compare` works on summaries alone, so that large versions are quick; `describe` reads the two
records of one change.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tophub_server.core.findings import FieldDifference, Finding
from tophub_server.core.index import Entry, Summary, effective_knobs, is_hashed
from tophub_server.core.matching import matches
from tophub_server.core.registry import Registry
from tophub_server.core.targets import Target, parse_target

Kind = Literal["added", "removed", "changed", "rekeyed"]
KINDS: tuple[Kind, ...] = ("removed", "rekeyed", "changed", "added")


class Change(NamedTuple):
    kind: Kind
    old: Summary | None
    new: Summary | None
    lost: bool
    """A compiler that hit the old key on this target now misses."""

    @property
    def latest(self) -> Summary:
        summary = self.new or self.old
        assert summary is not None
        return summary

    @property
    def ratio(self) -> float | None:
        """New cost over old; `None` unless both are there and above zero."""
        if self.old and self.new and self.old.cost and self.new.cost:
            return self.new.cost / self.old.cost
        return None


@dataclass(frozen=True)
class Comparison:
    changes: list[Change]
    """Those that lose a key first, then by kind, then by line."""
    unchanged: int
    lost: list[Summary]
    """The old version's records whose key the new one does not answer for their target."""

    @property
    def summary(self) -> dict[str, int]:
        counts: dict[str, int] = dict.fromkeys(("added", "removed", "changed", "rekeyed"), 0)
        for change in self.changes:
            counts[change.kind] += 1
        return {**counts, "unchanged": self.unchanged}


def compare(old: Sequence[Summary], new: Sequence[Summary]) -> Comparison:
    """Both are in line order."""
    targets = {text: parse_target(text) for text in {s.target for side in (old, new) for s in side}}
    before, after = _best(old, targets), _best(new, targets)
    lost = lost_keys(old, new)
    lost_lines = {summary.line for summary in lost}
    groups: dict[tuple[bool, Kind], list[Change]] = defaultdict(list)
    unchanged = 0
    rehashed = _rehashed(before, after)
    for identity, was in before.items():
        now = after.pop(rehashed.get(identity, identity), None)
        kind: Kind
        if now is None:
            kind = "removed"
        elif was.cost != now.cost or was.config != now.config:
            kind = "changed"
        elif was.key != now.key or targets[was.target].spelling != targets[now.target].spelling:
            kind = "rekeyed"
        else:
            unchanged += 1
            continue
        is_lost = was.line in lost_lines
        groups[is_lost, kind].append(Change(kind, was, now, is_lost))
    groups[False, "added"] = [Change("added", None, now, False) for now in after.values()]
    changes = [c for is_lost in (True, False) for kind in KINDS for c in groups[is_lost, kind]]
    return Comparison(changes, unchanged, lost)


def _rehashed(before: dict[Any, Summary], after: dict[Any, Summary]) -> dict[Any, Any]:
    """Pairs one measurement of one schedule that a TVM upgrade filed under another hash."""
    arrived = {
        (s.config, s.cost, identity[1]): identity
        for identity, s in after.items()
        if is_hashed((s.template,)) and identity not in before
    }
    if not arrived:
        return {}
    return {
        identity: arrived.pop((s.config, s.cost, identity[1]), identity)
        for identity, s in before.items()
        if identity not in after
    }


def lost_keys(old: Sequence[Summary], new: Sequence[Summary]) -> list[Summary]:
    kept = {(s.key, s.target) for s in new if s.cost is not None}
    moved = {
        (s.key, s.target): s
        for s in reversed(old)
        if s.cost is not None and (s.key, s.target) not in kept
    }
    if not moved:
        return []
    offered = defaultdict(list)
    for key, target in kept:
        offered[key].append(parse_target(target))
    lost = (
        summary
        for summary in moved.values()
        if not any(matches(t, parse_target(summary.target)) for t in offered.get(summary.key, ()))
    )
    return sorted(lost)


def _best(summaries: Sequence[Summary], targets: dict[str, Target]) -> dict[Any, Summary]:
    identities = {text: target.identity for text, target in targets.items()}
    best: dict[tuple[int, str], Any] = {}
    for summary in summaries:
        if summary.cost is not None:
            identity = summary.signature, identities[summary.target]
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
        "fields": [field.to_json() for field in _respelled(*both, registry)] if both else [],
        "knobs": [knob.to_json() for knob in _retuned(*both)] if both else [],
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
        fields = [FieldDifference("hash", was[1], now[1])] if was != now else []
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
    message = f"This version made the key malformed, so no TVM finds it: {flaw}"
    return [Finding("malformed_signature", "error", message, new.record.line)]
