"""From a key's named arguments to a signature's fields, and back."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from tophub_server.core.findings import show_value
from tophub_server.core.registry.declarations import Template

Arguments = Mapping[str, Any]
Fields = dict[str, Any]

FAMILY_ARGUMENTS: dict[str, frozenset[str]] = {
    family: frozenset(names.split())
    for family, names in {
        "conv": "data kernel strides padding dilation groups layout out_layout out_dtype",
        "conv_transpose": "data kernel strides padding output_padding groups layout out_dtype",
        "dense": "data weight bias out_dtype transpose_a transpose_b",
        "batch_matmul": "data weight out_shape out_dtype transpose_a transpose_b",
        "other": "",
    }.items()
}
PER_AXIS = ("strides", "padding", "dilation", "output_padding")
"""The fields that TVM's operators also take in short: one number for all axes."""

_EXTENT_TYPES = frozenset((int, str))
_INT = frozenset((int,))


class Unreadable(Exception):
    """An argument does not have the form of its field."""

    def __init__(self, name: str, value: Any, expected: str) -> None:
        super().__init__(name, value, expected)

    def __str__(self) -> str:
        name, value, expected = self.args
        return f"{name} must be {expected}, not {'null' if value is None else show_value(value)}"


class DependsOnTemplate(Exception):
    """A value that TVM accepts, but whose meaning each template works out in its own way."""


class Reader:
    """Reads the keys of one template."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self._read_family = _FAMILIES[template.family]
        known = FAMILY_ARGUMENTS[template.family]
        self._own = tuple(name for name in template.arguments if name not in known)

    def read(self, arguments: Arguments) -> Fields:
        """The signature's fields. Raises `Unreadable` or `DependsOnTemplate`."""
        if self.template.defaults:
            arguments = {**self.template.defaults, **arguments}
        fields = self._read_family(self.template, arguments)
        for name in self._own:
            fields[name] = self._own_field(name, arguments)
        return fields

    def _own_field(self, name: str, arguments: Arguments) -> Any:
        value = arguments.get(name)
        rank = self.template.rank
        if not rank or name not in PER_AXIS:
            return value
        return _padding(value, rank) if name == "padding" else _per_axis(name, value, rank)


def argument_values(template: Template, fields: Fields) -> Fields:
    """What a build passes for each argument that any revision may have."""
    if template.family == "batch_matmul":
        return {"out_shape": _product_shape(fields), **fields}
    return fields


def _product_shape(fields: Fields) -> tuple[Any, ...] | None:
    """The shape of a batched matrix product; `None` if the operands are not batches of matrices."""
    left, right = fields["data"][1], fields["weight"][1]
    if len(left) != 3 or len(right) != 3:
        return None
    return (
        right[0] if left[0] == 1 else left[0],
        left[2] if fields["transpose_a"] else left[1],
        right[1] if fields["transpose_b"] else right[2],
    )


def _convolution(template: Template, arguments: Arguments) -> Fields:
    data, kernel = _tensor("data", arguments), _tensor("kernel", arguments)
    transposed = template.family == "conv_transpose"
    last, default = ("output_padding", 0) if transposed else ("dilation", 1)
    strides, padding, last_value = _window(
        template.rank or _rank_of(arguments),
        arguments.get("strides", 1),
        arguments.get("padding", 0),
        last,
        arguments.get(last, default),
    )
    layout = _layout(template, arguments, data)
    fields = {
        "data": data,
        "kernel": kernel,
        "strides": strides,
        "padding": padding,
        last: last_value,
        "groups": _groups(template, arguments, data[1], kernel[1]),
        "layout": layout,
    }
    if not transposed:
        fields["out_layout"] = _text("out_layout", arguments) or layout
    fields["out_dtype"] = _out_dtype(arguments, data)
    return fields


@lru_cache(maxsize=256)
def _window(rank: int, strides: Any, padding: Any, name: str, value: Any) -> tuple[Any, Any, Any]:
    """Cached, since nearly all convolutions slide in one of a few ways."""
    return (
        _per_axis("strides", strides, rank),
        _padding(padding, rank),
        _per_axis(name, value, rank),
    )


def _dense(_: Template, arguments: Arguments) -> Fields:
    data = _tensor("data", arguments)
    return {
        "data": data,
        "weight": _tensor("weight", arguments),
        "bias": None if arguments.get("bias") is None else _tensor("bias", arguments),
        "out_dtype": _out_dtype(arguments, data),
        **_transposes(arguments),
    }


def _batch_matmul(_: Template, arguments: Arguments) -> Fields:
    data = _tensor("data", arguments)
    fields = {
        "data": data,
        "weight": _tensor("weight", arguments),
        "out_dtype": _out_dtype(arguments, data),
        **_transposes(arguments),
    }
    out_shape = arguments.get("out_shape")
    if out_shape is None or out_shape == _product_shape(fields):
        return fields
    if type(out_shape) is not tuple or not _EXTENT_TYPES.issuperset(map(type, out_shape)):
        raise Unreadable("out_shape", out_shape, "a shape")
    # It says something that the operands do not, so it is part of the meaning.
    return {**fields, "out_shape": out_shape}


_FAMILIES: dict[str, Callable[[Template, Arguments], Fields]] = {
    "conv": _convolution,
    "conv_transpose": _convolution,
    "dense": _dense,
    "batch_matmul": _batch_matmul,
    "other": lambda template, arguments: {},
}


def _tensor(name: str, arguments: Arguments) -> tuple[Any, ...]:
    value = arguments.get(name)
    if (
        type(value) is tuple
        and len(value) == 3
        and value[0] == "TENSOR"
        and type(value[1]) is tuple
        and type(value[2]) is str
        and _EXTENT_TYPES.issuperset(map(type, value[1]))
    ):
        return value
    raise Unreadable(name, value, '["TENSOR", shape, dtype]')


def _rank_of(arguments: Arguments) -> int:
    """For a template that takes any number of spatial axes."""
    strides = arguments.get("strides")
    if type(strides) is not tuple or not strides:
        raise Unreadable("strides", strides, "an integer for each axis")
    return len(strides)


def _per_axis(name: str, value: Any, rank: int) -> tuple[int, ...]:
    if type(value) is int:
        return (value,) * rank
    if type(value) is tuple and len(value) == rank and _INT.issuperset(map(type, value)):
        return value
    raise Unreadable(name, value, "one integer" if rank == 1 else f"{rank} integers")


def _padding(value: Any, rank: int) -> tuple[int, ...]:
    if type(value) is tuple and _INT.issuperset(map(type, value)):
        if len(value) == 2 * rank:
            return value
        if len(value) == rank:
            return value * 2
    elif type(value) is int:
        return (value,) * (2 * rank)
    elif value == "VALID":
        return (0,) * (2 * rank)
    elif value == "SAME":
        raise DependsOnTemplate
    raise Unreadable("padding", value, f"{rank} or {2 * rank} integers")


def _text(name: str, arguments: Arguments) -> str:
    value = arguments.get(name)
    if value is None:
        return ""
    if type(value) is not str:
        raise Unreadable(name, value, "a string")
    return value


def _out_dtype(arguments: Arguments, data: tuple[Any, ...]) -> Any:
    dtype = _text("out_dtype", arguments)
    return data[2] if dtype in ("", "same") else dtype


def _layout(template: Template, arguments: Arguments, data: tuple[Any, ...]) -> str:
    if "layout" in arguments and (named := _text("layout", arguments)):
        return named
    shape = data[1]
    packed_axes = len(shape) - len(template.layout)
    if packed_axes == 1:
        return f"{template.layout}{shape[-1]}c"
    if packed_axes == 2:
        return f"{template.layout}{shape[-2]}n{shape[-1]}c"
    return template.layout


def _groups(
    template: Template, arguments: Arguments, data: tuple[Any, ...], kernel: tuple[Any, ...]
) -> Any:
    if template.grouping == "none":
        groups = arguments.get("groups", 1)
        if type(groups) is not int:
            raise Unreadable("groups", groups, "an integer")
        return groups
    if len(data) < len(template.layout) or len(kernel) < 2:
        return 1
    channels = data[template.layout.index("C")]
    block = data[-1] if len(data) > len(template.layout) else 1
    if type(channels) is not int or type(block) is not int:
        return channels
    if template.grouping == "depthwise":
        return channels * block
    return channels * block // kernel[1] if type(kernel[1]) is int and kernel[1] > 0 else 1


def _transposes(arguments: Arguments) -> Fields:
    flags = {
        "transpose_a": arguments.get("transpose_a", 0),
        "transpose_b": arguments.get("transpose_b", 1),
    }
    for name, value in flags.items():
        if type(value) is not int or value not in (0, 1):
            raise Unreadable(name, value, "0 or 1")
    return flags
