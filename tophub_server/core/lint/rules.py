"""The rules that judge one record. Their findings carry no line yet."""

from functools import lru_cache

from tophub_server.core.findings import FieldDifference, Finding, Severity
from tophub_server.core.operators.family import Extents, Fields, Impossible
from tophub_server.core.operators.signatures import Signature
from tophub_server.core.records import Config, Record
from tophub_server.core.records.keys import Key
from tophub_server.core.registry import Registry, Release, explain, format01, knobs
from tophub_server.core.registry.declarations import Template
from tophub_server.core.registry.registry import revisions_in
from tophub_server.core.targets import parse_target
from tophub_server.core.targets.releases import refused_options


class _Habits:
    """How one release asks for one template, and which knobs it reads."""

    def __init__(self, template: Template, release: Release) -> None:
        self._forms = [form for form in template.knobs if form.covers(release)]
        self._conditions = [form.when for form in self._forms if form.when]
        self._needs: dict[tuple[bool, ...], knobs.Needs] = {}
        revisions = [] if release.reads_format_01 else revisions_in(template, release)
        is_plain = len(revisions) == 1 and revisions[0].is_plain
        self.only_form = (template.name, len(revisions[0].arguments)) if is_plain else None

    def needs(self, fields: Fields) -> knobs.Needs:
        met = tuple([holds(fields) for holds in self._conditions]) if self._conditions else ()
        if met not in self._needs:
            self._needs[met] = knobs.Needs(f for f in self._forms if not f.when or f.when(fields))
        return self._needs[met]


@lru_cache(maxsize=2048)
def _habits(registry: Registry, name: str, release: Release) -> _Habits:
    return _Habits(registry.templates[name], release)


class Workload:
    """All that follows from one key for one release, worked out once for all its records."""

    __slots__ = (
        "_extents",
        "_multiply_adds",
        "_needs",
        "fault",
        "is_operator",
        "is_sound",
        "key",
        "reading",
        "registry",
        "release",
    )

    def __init__(self, key: Key, registry: Registry, release: Release) -> None:
        self.key, self.registry, self.release = key, registry, release
        self.reading = reading = registry.read(key)
        self.fault: str | None = None
        self.is_operator = self.is_sound = False
        self._extents: Extents = {}
        self._needs: knobs.Needs | None = None
        self._multiply_adds: int | None = None
        template, arguments, fields = reading.template, reading.arguments, reading.fields
        if template is None or arguments is None:
            return
        habits = _habits(registry, template.name, release)
        self._needs = habits.needs(fields)
        try:
            self._extents = template.extents(fields)
        except Impossible as impossible:
            self.fault = str(impossible)
            return
        self.is_operator = True
        # A quick proof, for most keys, that every build asks so. False proves nothing.
        is_only_form = habits.only_form == (key[0], len(arguments)) and not reading.flaw
        self.is_sound = is_only_form and arguments.items() <= fields.items()

    @property
    def multiply_adds(self) -> int:
        """The multiply-adds of the operator's definition, or 0 if that is not known."""
        if self._multiply_adds is None:
            template, fields = self.reading.template, self.reading.fields
            self._multiply_adds = (
                template.multiply_adds(fields, self._extents)
                if template and self.is_operator
                else 0
            )
        return self._multiply_adds

    @property
    def signature(self) -> Signature:
        return self.reading.signature

    def malformed(self) -> Finding | None:
        reading = self.reading
        if reading.flaw is None:
            return None
        advice = "it has no one meaning, so correct it by hand or tune again"
        fields: tuple[FieldDifference, ...] = ()
        if reading.repair:
            advice = "`tophub migrate` repairs it"
            fields = self.registry.key_differences(self.key, reading.repair.key)
        message = f"no revision of {self.key[0]} has this key: {reading.flaw}; {advice}"
        return Finding("malformed_signature", "error", message, None, fields)

    def impossible(self) -> Finding | None:
        if self.fault is None:
            return None
        message = f"no such operator can exist: {self.fault}; remove the record"
        return Finding("invalid_operator", "error", message)

    def unspellable(self) -> Finding:
        cause, fields = explain.obstacle(self.registry, self.signature, self.release)
        message = f"{cause}; no key of that release means the same, so tune again with it"
        return Finding("stale_signature", "error", message, None, fields)

    def stale(self, record: Record) -> Finding | None:
        """Reports a well-formed key in the release's format that the release does not ask for."""
        registry, release, key = self.registry, self.release, self.key
        target_keys = parse_target(record.target).keys
        if release.reads_format_01:
            if registry.finds(record, release):
                return None
        else:
            revision = registry.asking_revision(key, self.reading, release, target_keys)
            if revision is not None and revision.rare is None:
                return None
        spellings = registry.spell(self.signature, release, target_keys)
        if not spellings:
            return self.unspellable()
        asked = spellings[0]
        advice = f"`tophub migrate --for-tvm {release}` rekeys it"
        fields = registry.key_differences(key, asked)
        severity: Severity = "error"
        if not release.reads_format_01 and registry.finds(record, release):
            severity, usual = "warning", ", ".join(map(str, fields))
            cause = f"few builds of TVM {release} ask for this {key[0]} key; most ask with {usual}"
        elif release.reads_format_01:
            cause = f"TVM {release} never asks for {key[0]} with this workload field"
            fields = (
                FieldDifference("workload", record.legacy_key, format01.downgrade(asked, release)),
            )
        else:
            changes = explain.what_changed(registry, key, asked, release)
            cause = f"TVM {release} never asks for this {key[0]} key ({changes})"
        return Finding("stale_signature", severity, f"{cause}; {advice}", None, fields)

    def template_fault(self, config: Config) -> Finding | None:
        if self.reading.template is None or not self.reading.template.faults:
            return None
        return self.registry.template_fault(self.signature, config, self.release)

    def config_finding(self, config: Config) -> Finding | None:
        fit = self._needs.fit(config, self._extents) if self._needs else None
        if fit is None:
            return None
        faults, misfits = fit
        if faults:
            message = (
                f"{self.key[0]} of TVM {self.release} cannot use this config: "
                f"{', '.join(faults)}; tune it again"
            )
            return Finding("incompatible_config", "error", message)
        message = (
            f"{', '.join(misfits)}; TVM accepts that, but the config may have been tuned "
            "for another shape, so consider tuning again"
        )
        return Finding("incompatible_config", "warning", message)


def key_findings(workload: Workload, record: Record) -> list[Finding]:
    """What is wrong with the key of a trial that succeeded."""
    release, reading = workload.release, workload.reading
    in_format = (record.legacy_key is not None) == release.reads_format_01
    findings = [] if in_format else [_other_format(release)]
    if reading.template is None:
        message = (
            f"{workload.key[0]} is not in the registry, so it is matched by key alone; "
            "declare it in a templates file to have it checked"
        )
        findings.append(Finding("unknown_template", "info", message))
    elif broken := workload.malformed() or workload.impossible():
        findings.append(broken)
    elif in_format and workload.is_operator and (stale := workload.stale(record)):
        findings.append(stale)
    return findings


@lru_cache(maxsize=1024)
def target_findings(target: str, release: Release) -> tuple[Finding, ...]:
    return tuple(
        Finding(
            "retired_option",
            "error",
            f"TVM {release} aborts the load of the whole log on the target option -{name}: "
            f"{reason}; `tophub migrate --for-tvm {release}` drops it",
            None,
            (FieldDifference(f"-{name}", parse_target(target).options[name], None),),
        )
        for name, reason in refused_options(parse_target(target), release).items()
    )


def _other_format(release: Release) -> Finding:
    advice = f"`tophub migrate --for-tvm {release}` converts it"
    if release.reads_format_01:
        message = f"TVM {release} cannot read a format 0.2 line; {advice}"
        return Finding("stale_signature", "error", message)
    return Finding("legacy_format", "error", f"TVM {release} skips format 0.1 lines; {advice}")
