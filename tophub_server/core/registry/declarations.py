"""What a declaration of a template is made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from tophub_server.core.operators import FAMILIES
from tophub_server.core.operators.conv import PER_AXIS, read_per_axis
from tophub_server.core.operators.family import (
    Extents,
    Family,
    Fields,
    Grouping,
    Impossible,
    Layouts,
)
from tophub_server.core.records import Config
from tophub_server.core.registry.releases import OLDEST_RELEASE, Release, parse_release

Condition = Callable[[Mapping[str, Any]], bool]
"""A test of a signature's fields."""
KnobKind = Literal["sp", "re", "an", "ot"]


@dataclass(frozen=True)
class Revision:
    """One way to spell a template's key, and the releases whose builds ask for it."""

    arguments: tuple[str, ...]
    """Field names, in key order."""
    since: Release = OLDEST_RELEASE
    until: Release | None = None
    """The first release that no longer asks. Equal to `since` for a development version's key."""
    change: str = ""
    name: str | None = None
    """The template's name at the time, if it was another."""
    fixed: Fields = field(default_factory=dict)
    """Arguments for which a build always passes the same value."""
    alternative: bool = False
    """Whether this key is asked for beside the others, and does not end the one before it."""
    rare: str | None = None
    """Which builds ask for this key, if only some do."""
    device: str | None = None
    """The key that a target must have to ask so, if only some targets do."""
    when: Condition | None = None

    @cached_property
    def is_plain(self) -> bool:
        """Whether every build asks so, with each field's own value, under the newest name."""
        return not (self.name or self.fixed or self.rare or self.device or self.when)

    def covers(self, release: Release) -> bool:
        return self.since <= release and (self.until is None or release < self.until)


def lifetime(since: str, until: str | None) -> tuple[Release, Release | None]:
    return parse_release(since), None if until is None else parse_release(until)


def revision(
    arguments: str, since: str = "0.4", change: str = "", until: str | None = None, **rest: Any
) -> Revision:
    return Revision(tuple(arguments.split()), *lifetime(since, until), change, **rest)


def history(*revisions: Revision) -> tuple[Revision, ...]:
    """Revisions, oldest first, each ended by the next one that is not an alternative."""
    ended = []
    for index, current in enumerate(revisions):
        successor = next((r for r in revisions[index + 1 :] if not r.alternative), None)
        until = current.until or (successor.since if successor else None)
        ended.append(replace(current, until=until))
    return tuple(ended)


@dataclass(frozen=True)
class KnobForm:
    """A knob that a template reads, and the form that it must have."""

    name: str
    kind: KnobKind
    parts: int | None = None
    """How many factors, reordered axes or annotated axes; `None` if that varies."""
    axis: str | None = None
    """For a split, the extent that it divides: a name from the family's `extents`."""
    ragged: bool = False
    """The tuner also tries inner factors that do not divide the axis."""
    since: Release = OLDEST_RELEASE
    until: Release | None = None
    when: Condition | None = None
    """A test of the shapes that need the knob, if only some do."""
    optional: bool = False
    """Whether the need for the knob depends on something that the key does not show."""

    def covers(self, release: Release) -> bool:
        return self.since <= release and (self.until is None or release < self.until)


@dataclass(frozen=True)
class KnownFault:
    """A way in which TVM's own template computes wrongly."""

    cause: str
    remedy: str
    is_met: Callable[[Fields, Config | None], bool] = field(repr=False)
    """Whether an operator meets the fault with this config, or with any if none is given."""
    since: Release
    """The first release with the fault. No release that has AutoTVM has mended one."""


@dataclass(frozen=True)
class Template:
    name: str
    """The template's newest name."""
    family: str
    revisions: tuple[Revision, ...]
    knobs: tuple[KnobForm, ...] = ()
    since: Release = Release(0, 7)  # noqa: RUF009 - a tuple
    """The first release that has the template under format 0.2."""
    until: Release | None = None
    """The first release without the template."""
    layout: str = ""
    """The data's axes where the key does not name them, such as `NCHW`."""
    kernel_layout: str = ""
    """The kernel's axes, or nothing if it arrives transformed, so that its shape is no proof."""
    grouping: Grouping = "none"
    """How `groups` follows from the shapes where the key does not give it."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What a key means that lacks one of these arguments."""
    faults: tuple[KnownFault, ...] = ()
    replaceable: bool = False
    """Whether a user's revisions replace the whole declaration, as release 0.1.0 had none."""

    @cached_property
    def operator_family(self) -> Family:
        return FAMILIES[self.family]

    @cached_property
    def layouts(self) -> Layouts:
        return Layouts(self.layout, self.kernel_layout, self.grouping)

    @cached_property
    def rank(self) -> int:
        return len(self.layouts.spatial_axes)

    @cached_property
    def arguments(self) -> tuple[str, ...]:
        """Every argument that any revision has."""
        return tuple(dict.fromkeys(a for r in reversed(self.revisions) for a in r.arguments))

    @cached_property
    def own_arguments(self) -> tuple[str, ...]:
        """The arguments that the template's family lacks."""
        shared = (*self.operator_family.operands, *self.operator_family.defaults)
        return tuple(name for name in self.arguments if name not in shared)

    @cached_property
    def _all_defaults(self) -> Fields:
        return {**self.operator_family.defaults, **self.defaults}

    def read(self, arguments: Fields) -> Fields:
        """The signature's fields. Raises `Unreadable` or `DependsOnTemplate`."""
        arguments = self._all_defaults | arguments
        fields = self.operator_family.read(self.layouts, arguments)
        for name in self.own_arguments:
            value, is_per_axis = arguments.get(name), self.rank and name in PER_AXIS
            fields[name] = read_per_axis(name, value, self.rank) if is_per_axis else value
        return fields

    def write(self, revision: Revision, fields: Fields) -> list[tuple[Any, ...]]:
        """The keys of one revision, whether or not it has room for all of `fields`."""
        spellings = (
            v | revision.fixed for v in self.operator_family.spellings(self.layouts, fields)
        )
        name = revision.name or self.name
        return [(name, *map(values.__getitem__, revision.arguments)) for values in spellings]

    def extents(self, fields: Fields) -> Extents:
        """The extents that splits divide, as far as the key shows them. Raises `Impossible`."""
        return self.operator_family.extents(self.layouts, fields)

    def multiply_adds(self, fields: Fields, extents: Extents) -> int:
        """Counts the multiply-adds of a possible operator, or 0 if the key does not show them."""
        try:
            return self.operator_family.multiply_adds(self.layouts, fields, extents) or 0
        except Impossible:
            return 0
