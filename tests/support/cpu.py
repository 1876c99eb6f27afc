"""Small CPU records, and their verdicts from the engine in this process."""

from tophub_server.autotvm.cpu import render
from tophub_server.core.records import Config, Knob, Record
from tophub_server.core.registry import BUILTIN
from tophub_server.core.targets import parse_target
from tophub_server.validation.case import Case, ValidationOptions
from tophub_server.validation.engines import cpu

BLOCKED = "conv2d_NCHWc.x86"
BLOCKED_DEPTHWISE = "depthwise_conv2d_NCHWc.x86"
SPATIAL_PACK = "conv2d_nchw_spatial_pack.arm_cpu"
TRANSPOSED = "conv2d_transpose_nchw.arm_cpu"
WINOGRAD = "conv2d_nchw_winograd.arm_cpu"
DEPTHWISE = "depthwise_conv2d_nchw.arm_cpu"
DENSE = "dense_nopack.x86"
PACKED_DENSE = "dense_pack.x86"

_PACK_KNOBS = {
    "tile_co": 4,
    "tile_oh": 2,
    "tile_ow": 2,
    "reorder_0": tuple(range(10)),
    "ann_reduce": ("none", "none"),
    "ann_spatial": ("none", "unroll", "vec"),
}
KNOBS = {
    BLOCKED: {"tile_ic": 2, "tile_oc": 4, "tile_ow": 2, "unroll_kw": False, "tile_oh": 1},
    BLOCKED_DEPTHWISE: {"tile_ic": 4, "tile_oc": 4, "tile_ow": 2, "unroll_kw": False},
    SPATIAL_PACK: _PACK_KNOBS,
    TRANSPOSED: _PACK_KNOBS,
    WINOGRAD: {
        "tile_p": 2,
        "tile_k": 4,
        "tile_c": 2,
        "ann_reduce": ("none",),
        "ann_spatial": ("none", "vec"),
    },
    DEPTHWISE: {"tile_c": 4, "tile_h": 2, "tile_w": 2, "ann": ("none", "unroll", "vec")},
    DENSE: {"tile_y": 2, "tile_x": 3, "tile_k": 4},
    PACKED_DENSE: {"tile_y": (2, 2), "tile_x": (3, 4), "tile_k": 2, "tile_inner": 1},
}
_KERNELS = {BLOCKED_DEPTHWISE: (4, 1, 3, 3), DEPTHWISE: (4, 1, 3, 3), TRANSPOSED: (4, 8, 3, 3)}


def key(
    template,
    data=(1, 4, 8, 8),
    kernel=None,
    strides=None,
    padding=(1, 1, 1, 1),
    dilation=(1, 1),
    output_padding=(1, 1),
    dtype="float32",
    out_dtype="float32",
):
    if template.startswith("dense"):
        matrices = (data[:2], kernel[:2]) if kernel else ((8, 20), (24, 20))
        return (template, *(("TENSOR", shape, dtype) for shape in matrices), None, out_dtype)
    kernel = kernel or _KERNELS.get(template, (8, 4, 3, 3))
    operands = ("TENSOR", data, dtype), ("TENSOR", kernel, dtype)
    if template == TRANSPOSED:
        return (template, *operands, strides or (2, 2), padding, out_dtype, output_padding)
    layouts = ("NCHW", "NCHW") if template.endswith(".x86") else ()
    return (template, *operands, strides or (1, 1), padding, dilation, *layouts, out_dtype)


def config(template, **changes):
    """The usual knobs with some changed, or dropped by `None`. Tiles are inner factors."""
    values = KNOBS[template] | changes
    return Config(tuple(_knob(template, *item) for item in values.items() if item[1] is not None))


def _knob(template, name, value):
    if name == "unroll_kw" or (template, name) == (BLOCKED, "tile_oh"):
        return Knob(name, "ot", value)
    if name.startswith("tile"):
        return Knob(name, "sp", (-1, *value) if type(value) is tuple else (-1, value))
    return Knob(name, "an" if name.startswith("ann") else "re", value)


def record(workload, target="llvm", **knobs):
    return Record(target, workload, config(workload[0], **knobs), (1e-3,))


def case(record, **options):
    signature = BUILTIN.signature(record.key)
    return Case(record, signature, parse_target(record.target), ValidationOptions(**options))


def kernel(record):
    return render(BUILTIN.signature(record.key), record.config)


def verdict(record, **options):
    return cpu.validate(case(record, **options))
