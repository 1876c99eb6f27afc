"""What only the text of a version's records tells: their shapes, and which releases find them."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from itertools import chain, compress
from typing import Any, NamedTuple

from tophub_server.core.operators.signatures import Signature
from tophub_server.core.records import Record
from tophub_server.core.records.keys import is_tensor
from tophub_server.core.records.traits import traits_of
from tophub_server.core.registry import DEFAULT_RELEASE, RELEASES, Registry, Release
from tophub_server.core.registry.registry import has_template
from tophub_server.core.targets import parse_target
from tophub_server.core.targets.releases import refused_options


class Facts(NamedTuple):
    shapes: str
    """Each shape as `,1,64,56,56,`, with spaces between them."""
    dtypes: frozenset[str]
    found_by: tuple[Release, ...] | None
    """The releases that find the record, or `None` for a failed trial or a key that is a hash."""

    @property
    def is_missed(self) -> bool:
        """Whether the last release that has AutoTVM misses the record."""
        return self.found_by is not None and DEFAULT_RELEASE not in self.found_by

    @property
    def is_dead(self) -> bool:
        return self.found_by == ()


class Reach(NamedTuple):
    """How many records each of some consecutive releases can find."""

    releases: list[Release]
    found: int
    refused_options: list[str]
    """Target options on which these releases abort the load of the whole log."""


class Totals(NamedTuple):
    dead: int
    missed: int
    finders: Counter[tuple[Release, ...]]
    """How many records each set of releases finds."""
    targets: frozenset[str]
    dtypes: frozenset[str]

    def reach(self, withdrawn: Iterable[tuple[Release, ...] | None] = ()) -> list[Reach]:
        """Counts what each release finds, less `withdrawn`: the finders of unserved records."""
        finders = self.finders - Counter(each for each in withdrawn if each is not None)
        parsed = list(map(parse_target, self.targets))
        runs: list[Reach] = []
        for release in RELEASES if self.finders else ():
            read = [] if release.reads_format_01 else parsed
            refused = sorted({name for target in read for name in refused_options(target, release)})
            found = 0 if refused else sum(n for each, n in finders.items() if release in each)
            if runs and runs[-1][1:] == (found, refused):
                runs[-1].releases.append(release)
            else:
                runs.append(Reach([release], found, refused))
        return runs


class Survey:
    def __init__(self, records: Iterable[Record], registry: Registry) -> None:
        self.facts: dict[int, Facts] = {}
        finder, targets = Finder(registry), set()
        shared: dict[frozenset[str], frozenset[str]] = {}
        for record in records:
            shapes, dtypes = _tensors(shown_signature(record, registry))
            dtypes = shared.setdefault(dtypes, dtypes)
            self.facts[record.line] = Facts(shapes, dtypes, finder.releases(record))
            if not record.traits.hashed and record.legacy_key is None:
                targets.add(record.target)
        self.totals = Totals(
            dead=sum(facts.is_dead for facts in self.facts.values()),
            missed=sum(facts.is_missed for facts in self.facts.values()),
            finders=Counter(f.found_by for f in self.facts.values() if f.found_by is not None),
            targets=frozenset(targets),
            dtypes=frozenset().union(*shared),
        )


class Finder:
    """`Registry.finds` for every release, asked once for those that spell a template alike."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._alike = lru_cache(1024)(self._group_releases)
        self._finding = lru_cache(4096)(self._join)

    def releases(self, record: Record) -> tuple[Release, ...] | None:
        if record.traits.hashed or record.failed:
            return None
        groups = self._alike(record.template)
        finds = tuple(self._registry.finds(record, group[0]) for group in groups)
        return self._finding(record.template, finds)

    def _join(self, name: str, finds: tuple[bool, ...]) -> tuple[Release, ...]:
        return tuple(sorted(chain.from_iterable(compress(self._alike(name), finds))))

    def _group_releases(self, name: str) -> list[list[Release]]:
        template = self._registry.template(name)
        groups: dict[Hashable, list[Release]] = {}
        for release in RELEASES:
            habits: Hashable = None
            if release.reads_format_01:
                habits = release
            elif template and has_template(template, release):
                habits = tuple(revision.covers(release) for revision in template.revisions)
            groups.setdefault((release.reads_format_01, habits), []).append(release)
        return list(groups.values())


def shown_signature(record: Record, registry: Registry) -> Signature:
    """For a workload known by a hash, the operator that its writer described."""
    return registry.signature(record.described_key or record.key)


def spans(releases: Sequence[Release] | None) -> list[str] | None:
    """Writes releases as ranges, such as `["0.4–0.6", "0.8"]`."""
    if releases is None:
        return None
    runs: list[list[Release]] = []
    for release in releases:
        if runs and RELEASES.index(runs[-1][-1]) + 1 == RELEASES.index(release):
            runs[-1].append(release)
        else:
            runs.append([release])
    return [f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]


def _tensors(signature: Signature) -> tuple[str, frozenset[str]]:
    shapes, dtypes = [], set()
    for name, value in signature.fields:
        if is_tensor(value):
            shapes.append(value[1])
            dtypes.add(value[2])
        elif name.endswith("dtype") and isinstance(value, str):
            dtypes.add(value)
        elif traits_of(signature.template).shapes_in_key and _is_shape(value):
            shapes.append(value)
    return " ".join(f",{','.join(map(str, shape))}," for shape in shapes), frozenset(dtypes)


def _is_shape(value: Any) -> bool:
    return type(value) is tuple and all(type(extent) is int for extent in value)
