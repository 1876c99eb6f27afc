"""Fixes the open axes of a program's inputs, within the conditions under which it was exported.

The conditions are Python and SymPy text. It is parsed, and only arithmetic on extents is followed.
"""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tophub_server.compiler.frontend.shapes import Shapes, fixed_shapes
from tophub_server.core.errors import BadInput

_SYMBOL = re.compile(r"Symbol\('(\w+)'[^()]*\)")
_EXTENT = re.compile(r"L((?:\[[^\]]*\]|\.\w+)+?)\.size\(\)\[(\d+)\]")
_OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul},
    **{ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge},
    **{ast.USub: lambda term: -term, ast.Not: lambda term: not term},
    **{ast.And: lambda *terms: all(terms), ast.Or: lambda *terms: any(terms)},
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"Integer": int, "Add": lambda *terms: sum(terms), "Mul": lambda *terms: math.prod(terms)},
    **{"min": min, "max": max, "abs": abs, "torch.sym_min": min, "torch.sym_max": max},
    **{"math.floor": math.floor, "math.ceil": math.ceil, "math.trunc": math.trunc},
    "torch.sym_float": float,
}
_ALWAYS_ALLOWED = 2
"""PyTorch traces an open axis as if it were at least this, and runs it at 0 and 1 too."""


def input_shapes(
    path: Path, program: Mapping[str, Any], sizes: Mapping[str, Sequence[Any]], shapes: Shapes
) -> dict[str, list[int]]:
    """`sizes` has each input's extents as the file writes them."""
    fixed = fixed_shapes(path, {name: [*map(_axis, axes)] for name, axes in sizes.items()}, shapes)
    opened = [
        (name, at, size["as_expr"], fixed[name][at])
        for name, axes in sizes.items()
        for at, size in enumerate(axes)
        if "as_expr" in size
    ]
    if all((size["hint"] or {}).get("as_int") == extent for _, _, size, extent in opened):
        return fixed
    symbols = {_axis({"as_expr": size}): extent for _, _, size, extent in opened}
    for name, at, size, extent in opened:
        bounds = program["range_constraints"].get(_axis({"as_expr": size}), {})
        least, most = bounds.get("min_val") or 0, bounds.get("max_val") or math.inf
        if extent > most or (extent < least and least > _ALWAYS_ALLOWED):
            raise BadInput(
                f"{path} was exported for {least} to {most} along axis {at} of {name}, "
                f"so that cannot be {extent}"
            )
        with suppress(KeyError):  # No input has the axis from which this one is derived.
            text = _SYMBOL.sub(lambda found: str(symbols[found[1]]), size["expr_str"])
            _require(path, f"{text} == {extent}", f"axis {at} of {name} is {_shown(size)}")

    def extent_of(found: re.Match[str]) -> str:
        name = "_".join(re.findall(r"\w+", found[1])).lower()
        return str(fixed[name][int(found[2])]) if name in fixed else found[0]

    for guard in program.get("guards_code", ()):
        _require(path, _EXTENT.sub(extent_of, guard), guard)
    return fixed


def _axis(size: Mapping[str, Any]) -> int | str:
    if "as_int" in size:
        return int(size["as_int"])
    return found[1] if (found := _SYMBOL.fullmatch(size["as_expr"]["expr_str"])) else "?"


def _shown(size: Mapping[str, Any]) -> str:
    return re.sub(r"Integer\((-?\d+)\)", r"\1", _SYMBOL.sub(r"\1", size["expr_str"]))


def _require(path: Path, condition: str, shown: str) -> None:
    start = f"{path} was exported for shapes where {shown[:200]}"
    try:
        holds = _value(ast.parse(condition, mode="eval").body)
    except (SyntaxError, LookupError, ValueError, TypeError, ArithmeticError, RecursionError):
        raise BadInput(
            f"{start}, which cannot be tested without running it; export it for the shape you need"
        ) from None
    if not holds:
        raise BadInput(f"{start}, and these are not such")


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](_value(operand))
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](_value(left), _value(right))
        case ast.BoolOp(op, terms):
            return _OPERATORS[type(op)](*map(_value, terms))
        case ast.Compare(left, [op], [right]):
            return _OPERATORS[type(op)](_value(left), _value(right))
        case ast.Call(function, arguments, []):
            return _FUNCTIONS[ast.unparse(function)](*map(_value, arguments))
    raise ValueError(node)
