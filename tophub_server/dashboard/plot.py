"""The geometry of the plot of old against new cost. Both axes are logarithmic, and alike."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

SIDE = 240
_MAX_TICKS = 5
_EXPONENT_LIMIT = 300


class Mark(NamedTuple):
    x: float
    y: float
    trend: str
    """`slower`, `faster` or `same`."""
    point: Mapping[str, Any]


class Plot(NamedTuple):
    side: int
    ticks: list[tuple[float, float]]
    """A distance from the origin, and the cost there."""
    marks: list[Mark]
    """Regressions last, so that nothing is drawn over them."""


def cost_plot(points: Sequence[Mapping[str, Any]]) -> Plot:
    exponents = [math.log10(point[end]) for point in points for end in ("from", "to")]
    margin = max(0.15, (max(exponents) - min(exponents)) * 0.06)
    low, high = min(exponents) - margin, max(exponents) + margin

    def place(cost: float) -> float:
        return round((math.log10(cost) - low) / (high - low) * SIDE, 1)

    marks = [Mark(place(p["from"]), round(SIDE - place(p["to"]), 1), _trend(p), p) for p in points]
    marks.sort(key=lambda mark: ("same", "faster", "slower").index(mark.trend))
    return Plot(SIDE, [(place(cost), cost) for cost in _round_costs(low, high)], marks)


def _trend(point: Mapping[str, Any]) -> str:
    if point["to"] == point["from"]:
        return "same"
    return "slower" if point["to"] > point["from"] else "faster"


def _round_costs(low: float, high: float) -> list[float]:
    """A few round numbers between two powers of ten."""
    decades = range(max(math.floor(low), -_EXPONENT_LIMIT), min(math.ceil(high), _EXPONENT_LIMIT))
    for digits in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
        costs = [digit * 10.0**decade for decade in decades for digit in digits]
        costs = [cost for cost in costs if low <= math.log10(cost) <= high]
        if len(costs) <= _MAX_TICKS:
            return costs
    return costs[:: math.ceil(len(costs) / _MAX_TICKS)]
