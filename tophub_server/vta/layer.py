"""An operator as VTA's templates see it, and the knobs that tile it.

All four templates are one loop nest. A dense layer is a convolution of 1×1 images. A transposed
convolution is a stride-1 convolution of an input that the host has spread with zeros.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tophub_server.core.errors import BadInput
from tophub_server.core.operators.conv import Convolution
from tophub_server.core.operators.signatures import Signature, Tensor
from tophub_server.core.records import Config, Knob, UnusableConfig

Kind = Literal["conv", "grouped", "transposed", "dense"]

TEMPLATES: dict[str, Kind] = {
    "conv2d_packed.vta": "conv",
    "group_conv2d_packed.vta": "grouped",
    "conv2d_transpose_packed.vta": "transposed",
    "dense_packed.vta": "dense",
}
# TVM's shapes are 32-bit integers.
_MAX_NUMBER = 2**31 - 1


class NotPacked(BadInput):
    """The arguments are not an operator in VTA's packed layout."""


class LayerAxis(NamedTuple):
    """The rows or the columns of a layer."""

    size: int = 1
    """The extent of the input in DRAM."""
    kernel: int = 1
    stride: int = 1
    pad: int = 0
    """Zeros before the input."""
    out: int = 1
    skipped: int = 0
    """Leading cells that the host leaves out of a spread input, because no output reads them."""

    @property
    def pad_after(self) -> int:
        """How far the last window reaches past the input."""
        return self.window(self.out) - self.pad - self.size

    @property
    def padding(self) -> int:
        """The most zeros that any load adds on one side."""
        return max(self.pad, self.pad_after)

    def window(self, tile: int) -> int:
        """The inputs that `tile` outputs read."""
        return (tile - 1) * self.stride + self.kernel

    def loaded(self, tile: int) -> int:
        """The inputs that all tiles read together, without the padding."""
        tiles, step = self.out // tile, tile * self.stride
        padding = _overhang(self.pad, step, tiles) + _overhang(self.pad_after, step, tiles)
        return tiles * self.window(tile) - padding


@dataclass(frozen=True, slots=True)
class VtaLayer:
    """Channels are counted in blocks, and images in hardware batches."""

    kind: Kind
    data: Tensor
    kernel: Tensor
    out_dtype: str
    conv: Convolution | None = None
    """What the arguments ask for. `rows` and `columns` are what the template computes."""
    rows: LayerAxis = LayerAxis()  # noqa: RUF009 (a tuple)
    columns: LayerAxis = LayerAxis()  # noqa: RUF009

    @classmethod
    def of(cls, signature: Signature) -> "VtaLayer":
        kind = TEMPLATES[signature.template]
        layer = _dense(signature) if kind == "dense" else _convolution(kind, signature)
        if layer.inputs * layer.groups != layer.data.shape[1] or layer.outputs % layer.groups:
            raise NotPacked("the channels of the data and the kernel disagree")
        return layer

    @property
    def images(self) -> int:
        return self.data.shape[0]

    @property
    def inputs(self) -> int:
        """The input blocks that one output block sums over."""
        return self.kernel.shape[1]

    @property
    def outputs(self) -> int:
        return self.kernel.shape[0]

    @property
    def groups(self) -> int:
        return self.conv.groups if self.conv else 1

    @property
    def group_outputs(self) -> int:
        return self.outputs // self.groups

    @property
    def taps(self) -> int:
        return self.rows.kernel * self.columns.kernel

    @property
    def out_shape(self) -> tuple[int, ...]:
        image = (self.rows.out, self.columns.out) if self.conv else ()
        return (self.images, self.outputs, *image, self.data.shape[-2], self.kernel.shape[-2])

    @property
    def splits(self) -> dict[str, int]:
        """The template's split knobs in its own order, each with the length of its axis."""
        image = {"tile_h": self.rows.out, "tile_w": self.columns.out} if self.conv else {}
        return {"tile_b": self.images, **image, "tile_ci": self.inputs, "tile_co": self.outputs}

    @property
    def thread_knobs(self) -> tuple[str, ...]:
        return ("oc_nthread", "h_nthread") if self.conv else ("oc_nthread",)


class VtaTiling(NamedTuple):
    """A config's inner factors and thread counts. The defaults are TVM's default config."""

    tile_b: int = 1
    tile_h: int = 1
    tile_w: int = 1
    tile_ci: int = 1
    tile_co: int = 1
    oc_nthread: int = 1
    h_nthread: int = 1

    @classmethod
    def of(cls, config: Config, layer: VtaLayer) -> "VtaTiling":
        # Convolutions declare `tile_b` and never read it. TVM cuts a factor down to its axis.
        factors = {
            name: min(config.inner_factors(name, 2)[0], extent)
            for name, extent in layer.splits.items()
            if name != "tile_b" or layer.kind == "dense"
        }
        return cls(**factors, **{name: _threads(config, name) for name in layer.thread_knobs})

    def to_config(self, layer: VtaLayer) -> Config:
        values = self._asdict()
        splits = [Knob(name, "sp", (-1, values[name])) for name in layer.splits]
        threads = [Knob(name, "ot", values[name]) for name in layer.thread_knobs]
        return Config((*splits, *threads))


def _overhang(pad: int, step: int, tiles: int) -> int:
    """The sum of pad, pad − step, pad − 2 × step, … while positive, over at most `tiles` terms."""
    terms = min(tiles, max(0, -(-pad // step)))
    return terms * pad - step * terms * (terms - 1) // 2


def _threads(config: Config, name: str) -> int:
    count = config[name]
    if not isinstance(count, int) or count > _MAX_NUMBER:
        raise UnusableConfig(f"{name} must be a number of threads")
    return max(count, 1)


def _dense(signature: Signature) -> VtaLayer:
    data, weight = _tensor(signature, "data", 4), _tensor(signature, "weight", 4)
    return VtaLayer("dense", data, weight, str(signature.get("out_dtype")))


def _convolution(kind: Kind, signature: Signature) -> VtaLayer:
    layout = str(signature.get("layout"))
    if kind == "conv" and not ("n" in layout and "c" in layout):
        raise NotPacked(f"the layout must be packed, such as NCHW1n16c, not {layout}")
    conv = Convolution(
        data=_tensor(signature, "data", 6),
        kernel=_tensor(signature, "kernel", 6),
        strides=_numbers("strides", signature.get("strides"), 2, least=1),
        padding=_numbers("padding", signature.get("padding"), 4, least=0),
        dilation=_numbers("dilation", signature.get("dilation", (1, 1)), 2, least=1),
        output_padding=_numbers(
            "output_padding", signature.get("output_padding", (0, 0)), 2, least=0
        ),
        groups=_numbers("groups", (signature.get("groups", 1),), 1, least=1)[0],
        out_dtype=str(signature.get("out_dtype")),
        transposed=kind == "transposed",
        kernel_order="OIHW",
    )
    axis = _spread_axis if conv.transposed else _plain_axis
    rows, columns = axis(conv, 0), axis(conv, 1)
    if min(rows.size, rows.out, columns.size, columns.out, *conv.output_size) < 1:
        raise NotPacked("the output would be empty, or read no input")
    return VtaLayer(kind, conv.data, conv.kernel, conv.out_dtype, conv, rows, columns)


def _plain_axis(conv: Convolution, axis: int) -> LayerAxis:
    # The template puts the leading pad on both sides, and pads nothing if the top pad is zero.
    pad = conv.padding[axis] if conv.padding[0] else 0
    size, kernel, stride = conv.input_size[axis], conv.kernel_size[axis], conv.strides[axis]
    return LayerAxis(size, kernel, stride, pad, (size + 2 * pad - kernel) // stride + 1)


def _spread_axis(conv: Convolution, axis: int) -> LayerAxis:
    spread = (conv.input_size[axis] - 1) * conv.strides[axis] + 1
    kernel, out = conv.kernel_size[axis], conv.output_size[axis]
    margin = kernel - 1 - conv.padding[axis]
    pad, skipped = max(margin, 0), max(-margin, 0)
    return LayerAxis(min(spread - skipped, out + kernel - 1 - pad), kernel, 1, pad, out, skipped)


def _tensor(signature: Signature, name: str, rank: int) -> Tensor:
    match signature.get(name):
        case ("TENSOR", shape, str(dtype)):
            return Tensor(_numbers(f"the shape of the packed {name}", shape, rank, least=1), dtype)
    raise NotPacked(f"{name} must be a tensor")


def _numbers(name: str, value: Any, count: int, least: int) -> tuple[int, ...]:
    if not (
        isinstance(value, tuple)
        and len(value) == count
        and all(isinstance(number, int) and least <= number <= _MAX_NUMBER for number in value)
    ):
        raise NotPacked(f"{name} must be {count} whole numbers from {least} to {_MAX_NUMBER:,}")
    return tuple(map(int, value))
