"""Turns the iterations of a GEMM instruction into a few large matrix products.

Wrapping integer addition is associative, so the iterations may be summed in any order.
"""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tophub_server.vta.isa import Array


class BatchedGemm(NamedTuple):
    """`acc[dst[o, p]] += inp[src[p, r]] × wgt[wgt[o, r]]`, summed over r. No `dst` repeats."""

    dst: Array
    src: Array
    wgt: Array


def factorise(dst: Array, src: Array, wgt: Array) -> list[BatchedGemm]:
    """Cover the iterations `acc[dst[i]] += inp[src[i]] × wgt[wgt[i]]`, whatever their pattern."""
    order = np.argsort(dst, kind="stable")
    dst, src, wgt = dst[order], src[order], wgt[order]
    borders = [0, *(np.flatnonzero(np.diff(dst)) + 1).tolist(), len(dst)]

    # Accumulator entries that use the same weights make one product…
    by_weights: defaultdict[bytes, list[slice]] = defaultdict(list)
    for start, stop in pairwise(borders):
        by_weights[wgt[start:stop].tobytes()].append(slice(start, stop))

    # …and products that read the same inputs are stacked.
    by_inputs: defaultdict[tuple[bytes, ...], list[list[slice]]] = defaultdict(list)
    for sums in by_weights.values():
        by_inputs[tuple(src[terms].tobytes() for terms in sums)].append(sums)

    return [
        BatchedGemm(
            dst=dst[[[terms.start for terms in sums] for sums in stack]],
            src=np.array([src[terms] for terms in stack[0]]),
            wgt=np.array([wgt[sums[0]] for sums in stack]),
        )
        for stack in by_inputs.values()
    ]
