"""Inputs for a function of which nothing is known, and the comparison of two runs of it."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from tophub_server.core.operators import Tensor
from tophub_server.kernels.traces import cause
from tophub_server.validation import compare
from tophub_server.validation.references import Array

MAX_BYTES = 1 << 30
MAX_STEPS = 2 * 10**10
"""The unscheduled function takes a few nanoseconds for each."""

_INDEX_TYPES = ("int32", "int64")
_MANTISSA_BITS = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}


class Untestable(Exception):
    """There is no reference to compare with. The message says why."""


@dataclass(frozen=True)
class Problem:
    function: Any
    inputs: list[Array]
    """One for each parameter. Outputs are filled too, so that a cell left unwritten differs."""
    expected: list[Array]
    outputs: tuple[int, ...]
    """The parameters that the function writes."""
    reads_output: bool
    terms: int
    """The length of the longest sum."""
    mantissa_bits: int
    """Of the coarsest floating-point type that the function stores."""
    unscheduled_times: dict[object, float] = field(default_factory=dict)
    """By machine, so that the records of one workload share the measurement."""

    def judge(self, actual: list[Array]) -> compare.Comparison:
        """The first parameter that differs, or else the output with the largest error."""
        comparisons = [self._compare(*pair) for pair in zip(actual, self.expected, strict=True)]
        for number, comparison in enumerate(comparisons):
            if not comparison.ok:
                return replace(comparison, reason=f"in argument {number}, {comparison.reason}")
        return max((comparisons[number] for number in self.outputs), key=lambda c: c.max_error)

    def _compare(self, actual: Array, expected: Array) -> compare.Comparison:
        bits = _MANTISSA_BITS.get(expected.dtype.name)
        if bits is None:
            return compare.compare(actual, expected)
        both_nan = np.isnan(actual) & np.isnan(expected)
        actual, expected = (np.where(both_nan, 0, array) for array in (actual, expected))
        return compare.compare(
            actual, expected, self.terms, 2.0 ** max(0, bits - self.mantissa_bits)
        )


def pose(function: Any, seed: int) -> Problem:
    """Run the unscheduled function on this machine."""
    tensors = [_tensor(parameter) for parameter in function.params]
    blocks: list[Any] = []
    tvm_ffi.structural_walk(function.body, (tvm.s_tir.SBlock, blocks.append))
    if sum(math.prod(t.shape) * tvm.DataType(t.dtype).itemsize for t in tensors) > MAX_BYTES:
        raise Untestable(f"its arguments take more than {MAX_BYTES >> 20:,} MiB")
    if sum(_steps(block.iter_vars) for block in blocks) > MAX_STEPS:
        raise Untestable("the unscheduled function would take minutes")

    try:
        reference = tvm.tirx.build(function, tvm.target.Target("llvm"))
    except RuntimeError as error:
        raise Untestable(f"the unscheduled function does not build: {cause(error)}") from None
    inputs = _inputs(tensors, seed)
    expected = run_here(reference, inputs)
    if _has_nan(expected):
        # A root or a logarithm was given negative numbers.
        inputs = [np.abs(array) if array.dtype.kind == "f" else array for array in inputs]
        expected = run_here(reference, inputs)
    written = [region.source for block in blocks for region in block.writes]
    if not _has_effect(inputs, expected):
        raise Untestable("the unscheduled function writes no number on our inputs")
    terms = (_steps([a for a in b.iter_vars if a.iter_type == a.CommReduce]) for b in blocks)
    bits = (_MANTISSA_BITS.get(str(buffer.dtype), 52) for buffer in written)
    outputs = tuple(
        number
        for number, parameter in enumerate(function.params)
        if any(parameter.same_as(buffer) for buffer in written)
    )
    read = [region.source for block in blocks for region in block.reads]
    reads_output = any(function.params[n].same_as(buffer) for n in outputs for buffer in read)
    return Problem(
        function,
        inputs,
        expected,
        outputs,
        reads_output,
        max(terms, default=1),
        min(bits, default=52),
    )


def run_here(module: Any, inputs: list[Array]) -> list[Array]:
    """What each argument holds after one run."""
    tensors = [tvm.runtime.tensor(array) for array in inputs]
    module["main"](*tensors)
    return [tensor.numpy() for tensor in tensors]


def _tensor(parameter: Any) -> Tensor:
    if not isinstance(parameter.ty, tvm.tirx.BufferType):
        raise Untestable(f"its parameter {parameter.name} is not a tensor")
    try:
        np.dtype(str(parameter.dtype))
    except TypeError:
        raise Untestable(f"NumPy has no type {parameter.dtype}") from None
    return Tensor(tuple(map(_static, parameter.shape)), str(parameter.dtype))


def _static(extent: Any) -> int:
    if not isinstance(extent, tvm.tirx.IntImm):
        raise Untestable("its shapes are symbolic")
    return int(extent.value)


def _steps(axes: Any) -> int:
    return math.prod(_static(axis.dom.extent) for axis in axes)


def _inputs(tensors: list[Tensor], seed: int) -> list[Array]:
    """Wide integers may be indices, as in an embedding, so they are only 0 or 1."""
    arrays = compare.seeded_inputs(tensors, seed)
    return [array & 1 if array.dtype.name in _INDEX_TYPES else array for array in arrays]


def _has_nan(arrays: list[Array]) -> bool:
    return any(array.dtype.kind == "f" and np.isnan(array).any() for array in arrays)


def _has_effect(inputs: list[Array], outputs: list[Array]) -> bool:
    pairs = zip(inputs, outputs, strict=True)
    return any(np.any((before != after) & ~np.isnan(after)) for before, after in pairs)
