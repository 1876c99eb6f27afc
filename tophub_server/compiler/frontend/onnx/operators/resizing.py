"""Resizing. Along each axis, an output is a weighted sum of a few inputs, worked out in advance."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm import relax

from tophub_server.compiler.frontend.onnx.node import Node, converts
from tophub_server.compiler.frontend.values import (
    Unsupported,
    Value,
    apply,
    clamp,
    compute,
    constant,
    fixed,
    reduce,
    where,
)

_COORDINATES = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"),
    *("asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"),
)
_TIE = 1e-6
"""A place this near to the middle of two inputs is taken to be there."""
_ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "round_prefer_floor": lambda at: np.ceil(at.astype("float64") - 0.5 - _TIE),
    "round_prefer_ceil": lambda at: np.floor(at.astype("float64") + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}
_MOST_UNROLLED_TAPS = 4
_NEGLIGIBLE = 1e-18


@dataclass(frozen=True)
class _Method:
    mode: str
    coordinates: str
    rounding: str
    cubic_a: float
    excludes_outside: bool
    antialias: bool


@dataclass(frozen=True)
class _Axis:
    size: int
    wanted: int
    scale: float
    """As the model gives it, which decides the coordinates even where the sizes are rounded."""
    region: tuple[float, float]


@converts("Resize", "Upsample", wide=True)
def resize(node: Node) -> Value:
    x, is_early = node[0], node.op_type == "Upsample" or node.opset < 11
    mode = node.choice("mode", "nearest", "linear", "cubic", "bilinear").removeprefix("bi")
    coordinates = node.choice("coordinate_transformation_mode", *_COORDINATES)
    method = _Method(
        mode,
        "asymmetric" if is_early else coordinates,
        "" if is_early else node.choice("nearest_mode", *_ROUNDINGS),
        node.attribute("cubic_coeff_a", -0.75),
        bool(node.attribute("exclude_outside", 0)),
        bool(node.attribute("antialias", 0)),
    )
    outside, axes = node.attribute("extrapolation_value", 0.0), _axes(node, method, is_early)
    if (usual := _by_tvm(x, axes, method)) is not None:
        return usual
    result = x if mode == "nearest" or x.is_float else x.cast("float32")
    is_inside = np.ones((), bool)
    for at, axis in enumerate(axes):
        if axis.scale != 1 or axis.region != (0, 1):
            places = _coordinates(axis, method.coordinates)
            result = _resampled(result, at, *_taps(places, axis, method))
            inside = (places >= 0) & (places <= axis.size - 1)
            is_inside = is_inside & inside.reshape(-1, *[1] * (x.rank - at - 1))
    if method.coordinates == "tf_crop_and_resize":
        result = where(Value(is_inside), result, outside)
    if result.dtype != x.dtype:
        limits = np.iinfo(x.dtype)
        rounded = apply("round", result) if method.antialias or mode == "cubic" else result
        result = clamp(rounded, limits.min, limits.max)
    return result.cast(x.dtype)


def _axes(node: Node, method: _Method, is_early: bool) -> list[_Axis]:
    x = node[0]
    chosen = [x.axis(axis) for axis in node.attribute("axes", range(x.rank))]
    sizes = np.array([fixed(x.shape)[axis] for axis in chosen])
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    regions = [(0.0, 1.0)] * len(chosen)
    if not is_early and node.optional(1) and method.coordinates == "tf_crop_and_resize":
        regions = list(zip(*node.known(1).reshape(2, -1).tolist(), strict=True))
    scales = np.array(node.setting("scales", 1 if is_early else 2, []), "float32")
    if np.size(scales):
        node.optional(3)
        exact = sizes.astype("float32") * scales
        wanted = exact.astype("int64")
        if method.coordinates == "align_corners" and method.mode != "nearest" and any(exact % 1):
            raise Unsupported(
                "with align_corners and a scale that gives no whole size, ONNX and onnxruntime "
                "compute different values; export it with sizes in place of scales"
            )
    else:
        wanted = node.known(3)
        scales = wanted.astype("float32") / sizes.astype("float32")
        if policy != "stretch":
            scales = np.full_like(
                scales, np.min(scales) if policy == "not_larger" else np.max(scales)
            )
            wanted = np.floor(scales * np.float32(sizes) + 0.5).astype("int64")
    if np.min(scales) <= 0:
        raise Unsupported("a scale or a size is not above zero")
    axes = [_Axis(size, size, 1.0, (0, 1)) for size in x.shape]
    columns = zip(chosen, sizes.tolist(), wanted.tolist(), np.ravel(scales), regions, strict=True)
    for axis, size, count, scale, region in columns:
        axes[axis] = _Axis(size, count, scale, region)
    return axes


def _by_tvm(x: Value, axes: list[_Axis], method: _Method) -> Value | None:
    """TVM's operator, which runs in any layout, where it is right: whole enlargements of images."""
    kinds = (("nearest", "asymmetric"), ("linear", "half_pixel"), ("linear", "pytorch_half_pixel"))
    is_whole = all(axis.scale % 1 == 0 and axis.wanted == axis.size * axis.scale for axis in axes)
    if (
        x.rank != 4
        or x.dtype != "float32"
        or not is_whole
        or (axes[0].scale, axes[1].scale) != (1, 1)
    ):
        return None
    if (method.mode, method.coordinates) not in kinds or method.antialias:
        return None
    if method.mode == "nearest" and method.rounding not in ("floor", ""):
        return None
    # With others, TVM's rounded ratio of the sizes can fall just below a whole coordinate.
    if any(math.log2(axis.scale) % 1 for axis in axes):
        return None
    return Value(
        relax.op.image.resize2d(
            x.expr,
            [axis.wanted for axis in axes[2:]],
            method="nearest_neighbor" if method.mode == "nearest" else "linear",
            coordinate_transformation_mode=method.coordinates,
            rounding_method="floor",
        )
    )


def _coordinates(axis: _Axis, how: str) -> NDArray[Any]:
    """Where each output lies in the input. In float32, so that ties fall as in other runtimes."""
    at, scale = np.arange(axis.wanted, dtype="float32"), np.float32(axis.scale)
    last, (start, end) = np.float32(axis.size - 1), np.array(axis.region, "float32")
    if how == "asymmetric":
        return at / scale
    if how == "tf_half_pixel_for_nn":
        return (at + 0.5) / scale
    if how == "tf_crop_and_resize":
        if axis.wanted == 1:
            return np.array([(start + end) * last / 2])
        return np.asarray(start * last + at * (end - start) * last / (axis.wanted - 1))
    if axis.wanted == 1 and how in ("align_corners", "pytorch_half_pixel"):
        return at
    if how == "align_corners":
        return at * last / (axis.wanted - 1)
    if how == "half_pixel_symmetric":  # Here alone, onnxruntime adds up in float64.
        offset = axis.size / 2 * (1 - axis.wanted / (scale * axis.size))
        return np.asarray(offset + (at.astype("float64") + 0.5) / scale - 0.5, "float32")
    return np.asarray((at + 0.5) / scale - 0.5)


def _taps(places: NDArray[Any], axis: _Axis, method: _Method) -> tuple[NDArray[Any], Any]:
    """For each output, the inputs that it reads, and their weights; None for the nearest."""
    if method.mode == "nearest":
        rounding = method.rounding or ("ceil" if axis.scale < 1 else "floor")
        return _ROUNDINGS[rounding](places).clip(0, axis.size - 1).astype("int64"), None
    squeeze = min(float(axis.scale), 1.0) if method.antialias else 1.0
    reach = math.ceil((1 if method.mode == "linear" else 2) / squeeze)
    inputs = np.floor(places).astype("int64")[:, None] + np.arange(1 - reach, reach + 1)
    distances = np.abs(inputs - places.astype("float64")[:, None]) * squeeze
    if method.mode == "linear":
        weights = np.maximum(0, 1 - distances)
    else:
        weights = cubic_weights(distances, method.cubic_a, np.where)
    if method.excludes_outside:
        weights = weights * ((inputs >= 0) & (inputs < axis.size))
    totals = weights.sum(1, keepdims=True)
    # An infinity times 0 is NaN, so a tap that does not count reads what the largest one does.
    is_idle, largest = weights == 0, np.take_along_axis(inputs, weights.argmax(1)[:, None], 1)
    weights = np.where(is_idle, _NEGLIGIBLE, weights / np.where(totals == 0, 1, totals))
    return np.where(is_idle, largest, inputs).clip(0, axis.size - 1), weights


def cubic_weights(distance: Any, a: float, choose: Callable[..., Any]) -> Any:
    """Keys's kernel, for arrays or for values."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return choose(distance <= 1, near, choose(distance < 2, far, 0))


def _resampled(x: Value, axis: int, inputs: NDArray[Any], weights: Any) -> Value:
    if weights is None:
        return x.take(Value(inputs), axis)
    factors, taps = constant(weights, x.dtype), range(inputs.shape[1])
    if len(taps) > _MOST_UNROLLED_TAPS:
        factors = factors.reshape([*weights.shape, *[1] * (x.rank - axis - 1)])
        return reduce("sum", x.take(Value(inputs), axis) * factors, [axis + 1], keep=False)

    def cell(place: Any, data: Any, sources: Any, factors: Any) -> Any:
        before, at, after = place[:axis], place[axis], place[axis + 1 :]
        return sum(data(*before, sources[at, tap], *after) * factors[at, tap] for tap in taps)

    shape = [*x.shape[:axis], len(inputs), *x.shape[axis + 1 :]]
    return compute("resample", shape, cell, x, Value(inputs), factors)
