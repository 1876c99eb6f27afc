"""Decides which engine takes a record, and answers for the records that need no run."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Literal

from tophub_server.core.errors import BadInput
from tophub_server.core.findings import show_value
from tophub_server.core.operators.signatures import Signature
from tophub_server.core.records import Record
from tophub_server.core.records.keys import is_tensor
from tophub_server.core.registry import Registry
from tophub_server.core.registry.declarations import Template
from tophub_server.core.targets import Target, parse_target
from tophub_server.core.verdicts import Verdict
from tophub_server.formats import FORMATS
from tophub_server.validation.case import Case, ValidationOptions

WorkerBackend = Literal["cpu", "cuda", "vta"]
BACKENDS: tuple[WorkerBackend, ...] = ("cpu", "cuda", "vta")

MAX_ELEMENTS = 2**28
"""The most elements that one tensor may have, padding included."""
MAX_PRODUCTS = 10**12

_GPU_KINDS = ("cuda", "nvptx", "rocm", "opencl", "vulkan", "metal", "webgpu")
_DTYPES = (
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *(f"float{bits}" for bits in (16, 32, 64)),
)


@dataclass(frozen=True, slots=True)
class Assignment:
    engine: str
    """A module of `engines`."""
    case: Case

    def for_legacy(self) -> "Assignment":
        """The same work for the spare interpreter."""
        options = replace(self.case.options, python=self.case.options.spare_python)
        return Assignment("legacy", replace(self.case, options=options))

    @property
    def identity(self) -> str:
        """A hash that is equal for records that differ only in spelling, costs or line."""
        case = self.case
        facts = (self.engine, _essence(case.record, case.signature), case.options)
        return sha256(ascii(facts).encode()).hexdigest()


def grouped(
    records: Iterable[Record], registry: Registry
) -> list[tuple[WorkerBackend, list[Record]]]:
    """Records that are the same work, with their back end."""
    groups: dict[str, tuple[WorkerBackend, list[Record]]] = {}
    for record in records:
        signature = registry.signature(record.key)
        backend = backend_of(signature.template, parse_target(record.target))
        groups.setdefault(_essence(record, signature), (backend, []))[1].append(record)
    return list(groups.values())


def _essence(record: Record, signature: Signature) -> str:
    """All of a record that decides its verdict."""
    knobs = {knob.name: knob for knob in record.config.knobs}
    module = FORMATS[record.format].attachment(record)
    target = parse_target(record.target).identity
    return ascii((signature, target, sorted(map(ascii, knobs.values())), module))


def backend_of(template: str, target: Target) -> WorkerBackend:
    """The kind of machine that is best placed to run a record."""
    if template.endswith(".vta"):
        return "vta"
    return "cuda" if target.kind in _GPU_KINDS else "cpu"


def prepare(
    record: Record, options: ValidationOptions, modules: Mapping[bytes, bytes], registry: Registry
) -> Assignment | Verdict:
    try:
        target = parse_target(record.target)
    except BadInput as error:
        return Verdict.of("unreadable_record", None, str(error))
    case = Case(record, registry.signature(record.key), target, options)
    if os.name != "posix":
        return Verdict.of("not_installed", None, "validation needs Linux or macOS")
    if record.traits.is_program:
        return _prepare_replay(case, modules)
    if record.traits.hashed:
        title = record.traits.title
        reason = f"an {title} record names its computation but does not hold it"
        return Verdict.of("no_reference", None, reason)
    if refusal := _refusal(case, registry):
        return refusal
    backend = backend_of(case.signature.template, target)
    if options.python:
        return Assignment("legacy", case)
    if backend == "cpu" and target.kind not in ("llvm", "c"):
        reason = f"no engine runs {case.signature.template} for {target.kind} targets"
        return Verdict.of("no_device", None, reason)
    if fault := registry.template_fault(case.signature, record.config):
        # Our rendering lacks the fault, so a run of it would say nothing of what TVM builds.
        if options.spare_python:
            return Assignment(backend, case).for_legacy()
        reason = f"{fault.message}; --engine legacy runs TVM's own template"
        return Verdict.of("known_fault", None, reason)
    return Assignment(backend, case)


def remarks(record: Record, registry: Registry) -> list[str]:
    """What a verdict must add about this record, whichever of its equals was run."""
    found = []
    reading = registry.read(record.key)
    if reading.repair:
        found.append(f"the key is malformed ({reading.flaw}) and was taken as repaired")
    if record.failed:
        found.append("its tuner recorded this trial as failed")
    return found


def _prepare_replay(case: Case, modules: Mapping[bytes, bytes]) -> Assignment | Verdict:
    module = modules.get(FORMATS[case.record.format].attachment(case.record) or b"")
    if module is None:
        return Verdict.of("unreadable_record", None, "the record's workload is not at hand")
    return Assignment(
        "legacy" if case.options.python else "meta_schedule", replace(case, module=module)
    )


def _refusal(case: Case, registry: Registry) -> Verdict | None:
    signature, name = case.signature, case.record.template
    template = registry.template(name)
    if template is None:
        return Verdict.of(
            "no_template",
            None,
            f"{name} is an unknown template, so there is no reference for it",
            template=name,
        )
    if flaw := signature.family == "unknown" and registry.flaw(case.record.key):
        reason = f"the key is malformed, and has no one repair: {flaw}"
        return Verdict.of("unreadable_record", None, reason)
    if signature.is_opaque:
        return Verdict.of("no_reference", None, f"there is no reference for this use of {name}")
    if fault := registry.operator_fault(signature):
        return Verdict.of("invalid_operator", "static", f"no such operator can exist: {fault}")
    if obstacle := _unusable_tensor(signature):
        return Verdict.of("no_reference", None, obstacle)
    excess = _too_large(template, signature)
    return Verdict.of("too_large", None, excess) if excess else None


def _unusable_tensor(signature: Signature) -> str | None:
    for name, value in signature.fields:
        if not is_tensor(value):
            continue
        _, shape, dtype = value
        if not all(type(extent) is int for extent in shape):
            return f"{name} is {show_value(value)}, and a symbolic extent gives no size to run"
        if dtype not in _DTYPES:
            return f"{name} is of type {dtype}, for which there is no reference"
    if signature.get("out_dtype", "float32") not in _DTYPES:
        return f"the output is of type {signature['out_dtype']}, for which there is no reference"
    return None


def _too_large(template: Template, signature: Signature) -> str | None:
    for name, value in signature.fields:
        if is_tensor(value) and math.prod(value[1]) > MAX_ELEMENTS:
            return f"{name} has more than {MAX_ELEMENTS:,} elements, the limit for a run"
    elements, products = template.operator_family.run_size(template.layouts, dict(signature.fields))
    if elements > MAX_ELEMENTS:
        return f"it needs a tensor of more than {MAX_ELEMENTS:,} elements, the limit for a run"
    if products > MAX_PRODUCTS:
        return f"it needs more than {MAX_PRODUCTS:,} multiplications, the limit for a run"
    return None
