"""MetaSchedule's traces as plain JSON, and the point of TVM's long error messages."""

import importlib
from functools import partial
from typing import Any

import tvm

from tophub_server.core.lint.allowed import forbidden

TVM_ERRORS = (RuntimeError, ValueError, TypeError, IndexError, KeyError, AttributeError)
"""A failed check in TVM's C++ arrives as any of these."""

_MAX_CAUSE_CHARS = 300
_SEED = 1
"""For the decisions that a trace lacks, so that every replay of it gives the same schedule."""


class ForbiddenTrace(ValueError):
    """A trace has an instruction that the allow-list lacks."""


def to_json(trace: Any) -> Any:
    """`TuningRecord.as_json` raises on a trace with `transform_layout`; this does not."""
    return plain(trace.as_json())


def plain(value: Any) -> Any:
    """TVM's JSON-like values, with its own containers, strings and numbers made Python's."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, str):
        return str(value)
    if isinstance(value, tvm.tirx.IntImm | tvm.tirx.FloatImm):
        return value.value
    if hasattr(value, "items"):
        return {str(name): plain(item) for name, item in value.items()}
    return [plain(item) for item in value]


def uses_intrinsics(trace: Any) -> bool:
    return any(instruction[0] == "Tensorize" for instruction in trace[0])


def intrinsics(trace: Any) -> dict[str, Any]:
    """The tensor intrinsics that a trace names and this process has."""
    names = [
        str(name) for kind, _, values, _ in trace[0] if kind == "Tensorize" for name in values[:1]
    ]
    find = partial(tvm.s_tir.TensorIntrin.get, allow_missing=True)
    if not all(map(find, names)):
        # Registering TVM's own takes most of a minute, so it waits until one is named.
        importlib.import_module("tvm.s_tir.tensor_intrin")
    return {name: found for name in names if (found := find(name))}


def require_allowed(trace: Any) -> None:
    if fault := forbidden(trace):
        raise ForbiddenTrace(fault)


def replay(trace: Any, module: Any) -> Any:
    """The traced schedule that a JSON trace makes of `module`."""
    require_allowed(trace)
    intrinsics(trace)
    schedule = tvm.s_tir.Schedule(module, seed=_SEED)
    tvm.s_tir.Trace.apply_json_to_schedule(trace, schedule)
    return schedule


def cause(error: Exception) -> str:
    """TVM prints the whole function or trace first, and the cause last."""
    text = str(error)
    for marker in ("The error is:", "Error message:"):
        text = text.rpartition(marker)[2]
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return lines[0][:_MAX_CAUSE_CHARS] if lines else type(error).__name__
