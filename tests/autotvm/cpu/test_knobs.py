"""Each knob shapes the loops around the multiply-add as it does in TVM 0.19's template."""

import pytest
from tvm import s_tir, tirx

from tests.support import cpu
from tophub_server.core.records import UnusableConfig

KINDS = {
    tirx.ForKind.SERIAL: "",
    tirx.ForKind.PARALLEL: "p",
    tirx.ForKind.UNROLLED: "u",
    tirx.ForKind.VECTORIZED: "v",
}
SUMS = {
    cpu.BLOCKED: "output",
    cpu.BLOCKED_DEPTHWISE: "output",
    cpu.SPATIAL_PACK: "tiles",
    cpu.TRANSPOSED: "tiles",
    cpu.WINOGRAD: "products",
    cpu.DEPTHWISE: "packed_output",
    cpu.DENSE: "vectors",
    cpu.PACKED_DENSE: "output",
}


def nest(workload, **knobs):
    """Extents, outermost first, marked as parallel, unrolled or vectorised."""
    schedule = s_tir.Schedule(cpu.kernel(cpu.record(workload, **knobs)).function)
    loops = map(schedule.get, schedule.get_loops(f"{SUMS[workload[0]]}_update"))
    return " ".join(f"{loop.extent}{KINDS[loop.kind]}" for loop in loops if loop.extent.value > 1)


WIDE = {"data": (1, 10, 8, 14), "kernel": (8, 10, 3, 3)}
POINTWISE = {**WIDE, "kernel": (8, 10, 1, 1), "padding": (0, 0, 0, 0)}
LANES_FIRST = (0, 1, 2, 3, 4, 5, 6, 9, 7, 8)


@pytest.mark.parametrize(
    ("template", "shapes", "knobs", "expected"),
    [
        (cpu.BLOCKED, WIDE, {}, "16p 7 5 3 3 2 2u 4v"),
        (cpu.BLOCKED, WIDE, {"unroll_kw": True}, "16p 7 5 3 2 3u 2u 4v"),
        (cpu.BLOCKED, WIDE, {"tile_ic": 5, "tile_oc": 8, "tile_ow": 7}, "8p 2 2 3 3 5 7u 8v"),
        (cpu.BLOCKED, POINTWISE, {"tile_oh": 2, "tile_ow": 7}, "8p 2 5 2 2u 7u 4v"),
        (cpu.BLOCKED_DEPTHWISE, {}, {"unroll_kw": True}, "8p 4 3 3u 2u 4v"),
        (cpu.SPATIAL_PACK, WIDE, {"tile_ow": 7}, "2p 4 2 10 3 3 2 7u 4v"),
        (cpu.SPATIAL_PACK, WIDE, {"reorder_0": LANES_FIRST}, "2p 4 7 10 3 3 4v 2 2u"),
        (
            cpu.SPATIAL_PACK,
            WIDE,
            {"ann_reduce": ("unroll", "none"), "ann_spatial": ("vec", "none", "unroll")},
            "2p 4 7 10 3u 3 2v 2 4u",
        ),
        (cpu.TRANSPOSED, {}, {"tile_oh": 1, "tile_ow": 8}, "2p 16 2 4 3 3 8u 4v"),
        (cpu.DEPTHWISE, {}, {"tile_c": 2, "tile_h": 4}, "2p 2 4 3 3 4 2u 2v"),
        (cpu.DENSE, {}, {}, "32p 5 2u 3u 4v"),
        (cpu.PACKED_DENSE, {}, {}, "4p 2 3 10 2u 2u 4v"),
        (
            cpu.PACKED_DENSE,
            {},
            {"tile_y": (1, 8), "tile_k": 5, "tile_inner": 2},
            "2p 3 4 4u 5u 2u 4v",
        ),
        (cpu.WINOGRAD, WIDE, {"tile_c": 5}, "2p 6 6 4 2 4 5 2v"),
        (
            cpu.WINOGRAD,
            WIDE,
            {"tile_p": 4, "ann_reduce": ("unroll",), "ann_spatial": ("vec", "unroll")},
            "2p 6 6 2 5 4v 2u 4u",
        ),
    ],
)
def test_the_config_decides_tiles_order_vectors_and_unrolling(template, shapes, knobs, expected):
    assert nest(cpu.key(template, **shapes), **knobs) == expected


@pytest.mark.parametrize(
    ("template", "knobs", "message"),
    [
        (cpu.BLOCKED, {"unroll_kw": None}, "no knob unroll_kw"),
        (cpu.BLOCKED, {"tile_oc": 3}, "tile_oc packs an axis of 8 in tiles of 3"),
        (cpu.BLOCKED, {"tile_ow": 0}, "tile_ow must be a split"),
        (cpu.SPATIAL_PACK, {"tile_oh": 5}, "leaves 3 of them uncomputed"),
        (cpu.SPATIAL_PACK, {"reorder_0": (0, 0, 1)}, "an order of 10 loops"),
        (cpu.DEPTHWISE, {"ann": ("none", "none", "threadIdx.x")}, "none, unroll or vec"),
        (cpu.DEPTHWISE, {"ann": ("vec", "none", "vec")}, "one loop inside another"),
        (cpu.SPATIAL_PACK, {"ann_reduce": ("vec", "none")}, "vectorises a sum"),
        (cpu.DENSE, {"tile_k": 3}, "tile_k packs an axis of 20"),
        (cpu.WINOGRAD, {"tile_p": 3}, "tile_p packs an axis of 4"),
    ],
)
def test_a_config_that_the_template_cannot_use_is_refused_by_name(template, knobs, message):
    with pytest.raises(UnusableConfig, match=message):
        cpu.kernel(cpu.record(cpu.key(template), **knobs))
