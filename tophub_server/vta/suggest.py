"""A safe default: the legal config that a cost model likes best.

Two virtual threads come first, because they let loads overlap with compute. Then the fewest bytes
moved between DRAM and the chip, then the fewest instructions.
"""

import math
from collections.abc import Iterator
from itertools import product
from operator import truediv

from tophub_server.autotvm.defaults import Suggestion
from tophub_server.core.integers import divisors
from tophub_server.core.operators.signatures import Signature
from tophub_server.core.targets import Target
from tophub_server.vta.faults import Violation
from tophub_server.vta.hardware import VtaHardware, from_model
from tophub_server.vta.layer import TEMPLATES, LayerAxis, NotPacked, VtaLayer, VtaTiling
from tophub_server.vta.plan import TilePlan
from tophub_server.vta.rules import layer_faults, plan_faults, shortest_tile

# Bounds the search where the axes have very many divisors.
MAX_TILINGS = 500
_THREADED = ((2, 1), (1, 2))
_UNTHREADED = ((1, 1),)


def suggest(asked: Signature, target: Target) -> Suggestion | None:
    """Suggest a config, or `None` for a template that is not VTA's."""
    if asked.template not in TEMPLATES or asked.family == "unknown":
        return None
    hardware = from_model(target.model)
    try:
        layer = VtaLayer.of(asked)
    except NotPacked as error:
        return _none(Violation("not_packed", str(error)), hardware)
    if fault := next(layer_faults(layer, hardware), None):
        return _none(fault, hardware)
    if plan := _cheapest(layer, hardware, _THREADED) or _cheapest(layer, hardware, _UNTHREADED):
        return Suggestion(plan.tiling.to_config(layer), _basis(plan))
    default_fault = next(plan_faults(TilePlan(layer, VtaTiling(), hardware)))
    return Suggestion(
        None,
        f"Every tiling breaks a rule on {_describe(hardware)}. With every tile 1, {default_fault}.",
    )


def _cheapest(
    layer: VtaLayer, hardware: VtaHardware, threads: tuple[tuple[int, int], ...]
) -> TilePlan | None:
    # `tile_b` and `tile_ci` hardly change the bytes, so they grow once the rest is chosen.
    depths = divisors(layer.inputs, hardware.wgt_depth)
    plans = sorted(_candidates(layer, hardware, threads, depths), key=_cost)
    best = next(filter(_is_legal, plans), None)
    if best is None:
        return None
    batches = [1] if layer.conv else divisors(layer.images, hardware.acc_depth)
    grown = (
        TilePlan(layer, best.tiling._replace(tile_b=b, tile_ci=ci), hardware)
        for b, ci in product(*_thinned(batches, depths))
    )
    return next(filter(_is_legal, sorted(grown, key=_cost)))


def _candidates(
    layer: VtaLayer, hardware: VtaHardware, threads: tuple[tuple[int, int], ...], depths: list[int]
) -> Iterator[TilePlan]:
    """Tilings that fit the buffers and that the threads share evenly."""
    # A larger `tile_ci` breaks every rule that 1 breaks, but for a padded image one column wide,
    # where the channels must serve as a load's second dimension.
    shallow = depths[:2] if layer.columns.size == 1 and layer.rows.padding else depths[:1]
    for oc_nthread, h_nthread in threads:
        if layer.outputs % oc_nthread or layer.rows.out % h_nthread:
            continue
        heights, widths, blocks = _thinned(
            [h for h in _sides(layer.rows, h_nthread, hardware) if h >= shortest_tile(layer)],
            _sides(layer.columns, 1, hardware),
            divisors(layer.outputs // oc_nthread, hardware.wgt_depth),
        )
        for h, w, ci in product(heights, widths, shallow):
            for co in blocks:
                plan = TilePlan(layer, VtaTiling(1, h, w, ci, co, oc_nthread, h_nthread), hardware)
                if not _fits(plan):
                    break
                if plan.out_transfer:
                    yield plan


def _sides(axis: LayerAxis, threads: int, hardware: VtaHardware) -> list[int]:
    """Tile heights or widths. No load can take a window that is shorter than its padding."""
    factors = divisors(axis.out // threads, hardware.acc_depth)
    return [factor for factor in factors if axis.window(factor) >= axis.padding]


def _thinned(*axes: list[int]) -> list[list[int]]:
    """Drop factors until few enough combinations are left.

    The three smallest stay, because they break the fewest rules, and so does the largest.
    """
    kept = [list(factors) for factors in axes]
    while math.prod(map(len, kept)) > MAX_TILINGS:
        longest = max(kept, key=len)
        gaps_if_dropped = list(map(truediv, longest[4:], longest[2:]))
        del longest[3 + gaps_if_dropped.index(min(gaps_if_dropped))]
    return kept


def _fits(plan: TilePlan) -> bool:
    hardware, threads = plan.hardware, plan.threads
    return (
        threads * plan.acc_entries <= hardware.acc_depth
        and threads * plan.inp_entries <= hardware.inp_depth
        and threads * plan.wgt_entries <= hardware.wgt_depth
    )


def _is_legal(plan: TilePlan) -> bool:
    return next(plan_faults(plan), None) is None


def _cost(plan: TilePlan) -> tuple[int, int]:
    return plan.bytes_moved, plan.instructions


def _basis(plan: TilePlan) -> str:
    default = TilePlan(plan.layer, VtaTiling(), plan.hardware)
    threads = "uses two virtual threads" if plan.threads > 1 else "can use no virtual threads"
    versus = f", where TVM's default moves {default.bytes_moved:,}" if _is_legal(default) else ""
    return (
        f"The legal config that a cost model ranks first on "
        f"{_describe(plan.hardware)}. It {threads} and moves {plan.bytes_moved:,} bytes{versus}."
    )


def _none(fault: Violation, hardware: VtaHardware) -> Suggestion:
    return Suggestion(None, f"No config can work on {_describe(hardware)}. {fault}.")


def _describe(hardware: VtaHardware) -> str:
    assumed = " (assumed, as the target's -model describes no hardware)" * hardware.assumed
    return f"VTA {hardware.name}{assumed}"
