"""Ports a whole AutoTVM log into a database that TVM's own `JSONDatabase` reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi
from tvm.s_tir.meta_schedule.database import Workload

from tophub_server.autotvm.port import layers, porting, templates
from tophub_server.compiler import traces
from tophub_server.compiler.analysis import Analysis
from tophub_server.compiler.records import scheduled_record, stream
from tophub_server.compiler.targets import as_tvm_target
from tophub_server.core.errors import BadInput
from tophub_server.core.matching import pick
from tophub_server.core.operators.conv import Convolution
from tophub_server.core.records import Record
from tophub_server.core.records.index import Entry, MemoryIndex
from tophub_server.core.records.keys import Key
from tophub_server.core.registry import BUILTIN
from tophub_server.core.targets import Target, parse_asked_target
from tophub_server.core.targets.devices import Fit

UNMEASURED_COST = 1e9
"""TVM passes over a record without a cost. This one counts, and loses to any measurement."""


@dataclass
class Ported:
    stream: bytes = b""
    functions: int = 0
    reasons: dict[int, str | None] = field(default_factory=dict)
    """For each line of the log, why it was not ported; None if it was."""
    fits: dict[int, Fit] = field(default_factory=dict)
    """For each line that was ported, how its device suits the target."""
    missed: list[str] = field(default_factory=list)
    """The model's functions that have a convolution and got no schedule."""


def port_log(
    records: Sequence[Record],
    target_text: str,
    epilogues: Sequence[tuple[str, ...]] = layers.EPILOGUES,
    model_json: str | None = None,
) -> Ported:
    """Schedule the functions of a model, or else each convolution with each of `epilogues`."""
    target = parse_asked_target(target_text)
    tvm_target = as_tvm_target(target)
    entries = [Entry.of(record, BUILTIN) for record in records]
    obstacles = {entry.record.line: _obstacle(entry, target) for entry in entries}
    if model_json is None:
        usable = (entry.signature for entry in entries if obstacles[entry.record.line] is None)
        functions = _layer_functions(list(dict.fromkeys(map(Convolution.of, usable))), epilogues)
        unused = "another record of this convolution is preferred for the target"
    else:
        functions = _model_functions(model_json)
        unused = "the model lacks this convolution, or another record of it is preferred"

    result = Ported(reasons={line: reason or unused for line, reason in obstacles.items()})
    find, written = _finder(records, target), {}
    for name, module in functions:
        found = Analysis(module).convolution
        if found is None:
            continue
        attempt = porting.attempt(
            module, found, tvm_target, porting.offers(found, tvm_target, find)
        )
        for refused, reason in attempt.refusals:
            if result.reasons[refused.line] == unused:
                result.reasons[refused.line] = reason
        if attempt.source is None:
            result.missed += [name] if model_json else []
            continue
        result.reasons[attempt.source.line] = None
        result.fits[attempt.source.line] = attempt.source.fit
        # Two spellings of a transposed convolution can be one function.
        written[tvm_ffi.structural_hash(module)] = scheduled_record(
            attempt.schedule, Workload(module), tvm_target, [UNMEASURED_COST]
        )
    result.stream, result.functions = stream(written.values()), len(written)
    return result


def _obstacle(entry: Entry, target: Target) -> str | None:
    record, signature = entry.record, entry.signature
    if signature.template not in templates.PORTABLE:
        return templates.obstacle(signature.template)
    if record.failed:
        return "the trial failed"
    if not (
        pick.matches(entry.target, target) and templates.serves(signature.template, target.keys)
    ):
        return "it is for another kind of target"
    if signature.family == "unknown":
        return f"its key is malformed: {BUILTIN.flaw(record.key)}"
    if fault := BUILTIN.operator_fault(signature):
        return f"no such operator can exist: {fault}"
    conv = Convolution.of(signature)
    if not all(type(extent) is int for extent in (*conv.data.shape, *conv.kernel.shape)):
        return "its shapes are symbolic"
    if not templates.covers(signature.template, conv):
        return "its operands are packed or grouped in a way that the ported schedule does not cover"
    return None


def _layer_functions(
    convolutions: Sequence[Convolution], epilogues: Sequence[tuple[str, ...]]
) -> Iterator[tuple[str, Any]]:
    for conv in convolutions:
        for epilogue in epilogues:
            yield from layers.fused_functions(layers.layer(conv, epilogue)).items()


def _model_functions(model_json: str) -> Iterator[tuple[str, Any]]:
    try:
        return iter(layers.fused_functions(tvm.ir.load_json(model_json)).items())
    except traces.TVM_ERRORS as error:
        raise BadInput(
            f"the model is not an IRModule as tvm.ir.save_json writes it: {traces.cause(error)}"
        ) from None


def _finder(records: Sequence[Record], target: Target) -> porting.Find:
    log = [pick.Layer("log", None, MemoryIndex(records, BUILTIN))]

    def find_one(key: Key) -> porting.Stored | None:
        query = pick.Query(target, key, BUILTIN.signature(key), prefer="device")
        found = pick.find(query, log, BUILTIN, lambda *_: None).found
        return porting.Stored.of(found.entry.record, found.place, target) if found else None

    return lambda keys: [find_one(key) for key in keys]
