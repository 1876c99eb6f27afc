"""Turns a model into its kernels: the functions that a build asks for, and a tuner tunes."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from tophub_server.compiler import stock
from tophub_server.compiler.passes import (
    folding,
    graph,
    importer_idioms,
    layout,
    transposed,
    vector_math,
)
from tophub_server.integrations.meta_schedule.database import Database


@dataclass(frozen=True)
class Kernel:
    name: str
    module: Any
    """The function as a database is asked for it: `main` of a module of its own."""
    calls: int


@dataclass(frozen=True)
class Prepared:
    module: Any
    target: Any
    kernels: tuple[Kernel, ...]
    """The distinct functions of `module`, in the order of their first calls."""


def prepare(module: Any, target: Any, database: Any = None) -> Prepared:
    """Fold, lay out and fuse a Relax module.

    A function that TVM's own fusion makes of the module stays as it is if `database` has a record
    for it. Give a tuner and a build the same database, and they see the same kernels.
    """
    target = tvm.target.Target(target)
    prepared = _prepare(module, target, {})
    if database is None:
        return prepared
    ours = {tvm_ffi.structural_hash(kernel.module) for kernel in prepared.kernels}

    def is_tuned(workload: Any) -> bool:
        return tvm_ffi.structural_hash(workload) not in ours and _holds(database, workload, target)

    module, kept = stock.keep_tuned(module, target, is_tuned)
    return _prepare(module, target, kept) if kept else prepared


def _holds(database: Any, workload: Any, target: Any) -> bool:
    if isinstance(database, Database):
        # It would report a query that finds nothing as a miss. `has_workload` is silent, and is for
        # the last target seen, which a query about a scheduled function sets and does no more.
        scheduled = tvm.IRModule({"main": workload["main"].with_attr("tirx.is_scheduled", True)})
        database.query_tuning_record(scheduled, target, "main")
        return bool(database.has_workload(workload))
    return database.query_tuning_record(workload, target, "main") is not None


def _prepare(module: Any, target: Any, kept: dict[str, Any]) -> Prepared:
    module = graph.tidy(folding.for_inference(relax.transform.ConvertToDataflow(1)(module)))
    module = folding.fold(importer_idioms.simplify(module))
    if target.kind.name == "llvm":
        module = layout.channels_last(transposed.without_zeros(module))
        module = vector_math.as_polynomials(module)
    *_, module = stock.stages(module, target)
    # A kernel that only reshapes becomes a view, which TVM can tell only before it is scheduled.
    module = relax.transform.DeadCodeElimination()(relax.transform.RewriteDataflowReshape()(module))

    calls: Counter[str] = Counter()

    def count(node: Any) -> None:
        if isinstance(node, tvm.ir.GlobalVar) and isinstance(module[node], tvm.tirx.PrimFunc):
            calls[str(node.name_hint)] += 1

    for function in module.functions.values():
        if isinstance(function, relax.Function):
            relax.analysis.post_order_visit(function, count)
    for name in calls.keys() & kept.keys():
        module[name] = kept[name]
    kernels = (
        Kernel(name, stock.workload(module[name]), number)
        for name, number in calls.items()
        if not module[name].attrs.get("tirx.is_scheduled")
    )
    return Prepared(module, target, tuple(kernels))
