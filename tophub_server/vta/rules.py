"""What TVM's VTA stack would do with a config, worked out without lowering it."""

import math
from collections.abc import Callable, Iterator

from tophub_server.core.operators.signatures import Signature
from tophub_server.core.records import Config, UnusableConfig
from tophub_server.core.targets import Target
from tophub_server.vta.faults import Violation
from tophub_server.vta.hardware import VtaHardware, from_model
from tophub_server.vta.layer import TEMPLATES, LayerAxis, NotPacked, VtaLayer, VtaTiling
from tophub_server.vta.plan import Span, TilePlan

# The runtime keeps a kernel for each value of one loop variable, in a table of this size.
_MAX_VARIANTS = 99
# A micro-op's result reaches the accumulator two cycles later.
_HAZARD_DISTANCE = 3
_MAX_PAD = (1 << 4) - 1
_MAX_STRIDE = (1 << 16) - 1
_MAX_ITERATIONS = (1 << 14) - 1


def check(signature: Signature, config: Config | None, target: Target) -> list[Violation]:
    """The rules that a record breaks, refusals first; none for a template that is not VTA's.

    No config means TVM's default: every tile 1, and no threads.
    If the target's `-model` does not describe the hardware, only what holds on any hardware counts.
    """
    hardware = from_model(target.model)
    faults = faults_on(hardware, signature, config)
    return [fault for fault in faults if not (hardware.assumed and fault.depends_on_hardware)]


def faults_on(
    hardware: VtaHardware, signature: Signature, config: Config | None
) -> list[Violation]:
    """The rules that a config breaks on known hardware. No config means TVM's default."""
    if signature.template not in TEMPLATES or signature.family == "unknown":
        return []
    try:
        layer = VtaLayer.of(signature)
        tiling = VtaTiling() if config is None else VtaTiling.of(config, layer)
    except NotPacked as error:
        return [Violation("not_packed", str(error))]
    except UnusableConfig as error:
        return [Violation("unusable_config", str(error))]
    faults = [*layer_faults(layer, hardware), *plan_faults(TilePlan(layer, tiling, hardware))]
    return sorted(faults, key=lambda fault: fault.effect != "refused")


def layer_faults(layer: VtaLayer, hardware: VtaHardware) -> Iterator[Violation]:
    """The faults that no config can avoid."""
    yield from _operands(layer, hardware)
    if (conv := layer.conv) is None:
        return
    if conv.dilation != (1, 1):
        yield Violation("dilation", f"the dilation is {conv.dilation}, and only (1, 1) is allowed")
    elif (layer.rows.out, layer.columns.out) != conv.output_size or (
        not conv.padding[0] and conv.padding[1] and not conv.transposed
    ):
        used = (layer.rows.pad, layer.columns.pad) * 2
        yield Violation(
            "uneven_padding",
            f"the template pads by {used} in place of {conv.padding}, which gives another "
            f"{layer.rows.out}×{layer.columns.out} output than the "
            f"{conv.output_size[0]}×{conv.output_size[1]} one asked for",
            "wrong",
        )
    if any(conv.output_padding):
        yield Violation(
            "output_padding",
            f"output_padding is {conv.output_padding}, and the template allows only (0, 0), "
            "whatever the config",
        )
    if conv.transposed and (batch := layer.data.shape[-2]) > 1:
        yield Violation(
            "transpose_batch",
            f"a transposed convolution compiles only for a hardware batch of 1, not {batch}",
        )
    if (padding := max(layer.rows.padding, layer.columns.padding)) > _MAX_PAD:
        yield Violation(
            "pad_field",
            f"a load must pad by {padding:,}, and its instruction holds at most {_MAX_PAD}",
            "wrong",
        )


def plan_faults(plan: TilePlan) -> Iterator[Violation]:
    """The faults of one tiling, lazily. The later rules take it that the tiles are whole."""
    if uneven := list(_tiles(plan)):
        yield from uneven
        return
    for rule in _RULES:
        yield from rule(plan)


def _operands(layer: VtaLayer, hardware: VtaHardware) -> Iterator[Violation]:
    found = (layer.data.shape[-2:], layer.kernel.shape[-2:])
    wanted = ((hardware.batch, hardware.block), (hardware.block, hardware.block))
    if found != wanted:
        yield Violation(
            "block_shape",
            f"data and weights are packed in blocks of {found[0]} and {found[1]}, and this "
            f"hardware multiplies {wanted[0]} by {wanted[1]}",
        )
    types = (layer.data.dtype, layer.kernel.dtype, layer.out_dtype)
    widths = (hardware.inp_bits, hardware.wgt_bits, hardware.acc_bits)
    native = tuple(f"int{bits}" for bits in widths)
    if types != native:
        yield Violation(
            "operand_types",
            f"data, weights and sums are {', '.join(types)}, and this hardware has "
            f"{', '.join(native)}",
        )
    elif layer.kind in ("grouped", "transposed") and (types[0], types[2]) != ("int8", "int32"):
        yield Violation("template_types", "this template takes only int8 data and int32 sums")


def _tiles(plan: TilePlan) -> Iterator[Violation]:
    layer, tiling = plan.layer, plan.tiling
    for knob, extent in layer.splits.items():
        if extent % (factor := getattr(tiling, knob)):
            yield Violation(
                "uneven_tiles",
                f"{knob} is {factor:,}, which does not divide its axis of {extent:,}, and a "
                "partial tile cannot be loaded or stored",
            )
    for knob, threads, tiles in (
        ("oc_nthread", tiling.oc_nthread, -(-layer.outputs // tiling.tile_co)),
        ("h_nthread", tiling.h_nthread, -(-layer.rows.out // tiling.tile_h)),
    ):
        if tiles % threads:
            yield Violation(
                "uneven_threads",
                f"{knob} is {threads:,}, and the number of tiles on that axis, {tiles:,}, "
                "is not a multiple of it",
            )


def _buffers(plan: TilePlan) -> Iterator[Violation]:
    hardware = plan.hardware
    for rule, buffer, entries, depth in (
        ("overflow_acc", "accumulator", plan.acc_entries, hardware.acc_depth),
        ("overflow_inp", "input", plan.inp_entries, hardware.inp_depth),
        ("overflow_wgt", "weight", plan.wgt_entries, hardware.wgt_depth),
    ):
        if (needed := plan.threads * entries) > depth:
            shared = f" ({entries:,} for each of {plan.threads} threads)" * (plan.threads > 1)
            yield Violation(
                rule, f"the tile needs {needed:,} {buffer} entries{shared}, and {depth:,} exist"
            )


def _stores(plan: TilePlan) -> Iterator[Violation]:
    if plan.out_transfer is None:
        yield Violation(
            "store_not_2d",
            f"the output tile of {_describe(plan.out_spans)} needs three strides, and a store has "
            "two, so it must be as wide or as high as the output, or one block deep",
        )


def _loads(plan: TilePlan) -> Iterator[Violation]:
    if plan.inp_transfer is not None:
        return
    tile = _describe(plan.inp_spans)
    if not plan.padded:
        yield Violation(
            "load_not_2d", f"the input tile of {tile} needs three strides, and a load has two"
        )
    elif plan.channels > 1:
        yield Violation(
            "padded_load_channels",
            f"the input tile is {tile}, and a load with padding takes one channel block",
        )
    else:
        yield Violation(
            "padding_pattern",
            f"the input tile is {tile}, and a load with padding needs both rows and columns",
        )


def _padding(plan: TilePlan) -> Iterator[Violation]:
    layer, tiling = plan.layer, plan.tiling
    yield from _tile_of_padding("rows", layer.rows, tiling.tile_h)
    yield from _tile_of_padding("columns", layer.columns, tiling.tile_w)


def _tile_of_padding(unit: str, axis: LayerAxis, tile: int) -> Iterator[Violation]:
    window = axis.window(tile)
    if axis.padding < window:
        return
    lies = f"an input tile lies wholly in the padding ({unit}: {window:,} of {axis.padding:,})"
    # If the last tile is one and overlaps no other, TVM simplifies the test for padding into a
    # test of the tile's number, which it then cannot read as a pad.
    simplified = window == 1 or axis.pad_after == window <= tile * axis.stride
    if axis.padding > window or simplified:
        yield Violation("padding_pattern", f"{lies}, and no load can express that")
    elif unit == "columns":
        yield Violation("empty_load", f"{lies}, and VTA skips a load of no columns", "wrong")


def _dense_blocks(plan: TilePlan) -> Iterator[Violation]:
    if plan.layer.kind != "dense":
        return
    blocks = plan.layer.outputs // plan.threads if plan.threads > 1 else plan.tiling.tile_co
    if blocks > 1:
        yield Violation(
            "gemm_shape",
            f"the dense template puts {blocks:,} output blocks into one GEMM step, which takes "
            "one, so tile_co must be 1, and threads need exactly one output block each",
        )


def _groups(plan: TilePlan) -> Iterator[Violation]:
    """TVM must prove that every tile loads the same number of input channels."""
    size, tile, threads = plan.layer.group_outputs, plan.tiling.tile_co, plan.tiling.oc_nthread
    if tile % size == 0 or (tile - 1) % size == 0:
        return
    constant = (tile - 1) % size < math.gcd(tile, size)
    provable = threads == 1 or size % (threads * tile) == 0 or (threads * tile) % size == 0
    if not (constant and provable):
        taken = f"{threads} threads of {tile:,}" if constant else f"tiles of {tile:,}"
        yield Violation(
            "uneven_groups",
            f"{taken} output blocks do not line up with groups of {size:,}, so TVM finds no "
            "fixed number of input channels to load",
        )


def _variants(plan: TilePlan) -> Iterator[Violation]:
    tiling = plan.tiling
    varies_with = {
        "oc_nthread": tiling.oc_nthread,
        "h_nthread": tiling.h_nthread,
        "the row of the tile": plan.images,
        "the tile of output blocks": plan.gemm_variants if plan.straddles_groups else 1,
    }
    # TVM writes the threads out in full around a dense GEMM that has no loop.
    unrolled = ("oc_nthread",) if plan.layer.kind == "dense" and tiling.tile_ci == 1 else ()
    variables = [name for name, count in varies_with.items() if count > 1 and name not in unrolled]
    if len(variables) > 1:
        yield Violation(
            "kernel_variables",
            f"a micro-op kernel varies with {' and '.join(variables)}, and the runtime keeps "
            "kernels for only one variable",
        )
    for name, count in varies_with.items():
        if count > _MAX_VARIANTS:
            yield Violation(
                "kernel_variants",
                f"a micro-op kernel varies with {name}, over {count:,} values, and the runtime "
                f"keeps at most {_MAX_VARIANTS}",
            )


def shortest_tile(layer: VtaLayer) -> int:
    """Any lower `tile_h` is a hazard: a transposed kernel's loops lie just outside the rows."""
    return _HAZARD_DISTANCE if layer.kind == "transposed" and layer.taps > 1 else 1


def _hazards(plan: TilePlan) -> Iterator[Violation]:
    distance = 1
    for loop in reversed(plan.gemm.unrolled):
        if not loop.acc and distance < _HAZARD_DISTANCE:
            remedy = "tile_h" if plan.layer.kind == "transposed" else "tile_co × tile_h"
            yield Violation(
                "uop_hazard",
                f"successive micro-ops write one accumulator entry at a distance of {distance}, "
                f"and the pipeline needs {_HAZARD_DISTANCE}, so {remedy} must be at least "
                f"{_HAZARD_DISTANCE}",
            )
            return
        distance *= loop.extent


def _uops(plan: TilePlan) -> Iterator[Violation]:
    depth = plan.hardware.uop_depth
    if plan.uops <= depth:
        return
    if (largest := plan.gemm.uops) > depth:
        yield Violation("overflow_uop", f"one kernel has {largest:,} micro-ops, and {depth:,} fit")
    else:
        yield Violation(
            "uop_eviction",
            f"the kernels have {plan.uops:,} micro-ops in all, and {depth:,} fit, so the runtime "
            "loses those that it evicts",
        )


def _rounding(plan: TilePlan) -> Iterator[Violation]:
    if plan.layer.kind != "transposed":
        return
    tiling, hardware, gemm = plan.tiling, plan.hardware, plan.gemm
    loops = gemm.hardware + gemm.unrolled
    computed = math.prod(loop.extent for loop in loops if loop.acc)
    if computed == plan.acc_entries:
        return
    rounds = (
        f"the template rounds the {tiling.tile_h}×{tiling.tile_w} tile up to whole patches of 4×2"
    )
    # Tiles of one or two columns are not rounded. Excess rows of a lone block hit nothing.
    if (tiling.tile_w > 2 and tiling.tile_w % 2) or tiling.tile_co * plan.threads > 1:
        yield Violation(
            "tile_rounding", f"{rounds}, and the excess lands on other outputs", "wrong"
        )
    earlier = plan.threads - 1
    last_acc = earlier * plan.acc_entries + sum((x.extent - 1) * x.acc for x in loops)
    last_inp = earlier * plan.inp_entries + sum((x.extent - 1) * x.inp for x in loops)
    for rule, buffer, last, depth in (
        ("overflow_acc", "accumulator", last_acc, hardware.acc_depth),
        ("overflow_inp", "input", last_inp, hardware.inp_depth),
    ):
        if last >= depth:
            yield Violation(rule, f"{rounds}, which reaches {buffer} entry {last:,} of {depth:,}")


def _fields(plan: TilePlan) -> Iterator[Violation]:
    """The runtime cuts a number down to its field of the instruction without a word."""
    for name, transfer in (
        ("input", plan.inp_transfer),
        ("weight", plan.wgt_transfer),
        ("output", plan.out_transfer),
    ):
        if transfer and transfer.y_size > 1 and transfer.x_stride > _MAX_STRIDE:
            yield Violation(
                "stride_field",
                f"the {name} tile has a DRAM stride of {transfer.x_stride:,} entries, and an "
                f"instruction holds at most {_MAX_STRIDE:,}",
                "wrong",
            )
    if _MAX_ITERATIONS < plan.acc_entries <= plan.hardware.acc_depth:
        yield Violation(
            "loop_field",
            f"the epilogue loops over {plan.acc_entries:,} entries, and an instruction holds at "
            f"most {_MAX_ITERATIONS:,}",
            "wrong",
        )


def _describe(spans: list[Span]) -> str:
    return " × ".join(f"{span.extent:,} {span.unit}" for span in spans) or "one entry"


# Roughly in the order in which the stack meets them: compiler, then runtime, then hardware.
_RULES: tuple[Callable[[TilePlan], Iterator[Violation]], ...] = (
    _dense_blocks,
    _groups,
    _padding,
    _loads,
    _stores,
    _buffers,
    _variants,
    _hazards,
    _uops,
    _rounding,
    _fields,
)
