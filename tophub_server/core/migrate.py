"""Migration: records rewritten so that one TVM release finds them."""

from dataclasses import replace
from typing import NamedTuple

from tophub_server.core.errors import BadInput
from tophub_server.core.findings import FieldDifference, Finding, Severity
from tophub_server.core.lint.defaults import safe_for_defaults
from tophub_server.core.lint.rules import Workload
from tophub_server.core.records import Record
from tophub_server.core.records.keys import Key
from tophub_server.core.records.traits import Traits
from tophub_server.core.registry import Registry, Release, explain, format01
from tophub_server.core.targets import parse_target
from tophub_server.core.targets.releases import target_for

_REMEMBERED_TASKS = 4096


class _Spelled(NamedTuple):
    target: str
    key: Key
    legacy_key: Key | None


class _Plan(NamedTuple):
    """What becomes of the records of one key on one target."""

    workload: Workload
    spellings: tuple[_Spelled, ...]
    findings: tuple[Finding, ...]
    """What changes in the records, or why they are left out if there is no spelling."""


class _LeftOut(Exception):
    def __init__(self, finding: Finding) -> None:
        self.finding = finding


def check_migratable(traits: Traits) -> None:
    if traits.hashed and not traits.is_mendable:
        raise BadInput(
            f"{traits.title} records are keyed by hashes that only TVM can work out; give "
            "`tophub migrate` their folder, or `tophub pull` their package, with --model"
        )


class Migration:
    """Migrates a stream of records. One that needs no change keeps its `text`.

    With `every_spelling`, the result is fit for TVM's TopHub cache: a record is repeated under each
    key that the release may ask for, TVM can make defaults from it, and failed trials are dropped.
    Copies stand where the record stood, so ties fall as before.
    """

    def __init__(self, registry: Registry, release: Release, *, every_spelling: bool = False):
        self.findings: list[Finding] = []
        self._registry, self._release, self._every_spelling = registry, release, every_spelling
        self._plans: dict[_Spelled, _Plan] = {}

    def apply(self, record: Record) -> list[Record]:
        check_migratable(record.traits)
        if record.failed and self._every_spelling:
            return []
        if record.traits.hashed:
            return [record]
        stored = _Spelled(record.target, record.key, record.legacy_key)
        if len(self._plans) >= _REMEMBERED_TASKS:
            self._plans.clear()
        if (plan := self._plans.get(stored)) is None:
            plan = self._plans[stored] = self._plan(record, stored)
        if not plan.spellings:
            return self._leave_out(record, plan.findings[0])
        # Under a key that TVM asks for, such a config would turn a slow build into a broken one.
        config = None if record.failed else plan.workload.config_finding(record.config)
        if config is not None and config.severity == "error":
            return self._leave_out(record, config)
        self.findings += [replace(finding, line=record.line) for finding in plan.findings]
        spelled = [
            record if new == stored else replace(record, **new._asdict(), text=b"")
            for new in plan.spellings
        ]
        if not self._every_spelling:
            return spelled
        safe = (safe_for_defaults(new, self._registry, self._release) for new in spelled)
        return [new for new in safe if new]

    def _leave_out(self, record: Record, cause: Finding) -> list[Record]:
        severity: Severity = "info" if record.failed else "error"
        message = f"left out: {cause.message}"
        self.findings.append(Finding(cause.code, severity, message, record.line, cause.fields))
        return []

    def _plan(self, record: Record, stored: _Spelled) -> _Plan:
        workload = Workload(record.key, self._registry, self._release)
        try:
            spellings = self._spellings(record, stored, workload)
        except _LeftOut as left_out:
            return _Plan(workload, (), (left_out.finding,))
        findings = (self._change(stored, spellings, workload), self._still_stale(workload))
        return _Plan(workload, spellings, tuple(filter(None, findings)))

    def _still_stale(self, workload: Workload) -> Finding | None:
        reading = workload.reading
        if reading.arguments is None or self._registry.spell(reading.signature, self._release):
            return None
        cause = workload.unspellable()
        message = f"kept only for code that calls the template itself: {cause.message}"
        return replace(cause, severity="warning", message=message)

    def _spellings(
        self, record: Record, stored: _Spelled, workload: Workload
    ) -> tuple[_Spelled, ...]:
        unrepaired = None if workload.reading.repair else workload.malformed()
        if broken := unrepaired or workload.impossible():
            raise _LeftOut(broken)
        target = target_for(parse_target(record.target), self._release)
        if not self._release.reads_format_01:
            return tuple(_Spelled(target, key, None) for key in self._keys(record, workload))
        is_found = self._registry.finds(record, self._release)
        if is_found and (workload.reading.template is None or not self._every_spelling):
            return (stored,)
        target = target if record.legacy_key is None else record.target
        spellings = [self._in_format_01(target, key) for key in self._keys(record, workload)]
        return tuple(stored if new.legacy_key == stored.legacy_key else new for new in spellings)

    def _keys(self, record: Record, workload: Workload) -> tuple[Key, ...]:
        registry, release, reading = self._registry, self._release, workload.reading
        if reading.arguments is None:
            if record.legacy_key and any(format01.unflatten(v) is not v for v in record.key):
                message = f"no format 0.2 template is known for {record.template} on this target"
                raise _LeftOut(Finding("legacy_format", "error", message))
            return (record.key,)
        target_keys = None if self._every_spelling else parse_target(record.target).keys
        keys = registry.spell(reading.signature, release, target_keys)
        if not keys:
            # Such as a dense with a bias: the release can spell it, though Relay never does.
            if not self._every_spelling and registry.accepts(record.key, release):
                return (record.key,)
            raise _LeftOut(workload.unspellable())
        if self._every_spelling:
            # A model that was not built through Relay's Python API may ask in shorthand.
            in_short = not release.reads_format_01 and registry.finds(record, release)
            return (*keys, record.key) if in_short and record.key not in keys else keys
        asking = registry.asking_revision(record.key, reading, release, target_keys)
        return (record.key,) if asking and not asking.rare and record.key in keys else keys[:1]

    def _in_format_01(self, target: str, key: Key) -> _Spelled:
        if self._registry.template(key[0]) is None:
            return _Spelled(target, key, format01.flatten(key))
        workload, ancestor = format01.downgrade(key, self._release), format01.ancestor_of(key[0])
        backends = format01.backends(parse_target(target))
        # Format 0.1 leaves the template to the target, which may choose another.
        if (
            workload
            and ancestor
            and format01.upgrade(workload, backends, ancestor.template_key) == key
        ):
            return _Spelled(target, key, workload)
        message = f"TVM {self._release} does not use {key[0]} for this workload on this target"
        raise _LeftOut(Finding("stale_signature", "error", message))

    def _change(
        self, stored: _Spelled, spellings: tuple[_Spelled, ...], workload: Workload
    ) -> Finding | None:
        new = next((spelling for spelling in spellings if spelling != stored), None)
        if new is None:
            return None
        changes = []
        fields = self._registry.key_differences(stored.key, new.key)
        if (stored.legacy_key is None) != (new.legacy_key is None):
            changes.append(f"converted to format {'0.2' if new.legacy_key is None else '0.1'}")
        if flaw := workload.reading.flaw:
            changes.append(f"repaired, since {flaw}")
        elif fields:
            changed = explain.what_changed(self._registry, stored.key, new.key, self._release)
            changes.append(f"{stored.key[0]} rekeyed: {changed}")
        if new.target != stored.target:
            changes.append(target_change(stored.target, new.target))
            fields += (FieldDifference("target", stored.target, new.target),)
        return Finding("migrated", "info", "; ".join(changes) or "workload rewritten", None, fields)


def target_change(stored: str, new: str) -> str:
    kept = parse_target(new).options
    dropped = [f"-{name}" for name in parse_target(stored).options if name not in kept]
    return f"dropped {', '.join(dropped)} from the target" if dropped else "target respelled"
