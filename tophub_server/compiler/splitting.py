"""Rewrites a model and splits it into kernels, which a build schedules and a tuner tunes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from tophub_server.compiler import backends, stock
from tophub_server.compiler.kernels import SCHEDULED, Kernel
from tophub_server.compiler.passes import guards
from tophub_server.compiler.plan import Source


@dataclass(frozen=True)
class Split:
    module: Any
    target: Any
    kernels: tuple[Kernel, ...]
    """The distinct functions of `module`, in the order of their first calls."""


def split(module: Any, target: Any, sources: Sequence[Source] = ()) -> Split:
    """Guard, fold, lay out and fuse a Relax module.

    A function that TVM's own fusion makes of the module stays as it is if a source has a record
    for it. Give a tuner and a build the same sources, and they see the same kernels.
    """
    target = tvm.target.Target(target)
    module = backends.run((relax.transform.ConvertToDataflow(1), guards.guard), module, target)
    rewritten = _split(module, target, {})
    asked = [source for source in sources if type(source).is_tuned is not Source.is_tuned]
    if not asked:
        return rewritten
    ours = {tvm_ffi.structural_hash(kernel.module) for kernel in rewritten.kernels}

    def is_tuned(function: Any) -> bool:
        kernel = Kernel.of(function, target)
        is_ours = tvm_ffi.structural_hash(kernel.module) in ours
        return not is_ours and any(source.is_tuned(kernel) for source in asked)

    module, kept = stock.keep_tuned(module, target, is_tuned)
    return _split(module, target, kept) if kept else rewritten


def _split(module: Any, target: Any, kept: dict[str, Any]) -> Split:
    module = backends.run(backends.backend_for(target).passes, module, target)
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
        Kernel.of(module[name], target, name, number)
        for name, number in calls.items()
        if not module[name].attrs.get(SCHEDULED)
    )
    return Split(module, target, tuple(kernels))
