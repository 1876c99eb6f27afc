"""The registry: reads keys into signatures, and spells signatures for a release."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from typing import Any

from tophub_server.core.findings import FieldDifference, Finding
from tophub_server.core.operators.conv import PER_AXIS
from tophub_server.core.operators.family import DependsOnTemplate, Fields, Impossible, Unreadable
from tophub_server.core.operators.signatures import Signature
from tophub_server.core.records import Config, Record
from tophub_server.core.records.hashed import compared
from tophub_server.core.records.keys import Key, plain
from tophub_server.core.registry import format01
from tophub_server.core.registry.declarations import Revision, Template
from tophub_server.core.registry.releases import DEFAULT_RELEASE, Release
from tophub_server.core.registry.repairs import Repair, candidate_repairs
from tophub_server.core.registry.user import read_declarations

RULES_VERSION = 2
"""Raise this when the package's code, not its declarations, gives any key another signature."""


@dataclass(slots=True)
class Reading:
    """All that the registry can tell from a key alone."""

    name: str
    """The template's newest name."""
    fields: Fields
    template: Template | None = None
    arguments: dict[str, Any] | None = None
    """The arguments by name, as the key spells them, or `None` if it cannot be read."""
    flaw: str | None = None
    repair: Repair | None = None

    @property
    def signature(self) -> Signature:
        template = self.template
        family = "unknown" if template is None or self.arguments is None else template.family
        return Signature(self.name, family, tuple(self.fields.items()))


class Registry:
    """An immutable set of template declarations."""

    def __init__(self, templates: Iterable[Template]) -> None:
        self.templates = {template.name: template for template in templates}
        self._by_any_name: dict[str, Template] = {}
        self._forms: dict[tuple[str, int], dict[tuple[str, ...], None]] = {}
        for template in self.templates.values():
            for revision in template.revisions:
                name = revision.name or template.name
                self._by_any_name[name] = template
                forms = self._forms.setdefault((name, len(revision.arguments)), {})
                forms[revision.arguments] = None

    def extended(self, toml_text: str) -> "Registry":
        """This registry with a user's templates and revisions. Raises `BadInput`."""
        return Registry([*self.templates.values(), *read_declarations(toml_text, self.templates)])

    @cached_property
    def stamp(self) -> str:
        """A hash that changes whenever a key's signature, or a finding about a record, could."""
        text = ascii(
            (
                RULES_VERSION,
                [_without_prose(t) for t in self.templates.values()],
                format01.ANCESTORS,
            )
        )
        return sha256(text.encode()).hexdigest()[:16]

    def template(self, name: str) -> Template | None:
        """The template that has, or once had, this name."""
        return self._by_any_name.get(name)

    def signature(self, key: Key) -> Signature:
        """What `key` means. Never raises; a malformed key of one meaning is repaired."""
        return self.read(key).signature

    def flaw(self, key: Key) -> str | None:
        """How a known template's key is malformed, if it is."""
        return self.read(key).flaw

    def read(self, key: Key) -> Reading:
        template = self._by_any_name.get(key[0]) if key else None
        if template is None:
            return _by_position(compared(key))
        try:
            try:
                return self._read_exactly(template, key)
            except Unreadable:
                # `False` and `2.0` are equal to integers, so they must read like them.
                key = plain(key)
                return self._read_exactly(template, key)
        except DependsOnTemplate:
            return _by_position(key, template)
        except Unreadable as error:
            return self._read_repaired(template, key, str(error))

    def _read_exactly(self, template: Template, key: Key) -> Reading:
        failure = None
        for names in self._forms.get((key[0], len(key) - 1), ()):
            arguments = dict(zip(names, key[1:]))  # noqa: B905 - chosen by length, and hot
            try:
                return Reading(template.name, template.read(arguments), template, arguments)
            except Unreadable as error:
                failure = error
        if failure:
            raise failure
        counts = sorted({len(revision.arguments) for revision in template.revisions})
        raise Unreadable("the number of arguments", len(key) - 1, " or ".join(map(str, counts)))

    def _read_repaired(self, template: Template, key: Key, cause: str) -> Reading:
        meanings: dict[Signature, Reading] = {}
        for repair in candidate_repairs(key):
            try:
                reading = self._read_exactly(template, repair.key)
            except (Unreadable, DependsOnTemplate):
                continue
            flaw = f"{_name_at(reading, repair.position)} {repair.slip}"
            meanings.setdefault(reading.signature, replace(reading, flaw=flaw, repair=repair))
        if len(meanings) == 1:
            return meanings.popitem()[1]
        return _by_position(key, template, cause)

    def operator_fault(self, signature: Signature) -> str | None:
        """Why no such operator can exist, if that is so."""
        try:
            if not signature.is_opaque:
                self.templates[signature.template].extents(dict(signature.fields))
        except Impossible as fault:
            return str(fault)
        return None

    def template_fault(
        self, signature: Signature, config: Config | None, release: Release = DEFAULT_RELEASE
    ) -> Finding | None:
        """A warning if TVM is known to compute this wrongly; without a config, with any config."""
        template = self.templates.get(signature.template)
        if not (template and template.faults) or signature.is_opaque:
            return None
        for fault in template.faults:
            if release >= fault.since and fault.is_met(dict(signature.fields), config):
                message = (
                    f"{template.name} of TVM {release} can compute this operator wrongly: "
                    f"{fault.cause}; {fault.remedy}"
                )
                return Finding("template_fault", "warning", message)
        return None

    def operation_count(self, signature: Signature) -> int | None:
        """Counts two operations for each multiply-add, or gives `None` if those are not known."""
        if signature.is_opaque or self.operator_fault(signature):
            return None
        template, fields = self.templates[signature.template], dict(signature.fields)
        return 2 * template.multiply_adds(fields, template.extents(fields)) or None

    def same_operator(self, a: Signature, b: Signature) -> bool:
        """Whether both compute the same thing, whichever templates implement them."""
        if a.is_opaque:
            return a == b
        return a.family == b.family and a.fields == b.fields

    def key_differences(self, stored: Key, asked: Key) -> tuple[FieldDifference, ...]:
        """How two spellings differ, by field name."""
        before, after = self._as_written(stored), self._as_written(asked)
        return tuple(
            FieldDifference(name, before.get(name), after.get(name))
            for name in {**after, **before}
            if before.get(name) != after.get(name)
        )

    def _as_written(self, key: Key) -> dict[str, Any]:
        reading = self.read(key)
        written = {"template": key[0], **(reading.arguments or reading.fields)}
        if reading.repair:
            written[_name_at(reading, reading.repair.position)] = reading.repair.was
        return written

    def spell(
        self, signature: Signature, release: Release, target_keys: Collection[str] | None = None
    ) -> tuple[Key, ...]:
        """Each key that the release may ask for, the usual one first; none if it has no such key.

        Given a target's keys, only what builds for that target ask. Keys for releases up to 0.6
        are in format 0.2's spelling, which `format01.downgrade` turns into workloads.
        """
        if signature.family == "unknown":
            key = (signature.template, *(value for _, value in signature.fields))
            return () if self.flaw(key) else (key,)
        template, fields = self.templates[signature.template], dict(signature.fields)
        revisions = self._revisions(template, fields, release, target_keys)
        keys = dict.fromkeys(key for r in revisions for key in template.write(r, fields))
        # Reading a key back is the proof that its revision has room for the whole meaning.
        faithful = (key for key in keys if self.signature(key) == signature)
        return tuple(
            k for k in faithful if not release.reads_format_01 or format01.downgrade(k, release)
        )

    def key(self, name: str, arguments: Fields) -> Key:
        """The usual key of a template in the last release that has AutoTVM."""
        template = self.templates[name]
        return template.write(revisions_in(template, DEFAULT_RELEASE)[0], arguments)[0]

    def _revisions(
        self,
        template: Template,
        fields: Fields,
        release: Release,
        target_keys: Collection[str] | None,
    ) -> list[Revision]:
        asking = [
            revision
            for revision in revisions_in(template, release)
            if (revision.when is None or revision.when(fields))
            and (revision.device is None or target_keys is None or revision.device in target_keys)
        ]
        # A revision for one device is that device's first choice, and otherwise the last.
        on_device = target_keys is not None
        return sorted(asking, key=lambda r: (bool(r.rare), bool(r.device) != on_device))

    def asking_revision(
        self, key: Key, reading: Reading, release: Release, target_keys: Collection[str] | None
    ) -> Revision | None:
        """The revision under which the release asks for exactly this well-formed key."""
        template, arguments = reading.template, reading.arguments
        if template is None or arguments is None or reading.flaw:
            return None
        for revision in self._revisions(template, reading.fields, release, target_keys):
            if key in template.write(revision, reading.fields):
                return revision
        return None

    def accepts(self, key: Key, release: Release) -> bool:
        """Whether the release's template takes these arguments, even if no build passes them."""
        reading = self.read(key)
        template = reading.template
        if template is None or reading.flaw:
            return False
        form = (key[0], tuple(reading.arguments or ()))
        current = revisions_in(template, release)
        return any((r.name or template.name, r.arguments) == form for r in current)

    def longhand(self, key: Key) -> Key:
        """`key` with strides, padding and the like given for every axis and side."""
        reading = self.read(key)
        if reading.arguments is None or reading.flaw:
            return key
        written = reading.arguments.items()
        return (key[0], *(reading.fields[name] if name in PER_AXIS else v for name, v in written))

    def finds(self, record: Record, release: Release) -> bool:
        """Whether any build of that release can ask for this record as it is stored."""
        if record.traits.hashed:
            return True
        if (record.legacy_key is not None) != release.reads_format_01:
            return False
        reading = self.read(record.key)
        if reading.arguments is None or reading.flaw:
            return reading.flaw is None
        spellings = self.spell(reading.signature, release)
        if release.reads_format_01:
            return any(format01.downgrade(key, release) == record.legacy_key for key in spellings)
        return record.key in spellings or self.longhand(record.key) in spellings


def revisions_in(template: Template, release: Release) -> list[Revision]:
    is_there = has_template(template, release)
    return [revision for revision in template.revisions if is_there and revision.covers(release)]


def has_template(template: Template, release: Release) -> bool:
    if release.reads_format_01:
        return any(format01.ancestor_of(r.name or template.name) for r in template.revisions)
    return template.since <= release and (template.until is None or release < template.until)


def _without_prose(template: Template) -> Template:
    """The declaration without its prose, and without functions, whose `repr` is an address."""
    return replace(
        template,
        revisions=tuple(replace(r, change="", when=None) for r in template.revisions),
        knobs=tuple(replace(knob, when=None) for knob in template.knobs),
    )


def _name_at(reading: Reading, position: int) -> str:
    return list(reading.arguments or ())[position - 1]


def _by_position(key: Key, template: Template | None = None, flaw: str | None = None) -> Reading:
    fields = {f"arg{position}": value for position, value in enumerate(key[1:], 1)}
    return Reading(str(key[0]) if key else "", fields, template, flaw=flaw)
