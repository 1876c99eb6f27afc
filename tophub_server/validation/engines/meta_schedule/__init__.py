"""Validates a MetaSchedule record: replay its trace, and compare with the unscheduled function.

A bad verdict here refutes the record. So whatever may be due to another TVM release, or to a
machine that lacks the record's instructions, is `unsupported`.
"""

import json
from dataclasses import replace
from functools import lru_cache
from typing import Any

import tvm

from tophub_server.compiler import traces
from tophub_server.core.records.hashed import release_of, renamed_instructions
from tophub_server.core.verdicts import Verdict
from tophub_server.formats import meta_schedule
from tophub_server.validation.case import Case, refusals_as_verdicts
from tophub_server.validation.engines.meta_schedule import cpu, gpu, workloads
from tophub_server.validation.engines.meta_schedule.reference import known_answer_of
from tophub_server.validation.failures import RecordFailed, Unsupported
from tophub_server.validation.known_answers import KnownAnswer


def validate(case: Case) -> Verdict:
    return replace(_replay(case), tvm_version=tvm.__version__)


@refusals_as_verdicts
def _replay(case: Case) -> Verdict:
    if finding := meta_schedule.forbidden(case.record):
        return Verdict.of("forbidden_instruction", "static", finding.message)
    if case.module is None:
        raise Unsupported("unreadable_record", "the record's workload is not at hand")
    writer = case.record.tvm_version or "of an unknown version"
    versions = f"it was written by TVM {writer}, and this is {tvm.__version__}"
    is_ours = release_of(writer) == release_of(tvm.__version__)
    try:
        module = _load(case.module)
    except RecordFailed as mismatch:
        if writer == tvm.__version__:
            raise
        raise Unsupported("other_release", f"{mismatch}; {versions}") from None
    except traces.TVM_ERRORS as error:
        reason = f"its module does not load ({traces.cause(error)}); {versions}"
        raise Unsupported("other_release", reason) from None
    try:
        schedule = traces.replay(meta_schedule.to_json(case.record)["tuning_record"][0], module)
    except traces.TVM_ERRORS as error:
        reason = f"its trace does not replay: {traces.cause(error)}"
        # A fork of TVM may have instructions and intrinsics of its own.
        if is_ours and "is not registered" not in traces.cause(error):
            return Verdict.of("replay_failed", "static", reason)
        renamed = (f.message for f in renamed_instructions(case.record, tvm.__version__))
        raise Unsupported("other_release", "; ".join([reason, *renamed, versions])) from None

    if "gpu" in case.target.keys:
        verdict = gpu.judge(schedule.mod, _known_answer(case.module, case.options.seed), case)
    elif case.target.kind in ("llvm", "c"):
        known = _known_answer(case.module, case.options.seed)
        verdict = cpu.judge(schedule.mod, module["main"], known, case)
    else:
        reason = f"its trace replays, but no engine runs {case.target.kind} targets"
        raise Unsupported("no_device", reason)
    listing = {"listing": schedule.mod.script()} if case.options.listing else {}
    return replace(verdict, metrics=verdict.metrics | listing)


@lru_cache(maxsize=2)
def _load(workload_line: bytes) -> Any:
    module = workloads.load(json.loads(workload_line))
    if [name.name_hint for name in module.functions] != ["main"]:
        raise Unsupported("no_reference", "its module is not one function named main")
    return module


@lru_cache(maxsize=2)
def _known_answer(workload_line: bytes, seed: int) -> KnownAnswer:
    return known_answer_of(_load(workload_line)["main"], seed)
