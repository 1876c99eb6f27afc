"""What a template makes of an operator and a config."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm import s_tir, te

from tophub_server.core.operators.family import Operator

Array = NDArray[Any]


class Unimplemented(Exception):
    """A form of the operator that our rendering of the template does not cover."""


def _unchanged(array: Array) -> Array:
    return array


@dataclass(frozen=True, slots=True)
class Rendering:
    """The function that AutoTVM timed for a record.

    AutoTVM leaves out the changes of layout that a compiler folds away or moves to the ends of
    the model. Here too they are outside the function, in NumPy.
    """

    operator: Operator
    """The operator that the function computes, with its operands unpacked."""
    function: Any
    """A scheduled PrimFunc of data, weights and output."""
    pack_data: Callable[[Array], Array] = _unchanged
    pack_weights: Callable[[Array], Array] = _unchanged
    unpack_output: Callable[[Array], Array] = _unchanged
    rounding: float = 1.0
    """How much more this algorithm rounds than a direct sum."""


def new_schedule(data: Any, weights: Any, output: Any) -> Any:
    return s_tir.Schedule(te.create_prim_func([data, weights, output]), enable_check=False)


def pack_filters(lanes: int, weights: Array) -> Array:
    """OIHW to OIHWo, and OI to OIo."""
    return np.moveaxis(weights.reshape(-1, lanes, *weights.shape[1:]), 1, -1)
