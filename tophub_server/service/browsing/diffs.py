"""A diff as a reviewer reads it: what stopped matching, then what got slower, then the rest."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from tophub_server.core.diff import Change, Comparison, describe
from tophub_server.core.errors import BadInput
from tophub_server.core.index import Entry
from tophub_server.service import comparing
from tophub_server.service.browsing.library import Library, choices
from tophub_server.service.browsing.paging import Page
from tophub_server.service.browsing.survey import Finder, spans
from tophub_server.service.publishing import stored_findings, version_json
from tophub_server.service.staging import batches
from tophub_server.store.versions import Version

Kind = Literal["lost", "slower", "faster", "added", "removed", "rekeyed", "changed"]
KINDS: tuple[Kind, ...] = get_args(Kind)
BROKEN_SHOWN = 5
PLOT_CELLS = 48
"""Points that share one of this many cells a side are plotted as one."""


@dataclass(frozen=True)
class Filter:
    kind: str = ""
    operator: str = ""
    device: str = ""

    def __post_init__(self) -> None:
        if self.kind and self.kind not in KINDS:
            raise BadInput(f"{self.kind[:40]!r} is no kind of change; there are {', '.join(KINDS)}")


class Review:
    """The changes between two versions that pass a filter, in the order in which to read them."""

    def __init__(self, library: Library, old: Version, new: Version, only: Filter) -> None:
        self.old, self.new = old, new
        self._library, self._only = library, only
        self._finder = Finder(library.hub.registry)
        self._comparison = comparing.comparison(library.hub, old, new)
        self._sorted = _Sorted(self._comparison)
        self._groups = library.groups(old) + library.groups(new)
        self._changes = self._filtered(self._sorted.of_kind(only.kind))

    @classmethod
    def of(cls, library: Library, package: str, old: str, new: str, only: Filter) -> "Review":
        """Without `new`, the newest version; without `old`, the one before `new`."""
        catalog = library.hub.fresh_catalog()
        after = catalog.version(package, new or None)
        before = catalog.version(package, old) if old else None
        before = before or predecessor(catalog.versions(package), after) or after
        return cls(library, before, after, only)

    def heading(self) -> dict[str, Any]:
        return {
            "package": self.new.package,
            "from": version_json(self.old),
            "to": version_json(self.new),
            "summary": self._sorted.tally(),
            "filter": self._only,
        }

    def page(self, number: int) -> dict[str, Any]:
        page = Page.of(len(self._changes), number)
        versions = self._library.hub.catalog.versions(self.new.package)
        return self.heading() | {
            "broken": self._broken(),
            "entries": self._described(page.take(self._changes)),
            "page": page,
            "plot": _points(self._changes),
            "choices": choices(self._groups) | {"versions": [str(v.number) for v in versions]},
        }

    def entries(self) -> Iterator[list[dict[str, Any]]]:
        """All of them, a batch at a time."""
        return map(self._described, batches(self._changes))

    def _filtered(self, changes: list[Change]) -> list[Change]:
        operator, device = self._only.operator, self._only.device
        if not (operator or device):
            return changes
        wanted = {(g.template, g.target) for g in self._groups if g.fits(operator, device)}
        return [c for c in changes if ((latest := c.latest).template, latest.target) in wanted]

    def _broken(self) -> list[dict[str, Any]]:
        """The first keys that the new version made malformed, whatever the filter and the page."""
        suspects = self._sorted.lost[:BROKEN_SHOWN]
        if self.new.origin == "import":
            findings = stored_findings(self._library.hub, self.new)
            if lines := {f.line for f in findings if f.code == "malformed_signature"}:
                suspects = [c for c in self._comparison.changes if c.new and c.new.line in lines]
        return [f for entry in self._described(suspects) for f in entry["findings"]][:BROKEN_SHOWN]

    def _described(self, changes: Sequence[Change]) -> list[dict[str, Any]]:
        indexes = self._library.hub.indexes
        before = indexes.at(self.old.content, [change.old.line for change in changes if change.old])
        after = indexes.at(self.new.content, [change.new.line for change in changes if change.new])
        return [
            self._entry(
                change,
                before[change.old.line] if change.old else None,
                after[change.new.line] if change.new else None,
            )
            for change in changes
        ]

    def _entry(self, change: Change, old: Entry | None, new: Entry | None) -> dict[str, Any]:
        entry = describe(change, old, new, self._library.hub.registry)
        if change.old and change.old.line in self._sorted.runners_up:
            entry["kind"] = "lost"
        for name, side in (("from", old), ("to", new)):
            if side:
                entry[name]["found_by"] = spans(self._finder.releases(side.record))
        return entry


class _Sorted:
    """A comparison's changes by what a reviewer asks of them."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        lost = [change for change in comparison.changes if change.lost]
        compared = {change.old.line for change in lost if change.old}
        unlisted = [summary for summary in comparison.lost if summary.line not in compared]
        self.runners_up = {summary.line for summary in unlisted}
        """Lines whose key is lost, although another record of their operator is the best."""
        self.lost = lost + [Change("removed", summary, None, True) for summary in unlisted]
        self._slower: list[Change] = []
        self._faster: list[Change] = []
        self._others: list[Change] = []
        for change in comparison.changes:
            _, old, new, _ = change
            if not (old and new and old.cost and new.cost) or old.cost == new.cost:
                self._others.append(change)
            else:
                (self._slower if new.cost > old.cost else self._faster).append(change)

    def tally(self) -> dict[str, int]:
        counts = {"lost": len(self.lost), "slower": len(self._slower), "faster": len(self._faster)}
        return counts | self._comparison.summary

    def of_kind(self, kind: str) -> list[Change]:
        """Lost keys, regressions from the worst, all but improvements, those from the best."""
        if kind == "lost":
            return self.lost
        slower = sorted(self._slower, key=_ratio, reverse=True)
        faster = sorted(self._faster, key=_ratio)
        if kind in ("slower", "faster"):
            return slower if kind == "slower" else faster
        added = [change for change in self._others if change.kind == "added"]
        others = [change for change in self._others if change.kind != "added"]
        kept = [change for change in slower + others + faster + added if not change.lost]
        if not kind:
            return self.lost + kept
        compared = self.lost[: len(self.lost) - len(self.runners_up)]
        return [change for change in compared + kept if change.kind == kind]


def predecessor(versions: list[Version], version: Version) -> Version | None:
    """What "newest" meant before this version: it passes over yanked ones, if it can."""
    earlier = [other for other in versions if other.number < version.number]
    served = [other for other in earlier if other.yank_reason is None]
    return (served or earlier)[-1] if earlier else None


def tally(library: Library, old: Version, new: Version) -> dict[str, int] | None:
    """A diff's counts; `None` while large versions are being compared."""
    return library.tallies.get(
        (old.content, new.content),
        max(old.content.records, new.content.records),
        lambda: _Sorted(comparing.comparison(library.hub, old, new)).tally(),
    )


def _ratio(change: Change) -> float:
    return change.ratio or 1.0


def _points(changes: Sequence[Change]) -> list[dict[str, Any]]:
    """Old and new cost, few enough to draw. Each point says how many changes it stands for."""
    costs = [
        (old.cost, new.cost) for _, old, new, _ in changes if old and new and old.cost and new.cost
    ]
    if not costs:
        return []
    decades = math.log10(max(map(max, costs))) - math.log10(min(map(min, costs)))
    scale = PLOT_CELLS / max(decades, 0.5)
    cells: dict[tuple[float, float, bool, bool], dict[str, Any]] = {}
    for old, new in costs:
        cell = (math.log10(old) * scale // 1, math.log10(new) * scale // 1, new > old, new < old)
        if cell in cells:
            cells[cell]["count"] += 1
        else:
            cells[cell] = {"from": old, "to": new, "count": 1}
    return list(cells.values())
