"""Rewrites a MetaSchedule database so that this TVM's own `JSONDatabase` finds its records."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tvm
from tvm.s_tir.meta_schedule.database import Workload

from tophub_server.compiler import records, stock, traces
from tophub_server.compiler.frontend.model import Model
from tophub_server.compiler.kernels import Kernel
from tophub_server.core.findings import Finding, Severity
from tophub_server.core.matching import near
from tophub_server.core.records import Record, hashed
from tophub_server.core.registry import BUILTIN
from tophub_server.formats import meta_schedule
from tophub_server.formats.log import Log
from tophub_server.sources.checks import RecordChecks, StoredTrace

_LASTING_OPTIONS = ("kind", "keys", "mtriple", "mcpu", "mattr", "arch", "model", "num-cores")
"""What every release has in a target, and all that a schedule depends on."""


@dataclass
class Migrated:
    written: list[Any] = field(default_factory=list)
    """TVM's tuning records."""
    findings: list[Finding] = field(default_factory=list)

    @property
    def stream(self) -> bytes:
        return records.stream(self.written)


def migrate(log: Log, model: Model) -> Migrated:
    """Every trace is replayed. The fastest of each function, which TVM would take, is run too."""
    result, checks = Migrated(findings=[*log.findings]), RecordChecks()
    functions = _functions(model)
    verified: set[tuple[str, str]] = set()
    for record in sorted(log.records, key=lambda each: each.cost):
        wanted = functions.get(record.meaning[-1])
        if record.failed or not wanted:
            result.findings.append(_unwanted(record, functions))
            continue
        workload = json.loads(log.modules[meta_schedule.module_digest(record)])
        trace, _, target, _ = meta_schedule.to_json(record)["tuning_record"]
        stored = StoredTrace(trace, module=workload[1], workload=workload.copy)
        for function in wanted:
            try:
                kernel = replace(function, target=_target(target))
            except traces.TVM_ERRORS as error:
                reason = f"TVM {tvm.__version__} refuses its target: {traces.cause(error)}"
                result.findings.append(_left_out("other_target", reason, record))
                break
            place = kernel.hash, record.target
            check = checks.of(kernel, replace(stored, is_run=place not in verified))
            if check.trace is None:
                result.findings.append(_left_out(check.verdict.code, check.verdict.reason, record))
                break
            verified.add(place)
            schedule, module = check.schedule(kernel, stored)
            result.written.append(
                records.scheduled_record(schedule, Workload(module), kernel.target, record.costs)
            )
            if kernel.hash != record.key[1]:
                fields = hashed.hash_differences(record, ("", kernel.hash), tvm.__version__)
                message = f"brought from TVM {record.tvm_version} to {tvm.__version__}"
                result.findings.append(Finding("migrated", "info", message, record.line, fields))
    result.findings.sort(key=lambda finding: finding.line or 0)
    return result


def _functions(model: Model) -> dict[str, list[Kernel]]:
    """By signature and by hash: those of the first of TVM's ways to a function that has it."""
    found: dict[str, list[Kernel]] = {}
    for module in _lowered(model):
        own: dict[str, dict[str, Kernel]] = defaultdict(dict)
        for name, function in module.functions_items():
            if isinstance(function, tvm.tirx.PrimFunc):
                kernel = Kernel.of(function, None, str(name.name_hint))
                own[kernel.function[1] if kernel.function else kernel.hash][kernel.hash] = kernel
        found = {name: [*kernels.values()] for name, kernels in own.items()} | found
    return found


def _lowered(model: Model) -> Iterator[Any]:
    for module in model.as_tvm_imports():
        try:
            unfused, _, fused = stock.stages(module, tvm.target.Target("llvm"))
        except traces.TVM_ERRORS:
            continue  # Then no database can have come from this way.
        yield from (fused, unfused)


def _target(stored: Any) -> Any:
    try:
        return tvm.target.Target(stored)
    except traces.TVM_ERRORS:
        return tvm.target.Target(
            {name: stored[name] for name in _LASTING_OPTIONS if name in stored}
        )


def _unwanted(record: Record, functions: dict[str, list[Kernel]]) -> Finding:
    if record.failed:
        return _left_out("failed_trial", "its measurement failed", record, "info")
    if not (record.function and record.described_key):
        return _left_out("no_signature", "its module has no signature, and another hash", record)
    stored, kernels = BUILTIN.signature(record.described_key), _described(functions)
    distances = near.Distances(stored)
    alike = [(signature, each) for signature, each in kernels if signature.family == stored.family]
    if not alike:
        return _left_out("no_function", "the model has no such function", record)
    signature, nearest = min(alike, key=lambda pair: distances.to(pair[0]))
    fields = near.differences(stored, signature) or hashed.function_differences(
        record.function, nearest.function or ()
    )
    reason = (
        f"the model's nearest function, {nearest.name}, differs in {'; '.join(map(str, fields))}"
    )
    return replace(_left_out("near_miss", reason, record), fields=fields)


def _described(functions: dict[str, list[Kernel]]) -> Sequence[tuple[Any, Kernel]]:
    firsts = (kernels[0] for kernels in functions.values())
    return [(BUILTIN.signature(k.described), k) for k in firsts if k.function and k.described]


def _left_out(code: str, reason: str, record: Record, severity: Severity = "error") -> Finding:
    return Finding(code, severity, f"left out: {reason}", record.line)
