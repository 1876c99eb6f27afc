"""Whether an output is the reference's, each element on its own scale."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

_FLOORS = {"float64": 1e-9, "float32": 5e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
"""The share of an element's scale by which it may differ with no further reason."""
_ELEMENT_MARGIN, _MEAN_MARGIN = 6, 4
"""How many times as far as the disturbed references a library may be."""


@dataclass(frozen=True)
class Difference:
    error: float = 0.0
    """As a share of its element's scale: the element's size, plus that of a small one beside it."""
    tolerance: float = 0.0
    """For that element."""
    fault: str | None = None
    """What is wrong, if anything is."""


def compare(
    ours: NDArray[Any],
    expected: NDArray[Any],
    disturbed: Sequence[NDArray[Any]] = (),
    quantises: bool = False,
) -> Difference:
    """`disturbed` are the reference's outputs under errors of the size of a rounding."""
    if (ours.shape, ours.dtype) != (expected.shape, expected.dtype):
        fault = (
            f"it is {ours.dtype}{list(ours.shape)}, and not {expected.dtype}{list(expected.shape)}"
        )
        return Difference(np.inf, 0.0, fault)
    if not ours.size:
        return Difference()
    with np.errstate(all="ignore"):
        scale, floor = _scales(expected), _FLOORS.get(expected.dtype.name, 0.0)
        errors = _distances(ours, expected) / scale
        allowed, mean_allowed = np.full(errors.shape, floor), floor
        samples = [_distances(x, expected) / scale for x in disturbed if x.shape == ours.shape]
        if samples:
            spread = np.max(samples, axis=0)
            is_steady = np.isfinite(spread)
            # A few runs can leave an element unmoved by luck, and most of all between two steps.
            moved = spread[is_steady & (spread > 0)]
            common = (np.max if quantises else np.median)(moved) if moved.size else 0.0
            allowed += _ELEMENT_MARGIN * np.maximum(spread, common if floor or quantises else 0.0)
            mean_allowed += _MEAN_MARGIN * max(_mean_square(x[is_steady]) for x in samples)
            errors = np.where(is_steady, errors, 0.0)
        is_wrong = errors > allowed
        at = int(np.argmax(np.where(is_wrong, errors, -1) if is_wrong.any() else errors))
    if is_wrong.any():
        place = [int(each) for each in np.unravel_index(at, ours.shape)]
        fault = (
            f"{is_wrong.sum():,} of its {ours.size:,} values differ; "
            f"at {place} it is {ours.flat[at]!s}, and not {expected.flat[at]!s}"
        )
        return Difference(float(errors[at]), float(allowed[at]), fault)
    if (mean := _mean_square(errors)) > mean_allowed:
        return Difference(mean, mean_allowed, "its values differ by more than rounding explains")
    return Difference(float(errors[at]), float(allowed[at]))


def _scales(expected: NDArray[Any]) -> NDArray[Any]:
    """A value near zero is what is left of larger terms, so a small one of the rest is added."""
    sizes = np.nan_to_num(np.abs(expected.astype("float64")).ravel(), posinf=0.0)
    dtype = expected.dtype.name
    least = float(ml_dtypes.finfo(dtype).tiny) / _FLOORS[dtype] if dtype in _FLOORS else 1.0
    if not sizes.any():
        return np.asarray(sizes + least)
    # The second bound holds where most values are a mask's huge filler.
    quartile, percentile = np.quantile(sizes[sizes > 0], [0.25, 0.01], method="lower")
    return np.asarray(sizes + max(least, min(quartile, 100 * percentile)))


def _distances(ours: NDArray[Any], expected: NDArray[Any]) -> NDArray[Any]:
    """Infinite where a NaN or an infinity is not matched by the same."""
    a, b = ours.astype("float64").ravel(), expected.astype("float64").ravel()
    if expected.dtype.name not in _FLOORS:  # float64 cannot tell all integers apart.
        return np.asarray(np.maximum(np.abs(a - b), ours.ravel() != expected.ravel()))
    is_same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(is_same, 0.0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))


def _mean_square(errors: NDArray[Any]) -> float:
    """Its root."""
    return float(np.sqrt(np.mean(np.square(errors)))) if errors.size else 0.0
