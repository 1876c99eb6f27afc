"""The matrices of Winograd's minimal filtering, F(tile, kernel), by Toom-Cook interpolation."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache, reduce
from operator import add
from typing import Any, NamedTuple

from tvm import tirx

Matrix = tuple[tuple[float, ...], ...]

# Small points and their reciprocals keep the rounding error low (Barabasz et al., 2018).
_POINTS = tuple(map(Fraction, ("0", "-1", "1", "1/2", "-2", "-1/2", "2", "-1/4", "4", "1/4", "-4")))


class Transforms(NamedTuple):
    """In one dimension, `y = output @ ((kernel @ g) * (data @ d))`."""

    data: Matrix
    """Bᵀ, alpha × alpha, where alpha is tile + kernel − 1."""
    kernel: Matrix
    """G, alpha × kernel."""
    output: Matrix
    """Aᵀ, tile × alpha."""


@cache
def transforms(tile: int, kernel: int) -> Transforms:
    alpha = tile + kernel - 1
    if alpha - 1 > len(_POINTS):
        raise ValueError(f"F({tile}, {kernel}) needs more than {len(_POINTS)} points")
    points = _POINTS[: alpha - 1]
    data, weights = [], []
    for point in points:
        basis = _polynomial([other for other in points if other != point])
        scale = sum(coefficient * point**power for power, coefficient in enumerate(basis))
        data.append([*basis, Fraction(0)])
        weights.append([point**power / scale for power in range(kernel)])
    # The last point is infinity, where a polynomial is its leading coefficient.
    data.append(_polynomial(points))
    weights.append([Fraction(power == kernel - 1) for power in range(kernel)])
    output = [
        [*(point**power for point in points), Fraction(power == tile - 1)] for power in range(tile)
    ]
    return Transforms(_floats(data), _floats(weights), _floats(output))


def _polynomial(roots: Sequence[Fraction]) -> list[Fraction]:
    """The coefficients of the product of `x - root`, lowest power first."""
    zero, coefficients = Fraction(0), [Fraction(1)]
    for root in roots:
        pairs = zip([zero, *coefficients], [*coefficients, zero], strict=True)
        coefficients = [shifted - root * kept for shifted, kept in pairs]
    return coefficients


def _floats(rows: list[list[Fraction]]) -> Matrix:
    return tuple(tuple(map(float, row)) for row in rows)


def row_times(matrix: Matrix, row: Any, element: Callable[[int], Any]) -> Any:
    """The expression for `matrix[row] · element`, with the zero terms left out.

    `row` is a loop variable. Once its loop is unrolled, only that row's terms remain.
    """
    result = _combination(matrix[-1], element)
    for index in reversed(range(len(matrix) - 1)):
        result = tirx.Select(row == index, _combination(matrix[index], element), result)
    return result


def _combination(weights: Sequence[float], element: Callable[[int], Any]) -> Any:
    return reduce(add, (element(i) * weight for i, weight in enumerate(weights) if weight))
