"""Seeded operators of awkward shapes, as Relax modules and as the functions that TVM fuses."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import relax

from tophub_server.compiler import stock
from tophub_server.compiler.kernels import Kernel

op, nn = relax.op, relax.op.nn
CHANNELS = (1, 2, 3, 7, 16, 17, 24, 34, 37, 64)
WIDTHS = (1, 2, 5, 7, 13, 16, 19)
LAYOUTS = {1: ("NCW", "NWC"), 2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}


@dataclass
class Case:
    """`compute` takes a tensor of each shape; all but the first may be made constants."""

    compute: Any
    shapes: list
    note: Any = ""
    dtype: str = "float32"

    def __str__(self):
        return f"{self.shapes} {self.note}"

    def module(self, constants=False):
        rng = np.random.default_rng(0)
        values = [
            relax.Var(f"x{i}", relax.TensorType(s, self.dtype)) for i, s in enumerate(self.shapes)
        ]
        parameters = values[:1] if constants else values
        if constants:
            values[1:] = [
                relax.const(rng.standard_normal(s).astype(self.dtype)) for s in self.shapes[1:]
            ]
        builder = relax.BlockBuilder()
        with builder.function("main", parameters):
            with builder.dataflow():
                result = builder.emit_output(self.compute(*values))
            builder.emit_func_output(result)
        return builder.get()

    def functions(self):
        *_, fused = stock.stages(self.module(), tvm.target.Target("llvm"))
        found = [each for each in fused.functions.values() if isinstance(each, tvm.tirx.PrimFunc)]
        return [Kernel.of(each, None).module for each in found]


def outputs(module, target):
    """Every argument of a function, after a call on seeded values."""
    rng = np.random.default_rng(0)
    arguments = [
        tvm.runtime.tensor(
            (rng.standard_normal([int(n) for n in each.shape]) * 3).astype(str(each.dtype))
        )
        for each in module["main"].params
    ]
    tvm.tirx.build(module, target)["main"](*arguments)
    return [each.numpy() for each in arguments]


def _with_epilogue(rng, compute, shapes, bias, note):
    kind = rng.choice(["none", "bias", "relu", "gate"])

    def fused(*values):
        y = compute(*values[:-1])
        if kind == "none":
            return y
        y = op.add(y, values[-1])
        return (
            nn.relu(y) if kind == "relu" else op.multiply(y, op.sigmoid(y)) if kind == "gate" else y
        )

    return Case(fused, [*shapes, bias], (note, kind))


def _image(rng, rank, channels, least):
    """A layout, and the shapes of the data and of a vector for each of `channels`."""
    layout = rng.choice(LAYOUTS[rank])
    sizes = [max(rng.choice(WIDTHS[: 7 if rank < 3 else 3]), each) for each in least]
    batch = rng.choice([1, 1, 3])
    return layout, (batch, channels, *sizes) if layout[1] == "C" else (batch, *sizes, channels)


def convolution(rng, groups=1, channels=None, filters=None):
    rank = rng.choice([1, 2, 2, 2, 3])
    channels, filters = channels or rng.choice(CHANNELS), filters or rng.choice(CHANNELS)
    window = [rng.choice([1, 2, 3, 5][: 4 if rank < 3 else 3]) for _ in range(rank)]
    window = [1] * rank if rng.random() < 0.25 else window
    options = {
        "strides": [rng.choice([1, 1, 2, 3]) for _ in window],
        "dilation": [rng.choice([1, 1, 2]) for _ in window],
        "padding": [rng.randrange(size) for size in window * 2],
        "groups": groups,
    }
    least = [(size - 1) * step + 1 for size, step in zip(window, options["dilation"], strict=True)]
    layout, data = _image(rng, rank, channels * groups, least)
    bias = (filters * groups, *[1] * rank * (layout[1] == "C"))

    def compute(x, w):
        return getattr(nn, f"conv{rank}d")(x, w, data_layout=layout, **options)

    shapes = [data, (filters * groups, channels, *window)]
    return _with_epilogue(rng, compute, shapes, bias, (layout, options))


def grouped(rng):
    return convolution(
        rng, rng.choice([2, 3, 4]), rng.choice(CHANNELS[:5]), rng.choice(CHANNELS[:8])
    )


def depthwise(rng):
    return convolution(rng, rng.choice(CHANNELS[1:]), 1, rng.choice([1, 1, 1, 2]))


def transposed(rng, strides=None, output_padding=None):
    strides = strides or [rng.choice([1, 2, 3]) for _ in range(rng.choice([1, 2, 2, 3]))]
    rank, groups = len(strides), rng.choice([1, 1, 2])
    window = [rng.choice([1, 2, 3, 4, 5][: 5 if rank < 3 else 3]) for _ in strides]
    options = {
        "strides": strides,
        "output_padding": output_padding or [rng.randrange(each) for each in strides],
        "padding": [rng.randrange((size + 1) // 2) for size in window * 2],
        "dilation": [rng.choice([1, 1, 1, 2]) for _ in window],
        "groups": groups,
    }
    channels, filters = rng.choice(CHANNELS[:6]), rng.choice(CHANNELS[:6])
    data = (rng.choice([1, 2]), channels * groups, *(rng.choice(WIDTHS[:4]) for _ in window))

    def compute(x, w):
        return getattr(nn, f"conv{rank}d_transpose")(x, w, **options)

    shapes = [data, (channels * groups, filters, *window)]
    return _with_epilogue(rng, compute, shapes, (filters * groups, *[1] * rank), options)


def product(rng):
    m, n, k = (rng.choice([1, 2, 7, 31, 32, 64, 97, 130]) for _ in range(3))
    batches = rng.choice([((), ()), ((3,), ()), ((2, 3), (2, 3)), ((2, 1), (3,)), ((), (5,))])
    left, right = rng.choice(["mk", "km"]), rng.choice(["kn", "nk"])
    sizes = {"m": m, "n": n, "k": k}

    def compute(a, b):
        if (left, right) == ("mk", "kn"):
            return op.matmul(a, b)
        return op.einsum((a, b), f"...{left},...{right}->...mn")

    if (left, right) != ("mk", "kn"):
        batches = (batches[0], batches[0])
    shapes = [
        (*batch, *map(sizes.get, axes)) for batch, axes in zip(batches, (left, right), strict=True)
    ]
    return _with_epilogue(rng, compute, shapes, (n,), (left, right))


def pooling(rng):
    rank, kind = rng.choice([1, 2, 2, 2, 3]), rng.choice(["max", "avg", "avg", "adaptive_avg"])
    window = [rng.choice([2, 3]) for _ in range(rank)]
    layout, data = _image(rng, rank, rng.choice(CHANNELS), window)
    options = {
        "pool_size": window,
        "strides": [rng.choice([1, 2]) for _ in window],
        "padding": [rng.randrange(2) for _ in window] * 2,
        "dilation": [1] * rank,
        "ceil_mode": rng.random() < 0.3,
        "count_include_pad": rng.random() < 0.5,
    }
    options = {"output_size": [1] * rank} if kind == "adaptive_avg" else options
    pool = getattr(nn, f"{kind}_pool{rank}d")
    return Case(lambda x: pool(x, layout=layout, **options), [data], (kind, layout, options))


def normalisation(rng):
    shape = (rng.choice([1, 3]), 6, rng.choice(WIDTHS), rng.choice([1, 7, 32, 67, 100, 384]))
    axis = rng.choice([-1, -1, 1, 2])
    row, channel = [(shape[-1],)] * 2, [(6,)] * 2
    name, compute, others = rng.choice(
        [
            ("softmax", lambda x: nn.softmax(x, axis), []),
            ("log_softmax", lambda x: nn.log_softmax(x, axis), []),
            ("layer", lambda x, g, b: nn.layer_norm(x, g, b, -1), row),
            ("rms", lambda x, g: nn.rms_norm(x, g, -1), row[:1]),
            ("group", lambda x, g, b: nn.group_norm(x, g, b, 3, 1, [2, 3]), channel),
            ("instance", lambda x, g, b: nn.instance_norm(x, g, b, 1, [2, 3]), channel),
            ("centred", lambda x: op.subtract(x, op.mean(x, axis, keepdims=True)), []),
            ("variance", lambda x: op.variance(x, [axis, 0]), []),
            ("argmax", lambda x: op.argmax(op.floor(x), axis), []),
            ("product", lambda x: op.prod(op.tanh(x), axis), []),
            ("total", lambda x: op.sum(op.multiply(x, x)), []),
        ]
    )
    return Case(compute, [shape, *others], (name, axis))


def element_wise(rng):
    shape = (rng.choice([1, 3]), 12, rng.choice(WIDTHS), rng.choice([1, 7, 32, 67, 1024]))
    axis, order = rng.randrange(4), rng.sample(range(4), 4)
    other = tuple(rng.choice([1, extent]) for extent in shape)
    name, compute, others = rng.choice(
        [
            ("broadcast", lambda x, y: op.tanh(op.multiply(x, y)), [other]),
            ("gelu", lambda x, y: nn.gelu(op.add(x, y)), [other]),
            ("concat", lambda x, y: nn.relu(op.concat([x, y, x], axis)), [shape]),
            ("transpose", lambda x: op.permute_dims(nn.relu(x), order), []),
            ("flat", lambda x: op.abs(op.reshape(x, [-1])), []),
            ("pad", lambda x: nn.pad(x, [0, 0, 1, 0, 2, 1, 0, 3]), []),
            ("split", lambda x: op.split(x, 3, 1), []),
        ]
    )
    return Case(compute, [shape, *others], (name, axis, order))


FAMILIES = (
    convolution,
    grouped,
    depthwise,
    transposed,
    product,
    pooling,
    normalisation,
    element_wise,
)


def draw(family, seed):
    return family(random.Random(f"{family.__name__} {seed}"))
