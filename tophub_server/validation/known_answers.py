"""Inputs for a function of which nothing is known, and the comparison of two runs of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np

from tophub_server.core.operators.signatures import Tensor
from tophub_server.validation import compare
from tophub_server.validation.failures import Unsupported
from tophub_server.validation.references import Array

MAX_BYTES = 1 << 30
MAX_STEPS = 2 * 10**10
"""The unscheduled function takes a few nanoseconds for each."""


RunOnce = Callable[[list[Array]], list[Array]]
"""Runs a function once, and gives what each argument then holds."""


class Function(msgspec.Struct):
    """What is known of a function without running it."""

    tensors: list[tuple[tuple[int, ...], str]]
    outputs: tuple[int, ...]
    read: tuple[int, ...]
    stored_types: list[str]
    terms: int
    steps: int


@dataclass(frozen=True)
class KnownAnswer:
    inputs: list[Array]
    """An array for each parameter. Outputs are filled too, so that an unwritten cell differs."""
    expected: list[Array]
    outputs: tuple[int, ...]
    """The parameters that the function writes."""
    blank: tuple[int, ...]
    """The outputs that the function does not read."""
    terms: int
    """The length of the longest sum."""
    epsilon: float
    """The machine epsilon of the coarsest float that the function stores, or zero if none."""
    sensitivity: dict[int, float]
    """How far each output moves when the inputs are off by `epsilon`."""
    unscheduled_times: dict[object, float] = field(default_factory=dict)
    """The unscheduled function's time on each device, which all its records share."""

    def judge(self, actual: list[Array]) -> compare.OutputComparison:
        """The first parameter that differs, or else the output with the largest error."""
        comparisons = [self._compare(number, array) for number, array in enumerate(actual)]
        for number, comparison in enumerate(comparisons):
            if comparison.ok:
                continue
            reason = f"in argument {number}, {comparison.reason}"
            is_rounded = actual[number].dtype.kind != "f" and self.epsilon and self.terms > 1
            if is_rounded and number in self.outputs:
                raise Unsupported(
                    "inconclusive",
                    f"{reason}; but integers made from float sums may round either way",
                )
            return replace(
                comparison, reason=reason, fields=comparison.fields | {"argument": number}
            )
        return max((comparisons[number] for number in self.outputs), key=lambda c: c.max_error)

    def _compare(self, number: int, actual: Array) -> compare.OutputComparison:
        expected = self.expected[number]
        if expected.dtype.kind != "f":
            return compare.compare(actual, expected)
        both_nan = np.isnan(actual) & np.isnan(expected)
        actual, expected = (np.where(both_nan, 0, array) for array in (actual, expected))
        slack = max(1.0, self.epsilon / compare.EPSILON[expected.dtype.name])
        comparison = compare.compare(actual, expected, self.terms, slack)
        # After a sigmoid, say, the output is small, but it has the error of the large sum before.
        needed = math.sqrt(self.terms) * self.sensitivity.get(number, 0.0)
        if needed > comparison.tolerance > 0:
            slack *= needed / comparison.tolerance
            return compare.compare(actual, expected, self.terms, slack)
        return comparison


def pose(function: Function, build: Callable[[], RunOnce], seed: int) -> KnownAnswer:
    """Run the unscheduled function, which `build` compiles for this machine."""
    _check_size(function)
    reference = build()
    inputs = compare.inputs_of_a_function([Tensor(*tensor) for tensor in function.tensors], seed)
    expected = reference(inputs)
    if any(np.isnan(array).any() for array in expected):
        # A root or a logarithm was given negative numbers.
        inputs = [np.abs(array) if array.dtype.kind == "f" else array for array in inputs]
        expected = reference(inputs)
    pairs = zip(inputs, expected, strict=True)
    if not any(np.any((before != after) & ~np.isnan(after)) for before, after in pairs):
        raise Unsupported("no_reference", "the unscheduled function writes no number on our inputs")

    outputs, terms = function.outputs, function.terms
    epsilon = max((compare.EPSILON.get(name, 0.0) for name in function.stored_types), default=0.0)
    if not outputs:
        raise Unsupported("no_reference", "the function has no blocks that say what it writes")
    moves = _sensitivity(reference, inputs, expected, epsilon) if epsilon and terms > 1 else {}
    sensitivity = {number: moves.get(number, 0.0) for number in outputs}
    blank = tuple(number for number in outputs if number not in function.read)
    return KnownAnswer(inputs, expected, outputs, blank, terms, epsilon, sensitivity)


def _check_size(function: Function) -> None:
    size = 0
    for shape, dtype in function.tensors:
        if dtype not in np.sctypeDict or np.dtype(dtype).kind not in "biuf":
            raise Unsupported("no_reference", f"NumPy has no type {dtype}")
        size += math.prod(shape) * np.dtype(dtype).itemsize
    if size > MAX_BYTES:
        raise Unsupported("too_large", f"its arguments take more than {MAX_BYTES >> 20:,} MiB")
    if function.steps > MAX_STEPS:
        raise Unsupported("too_large", "the unscheduled function would take minutes")


def _sensitivity(
    reference: RunOnce, inputs: list[Array], expected: list[Array], epsilon: float
) -> dict[int, float]:
    """Move every float to a neighbour, and scale what follows down to the function's precision."""
    rng = np.random.default_rng(0)
    nudged = [
        np.nextafter(array, rng.choice(np.array([-2, 2], array.dtype), array.shape))
        if array.dtype.kind == "f"
        else array
        for array in inputs
    ]
    step = max(epsilon, *(compare.EPSILON.get(array.dtype.name, 0.0) for array in inputs))
    moves = {}
    for number, moved in enumerate(reference(nudged)):
        with np.errstate(invalid="ignore"):
            change = np.abs(moved.astype("float64") - expected[number])
        moves[number] = float(change.max(initial=0.0, where=np.isfinite(change))) * epsilon / step
    return moves
