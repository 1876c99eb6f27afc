"""What the declaration of an operator family is made of."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, ClassVar, Literal, Protocol

from tophub_server.core.findings import show_value
from tophub_server.core.operators.signatures import Tensor

Fields = dict[str, Any]
Extents = dict[str, int]
Shape = tuple[int, ...]
Grouping = Literal["none", "depthwise", "by_shape"]

LARGEST_NUMBER = 2**63 - 1
_EXTENT_TYPES = frozenset((int, str))


class Unreadable(Exception):
    """An argument does not have the form of its field. Takes its name, value and due form."""

    def __str__(self) -> str:
        name, value, expected = self.args
        return f"{name} must be {expected}, not {'null' if value is None else show_value(value)}"


class DependsOnTemplate(Exception):
    """A value that TVM accepts, but whose meaning each template works out in its own way."""


class Impossible(Exception):
    """No such operator can exist."""


@dataclass(frozen=True)
class Layouts:
    """How a template arranges its operands. `Template` describes each field."""

    data: str = ""
    kernel: str = ""
    grouping: Grouping = "none"

    @cached_property
    def spatial_axes(self) -> str:
        return "".join(axis for axis in self.data if axis in "DHW")

    @cached_property
    def spatial_places(self) -> tuple[tuple[str, int, int], ...]:
        """Each spatial axis, with its place in the data and in the kernel."""
        return tuple((a, self.data.index(a), self.kernel.index(a)) for a in self.spatial_axes)


class Operator(Hashable, Protocol):
    """One operator of a family, for code that computes with it."""

    @property
    def operands(self) -> tuple[Tensor, ...]: ...
    @property
    def out_dtype(self) -> str: ...
    @property
    def output_shape(self) -> Shape: ...
    @property
    def terms(self) -> int:
        """The most products that are summed for one output."""


class Family:
    """All that the server knows of a kind of operator. This base class is the family `other`."""

    name = "other"
    operands: tuple[str, ...] = ()
    """The tensors that every key has."""
    defaults: ClassVar[Fields] = {}
    """The other fields, each with what a key means that lacks it."""
    default_layout = ""
    """The data's layout in a user's template that names none."""

    def read(self, layouts: Layouts, arguments: Fields) -> Fields:
        """The fields of a key whose defaults are filled in. Raises `Unreadable`."""
        tensors = {name: read_tensor(name, arguments) for name in self.operands}
        return tensors | {name: arguments[name] for name in self.defaults}

    def spellings(self, layouts: Layouts, fields: Fields) -> list[Fields]:
        """The values that a build may pass for these fields, the usual ones first."""
        return [fields]

    def check_layouts(self, layouts: Layouts) -> None:
        """Raises `BadInput` if a user's template cannot have these."""

    def extents(self, layouts: Layouts, fields: Fields) -> Extents:
        """The loop extents that splits divide, as far as the key shows. Raises `Impossible`."""
        return {}

    def operator(self, layouts: Layouts, fields: Fields) -> Operator | None:
        """Makes the operator, or `None` if an operand is symbolic or in a private layout."""
        return None

    def multiply_adds(self, layouts: Layouts, fields: Fields, extents: Extents) -> int | None:
        """Counts the definition's multiply-adds, or gives `None` if the key does not show them."""
        operator = self.operator(layouts, fields)
        return prod(operator.output_shape) * operator.terms if operator else None

    def run_size(self, layouts: Layouts, fields: Fields) -> tuple[int, int]:
        """About how many elements a run's largest buffer has, and how many products it makes."""
        operator = self.operator(layouts, fields)
        elements = prod(operator.output_shape) if operator else 0
        return elements, self.multiply_adds(layouts, fields, self.extents(layouts, fields)) or 0

    def sum_length(self, layouts: Layouts, fields: Fields, output: Shape) -> int:
        """The products in one cell of `output`, or a few more if the layouts do not show it."""
        return max(1, self.run_size(layouts, fields)[1] // prod(output))


def is_shape(value: Any) -> bool:
    return type(value) is tuple and _EXTENT_TYPES.issuperset(map(type, value))


def is_static(*shapes: tuple[Any, ...]) -> bool:
    """Whether no extent is symbolic. Raises `Impossible` if one is empty or vast."""
    every = known = sum(shapes, ())
    try:
        sum(every)
    except TypeError:
        known = tuple(extent for extent in every if type(extent) is int)
    if known and min(known) < 1:
        raise Impossible(f"a tensor has an empty axis: {' and '.join(map(show_value, shapes))}")
    if known and max(known) > LARGEST_NUMBER:
        raise Impossible("an extent does not fit in 64 bits")
    return known is every


def read_tensor(name: str, arguments: Fields) -> tuple[Any, ...]:
    value = arguments.get(name)
    if type(value) is tuple and len(value) == 3:
        tag, shape, dtype = value
        if tag == "TENSOR" and type(dtype) is str and is_shape(shape):
            return value
    raise Unreadable(name, value, '["TENSOR", shape, dtype]')


def read_text(name: str, arguments: Fields) -> str:
    value = arguments[name]
    if value is not None and type(value) is not str:
        raise Unreadable(name, value, "a string")
    return value or ""


def read_out_dtype(arguments: Fields) -> Any:
    dtype = read_text("out_dtype", arguments)
    return arguments["data"][2] if dtype in ("", "same") else dtype
