"""The audit of a build: why each operator fell back."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from tophub_server.core import twins
from tophub_server.core.findings import FieldDifference, Finding, show_value
from tophub_server.core.records.keys import Key, freeze, is_tensor
from tophub_server.core.registry import BUILTIN, Reading, Registry
from tophub_server.core.targets import parse_target

Result = Mapping[str, Any]
"""A lookup's result, as JSON."""

HOW_TO_NAME_THEM = (
    "TVM says that some operators were not tuned, and names them only at DEBUG level. "
    "Put this before the build, and audit its output again: "
    'import logging; logging.basicConfig(); logging.getLogger("autotvm").setLevel(logging.DEBUG)'
)
WORDINGS = "AutoTVM, Ansor, MetaSchedule under Relay and Relax, and tophub's own summaries"
_NOT_LOOKED_UP: Result = {
    "status": "miss",
    **dict.fromkeys(("match", "record", "source", "suggestion", "fit")),
    **dict.fromkeys(("verdicts", "findings", "searched", "nearby"), ()),
}


class Fallback(NamedTuple):
    target: str
    """The target is empty if the output names only a function, whose key is then a format name."""
    key: Key
    line: int
    """The line of the build's output that first names the fallback."""
    name: str = ""
    """The function's name, if the output gives it."""
    is_final: bool = False
    """Whether Relay had asked every template of the operator."""
    is_suggested: bool = False
    """Whether the build took an unmeasured suggestion in place of TVM's default."""


@dataclass(frozen=True, slots=True)
class BuildLog:
    fallbacks: tuple[Fallback, ...]
    """There is one fallback for each distinct target and key, or function."""
    unnamed: bool
    """Whether TVM said that operators were not tuned, and did not say which."""
    unreadable: tuple[Finding, ...] = ()
    lines: int = 0
    no_build: Finding | None = None
    """Says so if the output is empty, or is that of a build which died."""

    @property
    def queries(self) -> list[tuple[str, Key]]:
        """What to look up: the target and workload of each fallback that has them."""
        return [(_without_private_options(f.target), f.key) for f in self.fallbacks if f.target]

    @property
    def findings(self) -> list[Finding]:
        """The fallbacks that cannot be looked up, and the lack of a finished build."""
        hidden = [Finding("unnamed_fallback", "error", HOW_TO_NAME_THEM)] if self.unnamed else []
        return [*hidden, *self.unreadable, *filter(None, [self.no_build])]


class Cause(NamedTuple):
    name: str
    title: str
    advice: str = ""
    cure: str = ""
    """The step of `advice.py` that follows the advice: `load`, `tune`, or none."""
    is_harmless: bool = False


_CAUSES = (
    Cause("older_key", "stored under another key", cure="load"),
    Cause("not_loaded", "stored, but the build did not load it", cure="load"),
    Cause(
        "other_target",
        "tuned for another target",
        "Check the build's target against the stored one; if it is right, tune for it.",
        "tune",
    ),
    Cause("other_batch_size", "tuned for another batch size", cure="tune"),
    Cause("other_dtype", "tuned for another dtype", cure="tune"),
    Cause("other_layout", "tuned for another layout", cure="tune"),
    Cause("other_hash", "the same shapes are stored under another hash", cure="tune"),
    Cause(
        "symbolic_shape",
        "a shape is symbolic",
        "AutoTVM cannot tune a symbolic shape. Fix the shape of each of the model's inputs, "
        "then build and audit again.",
    ),
    Cause(
        "failed_trials",
        "only failed trials",
        "Do what is said of each failed workload's errors, then tune it again.",
        "tune",
    ),
    Cause("refuted", "only refuted records", cure="tune"),
    Cause("invalid_operator", "no such operator can exist", "Correct the operator in the model."),
    Cause("never_tuned", "never tuned", cure="tune"),
    Cause("unscheduled", "the build's database has no record of the function", cure="tune"),
    Cause("suggested", "built on an unmeasured suggestion", cure="tune"),
    Cause(
        "sibling_template",
        "a sibling template has the operator",
        "Where a sibling has the operator, Relay takes the sibling's record: nothing to do, "
        "unless the build calls the missed template directly.",
    ),
    Cause(
        "nothing_to_tune",
        "never tuned, and its template has no knobs",
        "A template without knobs has one schedule: nothing to do.",
    ),
    Cause(
        "not_a_build",
        "the graph tuner's analysis, and no build",
        "The graph tuner traces the model for -device=tracing, and builds nothing: nothing to do.",
        is_harmless=True,
    ),
)
CAUSES = {cause.name: cause for cause in _CAUSES}

# The first of these among a miss's findings decides.
_CAUSE_BY_CODE = {
    "invalid_operator": "invalid_operator",
    "refuted": "refuted",
    "failed_trial": "failed_trials",
    "other_target": "other_target",
    "other_model": "other_target",
}
_SAME_BACKEND = {"gpu": "cuda"}


@dataclass(frozen=True, slots=True)
class Audited:
    fallback: Fallback
    result: Result
    cause: Cause
    repeats: tuple[Fallback, ...] = ()
    """The same operator under its other keys."""

    @property
    def subject(self) -> str:
        return show_value(self.fallback.key) if self.fallback.target else self.fallback.name

    @property
    def details(self) -> list[str]:
        again = (f"Line {other.line} names it again, under another key." for other in self.repeats)
        return [*(finding["message"] for finding in self.result["findings"]), *again]

    def fails(self, allowed: Collection[str]) -> bool:
        return not (self.cause.is_harmless or self.cause.name in allowed)

    def to_json(self) -> dict[str, Any]:
        fallback = self.fallback
        return {
            **self.result,
            "cause": self.cause.name,
            "target": fallback.target or None,
            "workload": fallback.key if fallback.target else None,
            "name": fallback.name or None,
            "line": fallback.line,
            "repeats": [{"workload": other.key, "line": other.line} for other in self.repeats],
        }


def audit(log: BuildLog, results: Sequence[Result], registry: Registry = BUILTIN) -> list[Audited]:
    """Finds a cause for each operator. `results` answer the log's `queries`, in order."""
    answers = iter(results)
    audited = []
    for fallback in log.fallbacks:
        result = next(answers) if fallback.target else _NOT_LOOKED_UP
        audited.append(Audited(fallback, result, CAUSES[_cause(fallback, result)]))
    merged = (_merged(group, registry) for group in _by_operator(audited, registry))
    return sorted(merged, key=lambda item: item.fallback.line)


def summary(audited: Sequence[Audited]) -> dict[str, int]:
    """How many fallbacks have each cause, the causes that are quickest to mend first."""
    counts = Counter(item.cause.name for item in audited)
    return {name: counts[name] for name in CAUSES if counts[name]}


def searched(log: BuildLog, audited: Sequence[Audited], source: str | None) -> dict[str, Any]:
    """What an audit covers, so that a clean one is not taken for more than it is."""
    sources = dict.fromkeys(name for item in audited for name in item.result["searched"])
    names = list(sources) or ([source] if source else [])
    text = f"Searched {log.lines:,} line{'s' * (log.lines != 1)} for the fallbacks of {WORDINGS}"
    if names and log.queries:
        text += f", and looked them up in {', '.join(names)}"
    return {"lines": log.lines, "sources": names, "text": f"{text}."}


def _by_operator(audited: Sequence[Audited], registry: Registry) -> Iterator[list[Audited]]:
    """Sibling templates share a group, and a packed key joins the plain one that it fits best."""
    groups: dict[str, dict[object, list[Audited]]] = defaultdict(dict)
    plain: dict[object, dict[object, Reading]] = defaultdict(dict)
    readings = [(item, registry.read(item.fallback.key)) for item in audited]
    for item, reading in sorted(readings, key=lambda each: twins.is_packed(each[1])):
        fallback, signature = item.fallback, reading.signature
        target = fallback.target and parse_target(fallback.target).identity
        on_target = groups[target]
        operator: object = (signature.family, signature.fields)
        if signature.is_opaque:
            operator = (fallback.key, fallback.name if not fallback.target else "")
        elif twins.is_packed(reading):
            fitting = [
                (surplus, len(on_target[name]), name)
                for name, other in plain[target, twins.outline(reading)].items()
                if (surplus := twins.surplus(other, reading))
            ]
            operator = min(fitting, key=lambda fit: fit[:2])[2] if fitting else operator
        elif operator not in on_target:
            alike = plain[target, twins.outline(reading)]
            others = alike.items() if twins.may_be_padded(reading) else ()
            operator = next((n for n, other in others if twins.is_padded(other, reading)), operator)
            alike.setdefault(operator, reading)
        on_target.setdefault(operator, []).append(item)
    return (group for on_target in groups.values() for group in on_target.values())


def _merged(group: Sequence[Audited], registry: Registry) -> Audited:
    """A key that is stored speaks for the operator, and otherwise the one that tuners use."""

    def rank(item: Audited) -> tuple[bool, bool, int]:
        is_packed = twins.is_packed(registry.read(item.fallback.key))
        return item.result["status"] == "miss", is_packed, _CAUSES.index(item.cause)

    first = min(group, key=rank)
    repeats = tuple(item.fallback for item in group if item is not first)
    return Audited(first.fallback, first.result, first.cause, repeats)


def _without_private_options(text: str) -> str:
    """A lookup takes a fork's option for a typing error, but a build printed this one."""
    target = parse_target(text)
    private = target.foreign_options
    return target.edited(dict.fromkeys(private)) if private else text


def _cause(fallback: Fallback, result: Result) -> str:
    key = fallback.key
    if not fallback.target:
        return "suggested" if fallback.is_suggested else "unscheduled"
    if parse_target(fallback.target).options.get("device") == "tracing":
        return "not_a_build"
    findings = [Finding.from_json(finding) for finding in result["findings"]]
    if result["status"] != "miss":
        # A mismatch without fields is a format 0.1 key and its own record.
        differs = any(f.fields for f in findings if f.code == "signature_mismatch")
        return "older_key" if differs else "not_loaded"
    if any(is_tensor(value) and str in map(type, value[1]) for value in key):
        return "symbolic_shape"
    codes = {finding.code for finding in findings}
    siblings = [f.fields[0].stored for f in findings if f.code == "sibling_template"]
    if siblings and "invalid_operator" not in codes:
        if not fallback.is_final:
            return "sibling_template"
        # Relay asked this backend's other templates too, and the build had none of their records.
        if _backend(key[0]) in map(_backend, siblings):
            return "not_loaded"
    if cause := next((name for code, name in _CAUSE_BY_CODE.items() if code in codes), None):
        return cause
    if fallback.is_suggested:
        return "suggested"
    for finding in findings:
        if finding.code == "near_miss" and (cause := _near_cause(finding.fields)):
            return cause
    # Users need not declare knobs, so only a built-in template is known to have none.
    template = BUILTIN.template(key[0])
    return "nothing_to_tune" if template is not None and not template.knobs else "never_tuned"


def _backend(template: str) -> str:
    suffix = template.partition(".")[2]
    return _SAME_BACKEND.get(suffix, suffix)


def _near_cause(fields: Sequence[FieldDifference]) -> str | None:
    """Names the cause of a miss if the nearest operator is the asked layer, built another way."""
    kinds = {kind for field in fields for kind in _kinds_of_difference(field)} - {"template"}
    if "hash" in kinds:
        return "other_hash"
    if "layout" in kinds and kinds <= {"layout", "dtype", "packed", "permuted", "batch"}:
        return "other_layout"
    if kinds == {"packed"}:
        # A kernel that was packed ahead of time, in a key that names no layout.
        return "other_layout"
    if kinds and kinds <= {"batch", "dtype"}:
        return "other_batch_size" if "batch" in kinds else "other_dtype"
    return None


def _kinds_of_difference(field: FieldDifference) -> set[str]:
    stored, asked = freeze(field.stored), freeze(field.asked)
    if field.name.endswith("dtype"):
        return {"dtype"}
    if field.name.endswith("layout") or field.name.startswith("transpose_"):
        return {"layout"}
    if not (is_tensor(stored) and is_tensor(asked)):
        return {field.name}
    kinds = set() if stored[2] == asked[2] else {"dtype"}
    if stored[1] != asked[1]:
        kinds.add(_kind_of_reshape(field.name, stored[1], asked[1]))
    return kinds


def _kind_of_reshape(name: str, stored: tuple[Any, ...], asked: tuple[Any, ...]) -> str:
    is_batched = name in ("data", "arg1") or (name == "weight" and len(asked) == 3)
    if is_batched and stored[1:] == asked[1:]:
        return "batch"
    is_static = all(type(extent) is int for extent in stored + asked)
    if is_static and len(stored) != len(asked):
        return "packed" if prod(stored) == prod(asked) else "shape"
    return "permuted" if Counter(stored) == Counter(asked) else "shape"
