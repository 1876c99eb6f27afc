"""Whether a template can use a config."""

from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

from tophub_server.core.findings import show_value
from tophub_server.core.records import Config
from tophub_server.core.registry import Release
from tophub_server.core.registry.declarations import KnobForm, Template
from tophub_server.core.signatures import Signature

_KIND_NAMES = {"sp": "a split", "re": "a reorder", "an": "an annotation", "ot": "a plain value"}
_PART_NAMES = {"sp": "factors", "re": "axes", "an": "axes"}
_ANNOTATIONS = frozenset(
    ["none", "unroll", "vec", "fuse", "vthread"]
    + [f"{index}.{axis}" for index in ("blockIdx", "threadIdx") for axis in "xyz"]
)
_INT = frozenset((int,))


class Fit(NamedTuple):
    faults: list[str]
    """TVM raises an exception on each of these."""
    misfits: list[str]
    """Splits that do not multiply to their axis. TVM never checks that, and uses them."""


def needed_knobs(template: Template, signature: Signature, release: Release) -> list[KnobForm]:
    if signature.family == "unknown":
        return []
    return [form for form in template.knobs if form.applies(signature, release)]


def fit(config: Config, forms: list[KnobForm], extents: Mapping[str, int]) -> Fit:
    knobs = {knob[0]: knob for knob in config.knobs}
    faults, misfits = [], []
    for form in forms:
        knob = knobs.get(form.name)
        if knob is None:
            if not form.optional:
                faults.append(f"{form.name} is missing")
            continue
        _, kind, value = knob
        if kind != form.kind:
            faults.append(f"{form.name} is {_KIND_NAMES[kind]}, not {_KIND_NAMES[form.kind]}")
        elif kind == "ot":
            continue
        elif fault := _form_fault(form, value):
            faults.append(f"{form.name} {fault}")
        elif (extent := extents.get(form.axis or "")) and not _fills(form, value, extent):
            misfits.append(f"{form.name} {show_value(value)} splits an axis of {extent}")
    return Fit(faults, misfits)


def _form_fault(form: KnobForm, value: Any) -> str | None:
    if type(value) is not tuple or not value:
        return f"is {show_value(value)}, not a list of {_PART_NAMES[form.kind]}"
    if form.parts is not None and len(value) != form.parts:
        return f"has {len(value)} {_PART_NAMES[form.kind]}, not {form.parts}"
    if form.kind == "an":
        return None if _ANNOTATIONS.issuperset(value) else "has an annotation that TVM lacks"
    if not _INT.issuperset(map(type, value)):
        return "holds something other than integers"
    if form.kind == "re":
        return None if sorted(value) == list(range(len(value))) else "is not a permutation"
    # TVM never reads a split's first factor, and writes -1 there.
    return None if min(value[1:], default=1) > 0 else "has a factor below 1"


def _fills(form: KnobForm, factors: tuple[int, ...], extent: int) -> bool:
    if factors[0] != -1:
        return prod(factors) == extent
    inner = -prod(factors)
    return inner <= extent if form.ragged else extent % inner == 0
