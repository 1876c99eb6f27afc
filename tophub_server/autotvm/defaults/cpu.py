"""Suggestions for AutoTVM's CPU templates.

x86's convolutions get the tile that suits the registers, since their blocks of channels must agree
from layer to layer. The other templates fit the nearest stored schedule to the shape.

A suggestion is legal by construction: every tile divides its axis, the tile's sums fit the
processor's vector registers, and no more is unrolled than AutoTVM's tuner would have allowed.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tophub_server.autotvm.defaults import Suggestion, nearest_config, registers, with_known_batch
from tophub_server.core.integers import divisors
from tophub_server.core.operators import FAMILIES
from tophub_server.core.operators.conv import Convolution
from tophub_server.core.operators.signatures import Signature, Tensor
from tophub_server.core.records import Config, Knob, UnusableConfig
from tophub_server.core.targets import Target
from tophub_server.core.targets.processors import Processor, processor_of

MAX_UNROLL = 16
"""AutoTVM's limit on one unrolled loop of Arm's templates."""
MAX_UNROLLED_STATEMENTS = 128

_WINOGRAD_TILE = 4
_LANES_INNERMOST = (0, 1, 2, 3, 4, 5, 6, 7, 8, 9)
_LANES_OUTERMOST = (0, 1, 2, 3, 4, 5, 6, 9, 7, 8)


class _NoLegalConfig(Exception):
    pass


@dataclass(frozen=True, slots=True)
class _Fitting:
    """An operator and a processor, and the config to stay close to."""

    asked: Signature
    cpu: Processor
    donor: Config

    @property
    def conv(self) -> Convolution:
        return Convolution.of(self.asked)

    def tile(self, name: str, extent: int, default: int, limit: int, parts: int = 2) -> int:
        """The divisor of `extent`, at most `limit`, that is nearest the donor's tile."""
        try:
            wanted = self.donor.inner_factors(name, parts)[-1]
        except UnusableConfig:
            wanted = default
        sizes = divisors(extent, limit)
        return min(sizes, key=lambda size: (abs(math.log(size) - math.log(wanted)), -size))

    def lanes(self, name: str, extent: int) -> int:
        return self.tile(name, extent, max(8, self.cpu.lanes()), 4 * self.cpu.lanes())

    def marks(self, name: str, default: tuple[str, ...]) -> list[str]:
        marks = self.donor.get(name)
        usable = (
            type(marks) is tuple
            and len(marks) == len(default)
            and marks.count("vec") <= default.count("vec")
            and all(mark in ("none", "unroll", "vec") for mark in marks)
        )
        return list(marks if usable else default)


def adapt(
    asked: Signature, target: Target, nearest: Sequence[tuple[Signature, Config]]
) -> Suggestion | None:
    """Fit a CPU config to an operator; `None` for another template, or an unknown shape."""
    cpu = processor_of(target)
    if cpu is None or asked.template not in _TEMPLATES or asked.family == "unknown":
        return None
    fit, ranks = _TEMPLATES[asked.template]
    operands = FAMILIES[asked.family].operands
    data, weights = (asked[name][1] for name in operands)
    if not all(type(extent) is int for extent in (*data[1:], *weights)):
        return None
    if (len(data), len(weights)) not in ranks:
        return Suggestion(None, "this template takes no tensors with these numbers of axes")
    try:
        if fit in (_blocked, _blocked_depthwise):
            knobs = fit(_Fitting(with_known_batch(asked), cpu, Config(())))
            stored, knobs = next(_for_other_batches(asked, cpu, knobs, nearest), (None, knobs))
        else:
            stored, donor = nearest_config(asked, nearest)
            knobs = fit(_Fitting(with_known_batch(asked), cpu, donor))
    except _NoLegalConfig as reason:
        return Suggestion(None, str(reason))
    start = "the template's usual tiles"
    if stored is not None:
        start = f"the schedule stored for {' and '.join(_shown(stored, name) for name in operands)}"
    room = f"{cpu.vectors.registers} vector registers of {cpu.lanes() * 32} bits"
    return Suggestion(Config(tuple(knobs)), f"{start}, fitted to this shape and to {room}")


def _shown(signature: Signature, name: str) -> str:
    return f"{name} {'×'.join(map(str, Tensor.of(signature[name]).shape))}"


def _split(name: str, extent: int, size: int) -> Knob:
    if extent < 1:
        raise _NoLegalConfig(f"the axis that {name} splits would be empty")
    return Knob(name, "sp", (extent // size, size))


def _limited(marks: Sequence[str], extents: Sequence[int]) -> tuple[str, ...]:
    """The marks of nested loops, outermost first, less the unrolling that would go too far."""
    kept, statements = [], 1
    for mark, extent in reversed(list(zip(marks, extents, strict=True))):
        fits = extent <= MAX_UNROLL and statements * extent <= MAX_UNROLLED_STATEMENTS
        if mark == "unroll" and fits:
            statements *= extent
        kept.append("none" if mark == "unroll" and not fits else mark)
    return tuple(reversed(kept))


def _blocked(fitting: _Fitting) -> list[Knob]:
    conv, cpu = fitting.conv, fitting.cpu
    width = conv.output_size[1]
    if len(conv.data.shape) == 5:
        # A key with packed tensors has fixed its blocks already.
        in_block, out_block = conv.data.shape[-1], conv.kernel.shape[-1]
        channels, filters = conv.data.shape[1] * in_block, conv.kernel.shape[0] * out_block
    else:
        channels, filters = conv.data.shape[1], conv.kernel.shape[0]
        in_block, out_block = _block_of_input(fitting), None
    tile = registers.best_tile(cpu, filters, width, out_block)
    last = Knob("tile_oh", "ot", 1) if conv.kernel_size == (1, 1) else _unroll_kw(fitting, tile)
    blocks = [_split("tile_ic", channels, in_block), _split("tile_oc", filters, tile.channels)]
    return [*blocks, _split("tile_ow", width, tile.positions), last]


def _for_other_batches(
    asked: Signature, cpu: Processor, usual: list[Knob], nearest: Sequence[tuple[Signature, Config]]
) -> Iterator[tuple[Signature, list[Knob]]]:
    """The knobs that were tuned for this layer at another batch size, if they fit the registers."""
    *splits, last = usual
    extents = {knob.name: math.prod(knob.value) for knob in splits}
    for stored, config in nearest:
        if stored == asked or _without_batch(stored) != _without_batch(asked):
            continue
        try:
            sizes = {name: config.inner_factors(name, 2)[-1] for name in extents}
        except UnusableConfig:
            continue
        choice = config.get(last.name)
        if choice not in ((1, 2) if last.name == "tile_oh" else (True, False)):
            continue
        positions = sizes["tile_ow"] * (choice if last.name == "tile_oh" else 1)
        fits = positions <= registers.room_for_positions(cpu, sizes["tile_oc"])
        if fits and all(extents[name] % size == 0 for name, size in sizes.items()):
            kept = [_split(name, extents[name], size) for name, size in sizes.items()]
            yield stored, [*kept, last._replace(value=choice)]


def _without_batch(signature: Signature) -> Signature:
    fields = [(name, v[1][1:] if name == "data" else v) for name, v in signature.fields]
    return signature.with_fields(fields)


def _block_of_input(fitting: _Fitting) -> int:
    """The block that the layer before was given, so that no change of layout comes between."""
    _, channels, _, width = fitting.conv.data.shape
    return registers.best_tile(fitting.cpu, channels, width).channels


def _unroll_kw(fitting: _Fitting, tile: registers.Tile) -> Knob:
    """Unrolled, neighbouring taps share their inputs, which LLVM then keeps in registers too."""
    sums = registers.vectors_in(fitting.cpu, tile.channels) * tile.positions
    is_short = fitting.conv.kernel_size[1] * tile.positions <= MAX_UNROLLED_STATEMENTS
    return Knob("unroll_kw", "ot", is_short and sums <= registers.SUMS_IN_FLIGHT)


def _blocked_depthwise(fitting: _Fitting) -> list[Knob]:
    conv = fitting.conv
    if len(conv.data.shape) == 5:
        in_block, out_block = conv.data.shape[-1], conv.kernel.shape[-1]
        channels = conv.data.shape[1] * in_block
    else:
        # With equal blocks an output vector reads one input vector, and gathers nothing.
        in_block = out_block = _block_of_input(fitting)
        channels = conv.data.shape[1]
    if math.prod(conv.kernel.shape) != channels * math.prod(conv.kernel_size):
        raise _NoLegalConfig("this template takes no channel multiplier")
    width = conv.output_size[1]
    tile = registers.best_tile(fitting.cpu, channels, width, out_block)
    return [
        _split("tile_ic", channels, in_block),
        _split("tile_oc", channels, out_block),
        _split("tile_ow", width, tile.positions),
        Knob("unroll_kw", "ot", conv.kernel_size[1] * tile.positions <= MAX_UNROLLED_STATEMENTS),
    ]


def _output_tile(fitting: _Fitting, lanes: int, rows_knob: str, columns_knob: str) -> list[Knob]:
    height, width = fitting.conv.output_size
    room = registers.room_for_positions(fitting.cpu, lanes)
    columns = fitting.tile(columns_knob, width, room, room)
    rows = fitting.tile(rows_knob, height, room // columns, room // columns)
    return [_split(rows_knob, height, rows), _split(columns_knob, width, columns)]


def _spatial_pack(fitting: _Fitting) -> list[Knob]:
    conv = fitting.conv
    shape = conv.kernel.shape
    filters = shape[conv.kernel_layout.index("O")] * math.prod(shape[4:])
    # A packed kernel has fixed how many filters go in a vector.
    lanes = shape[4] if len(shape) == 5 else fitting.lanes("tile_co", filters)
    rows, columns = _output_tile(fitting, lanes, "tile_oh", "tile_ow")
    marks = _limited(
        fitting.marks("ann_reduce", ("none", "unroll"))
        + fitting.marks("ann_spatial", ("unroll", "unroll", "vec")),
        (*conv.kernel_size, rows.value[1], columns.value[1], lanes),
    )
    is_outermost = fitting.donor.get("reorder_0") == _LANES_OUTERMOST
    return [
        _split("tile_co", filters, lanes),
        rows,
        columns,
        Knob("reorder_0", "re", _LANES_OUTERMOST if is_outermost else _LANES_INNERMOST),
        Knob("ann_reduce", "an", marks[:2]),
        Knob("ann_spatial", "an", marks[2:]),
    ]


def _depthwise(fitting: _Fitting) -> list[Knob]:
    filters = math.prod(fitting.conv.kernel.shape[:2])
    lanes = fitting.lanes("tile_c", filters)
    rows, columns = _output_tile(fitting, lanes, "tile_h", "tile_w")
    marks = fitting.marks("ann", ("unroll", "unroll", "vec"))
    annotation = Knob("ann", "an", _limited(marks, (rows.value[1], columns.value[1], lanes)))
    return [_split("tile_c", filters, lanes), rows, columns, annotation]


def _winograd(fitting: _Fitting) -> list[Knob]:
    conv = fitting.conv
    if len(conv.kernel.shape) == 5:
        height, width, chunks, channels, lanes = conv.kernel.shape
        shape = (chunks * lanes, channels, height - _WINOGRAD_TILE + 1, width - _WINOGRAD_TILE + 1)
        conv = conv.with_shapes(conv.data.shape, shape)
    else:
        lanes = fitting.tile("tile_k", conv.kernel.shape[0], 8, MAX_UNROLL)
    if conv.kernel_size != (3, 3) or conv.strides != (1, 1) or conv.dilation != (1, 1):
        raise _NoLegalConfig("this template takes only an undilated 3×3 kernel at stride 1")
    if not conv.out_dtype.startswith("float"):
        raise _NoLegalConfig("Winograd's transforms hold fractions, so it cannot sum integers")
    filters, channels = conv.kernel.shape[:2]
    tiles = conv.data.shape[0] * math.prod(-(-size // _WINOGRAD_TILE) for size in conv.output_size)
    at_once = fitting.tile(
        "tile_p", tiles, 4, min(MAX_UNROLL, registers.room_for_positions(fitting.cpu, lanes))
    )
    depth = fitting.tile("tile_c", channels, 1, MAX_UNROLL)
    marks = _limited(
        fitting.marks("ann_reduce", ("unroll",)) + fitting.marks("ann_spatial", ("vec", "unroll")),
        (depth, lanes, at_once),
    )
    return [
        _split("tile_p", tiles, at_once),
        _split("tile_k", filters, lanes),
        _split("tile_c", channels, depth),
        Knob("ann_reduce", "an", marks[:1]),
        Knob("ann_spatial", "an", marks[1:]),
    ]


def _dense(fitting: _Fitting) -> list[Knob]:
    (height, depth), (width, _) = fitting.asked["data"][1], fitting.asked["weight"][1]
    lanes = fitting.lanes("tile_k", depth)
    room = registers.room_for_positions(fitting.cpu, lanes)
    rows = fitting.tile("tile_y", height, 2, room)
    columns = fitting.tile("tile_x", width, 4, room // rows)
    return [
        _split("tile_y", height, rows),
        _split("tile_x", width, columns),
        _split("tile_k", depth, lanes),
    ]


def _packed_dense(fitting: _Fitting) -> list[Knob]:
    (height, depth), weight = fitting.asked["data"][1], fitting.asked["weight"][1]
    packed = weight[2] if len(weight) == 3 else None
    width = weight[0] * (packed or 1)
    wanted = fitting.tile("tile_x", width, 1, 4 * fitting.cpu.lanes(), parts=3)
    is_usable = wanted > 1 and wanted in registers.channel_blocks(fitting.cpu, width)
    lanes, rows = registers.best_tile(
        fitting.cpu, width, height, packed or (wanted if is_usable else None)
    )
    rows = fitting.tile(
        "tile_y", height, rows, registers.room_for_positions(fitting.cpu, lanes), parts=3
    )
    # Tiles that follow each other down the rows find their weights in the cache.
    run = max(divisors(height // rows, 8))
    steps = fitting.tile("tile_k", depth, 1, MAX_UNROLLED_STATEMENTS // rows)
    return [
        Knob("tile_y", "sp", (height // rows // run, run, rows)),
        Knob("tile_x", "sp", (width // lanes, 1, lanes)),
        _split("tile_k", depth, steps),
        _split("tile_inner", height, fitting.tile("tile_inner", rows, 1, MAX_UNROLL)),
    ]


# The numbers of axes that data and kernel may have, as written or after Relay has packed them.
_PLAIN = ((4, 4),)
_PACKED_KERNEL = ((4, 4), (4, 5))
_BOTH_PACKED = ((4, 4), (5, 6))

_TEMPLATES: dict[str, tuple[Callable[[_Fitting], list[Knob]], Sequence[tuple[int, int]]]] = {
    "conv2d_NCHWc.x86": (_blocked, _BOTH_PACKED),
    "depthwise_conv2d_NCHWc.x86": (_blocked_depthwise, _BOTH_PACKED),
    "conv2d_nchw_spatial_pack.arm_cpu": (_spatial_pack, _PACKED_KERNEL),
    "conv2d_transpose_nchw.arm_cpu": (_spatial_pack, _PLAIN),
    "conv2d_nchw_winograd.arm_cpu": (_winograd, _PACKED_KERNEL),
    "depthwise_conv2d_nchw.arm_cpu": (_depthwise, _PLAIN),
    "dense_nopack.x86": (_dense, ((2, 2),)),
    "dense_pack.x86": (_packed_dense, ((2, 2), (2, 3))),
}
