"""Seeded small ONNX graphs, with every attribute of the main operators varied."""

import itertools
import math
import random
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.onnx_models import reference_outputs
from tophub_server.compiler import frontend, targets
from tophub_server.compiler.build import build
from tophub_server.compiler.check import Check
from tophub_server.compiler.check.comparison import compare
from tophub_server.compiler.frontend.model import NoReference
from tophub_server.compiler.frontend.onnx import Refused
from tophub_server.compiler.running import Run
from tophub_server.compiler.suggestions import Rules

VALUES = ("normal", "normal", "normal", "large", "tiny", "offset", "non-finite")
AUTO_PADS = ("NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


class Graph:
    """A chain of nodes. Each is kept only if onnxruntime runs it, which also gives its shape."""

    def __init__(self, seed):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.opset, self.kind = (
            self.rng.choice((11, 13, 17, 18, 19, 21, 22)),
            self.rng.choice(VALUES),
        )
        rank = self.rng.choice((1, 2, 2, 2, 3))
        shape = [self.rng.choice((1, 2)), self.rng.choice((1, 2, 4, 6, 9))]
        shape += [self.rng.randint(1, 12 // rank + 3) for _ in range(rank)]
        self.input = self.value = self._values(shape)
        self.nodes, self.weights, self.outputs = [], [], ["x"]
        wanted = self.rng.randint(1, 3)
        while len(self.nodes) < wanted:
            layer = self.rng.choice(LAYERS)
            any(self._try(layer) for _ in range(5))

    def _values(self, shape):
        x = self.numbers.standard_normal(shape)
        x = x * {"large": 1e15, "tiny": 1e-15}.get(self.kind, 1) + 1e3 * (self.kind == "offset")
        if self.kind == "non-finite":
            x.flat[self.numbers.integers(x.size, size=2)] = self.rng.choices(
                (np.nan, np.inf, -np.inf), k=2
            )
        return x.astype("float32")

    def _try(self, layer):
        self.shape, self.spatial, kept = (
            list(self.value.shape),
            self.value.ndim - 2,
            len(self.weights),
        )
        op_type, inputs, attributes, count = layer(self)
        outputs = [f"v{len(self.nodes)}_{at}" for at in range(count)]
        attributes = {name: value for name, value in attributes.items() if value is not None}
        nodes = [
            *self.nodes,
            helper.make_node(op_type, [self.outputs[0], *inputs], outputs, **attributes),
        ]
        try:
            value = reference_outputs(self.model(nodes, outputs), {"x": self.input})[0]
        except Exception:
            value = np.zeros(0)
        if not (0 < value.size < 20_000 and value.ndim > 2) or is_unsettled(
            op_type, attributes, self.value, value
        ):
            del self.weights[kept:]
            return False
        self.nodes, self.outputs, self.value = nodes, outputs, value
        return True

    def model(self, nodes=None, outputs=None):
        inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, self.input.shape)]
        results = [onnx.ValueInfoProto(name=name) for name in outputs or self.outputs]
        graph = helper.make_graph(nodes or self.nodes, "random", inputs, results, self.weights)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10
        )

    def constant(self, value, dtype="float32"):
        self.weights.append(
            numpy_helper.from_array(np.array(value, dtype), f"w{len(self.weights)}")
        )
        return self.weights[-1].name

    def weight(self, *shape):
        return self.constant(self.numbers.standard_normal(shape))

    def each(self, low, high, times=1):
        """A number for each spatial axis."""
        return [self.rng.randint(low, high) for _ in range(self.spatial * times)]

    def maybe(self, *values, since=0):
        return self.rng.choice((None, *values)) if self.opset >= since else None

    def some_axes(self):
        rank = len(self.shape)
        axes = self.rng.sample(range(rank), self.rng.randint(1, rank))
        return [axis - rank * self.rng.randrange(2) for axis in axes]

    def window(self, dilations_since=0):
        auto_pad = self.rng.choice(AUTO_PADS)
        return {
            "kernel_shape": self.each(1, 4),
            "strides": self.maybe(self.each(1, 3), self.each(1, 2)),
            "dilations": self.maybe(self.each(1, 3), since=dilations_since),
            "pads": self.maybe(self.each(0, 3, 2), self.each(0, 1, 2))
            if auto_pad == "NOTSET"
            else None,
            "auto_pad": auto_pad,
        }


def is_unsettled(op_type, attributes, x, result):
    """Where the standard leaves the result open, or onnxruntime departs from it."""
    # It ignores the region along an axis that keeps its size.
    is_cropped = attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if is_cropped and any(a == b for a, b in zip(x.shape[2:], result.shape[2:], strict=True)):
        return True
    # With a NaN, its extremes depend on where that stands. Its LRN keeps a running sum, which one
    # infinity spoils, and its interpolation multiplies some infinities by 0.
    is_fragile = op_type.endswith(("MaxPool", "ReduceMax", "ReduceMin", "LogSumExp", "LRN"))
    is_fragile |= op_type == "Resize" and attributes["mode"] != "nearest"
    return is_fragile and not np.isfinite(x).all()


def convolution(g):
    group = g.rng.choice([each for each in range(1, 10) if g.shape[1] % each == 0])
    window, filters = g.window(), g.rng.choice((1, 2, 3, 5, 17))
    weights = g.weight(group * filters, g.shape[1] // group, *window["kernel_shape"])
    return (
        "Conv",
        [weights, *[g.weight(group * filters)] * g.rng.randrange(2)],
        {**window, "group": group},
        1,
    )


def transposed(g):
    group = g.rng.choice([each for each in range(1, 10) if g.shape[1] % each == 0])
    window, filters = g.window(), g.rng.choice((1, 2, 3, 5))
    strides = window["strides"] or [1] * g.spatial
    sizes = [
        size * stride + g.rng.randint(-1, 1)
        for size, stride in zip(g.shape[2:], strides, strict=True)
    ]
    attributes = {
        **window,
        "group": group,
        "output_padding": g.maybe([g.rng.randrange(stride) for stride in strides], g.each(0, 2)),
        "output_shape": g.maybe(None, sizes),
    }
    weights = g.weight(g.shape[1], filters, *window["kernel_shape"])
    return (
        "ConvTranspose",
        [weights, *[g.weight(group * filters)] * g.rng.randrange(2)],
        attributes,
        1,
    )


def pool(g):
    kind = g.rng.choice(("Max", "Max", "Average", "Average", "Lp", "Global"))
    if kind == "Global":
        return f"Global{g.rng.choice(('Max', 'Average', 'Lp'))}Pool", [], {}, 1
    attributes = g.window({"Average": 19, "Lp": 18}.get(kind, 0))
    attributes["ceil_mode"] = g.maybe(1, since=18 * (kind == "Lp"))
    name, values = {"Max": ("storage_order", [1]), "Lp": ("p", [1, 3])}.get(
        kind, ("count_include_pad", [1])
    )
    return (
        f"{kind}Pool",
        [],
        {**attributes, name: g.maybe(*values)},
        1 + (kind == "Max" and g.rng.random() < 0.3),
    )


def resize(g):
    mode, rank = g.rng.choice(("nearest", "linear", "cubic")), len(g.shape)
    coordinates = g.maybe(
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_crop_and_resize",
        "half_pixel_symmetric",
    )
    axes = g.maybe(list(range(2, rank)), since=18)
    scales = [
        1,
        g.rng.choice((1, 1, 1, 2)),
        *g.rng.choices((0.3, 0.5, 0.75, 1, 1.5, 2, 2, 3, 4), k=g.spatial),
    ]
    scales, sizes = (each[2 * bool(axes) :] for each in (scales, [*g.shape[:2], *g.each(1, 14)]))
    lead = len(scales) - g.spatial
    region = [
        *[0] * lead,
        *g.numbers.uniform(-0.2, 0.4, g.spatial),
        *[1] * lead,
        *g.numbers.uniform(0.6, 1.2, g.spatial),
    ]
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": coordinates,
        "nearest_mode": g.maybe("round_prefer_ceil", "floor", "floor", "ceil"),
        "cubic_coeff_a": g.maybe(-0.5),
        "exclude_outside": g.maybe(1) if mode == "cubic" else None,
        "extrapolation_value": g.maybe(7.0),
        "antialias": g.maybe(None, 1, since=18) if mode != "nearest" else None,
        "axes": axes,
    }
    region = g.constant(region if coordinates == "tf_crop_and_resize" else [])
    if g.rng.randrange(2):
        return "Resize", [region, g.constant(scales)], attributes, 1
    attributes["keep_aspect_ratio_policy"] = axes and g.maybe("not_larger", "not_smaller")
    return (
        "Resize",
        [region, g.constant([]) if g.opset < 13 else "", g.constant(sizes, "int64")],
        attributes,
        1,
    )


def pad(g):
    axes = g.maybe(g.some_axes(), since=18)
    widths = g.rng.choices((0, 0, 1, 2, 3, -1), k=2 * len(axes or g.shape))
    filler = g.constant(g.rng.choice((0, 2.5, -math.inf)))
    inputs = [g.constant(widths, "int64"), filler, *([g.constant(axes, "int64")] if axes else [])]
    return "Pad", inputs, {"mode": g.maybe("reflect", "edge", "wrap" if g.opset >= 19 else None)}, 1


def reduction(g):
    kinds = ("Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")
    kind, axes = g.rng.choice(kinds), g.maybe(*[g.some_axes()] * 4)
    attributes = {"keepdims": g.maybe(1, 0)}
    if g.opset < (13 if kind == "Sum" else 18):
        return f"Reduce{kind}", [], {**attributes, "axes": axes}, 1
    return (
        f"Reduce{kind}",
        [g.constant(axes or [], "int64")],
        {**attributes, "noop_with_empty_axes": g.maybe(1)},
        1,
    )


def normalisation(g):
    channels, epsilon, axis = g.shape[1], {"epsilon": g.maybe(1e-2, 1e-9)}, g.some_axes()[0]
    each_channel = [g.weight(channels) for _ in range(3)]
    groups = g.rng.choice([each for each in range(1, 10) if channels % each == 0])
    row = [g.weight(*g.shape[axis:]) for _ in range(g.rng.randint(1, 2))]
    variance = g.constant(g.numbers.uniform(0.1, 2, channels))
    return g.rng.choice(
        [
            ("BatchNormalization", [*each_channel, variance], epsilon, 1),
            ("InstanceNormalization", each_channel[:2], epsilon, 1),
            ("GroupNormalization", each_channel[:2], {**epsilon, "num_groups": groups}, 1),
            ("LayerNormalization", row, {**epsilon, "axis": axis}, g.rng.choice((1, 1, 3))),
            ("LpNormalization", [], {"axis": axis, "p": g.maybe(1)}, 1),
            (
                "LRN",
                [],
                {
                    "size": g.rng.choice((1, 3, 5)),
                    "alpha": g.maybe(0.1),
                    "beta": g.maybe(0.5),
                    "bias": g.maybe(2.0),
                },
                1,
            ),
            (g.rng.choice(("Softmax", "LogSoftmax")), [], {"axis": g.maybe(axis)}, 1),
        ]
    )


def element_wise(g):
    shape = [g.rng.choice((1, extent)) for extent in g.shape[g.rng.randrange(len(g.shape) + 1) :]]
    unary = """Relu Sigmoid Tanh Exp Erf Softplus Elu Selu LeakyRelu HardSigmoid HardSwish Mish Gelu
    Log Sqrt Sign Softsign"""
    return g.rng.choice(
        [
            *[(g.rng.choice(unary.split()), [], {}, 1)] * 3,
            (
                g.rng.choice(("Add", "Sub", "Mul", "Div", "Max", "Min", "PRelu")),
                [g.weight(*shape)],
                {},
                1,
            ),
            (
                g.rng.choice(("Mul", "Div", "Pow")),
                [g.constant(g.rng.choice((0, 2, 3, 0.75, -1)))],
                {},
                1,
            ),
            ("Clip", [g.constant(-1), g.constant(g.rng.choice((0.5, math.inf)))], {}, 1),
            ("MatMul", [g.weight(g.shape[-1], g.rng.choice((1, 7, 33)))], {}, 1),
        ]
    )


LAYERS = (convolution, transposed, pool, resize, pad, reduction, normalisation, element_wise)


def outcome(seed):
    """`right`, `refused`, `wrong` or `unjudged`, and what there is to say."""
    with tempfile.TemporaryDirectory() as folder:
        return _outcome(seed, Path(folder, "model.onnx"))


def _outcome(seed, path):
    graph = Graph(seed)
    model, inputs = graph.model(), {"x": graph.input}
    onnx.save(model, path)
    try:
        loaded = frontend.load(path)
    except Refused as refusal:
        return "refused", str(refusal).partition("built:")[2].strip()
    executable = build(loaded.module, targets.resolve(threads=1 + seed % 2), [Rules()]).executable
    pairs = itertools.zip_longest(
        Run(executable, [graph.input]).outputs(), reference_outputs(model, inputs)
    )
    if not any(compare(*pair).fault for pair in pairs):
        return "right", ""
    try:
        with closing(Check(loaded, {"the graph's inputs": [graph.input]})) as check:
            fault = check.of(executable).difference.fault
    except NoReference as reason:
        return "unjudged", str(reason)
    nodes = "; ".join(" ".join(onnx.printer.to_text(node).split()) for node in graph.nodes)
    return (
        ("wrong", f"{graph.kind} {list(graph.input.shape)} opset {graph.opset}: {nodes} {fault}")
        if fault
        else ("right", "")
    )
