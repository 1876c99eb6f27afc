"""Whether a template can use a config."""

from collections.abc import Callable, Iterable, Mapping
from math import prod
from typing import Any, NamedTuple, TypeVar

from tophub_server.core.findings import show_value
from tophub_server.core.records import Config, Knob
from tophub_server.core.registry.declarations import KnobForm

_KIND_NAMES = {"sp": "a split", "re": "a reorder", "an": "an annotation", "ot": "a plain value"}
_PART_NAMES = {"sp": "factors", "re": "axes", "an": "axes"}
_ANNOTATIONS = frozenset(
    ["none", "unroll", "vec", "fuse", "vthread"]
    + [f"{index}.{axis}" for index in ("blockIdx", "threadIdx") for axis in "xyz"]
)
_MAX_PARTS = 64
_REMEMBERED_KNOBS = 2048
_Verdict = TypeVar("_Verdict")


class Misfit(NamedTuple):
    faults: list[str]
    """The faults of the config on which TVM raises an exception."""
    misfits: list[str]
    """Splits that do not multiply to their axis. TVM never checks that, and uses them."""


def remembering(judge: Callable[[Knob], _Verdict]) -> Callable[[Config], list[_Verdict]]:
    """Judges each knob of a config, but a knob that records share only once.

    It goes by identity, since 2 and 2.0 are equal and only one of them is a factor.
    """
    known: dict[int, tuple[_Verdict, Knob]] = {}

    def learn(knob: Knob) -> tuple[_Verdict, Knob]:
        if len(known) >= _REMEMBERED_KNOBS:
            known.clear()
        held = known[id(knob)] = judge(knob), knob  # While it is held, no other has its identity.
        return held

    return lambda config: [(known.get(id(knob)) or learn(knob))[0] for knob in config.knobs]


class Needs:
    """The knobs that a template reads."""

    def __init__(self, forms: Iterable[KnobForm]) -> None:
        self._forms = {form.name: form for form in forms}
        self._judged = remembering(self._judge)

    def fit(self, config: Config, extents: Mapping[str, int]) -> Misfit | None:
        """Says how a config does not fit, or gives `None` if it fits in every way."""
        judged = dict(self._judged(config))
        faults, misfits = [], []
        for name, form in self._forms.items():
            if name not in judged:
                faults += [] if form.optional else [f"{name} is missing"]
                continue
            fault, product = judged[name]
            if fault:
                faults.append(fault)
            elif product is not None and form.axis:
                extent = extents.get(form.axis, product)
                if product != extent and not _leaves_no_rest(form, product, extent):
                    misfits.append(f"{name} {show_value(config[name])} splits an axis of {extent}")
        return Misfit(faults, misfits) if faults or misfits else None

    def _judge(self, knob: Knob) -> tuple[str, tuple[str | None, int | None]]:
        """Gives a knob's name with what is wrong with it, or else with the product of its split."""
        name, kind, value = knob
        if name not in self._forms:
            return name, (None, None)
        fault = fault_of(knob, self._forms[name])
        return name, (fault, prod(value) if kind == "sp" and not fault else None)


def fault_of(knob: Knob, form: KnobForm) -> str | None:
    name, kind, value = knob
    if kind != form.kind:
        return f"{name} is {_KIND_NAMES[kind]}, not {_KIND_NAMES[form.kind]}"
    if kind == "ot":
        return None
    if type(value) is not tuple or len(value) > _MAX_PARTS:
        return f"{name} is not a list of up to {_MAX_PARTS} items"
    fault = _form_fault(kind, form.parts, value)
    return fault and f"{name} {fault}"


def _leaves_no_rest(form: KnobForm, product: int, extent: int) -> bool:
    """Whether a split fits its axis if its first factor is -1, which stands for what is left."""
    return product < 0 and (-product <= extent if form.ragged else extent % product == 0)


def _form_fault(kind: str, parts: int | None, items: tuple[Any, ...]) -> str | None:
    if not items or (parts is not None and len(items) != parts):
        return f"has {len(items)} {_PART_NAMES[kind]}, not {parts or 'some'}"
    if kind == "an":
        return None if _ANNOTATIONS.issuperset(items) else "has an annotation that TVM lacks"
    if set(map(type, items)) != {int}:
        return "holds something other than integers"
    if kind == "re":
        return None if sorted(items) == list(range(len(items))) else "is not a permutation"
    # TVM never reads a split's first factor.
    return None if len(items) == 1 or min(items[1:]) > 0 else "has a factor below 1"
