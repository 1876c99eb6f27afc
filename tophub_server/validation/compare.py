"""Seeded inputs in which an error cannot hide, and the comparison of a result with its reference.

No input is zero or near it, and signs are random. So sums stay small, and rounding with them,
while a tap that is dropped, doubled or misplaced moves a sum by at least `SMALLEST_PRODUCT`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tophub_server.core.operators.family import Operator
from tophub_server.core.operators.signatures import Tensor
from tophub_server.core.verdicts import Code, Evidence, Verdict
from tophub_server.validation.references import Array, is_integer

SMALLEST_PRODUCT = 0.25

EPSILON = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_HALF_WIDTH = ("float16", "bfloat16")

# Summed one by one, n products of our inputs gather a rounding error whose standard deviation is
# about 0.09 × n × epsilon. This allows for its long tail over millions of outputs.
_MARGIN = 8.0

# Up to this length, float16 holds every partial sum of our 16-bit inputs exactly.
_EXACT_FLOAT16_TERMS = 16_384
# Up to this length, float32 rounds by far less than one tap, even in Winograd's algorithm.
_PRECISE_FLOAT32_TERMS = 131_072


@dataclass(frozen=True, slots=True)
class OutputComparison:
    ok: bool
    max_error: float
    """The largest absolute difference among finite values, so that JSON can always hold it."""
    tolerance: float
    """The largest absolute difference allowed; zero for integers."""
    reason: str
    """A clause for a verdict, whichever way it went."""
    fields: dict[str, Any] = field(default_factory=dict)
    """What the reason says of a difference."""

    @property
    def metrics(self) -> dict[str, float]:
        return {"max_error": self.max_error, "tolerance": self.tolerance}

    def verdict(self, evidence: Evidence, *notes: str, **metrics: Any) -> Verdict:
        code: Code = "outputs_equal" if self.ok else "outputs_differ"
        reason = "; ".join([self.reason, *notes])
        return Verdict.of(code, evidence, reason, self.metrics | metrics, **self.fields)


def seeded_inputs(tensors: Sequence[Tensor], seed: int, out_dtype: str = "") -> list[Array]:
    """An array of seeded values for each tensor.

    Floats lie in ±[0.5, 1]. If any type has 16 bits they are ±0.5 or ±1, whose sums are exact
    in any order; rounding would otherwise be larger than a whole tap. Integers are nonzero and
    fill 8 bits, so that a 32-bit sum of their products does not overflow.
    """
    rng = np.random.default_rng(seed)
    coarse = any(dtype in _HALF_WIDTH for dtype in (out_dtype, *(t.dtype for t in tensors)))
    return [_draw(rng, tensor, coarse) for tensor in tensors]


def operator_inputs(operator: Operator, seed: int) -> list[Array]:
    return seeded_inputs(operator.operands, seed, operator.out_dtype)


def inputs_of_a_function(tensors: Sequence[Tensor], seed: int) -> list[Array]:
    """Wide integers may be indices, as in an embedding, so they are only 0 or 1."""
    arrays = seeded_inputs(tensors, seed)
    return [array & 1 if array.dtype.name in ("int32", "int64") else array for array in arrays]


def poisoned(shape: Sequence[int], dtype: str) -> Array:
    """An output buffer in which a cell that is never written shows."""
    fill = np.iinfo(dtype).max - 2 if is_integer(dtype) else math.nan
    return np.full(shape, fill, dtype)


def compare_products(
    actual: Array, expected: Array, terms: int, slack: float = 1.0
) -> OutputComparison:
    """Judge sums of `terms` products of `seeded_inputs`: a convolution or a matrix product.

    `slack` widens the tolerance for an algorithm that rounds more, such as Winograd's.
    """
    tolerance = _MARGIN * _epsilon(actual) * terms * slack
    if actual.dtype.name not in _HALF_WIDTH:
        sees_one_tap = terms <= _PRECISE_FLOAT32_TERMS
    else:
        sees_one_tap = (
            actual.dtype.name == "float16" and terms <= _EXACT_FLOAT16_TERMS and slack == 1
        )
    # Where rounding can outweigh one tap, it still cannot reach half of a typical sum.
    ceiling = SMALLEST_PRODUCT / 2 if sees_one_tap else 0.3 * math.sqrt(terms)
    return _judge(actual, expected, min(tolerance, ceiling))


def compare(actual: Array, expected: Array, terms: int = 1, slack: float = 1.0) -> OutputComparison:
    """Judge the output of any program whose longest sum has `terms` terms.

    Nothing is known of its intermediate values, so the tolerance follows the expected ones.
    """
    sizes = np.abs(expected[np.isfinite(expected)].astype("float64"))
    largest, typical = (sizes.max(), math.sqrt(np.mean(sizes**2))) if sizes.size else (0.0, 0.0)
    scale = (float(largest) + math.sqrt(terms) * typical) / 2
    return _judge(actual, expected, _MARGIN * _epsilon(actual) * scale * slack)


def _draw(rng: np.random.Generator, tensor: Tensor, coarse: bool) -> Array:
    shape, dtype = tensor.shape, tensor.dtype
    if dtype == "bool":
        return rng.integers(0, 2, shape).astype(dtype)
    if dtype.startswith("uint"):
        return rng.integers(1, 256, shape, "uint8").astype(dtype)
    if is_integer(dtype):
        values = rng.integers(-128, 127, shape, "int8")
        return np.asarray(values + (values >= 0), dtype)
    if coarse:
        return np.asarray(rng.choice(np.array([-1, -0.5, 0.5, 1], "float32"), shape), dtype)
    centred = rng.random(shape, "float32") - np.float32(0.5)
    return np.asarray(centred + np.copysign(np.float32(0.5), centred), dtype)


def _epsilon(array: Array) -> float:
    return EPSILON.get(array.dtype.name, 0.0)


def _judge(actual: Array, expected: Array, tolerance: float) -> OutputComparison:
    if actual.shape != expected.shape:
        reason = f"the output has the shape {actual.shape}, not {expected.shape}"
        shapes = {"shape": list(actual.shape), "expected_shape": list(expected.shape)}
        return OutputComparison(False, 0.0, tolerance, reason, shapes)
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.asarray(np.abs(actual.astype("float64") - expected.astype("float64")))
    # NaN fails both tests. Equality admits an expected infinity, and is exact for int64.
    right = actual == expected
    if tolerance:
        right |= errors <= tolerance
    finite = np.isfinite(errors)
    max_error = float(errors.max(initial=0.0, where=finite))
    if right.all():
        how = f"within {tolerance:.2g} (largest error {max_error:.2g})" if tolerance else "exactly"
        return OutputComparison(
            True, max_error, tolerance, f"the output equals the reference {how}"
        )
    first = tuple(int(index) for index in np.unravel_index(np.argmin(right), actual.shape))
    wrong = int(np.count_nonzero(~right))
    reason = (
        f"{wrong:,} of {actual.size:,} outputs differ from the reference; "
        f"the first, at {list(first)}, is {float(actual[first]):.7g}, "
        f"not {float(expected[first]):.7g}"
    )
    fields = {"wrong": wrong, "outputs": actual.size, "first": list(first)}
    return OutputComparison(False, max_error, tolerance, reason, fields)
