"""Records as the sources of TVM's default configs.

For an untuned workload, some templates read TVM's TopHub file, under any dispatch context. They
factorise the product of every split of every record of that template and `-model`, and copy
the knobs of the likest. So one record can stop builds that never ask for its key.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from math import prod

from tophub_server.core.findings import Finding
from tophub_server.core.operators.family import Extents, Impossible
from tophub_server.core.records import Config, Knob, Record
from tophub_server.core.registry import Registry, Release, knobs
from tophub_server.core.registry.declarations import KnobForm

BORROWING_TEMPLATES = frozenset(
    [
        "conv2d_nchw.cuda",
        "depthwise_conv2d_nchw.cuda",
        "conv3d_ncdhw.cuda",
        "conv3d_ndhwc.cuda",
        "conv3d_transpose_ncdhw.cuda",
        "conv2d_nchw_spatial_pack.arm_cpu",
        "depthwise_conv2d_nchw.arm_cpu",
        "depthwise_conv2d_nchw_spatial_pack.arm_cpu",
        "conv2d_nchw_spatial_pack.mali",
        "depthwise_conv2d_nchw.mali",
        "dense.mali",
        "dense.bifrost",
        "depthwise_conv2d_nchw.intel_graphics",
    ]
)
"""These borrow configs. Tensor-core templates and `conv2d_nhwc.gpu` try, but match no split."""

_LONGEST_AXIS = 2**31
_FAULTY, _UNFINISHED = range(2)
_LOOP_ANNOTATIONS = frozenset(["none", "unroll", "vec"])


def default_findings(record: Record, registry: Registry, release: Release) -> list[Finding]:
    template = record.key[0]
    if template not in BORROWING_TEMPLATES:
        return []
    if (record.legacy_key is not None) != release.reads_format_01:
        return []
    fault, lacks_first_factor, missing = _borrower(template, registry, release).judge(record.config)
    if fault:
        cause, cure = fault, "leave the record out"
    elif lacks_first_factor:
        cause, cure = "a split does not start with its real factor (tuners write -1)", "write it in"
    elif missing:
        cause, cure = f"{missing[0]} is missing", "add it"
    else:
        return []
    return [
        Finding("breaks_defaults", "warning", _message(template, release, cause, cure), record.line)
    ]


@lru_cache(maxsize=256)
def _message(template: str, release: Release, cause: str, cure: str) -> str:
    return (
        f"in TVM's TopHub cache, this record can crash builds of any untuned {template}, "
        f"whose default TVM makes up from it: {cause}; the channel, `tophub sync` and "
        f"`tophub pull --for-tvm {release}` {cure}"
    )


def safe_for_defaults(record: Record, registry: Registry, release: Release) -> Record | None:
    """Rewrites a record so that TVM can make defaults from it, or gives `None` if it cannot."""
    if record.key[0] not in BORROWING_TEMPLATES:
        return record
    config, borrower = record.config, _borrower(record.template, registry, release)
    fault, lacks_first_factor, missing = borrower.judge(config)
    if fault:
        return None
    if not (missing or lacks_first_factor):
        return record
    extents = _extents(record, registry)
    lengths = {name: extents.get(form.axis or "", 1) for name, form in borrower.forms.items()}
    whole = (_with_first_factor(knob, lengths.get(knob.name, 1)) for knob in config.knobs)
    added = (Knob(name, "ot", 0) for name in missing)
    return replace(record, config=replace(config, knobs=(*whole, *added)), text=b"")


class _Borrower:
    """One template's way of making a default from a stored config."""

    def __init__(self, forms: Iterable[KnobForm]) -> None:
        self.forms = {form.name: form for form in forms}
        self._sound = knobs.remembering(self._name_if_sound)
        self._all = frozenset(self.forms)

    def judge(self, config: Config) -> tuple[str | None, bool, list[str]]:
        """Gives what cannot be mended, whether a split lacks its first factor, and missing knobs.

        The record's own shape does not read those, but TVM copies them for shapes that do.
        """
        states = set(self._sound(config))
        if states == self._all:
            return None, False, []
        faults = map(self._fault, config.knobs) if _FAULTY in states else ()
        held = {name for name, _, _ in config.knobs}
        missing = [name for name in self.forms if name not in held]
        needed = (f"{name} is missing" for name in missing if not self.forms[name].optional)
        fault = next(filter(None, chain(faults, needed)), None)
        return fault, _UNFINISHED in states, missing

    def _name_if_sound(self, knob: Knob) -> str | int:
        if self._fault(knob):
            return _FAULTY
        return _UNFINISHED if _lacks_first_factor(knob) else knob.name

    def _fault(self, knob: Knob) -> str | None:
        form = self.forms.get(knob.name)
        return _incurable(knob, form) if form else None


@lru_cache(maxsize=256)
def _borrower(template: str, registry: Registry, release: Release) -> _Borrower:
    """Goes by the template's name alone, as TVM does: the key may be one that nothing can read."""
    return _Borrower(form for form in registry.templates[template].knobs if form.covers(release))


def _incurable(knob: Knob, form: KnobForm) -> str | None:
    name, kind, value = knob
    if fault := knobs.fault_of(knob, form):
        return fault
    if kind == "sp" and prod(value[1:]) > _LONGEST_AXIS:
        return f"{name} has factors that no axis could hold"
    if kind == "an" and not _LOOP_ANNOTATIONS.issuperset(value):
        return f"{name} has an annotation that the template never uses"
    if kind == "ot" and not isinstance(value, int):
        return f"{name} is not a whole number"
    return None


def _lacks_first_factor(knob: Knob) -> bool:
    _, kind, factors = knob
    if kind != "sp" or type(factors) is not tuple or set(map(type, factors)) != {int}:
        return False
    return not 0 < prod(factors) <= _LONGEST_AXIS and min(factors[1:], default=1) > 0


def _with_first_factor(knob: Knob, length: int) -> Knob:
    if not _lacks_first_factor(knob):
        return knob
    inner = knob.value[1:]
    first = -(-length // prod(inner)) if length <= _LONGEST_AXIS // 2 else 1
    return knob._replace(value=(first, *inner))


def _extents(record: Record, registry: Registry) -> Extents:
    """Where the key does not show an extent, the first factor is 1: schedules never read it."""
    reading = registry.read(record.key)
    if reading.template is None or reading.arguments is None:
        return {}
    try:
        return reading.template.extents(reading.fields)
    except Impossible:
        return {}
