"""Run by TVM 0.19: loads a log, and prints the launches that it makes of each record."""

import json
import math
import sys

import tvm
from tvm import autotvm, tir, topi  # noqa: F401 (topi registers the templates)


def visit(statement, kind):
    found = []
    tir.stmt_functor.post_order_visit(
        statement, lambda node: found.append(node) if isinstance(node, kind) else None
    )
    return found


def launch(kernel):
    scopes = [node for node in visit(kernel, tir.AttrStmt) if node.attr_key == "thread_extent"]
    extents = {scope.node.thread_tag: int(scope.value) for scope in scopes}
    shared = [
        math.prod(map(int, node.extents)) * tvm.DataType(node.dtype).bits // 8
        for node in visit(kernel, tir.Allocate)
        if node.buffer_var.type_annotation.storage_scope == "shared"
    ]
    return {
        "grid": [extents.get(f"blockIdx.{axis}", 1) for axis in "xyz"],
        "block": [extents.get(f"threadIdx.{axis}", 1) for axis in "xyz"],
        "shared_bytes": sum(shared),
    }


def kernels(statement):
    if isinstance(statement, tir.AttrStmt) and statement.attr_key == "thread_extent":
        return [statement]
    if isinstance(statement, tir.SeqStmt):
        return [kernel for part in statement for kernel in kernels(part)]
    return kernels(statement.body)


for request, _ in autotvm.record.load_from_file(sys.argv[1]):
    with request.target, tvm.transform.PassContext(disabled_pass=["tir.UnrollLoop"]):
        task = autotvm.task.create(request.task.name, request.task.args, request.target)
        function = tvm.lower(*task.instantiate(request.config))["main"]
    print(json.dumps([launch(kernel) for kernel in kernels(function.body)]), flush=True)
