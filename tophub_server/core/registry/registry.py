"""The registry: reads keys into signatures, and spells signatures for a release."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from hashlib import sha256
from typing import Any, NamedTuple

from tophub_server.core.findings import FieldDifference
from tophub_server.core.keys import Key, plain
from tophub_server.core.records import Record
from tophub_server.core.registry import legacy, shapes
from tophub_server.core.registry.declarations import Revision, Template
from tophub_server.core.registry.fields import (
    PER_AXIS,
    DependsOnTemplate,
    Reader,
    Unreadable,
    argument_values,
)
from tophub_server.core.registry.releases import Release
from tophub_server.core.registry.repairs import Repair, candidate_repairs
from tophub_server.core.registry.user import read_declarations
from tophub_server.core.signatures import Signature

RULES_VERSION = 1
"""Raise it when this package's code, not its declarations, gives any key another signature."""


class Reading(NamedTuple):
    """All that the registry can tell from a key alone."""

    signature: Signature
    template: Template | None = None
    arguments: dict[str, Any] | None = None
    """By name, as the key spells them; `None` if the key cannot be read."""
    flaw: str | None = None
    repair: Repair | None = None


class Spelling(NamedTuple):
    key: Key
    revision: Revision


class Registry:
    """An immutable set of template declarations."""

    def __init__(self, templates: Iterable[Template]) -> None:
        self.templates = {template.name: template for template in templates}
        self._readers: dict[str, Reader] = {}
        self._forms: dict[tuple[str, int], dict[tuple[str, ...], None]] = {}
        for template in self.templates.values():
            reader = Reader(template)
            for revision in template.revisions:
                name = revision.name or template.name
                self._readers[name] = reader
                forms = self._forms.setdefault((name, len(revision.arguments)), {})
                forms[revision.arguments] = None

    def extended(self, toml_text: str) -> "Registry":
        """This registry with a user's templates and revisions. Raises `BadInput`."""
        return Registry([*self.templates.values(), *read_declarations(toml_text, self.templates)])

    @cached_property
    def stamp(self) -> str:
        """Changes whenever a key's signature, or a finding about a record, could."""
        text = ascii(
            (RULES_VERSION, [_facts(t) for t in self.templates.values()], legacy.ANCESTORS)
        )
        return sha256(text.encode()).hexdigest()[:16]

    def template(self, name: str) -> Template | None:
        """The template that has, or once had, this name."""
        reader = self._readers.get(name)
        return reader.template if reader else None

    def signature(self, key: Key) -> Signature:
        """What `key` means. Never raises; a malformed key of one meaning is repaired."""
        return self.read(key).signature

    def flaw(self, key: Key) -> str | None:
        """How a known template's key is malformed, if it is."""
        return self.read(key).flaw

    def read(self, key: Key) -> Reading:
        reader = self._readers.get(key[0]) if key else None
        if reader is None:
            return Reading(_positional(key))
        try:
            return self._read_exactly(reader, key)
        except DependsOnTemplate:
            return Reading(_positional(key), reader.template)
        except Unreadable as error:
            key_as_integers = plain(key)
            if repr(key_as_integers) != repr(key):
                return self.read(key_as_integers)
            return self._read_repaired(reader, key, str(error))

    def _read_exactly(self, reader: Reader, key: Key) -> Reading:
        failure = None
        for names in self._forms.get((key[0], len(key) - 1), ()):
            arguments = dict(zip(names, key[1:], strict=True))
            try:
                return Reading(reader.read(arguments), reader.template, arguments)
            except Unreadable as error:
                failure = error
        if failure:
            raise failure
        counts = sorted({len(revision.arguments) for revision in reader.template.revisions})
        raise Unreadable("the number of arguments", len(key) - 1, " or ".join(map(str, counts)))

    def _read_repaired(self, reader: Reader, key: Key, cause: str) -> Reading:
        meanings: dict[Signature, Reading] = {}
        for repair in candidate_repairs(key):
            try:
                reading = self._read_exactly(reader, repair.key)
            except (Unreadable, DependsOnTemplate):
                continue
            flaw = f"{_name_at(reading, repair.position)} {repair.slip}"
            meanings.setdefault(reading.signature, reading._replace(flaw=flaw, repair=repair))
        if len(meanings) == 1:
            return meanings.popitem()[1]
        return Reading(_positional(key), reader.template, flaw=cause)

    def operator_fault(self, signature: Signature) -> str | None:
        """Why no such operator can exist, if that is so."""
        try:
            if template := self.templates.get(signature.template):
                shapes.extents(template, signature)
        except shapes.Impossible as fault:
            return str(fault)
        return None

    def same_operator(self, a: Signature, b: Signature) -> bool:
        """Whether both compute the same thing, whichever templates implement them."""
        if a.family in ("other", "unknown"):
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
        written = {"template": key[0], **(reading.arguments or dict(reading.signature.fields))}
        if reading.repair:
            written[_name_at(reading, reading.repair.position)] = reading.repair.was
        return written

    def spell(
        self, signature: Signature, release: Release, target_keys: Collection[str] | None = None
    ) -> tuple[Key, ...]:
        """Each key that the release may ask for, the usual one first; none if it has no such key.

        Given a target's keys, only what builds for that target ask. Keys for releases up to 0.6
        are in format 0.2's spelling, which `legacy.downgrade` turns into workloads.
        """
        if signature.family == "unknown":
            key = (signature.template, *(value for _, value in signature.fields))
            return () if self.flaw(key) else (key,)
        spellings = self.spellings(signature, release, target_keys)
        return tuple(dict.fromkeys(spelling.key for spelling in spellings))

    def spellings(
        self, signature: Signature, release: Release, target_keys: Collection[str] | None = None
    ) -> Iterator[Spelling]:
        """`spell` for a known template, with the revision behind each key."""
        template = self.templates[signature.template]
        values = argument_values(signature)
        for revision in self._revisions(template, signature, release, target_keys):
            for key in write(template, revision, values):
                # Reading it back is the proof that the revision has room for the whole meaning.
                if self.signature(key) == signature and (
                    not release.reads_format_01 or legacy.downgrade(key, release)
                ):
                    yield Spelling(key, revision)

    def _revisions(
        self,
        template: Template,
        signature: Signature,
        release: Release,
        target_keys: Collection[str] | None,
    ) -> list[Revision]:
        if not has_template(template, release):
            return []
        asking = [
            revision
            for revision in template.revisions
            if revision.covers(release)
            and (revision.when is None or revision.when(signature))
            and (revision.device is None or target_keys is None or revision.device in target_keys)
        ]
        if len(asking) > 1:
            # A revision for one device is that device's first choice, and otherwise the last.
            on_device = target_keys is not None
            asking.sort(key=lambda r: (r.rare is not None, (r.device is not None) != on_device))
        return asking

    def asking_revision(
        self, key: Key, reading: Reading, release: Release, target_keys: Collection[str] | None
    ) -> Revision | None:
        """The revision under which the release asks for exactly this well-formed key."""
        template, arguments = reading.template, reading.arguments
        if template is None or arguments is None or reading.flaw:
            return None
        values = argument_values(reading.signature)
        for revision in self._revisions(template, reading.signature, release, target_keys):
            if key in write(template, revision, values):
                return revision
        return None

    def accepts(self, key: Key, release: Release) -> bool:
        """Whether the release's template takes these arguments, even if no build passes them."""
        reading = self.read(key)
        template = reading.template
        if template is None or reading.flaw or not has_template(template, release):
            return False
        form = (key[0], tuple(reading.arguments or ()))
        current = (revision for revision in template.revisions if revision.covers(release))
        return any((r.name or template.name, r.arguments) == form for r in current)

    def longhand(self, key: Key) -> Key:
        """`key` with strides, padding and the like given for every axis and side."""
        reading = self.read(key)
        if reading.arguments is None or reading.flaw:
            return key
        signature = reading.signature
        written = reading.arguments.items()
        return (key[0], *(signature[name] if name in PER_AXIS else v for name, v in written))

    def finds(self, record: Record, release: Release) -> bool:
        """Whether any build of that release can ask for this record as it is stored."""
        if record.format != "autotvm":
            return True
        if (record.legacy_key is not None) != release.reads_format_01:
            return False
        reading = self.read(record.key)
        if reading.arguments is None or reading.flaw:
            return reading.flaw is None
        spellings = self.spell(reading.signature, release)
        if release.reads_format_01:
            return any(legacy.downgrade(key, release) == record.legacy_key for key in spellings)
        return record.key in spellings or self.longhand(record.key) in spellings


def has_template(template: Template, release: Release) -> bool:
    if release.reads_format_01:
        return any(legacy.ancestor_of(r.name or template.name) for r in template.revisions)
    return template.since <= release and (template.until is None or release < template.until)


def write(template: Template, revision: Revision, values: dict[str, Any]) -> list[Key]:
    """The keys of one revision, whether or not it has room for all of `values`."""
    name = revision.name or template.name
    if revision.fixed:
        values = {**values, **revision.fixed}
    keys = [(name, *[values[argument] for argument in revision.arguments])]
    if template.rank == 1 and template.family == "conv_transpose":
        # Relay passes on this operator's padding as the model gave it, one number or two.
        values = {**values, "padding": values["padding"][:1]}
        keys.append((name, *[values[argument] for argument in revision.arguments]))
    return keys


def _facts(template: Template) -> Template:
    """The declaration without its prose, and without functions, whose `repr` is an address."""
    return replace(
        template,
        revisions=tuple(replace(r, change="", when=None) for r in template.revisions),
        knobs=tuple(replace(knob, when=None) for knob in template.knobs),
    )


def _name_at(reading: Reading, position: int) -> str:
    return list(reading.arguments or ())[position - 1]


def _positional(key: Key) -> Signature:
    fields = tuple((f"arg{position}", value) for position, value in enumerate(key[1:], 1))
    return Signature(str(key[0]) if key else "", "unknown", fields)
