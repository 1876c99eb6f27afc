"""Device programs with one node changed."""

from dataclasses import replace
from itertools import count

import tvm_ffi

from tophub_server.autotvm.cuda.program import nodes


def mutants(program, kind, change):
    """The program with one node of this kind changed, for each such node in turn."""
    for position, kernel in enumerate(program.kernels):
        for chosen in range(len(nodes(kernel.function.body, kind))):
            kernels = list(program.kernels)
            kernels[position] = _changed(kernel, kind, change, chosen)
            yield replace(program, kernels=tuple(kernels))


def _changed(kernel, kind, change, chosen):
    seen = count()
    rule = kind, lambda node: change(node) if next(seen) == chosen else node
    body = tvm_ffi.structural_map(kernel.function.body, rule)
    return replace(kernel, function=kernel.function.with_body(body))
