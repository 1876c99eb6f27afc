"""For each kind of target: how a graph is rewritten, which rules apply, and how it is lowered."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tvm import relax

from tophub_server.compiler import instructions
from tophub_server.compiler.kernels import Kernel
from tophub_server.compiler.passes import (
    batch_norm,
    folding,
    half_precision,
    ieee,
    importer_idioms,
    layout,
    packing,
    sharing,
    signature,
    transposed,
    vector_math,
)
from tophub_server.compiler.rules import gpu
from tophub_server.compiler.rules.cpu.rows import rows
from tophub_server.compiler.rules.cpu.tiles import tiles
from tophub_server.compiler.rules.space import Space

Pass = Callable[[Any], Any]
"""A named function from module to module. It runs with the target as TVM's current one."""
Rule = Callable[[Kernel], Iterable[Space]]
"""The spaces of configs that it has for a kernel; none if it does not fit."""


@dataclass(frozen=True)
class Backend:
    name: str
    fits: Callable[[Any], bool]
    """Whether it builds for a TVM target."""
    passes: tuple[Pass, ...]
    """They rewrite the graph before it is split into kernels."""
    rules: tuple[Rule, ...]
    """The most particular first."""
    lowering: tuple[Pass, ...] = (
        packing.split_off_packing,
        sharing.share_packed_weights,
        relax.transform.FoldConstant(),
        relax.transform.DeadCodeElimination(),
        ieee.keep_ieee_arithmetic,
        instructions.check_processor,
        signature.add_signature,
    )
    """They run once the kernels have their schedules."""


_FOLDING = (
    importer_idioms.plain_operators,
    folding.fold_constants,
    folding.constants_last,
    batch_norm.fold_batch_norm,
)
_FOR_ANY_TARGET = (half_precision.widen_sums, *_FOLDING)

CPU = Backend(
    "cpu",
    lambda target: target.kind.name == "llvm",
    passes=(
        half_precision.widen_arithmetic,
        *_FOLDING,
        transposed.without_zeros,
        layout.channels_last,
        vector_math.as_polynomials,
    ),
    rules=(tiles, rows),
)
GPU = Backend(
    "gpu",
    lambda target: "gpu" in target.keys,
    passes=_FOR_ANY_TARGET,
    rules=(gpu.autotvm_templates, gpu.dlight_rules, gpu.thread_per_cell),
)
BACKENDS = [CPU, GPU, Backend("other", lambda _: True, _FOR_ANY_TARGET, rules=())]
"""The first that fits a target builds for it."""


def backend_for(target: Any) -> Backend:
    return next(backend for backend in BACKENDS if backend.fits(target))


def run(passes: Iterable[Pass], module: Any, target: Any) -> Any:
    with target:
        for step in passes:
            module = step(module)
    return module
