"""A small layer and its records, for builds through the AutoTVM integration."""

from tests.support.client_logs import line

X86 = "llvm -keys=cpu"
DENSE = {"shape": [1, 16], "layers": [["dense", [8, 16], {}]], "target": X86}
"""On x86 two templates implement it, and `dense_pack.x86` has the higher priority."""

_KNOBS = {
    "dense_nopack.x86": lambda tile: [
        ["tile_y", "sp", [-1, 1]],
        ["tile_x", "sp", [-1, 1]],
        ["tile_k", "sp", [-1, tile]],
    ],
    "dense_pack.x86": lambda tile: [
        ["tile_y", "sp", [-1, 1, 1]],
        ["tile_x", "sp", [-1, 1, tile]],
        ["tile_k", "sp", [-1, 1]],
        ["tile_inner", "sp", [-1, 1]],
    ],
}


def dense(template="dense_nopack.x86", cost=0.5, tile=4, target=X86, units=8):
    tensors = [["TENSOR", shape, "float32"] for shape in ([1, 16], [units, 16])]
    return line(target, [template, *tensors, None, "float32"], _KNOBS[template](tile), cost)


def given(report):
    """The status and the template of each operator."""
    return [(outcome["status"], outcome["workload"][0]) for outcome in report["outcomes"]]
