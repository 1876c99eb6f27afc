"""Convolutions over one to three spatial axes: plain, grouped and depthwise."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from math import ceil, prod
from typing import Any, ClassVar

from tophub_server.core.errors import BadInput
from tophub_server.core.findings import show_value
from tophub_server.core.operators.family import (
    LARGEST_NUMBER,
    DependsOnTemplate,
    Extents,
    Family,
    Fields,
    Grouping,
    Impossible,
    Layouts,
    Shape,
    Unreadable,
    is_static,
    read_out_dtype,
    read_tensor,
    read_text,
)
from tophub_server.core.operators.signatures import Signature, Tensor

PER_AXIS = ("strides", "padding", "dilation", "output_padding")
"""The fields that TVM's operators also take in short: one number for all axes."""
SHARED_DEFAULTS = {"strides": 1, "padding": 0, "groups": 1, "layout": None, "out_dtype": None}

_EXTENT_NAMES = {axis: (f"kernel_{axis.lower()}", f"out_{axis.lower()}") for axis in "DHW"}
_POSITIONS = ("batch", *(output for _, output in _EXTENT_NAMES.values()))


@lru_cache(maxsize=256)
def usual_layouts(
    rank: int, named: str = "", transposed: bool = False, grouping: Grouping = "none"
) -> Layouts:
    """The layout that `named` starts with, or else channels first, and TVM's kernel for it."""
    spatial = "DHW"[-rank:]
    data = named[: rank + 2]
    if sorted(data) != sorted("NC" + spatial):
        data = "NC" + spatial
    if transposed:
        return Layouts(data, "IO" + spatial, grouping)
    return Layouts(data, "OI" + spatial if data.startswith("NC") else spatial + "IO", grouping)


@dataclass(frozen=True, slots=True)
class Convolution:
    """A convolution, plain or transposed."""

    data: Tensor
    kernel: Tensor
    strides: Shape
    padding: Shape
    """Each axis's leading pad, then each axis's trailing pad."""
    dilation: Shape
    output_padding: Shape
    groups: int
    out_dtype: str
    transposed: bool = False
    layout: str = ""
    """The layout of data and output, by default channels first. Blocked axes follow these."""
    kernel_order: str = ""
    """The kernel's layout, if it is not the usual one for `layout`."""

    def __post_init__(self) -> None:
        usual = usual_layouts(self.rank, self.layout, self.transposed)
        object.__setattr__(self, "layout", usual.data)
        if self.kernel_order == usual.kernel:
            object.__setattr__(self, "kernel_order", "")

    @classmethod
    def of(cls, signature: Signature, layouts: Layouts | None = None) -> "Convolution":
        """Reads a signature. Without its template's `layouts`, the kernel has the usual one."""
        return cls.from_fields(dict(signature.fields), layouts, signature.family != Conv.name)

    @classmethod
    def from_fields(
        cls, fields: Fields, layouts: Layouts | None, transposed: bool
    ) -> "Convolution":
        rank = len(fields["strides"])
        return cls(
            data=Tensor.of(fields["data"]),
            kernel=Tensor.of(fields["kernel"]),
            strides=fields["strides"],
            padding=fields["padding"],
            dilation=fields.get("dilation", (1,) * rank),
            output_padding=fields.get("output_padding", (0,) * rank),
            groups=fields["groups"],
            out_dtype=fields["out_dtype"],
            transposed=transposed,
            layout=layouts.data if layouts else fields["layout"],
            kernel_order=layouts.kernel if layouts else "",
        )

    @property
    def arguments(self) -> Fields:
        """All that a key can say of it, by the names of the fields."""
        plain = {name: getattr(self, name) for name in (*SHARED_DEFAULTS, *PER_AXIS)}
        tensors = {"data": self.data.as_argument(), "kernel": self.kernel.as_argument()}
        return plain | tensors | {"out_layout": self.layout}

    @property
    def operands(self) -> tuple[Tensor, Tensor]:
        return self.data, self.kernel

    @property
    def rank(self) -> int:
        return len(self.strides)

    @property
    def kernel_layout(self) -> str:
        return self.kernel_order or usual_layouts(self.rank, self.layout, self.transposed).kernel

    @property
    def spatial_axes(self) -> str:
        return "".join(axis for axis in self.layout if axis in "DHW")

    @property
    def input_size(self) -> Shape:
        return tuple(self.data.shape[self.layout.index(axis)] for axis in self.spatial_axes)

    @property
    def kernel_size(self) -> Shape:
        return tuple(self.kernel.shape[self.kernel_layout.index(a)] for a in self.spatial_axes)

    @property
    def output_size(self) -> Shape:
        steps = _steps(self.strides, self.padding, self.dilation, self.output_padding)
        axes = zip(self.input_size, self.kernel_size, steps, strict=True)
        return tuple(_output_extent(size, taps, step, self.transposed) for size, taps, step in axes)

    @property
    def batch(self) -> int:
        return self.data.shape[self.layout.index("N")] * prod(self._blocks[:-1])

    @property
    def in_channels(self) -> int:
        return self.data.shape[self.layout.index("C")] * prod(self._blocks[-1:])

    @property
    def out_channels(self) -> int:
        return prod(self.kernel.shape) // prod(self.kernel_size) * self.groups // self.in_channels

    @property
    def output_shape(self) -> Shape:
        sizes = dict(zip(self.spatial_axes, self.output_size, strict=True))
        sizes |= {"N": self.batch, "C": self.out_channels}
        return tuple(sizes[axis] for axis in self.layout)

    @property
    def terms(self) -> int:
        # A transposed output meets one tap in each stride, and zeros in between.
        spacing = self.strides if self.transposed else (1,) * self.rank
        taps = (ceil(size / gap) for size, gap in zip(self.kernel_size, spacing, strict=True))
        return max(1, self.in_channels // self.groups) * prod(taps)

    @property
    def _blocks(self) -> Shape:
        """The data's block of channels, after its block of images if it has one."""
        return self.data.shape[len(self.layout) :]

    def with_shapes(self, data: Shape, kernel: Shape) -> "Convolution":
        return replace(
            self, data=Tensor(data, self.data.dtype), kernel=Tensor(kernel, self.kernel.dtype)
        )


class Conv(Family):
    """Convolutions. Their extents are `batch`, `in_channels` (of a group), `out_h`, and so on."""

    name = "conv"
    operands = ("data", "kernel")
    defaults: ClassVar[Fields] = SHARED_DEFAULTS | {"dilation": 1, "out_layout": None}
    default_layout = "NCHW"
    transposed = False

    def read(self, layouts: Layouts, arguments: Fields) -> Fields:
        data, kernel = read_tensor("data", arguments), read_tensor("kernel", arguments)
        rank = len(layouts.spatial_axes) or _rank_of(arguments["strides"])
        third = "output_padding" if self.transposed else "dilation"
        window = _window(rank, arguments["strides"], arguments["padding"], third, arguments[third])
        layout = read_text("layout", arguments) or _blocked_layout(layouts.data, data[1])
        fields = {"data": data, "kernel": kernel, **window}
        fields["groups"] = _groups(layouts, arguments["groups"], data[1], kernel[1])
        fields["layout"] = layout
        if not self.transposed:
            fields["out_layout"] = read_text("out_layout", arguments) or layout
        fields["out_dtype"] = read_out_dtype(arguments)
        return fields

    def check_layouts(self, layouts: Layouts) -> None:
        spatial = set(layouts.spatial_axes)
        if not spatial or sorted(layouts.data) != sorted(["N", "C", *spatial]):
            raise BadInput("layout must name N, C and some of D, H, W once each, such as NCHW")
        if layouts.kernel and sorted(layouts.kernel) != sorted(["O", "I", *spatial]):
            raise BadInput(
                "kernel_layout must name O, I and the layout's spatial axes, such as OIHW"
            )

    def extents(self, layouts: Layouts, fields: Fields) -> Extents:
        data, kernel, groups = fields["data"][1], fields["kernel"][1], fields["groups"]
        steps = _checked_steps(*map(fields.get, PER_AXIS))
        if type(groups) is int and groups < 1:
            raise Impossible(f"groups must be positive, not {groups}")
        if type(groups) is int and groups > LARGEST_NUMBER:
            raise Impossible("groups does not fit in 64 bits")
        if len(data) < len(steps) + 2:
            raise Impossible(
                f"data has {len(data)} axes, too few for the layout {fields['layout']}"
            )
        if not _is_described(layouts, fields):
            return {}
        if len(kernel) < len(layouts.kernel):
            raise Impossible(
                f"kernel has {len(kernel)} axes, too few for the layout {layouts.kernel}"
            )
        # Blocked data and kernels agree on their outer axes only if both are blocked alike (VTA).
        if len(kernel) != len(data) or len(data) - len(layouts.data) not in (0, 2):
            return {}
        channels = data[layouts.data.index("C")]
        inputs, outputs = kernel[layouts.kernel.index("I")], kernel[layouts.kernel.index("O")]
        found = self.channels(layouts, groups, channels, inputs, outputs)
        if found is None:
            grouped = f" in {groups} groups" if groups > 1 else ""
            raise Impossible(
                f"the channels disagree: data has {channels}{grouped}, "
                f"and the {layouts.kernel} kernel is {show_value(kernel)}"
            )
        found["batch"] = data[layouts.data.index("N")]
        for number, (axis, in_data, in_kernel) in enumerate(layouts.spatial_places):
            taps = kernel[in_kernel]
            size = _output_extent(data[in_data], taps, steps[number], self.transposed)
            if size < 1:
                raise Impossible(f"the output would have {size} elements along {axis}")
            kernel_name, output_name = _EXTENT_NAMES[axis]
            found[kernel_name], found[output_name] = taps, size
        return found

    def channels(
        self, layouts: Layouts, groups: int, channels: int, inputs: int, outputs: int
    ) -> Extents | None:
        """Gives the channels, or `None` unless the data's agree with the kernel's I and O axes."""
        if layouts.grouping == "depthwise":
            # The kernel is (channels, multiplier) or (channels × multiplier, 1).
            agree = outputs == channels or (inputs == 1 and outputs % channels == 0)
            return {"in_channels": channels, "out_channels": outputs * inputs} if agree else None
        agree = inputs * groups == channels and outputs % groups == 0
        return {"in_channels": inputs, "out_channels": outputs} if agree else None

    def operator(self, layouts: Layouts, fields: Fields) -> Convolution | None:
        is_known = _is_described(layouts, fields)
        return Convolution.from_fields(fields, layouts, self.transposed) if is_known else None

    def multiply_adds(self, layouts: Layouts, fields: Fields, extents: Extents) -> int | None:
        """Counts straight from the shapes, since lint asks this of every key."""
        data, kernel = fields["data"][1], fields["kernel"][1]
        if extents and not self.transposed:
            positions = prod(filter(None, map(extents.get, _POSITIONS)))
            return int(positions * prod(data[len(layouts.data) : -1]) * prod(kernel))
        steps = _checked_steps(*map(fields.get, PER_AXIS))
        if not _is_described(layouts, fields):
            if len(steps) > 3:
                return None
            if (likely := self._likely_layouts(layouts, fields, len(steps))) is None:
                return None
            layouts = likely
        place = layouts.data.index
        is_packed = len(kernel) > len(data) == len(layouts.data)
        if is_packed and kernel[1] * fields["groups"] != data[place("C")]:
            return None  # It is no OIHWo kernel, but Winograd's transform of one.
        count: int = data[place("N")] * prod(data[len(layouts.data) : -1]) * prod(kernel)
        for number, (_, in_data, in_kernel) in enumerate(layouts.spatial_places):
            size, taps = data[in_data], kernel[in_kernel]
            count *= size if self.transposed else _output_extent(size, taps, steps[number], False)
        return count

    def _likely_layouts(self, layouts: Layouts, fields: Fields, rank: int) -> Layouts | None:
        """The kernel that is usual with the data, or else a model's own, if the shapes agree."""
        usual = usual_layouts(rank, fields["layout"], self.transposed, layouts.grouping)
        as_in_onnx = usual_layouts(rank, "", self.transposed).kernel
        with suppress(Impossible):
            return usual if self.extents(usual, fields) else None
        other = replace(usual, kernel=as_in_onnx)
        return other if self.extents(other, fields) else None

    def run_size(self, layouts: Layouts, fields: Fields) -> tuple[int, int]:
        """Small tensors can still ask for a vast run, through padding or strides."""
        conv = Convolution.from_fields(fields, layouts, self.transposed)
        spacing = conv.strides if conv.transposed else (1,) * conv.rank
        padded = prod(
            size * spacing[axis] + sum(map(abs, conv.padding[axis :: conv.rank]))
            for axis, size in enumerate(conv.input_size)
        )
        extents = self.extents(layouts, fields)
        positions = extents.get("batch", 1) * padded * prod(spacing) // prod(conv.strides)
        padded_data = prod(conv.data.shape) // prod(conv.input_size) * padded
        elements = max(padded_data, positions * extents.get("out_channels", 1))
        return elements, positions * prod(conv.kernel.shape)

    def sum_length(self, layouts: Layouts, fields: Fields, output: Shape) -> int:
        # A few templates take several layouts, and name the one in their key.
        named = fields["layout"]
        layout = named if sorted(named) == sorted(layouts.data) else layouts.data
        channels = output[layout.index("C")] * prod(output[len(layout) :])
        return max(1, int(prod(fields["kernel"][1])) // channels)


def read_per_axis(name: str, value: Any, rank: int) -> Shape:
    """Writes out a field of `PER_AXIS` for every axis, and `padding` for both sides."""
    count = 2 * rank if name == "padding" else rank
    if type(value) is int:
        return (value,) * count
    if type(value) is tuple and len(value) in (rank, count) and set(map(type, value)) == {int}:
        return value * (count // len(value))
    if name != "padding":
        raise Unreadable(name, value, "one integer" if rank == 1 else f"{rank} integers")
    if value == "SAME":
        raise DependsOnTemplate
    if value != "VALID":
        raise Unreadable(name, value, f"{rank} or {count} integers")
    return (0,) * count


@lru_cache(maxsize=256)
def _window(rank: int, strides: Any, padding: Any, third: str, value: Any) -> Fields:
    """The result is cached, since nearly all convolutions slide in one of a few ways."""
    written = {"strides": strides, "padding": padding, third: value}
    return {name: read_per_axis(name, each, rank) for name, each in written.items()}


def _rank_of(strides: Any) -> int:
    """Tells the number of spatial axes from the strides, for a template that takes any."""
    if type(strides) is not tuple or not strides:
        raise Unreadable("strides", strides, "an integer for each axis")
    return len(strides)


def _blocked_layout(layout: str, shape: tuple[Any, ...]) -> str:
    blocks = len(shape) - len(layout)
    if blocks == 1:
        return f"{layout}{shape[-1]}c"
    return f"{layout}{shape[-2]}n{shape[-1]}c" if blocks == 2 else layout


def _groups(layouts: Layouts, given: Any, data: tuple[Any, ...], kernel: tuple[Any, ...]) -> Any:
    if layouts.grouping == "none":
        if type(given) is not int:
            raise Unreadable("groups", given, "an integer")
        return given
    if len(data) < len(layouts.data) or len(kernel) < 2:
        return 1
    channels = data[layouts.data.index("C")]
    block = data[-1] if len(data) > len(layouts.data) else 1
    if type(channels) is not int or type(block) is not int:
        return channels
    if layouts.grouping == "depthwise":
        return channels * block
    return channels * block // kernel[1] if type(kernel[1]) is int and kernel[1] > 0 else 1


def _is_described(layouts: Layouts, fields: Fields) -> bool:
    """Whether both tensors are static, and their outer axes are those of `layouts`."""
    static = is_static(fields["data"][1], fields["kernel"][1])
    return bool(static and layouts.kernel and fields["layout"].startswith(layouts.data))


def _steps(strides: Shape, padding: Shape, dilation: Shape, extra: Shape) -> list[Shape]:
    """For each axis: stride, dilation, and both pads less the output padding."""
    rank = len(strides)
    return [
        (strides[axis], dilation[axis], padding[axis] + padding[rank + axis] - extra[axis])
        for axis in range(rank)
    ]


@lru_cache(maxsize=256)
def _checked_steps(
    strides: Shape, padding: Shape, dilation: Shape | None, extra: Shape | None
) -> list[Shape]:
    dilation, extra = dilation or (1,) * len(strides), extra or (0,) * len(strides)
    for name, values in (("strides", strides), ("dilation", dilation)):
        if min(values) < 1:
            raise Impossible(f"{name} {show_value(values)} must be positive")
    if max(map(abs, strides + padding + dilation)) > LARGEST_NUMBER:
        raise Impossible("a stride, padding or dilation does not fit in 64 bits")
    if not all(0 <= pad < stride for pad, stride in zip(extra, strides, strict=True)):
        raise Impossible(
            f"output_padding {show_value(extra)} must be at least 0 "
            f"and smaller than the strides {show_value(strides)}"
        )
    return _steps(strides, padding, dilation, extra)


def _output_extent(size: int, taps: int, step: Shape, transposed: bool) -> int:
    stride, dilation, margin = step
    window = (taps - 1) * dilation + 1
    if transposed:
        return (size - 1) * stride + window - margin
    return (size + margin - window) // stride + 1
