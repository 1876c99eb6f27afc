"""What a MetaSchedule workload takes, reads and writes, as plain JSON, on any TVM."""

from __future__ import annotations

import math
from typing import Any

from tophub_server.validation.failures import Unsupported


def describe(parameters: list[Any], blocks: list[Any]) -> dict[str, Any]:
    """The fields of a `known_answers.Function`, from its parameters' buffers and its blocks."""

    def among_parameters(buffers: list[Any]) -> list[int]:
        return [at for at, each in enumerate(parameters) if any(map(each.same_as, buffers))]

    written = [_buffer(region) for block in blocks for region in block.writes]
    sums = ([axis for axis in b.iter_vars if axis.iter_type == axis.CommReduce] for b in blocks)
    return {
        "tensors": [[list(map(_static, each.shape)), str(each.dtype)] for each in parameters],
        "outputs": among_parameters(written),
        "read": among_parameters([_buffer(region) for block in blocks for region in block.reads]),
        "stored_types": [str(buffer.dtype) for buffer in written],
        "terms": max(map(_steps, sums), default=1),
        "steps": sum(_steps(block.iter_vars) for block in blocks),
    }


def _buffer(region: Any) -> Any:
    return region.source if hasattr(region, "source") else region.buffer


def _static(extent: Any) -> int:
    if type(extent).__name__ != "IntImm":
        raise Unsupported("no_reference", "its shapes are symbolic")
    return int(extent.value)


def _steps(axes: Any) -> int:
    return math.prod(_static(axis.dom.extent) for axis in axes)
