"""Where an operator sorts in an index, so that its near misses are found beside it."""

import math
from functools import cache
from itertools import islice
from typing import Any

from tophub_server.core.operators.signatures import Signature
from tophub_server.core.records.keys import fingerprint, is_tensor

_NUMBERS = (int, float)
_of_family = cache(fingerprint)


def sort_keys(signature: Signature) -> tuple[int, int]:
    """Two sort keys. In at least one of them, a signature's near misses sort close to it.

    The first is equal whatever the batch size, dtypes, layout, template and scalar fields, and
    then orders by input size. The second keeps all but the channels, and orders by those.
    """
    tensors = list(islice((value[1] for _, value in signature.fields if is_tensor(value)), 2))
    if signature.family == "unknown" or len(tensors) < 2:
        head, values = fingerprint(signature.template), [value for _, value in signature.fields[:3]]
        first, second, third = map(fingerprint, (values + [None] * 3)[:3])
        return _pack(head >> 8, first, second), _pack(head >> 8, second, third)
    data, weights = tensors
    family, size = _of_family(signature.family), _elements(weights)
    window = fingerprint(signature.template, data[2:], weights[2:], signature.get("strides"))
    return _pack(family, size, _elements(data[1:])), _pack(family, window, size)


def _pack(group: int, major: int, minor: int) -> int:
    return (group % 2**9) << 54 | (major % 2**27) << 27 | minor % 2**27


def _elements(shape: tuple[Any, ...]) -> int:
    return math.prod([int(n) for n in shape[:8] if isinstance(n, _NUMBERS)])
