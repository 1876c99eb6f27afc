"""Matrix products. Their extents are `rows`, `columns` and `inner`."""

from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar

from tophub_server.core.findings import show_value
from tophub_server.core.operators.family import (
    Extents,
    Family,
    Fields,
    Impossible,
    Layouts,
    Shape,
    Unreadable,
    is_shape,
    is_static,
    read_out_dtype,
    read_tensor,
)
from tophub_server.core.operators.signatures import Tensor

_SHARED_DEFAULTS = {"out_dtype": None, "transpose_a": 0, "transpose_b": 1}


@dataclass(frozen=True, slots=True)
class MatrixProduct:
    """`data` times `weight` over their last two axes. Leading axes broadcast."""

    data: Tensor
    weight: Tensor
    out_dtype: str
    transpose_a: bool = False
    transpose_b: bool = True

    @classmethod
    def from_fields(cls, fields: Fields) -> "MatrixProduct":
        data, weight = Tensor.of(fields["data"]), Tensor.of(fields["weight"])
        flags = bool(fields["transpose_a"]), bool(fields["transpose_b"])
        return cls(data, weight, fields["out_dtype"], *flags)

    @property
    def operands(self) -> tuple[Tensor, Tensor]:
        return self.data, self.weight

    @property
    def terms(self) -> int:
        return self.data.shape[-2 if self.transpose_a else -1]

    @property
    def output_shape(self) -> Shape:
        left, right = self.data.shape, self.weight.shape
        batch = right[:-2] if all(extent == 1 for extent in left[:-2]) else left[:-2]
        return *batch, left[-1 if self.transpose_a else -2], right[-2 if self.transpose_b else -1]


class _Matmul(Family):
    operands = ("data", "weight")

    def read(self, layouts: Layouts, arguments: Fields) -> Fields:
        fields = super().read(layouts, arguments)
        if fields.get("bias") is not None:
            read_tensor("bias", fields)
        fields["out_dtype"] = read_out_dtype(fields)
        for name in ("transpose_a", "transpose_b"):
            if type(fields[name]) is not int or fields[name] not in (0, 1):
                raise Unreadable(name, fields[name], "0 or 1")
        return fields

    def run_size(self, layouts: Layouts, fields: Fields) -> tuple[int, int]:
        extents = self.extents(layouts, fields)
        columns = extents.get("columns", 1)
        return extents.get("rows", 1) * columns, prod(fields["data"][1]) * columns

    def sum_length(self, layouts: Layouts, fields: Fields, output: Shape) -> int:
        return MatrixProduct.from_fields(fields).terms


class Dense(_Matmul):
    name = "dense"
    defaults: ClassVar[Fields] = {"bias": None, **_SHARED_DEFAULTS}

    def extents(self, layouts: Layouts, fields: Fields) -> Extents:
        data, weight, bias = fields["data"][1], fields["weight"][1], fields["bias"]
        if is_static(data, weight) and len(data) == len(weight) == 4:
            return _extents(fields, data[:2], weight[:2])  # VTA's matrices of blocks.
        if not self.operator(layouts, fields):
            return {}
        found = _extents(fields, data, weight)
        if bias and is_static(bias[1]) and prod(bias[1]) != found["columns"]:
            raise Impossible(
                f"bias is {show_value(bias)}, but there are {found['columns']} columns"
            )
        return found

    def operator(self, layouts: Layouts, fields: Fields) -> MatrixProduct | None:
        data, weight = fields["data"][1], fields["weight"][1]
        is_plain = is_static(data, weight) and len(data) == len(weight) == 2 and layouts.kernel
        return MatrixProduct.from_fields(fields) if is_plain else None

    def multiply_adds(self, layouts: Layouts, fields: Fields, extents: Extents) -> int | None:
        """Each row of the data meets every weight once, however the weights are packed."""
        data, weight = fields["data"][1], fields["weight"][1]
        if len(data) < 2 or not is_static(data, weight):
            return None
        is_blocked = len(data) == len(weight) == 4
        inner = data[1] * data[3] if is_blocked else MatrixProduct.from_fields(fields).terms
        return int(prod(data) // inner * prod(weight))


class BatchMatmul(_Matmul):
    name = "batch_matmul"
    defaults: ClassVar[Fields] = {**_SHARED_DEFAULTS, "out_shape": None}

    def read(self, layouts: Layouts, arguments: Fields) -> Fields:
        fields = super().read(layouts, arguments)
        out_shape = fields["out_shape"]
        # It is part of the meaning only if it says something that the operands do not.
        if out_shape is None or out_shape == _batched_shape(fields):
            del fields["out_shape"]
        elif not is_shape(out_shape):
            raise Unreadable("out_shape", out_shape, "a shape")
        return fields

    def spellings(self, layouts: Layouts, fields: Fields) -> list[Fields]:
        return [{"out_shape": _batched_shape(fields), **fields}]

    def extents(self, layouts: Layouts, fields: Fields) -> Extents:
        data, weight = fields["data"][1], fields["weight"][1]
        if len(data) != 3 or len(weight) < 3:
            raise Impossible("data and weight must be batches of matrices, with three axes")
        if not self.operator(layouts, fields):
            return {}
        if data[0] != weight[0] and 1 not in (data[0], weight[0]):
            raise Impossible(f"the batches disagree: data has {data[0]}, weight has {weight[0]}")
        found = _extents(fields, data[1:], weight[1:])
        if "out_shape" in fields:
            shown = show_value(fields["out_shape"])
            raise Impossible(f"out_shape {shown} is not the product's shape")
        return found

    def operator(self, layouts: Layouts, fields: Fields) -> MatrixProduct | None:
        is_plain = is_static(fields["data"][1], fields["weight"][1]) and _batched_shape(fields)
        return MatrixProduct.from_fields(fields) if is_plain else None


def _batched_shape(fields: Fields) -> Shape | None:
    """The shape of the product, or `None` if the operands are not batches of matrices."""
    are_batches = len(fields["data"][1]) == len(fields["weight"][1]) == 3
    return MatrixProduct.from_fields(fields).output_shape if are_batches else None


def _extents(fields: Fields, left: Any, right: Any) -> Extents:
    rows, inner = reversed(left) if fields["transpose_a"] else left
    other_inner, columns = reversed(right) if fields["transpose_b"] else right
    if inner != other_inner:
        raise Impossible(f"the inner extents disagree: data has {inner}, weight has {other_inner}")
    return {"rows": rows, "columns": columns, "inner": inner}
