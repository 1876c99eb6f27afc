"""MetaSchedule records, replayed by the user's TVM."""

from __future__ import annotations

import importlib
from typing import Any

import tvm

from tophub_server.execution.protocol import summary
from tophub_server.validation.failures import Unsupported
from tophub_server.validation.functions import describe


def load(workload: Any) -> Any:
    try:
        from tvm.meta_schedule.database import Workload

        module = Workload.from_json(workload).mod
    except Exception as error:
        cause = summary(error)
        reason = f"TVM {tvm.__version__} cannot load its module: {cause}"
        raise Unsupported("other_release", reason) from None
    if len(module.functions) != 1:
        raise Unsupported("no_reference", "its module is not one function")
    return module


def facts(module: Any) -> dict[str, Any]:
    (function,) = module.functions.values()
    if not all(parameter in function.buffer_map for parameter in function.params):
        raise Unsupported("no_reference", "one of its parameters is not a tensor")
    nodes: list[Any] = []
    tvm.tir.stmt_functor.post_order_visit(function.body, nodes.append)
    blocks = [node for node in nodes if isinstance(node, tvm.tir.Block)]
    return describe([function.buffer_map[parameter] for parameter in function.params], blocks)


def lowered(module: Any, trace: Any) -> Any:
    """The module after `trace`, if there is one, with its function named `kernel`.

    A failure may be due to another release, so it says nothing about the record.
    """
    try:
        if trace:
            if any(instruction[0] == "Tensorize" for instruction in trace[0]):
                # Registering the intrinsics takes long, so it waits until one is named.
                importlib.import_module("tvm.tir.tensor_intrin")
            schedule = tvm.tir.Schedule(module)
            tvm.tir.schedule.Trace.apply_json_to_schedule(trace, schedule)
            module = schedule.mod
        (function,) = module.functions.values()
        return tvm.lower(function.with_attr("global_symbol", "kernel"), name="kernel")
    except Exception as error:
        cause = summary(error)
        reason = f"TVM {tvm.__version__} cannot replay its trace: {cause}"
        raise Unsupported("other_release", reason) from None
