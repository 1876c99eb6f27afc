"""Gives each kernel of a model a schedule, packs the constant weights, and builds the whole."""

import logging
from collections.abc import Callable
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax, te
from tvm.relax.backend.cpu_generic import pipeline as lowering

from tophub_server.compiler import targets, traces
from tophub_server.compiler.preparing import Kernel, Prepared, prepare
from tophub_server.compiler.rules import suggest
from tophub_server.compiler.rules.cpu.tiling import packs_weights
from tophub_server.integrations.meta_schedule.question import CALLS

logger = logging.getLogger("tophub_server.meta_schedule")

_SCHEDULED = "tirx.is_scheduled"


@dataclass(frozen=True)
class Choice:
    """Where a kernel's schedule came from."""

    kernel: Kernel
    status: str
    """`hit`, `ported`, `suggested` or `miss`."""
    source: str | None = None
    fit: str | None = None
    reasons: tuple[str, ...] = ()


@dataclass(frozen=True)
class Built:
    executable: Any
    choices: tuple[Choice, ...]


def compile_model(module: Any, target: Any, database: Any = None) -> Any:
    """Compile a Relax module, and return the executable for `relax.VirtualMachine`.

    Batch normalisation is folded, operators are fused, and constant weights are packed. Each kernel
    takes its schedule from `database`, which may be ours or any of TVM's, or else from our rules.

    Args:
        module: a Relax `IRModule`, with its weights as constants or as parameters.
        target: a TVM target, as an object, a dictionary or text; `"native"` is this machine.
        database: a MetaSchedule database, or None for the rules alone.
    """
    target = targets.resolve(target) if isinstance(target, str) else target
    return build(prepare(module, target, database), database).executable


def build(
    prepared: Prepared, database: Any = None, on_choice: Callable[[Choice], None] = lambda _: None
) -> Built:
    """`on_choice` hears of each kernel as it is scheduled. The compiler runs after the last."""
    module, choices = prepared.module.clone(), []
    for kernel in prepared.kernels:
        function = module[kernel.name]
        scheduled, choice = _schedule(kernel, prepared.target, database)
        if scheduled is not None:
            module[kernel.name] = _in_place_of(function, scheduled)
        choices.append(choice)
        on_choice(choice)
    try:
        return Built(_compile(module, prepared.target), tuple(choices))
    except traces.TVM_ERRORS:
        checked = [_checked(choice, module, prepared.target) for choice in choices]
        if checked == choices:
            raise
    for choice in checked:
        if choice.status == "miss":
            module[choice.kernel.name] = prepared.module[choice.kernel.name]
    return Built(_compile(module, prepared.target), tuple(checked))


def _checked(choice: Choice, module: Any, target: Any) -> Choice:
    """A miss in place of a schedule that TVM accepts and then cannot compile."""
    if choice.status == "miss":
        return choice
    try:
        tvm.tirx.build(module[choice.kernel.name].with_attr("global_symbol", "main"), target)
    except traces.TVM_ERRORS as error:
        reason = f"its schedule ({choice.source}) does not compile: {traces.cause(error)}"
        logger.warning("%s: %s", choice.kernel.name, reason)
        return Choice(choice.kernel, "miss", reasons=(reason,))
    return choice


def _schedule(kernel: Kernel, target: Any, database: Any) -> tuple[Any | None, Choice]:
    reasons: tuple[str, ...] = ()
    if database is not None:
        outcomes = getattr(database, "outcomes", [])
        known = len(outcomes)
        context = copy_context()
        context.run(CALLS.set, kernel.calls)
        with target, database:
            alone = tvm.IRModule({kernel.name: kernel.module["main"]})
            function = context.run(relax.transform.MetaScheduleApplyDatabase(), alone)[kernel.name]
        outcome = outcomes[-1] if len(outcomes) > known else None
        reasons = outcome.reasons if outcome else ()
        if function.attrs.get(_SCHEDULED):
            if outcome is None:
                return function, Choice(kernel, "hit", type(database).__name__)
            fit = outcome.fit
            return function, Choice(kernel, outcome.status, outcome.source, fit, reasons)
    if suggestion := suggest(kernel.module, target):
        source = f"rule: {suggestion.rule}"
        return suggestion.schedule.mod["main"], Choice(kernel, "suggested", source, None, reasons)
    if not reasons:
        logger.warning("%s: no rule fits it, so it is built as it is", kernel.name)
    return None, Choice(
        kernel, "miss", None, None, tuple(dict.fromkeys((*reasons, "no rule fits it")))
    )


def _in_place_of(function: Any, scheduled: Any) -> Any:
    scheduled = scheduled.without_attr("global_symbol").with_attr(_SCHEDULED, True)
    symbol = function.attrs.get("global_symbol")
    return scheduled if symbol is None else scheduled.with_attr("global_symbol", symbol)


def split_off_packing(module: Any) -> Any:
    """Make each kernel's packing of its weights a call of its own, which constants can fold.

    TVM's pass fails on a function with no blocks, such as a sort. So while it runs, each function
    that packs nothing has a harmless body.
    """
    harmless = te.create_prim_func([te.compute((1,), lambda _: 0.0)]).body
    others = {
        name: function
        for name, function in module.functions_items()
        if isinstance(function, tvm.tirx.PrimFunc) and not packs_weights(function)
    }
    module = module.clone()
    for name, function in others.items():
        module[name] = function.with_body(harmless)
    module = relax.transform.SplitLayoutRewritePreproc()(module)
    for name, function in others.items():
        module[name] = function
    return module


def _compile(module: Any, target: Any) -> Any:
    passes = relax.transform
    module = passes.DeadCodeElimination()(passes.FoldConstant()(split_off_packing(module)))
    steps = [*lowering.dataflow_lower_passes(target), *lowering.finalize_passes(target)]
    with target, tvm.transform.PassContext(opt_level=3):
        return relax.build(module, target, relax_pipeline=tvm.transform.Sequential(steps))
