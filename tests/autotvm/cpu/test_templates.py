"""Forms of each template that the published packages lack."""

import pytest

from tests.support import cpu
from tophub_server.autotvm.cpu.unscheduled import unscheduled
from tophub_server.validation.engines.cpu import judge

UNEVEN = {"data": (2, 4, 9, 12), "strides": (2, 1), "padding": (0, 1, 2, 1), "dilation": (2, 3)}
NO_PADDING = {"padding": (0, 0, 0, 0)}
INT8 = {"dtype": "int8", "out_dtype": "int32"}

FORMS = [
    (cpu.BLOCKED, UNEVEN, {"tile_ow": 3}),
    (cpu.BLOCKED, {"kernel": (8, 4, 1, 1), "data": (1, 4, 7, 7)}, {"tile_oh": 2, "tile_ow": 4}),
    (cpu.BLOCKED, {"data": (1, 2, 8, 8, 2), "kernel": (1, 2, 3, 3, 2, 8)}, {}),
    (cpu.BLOCKED, NO_PADDING, {"tile_ic": 1, "tile_oc": 1, "tile_ow": 1}),
    (cpu.BLOCKED, {"dtype": "float16"}, {}),
    (cpu.BLOCKED_DEPTHWISE, UNEVEN, {"tile_ic": 2, "tile_ow": 3}),
    (cpu.BLOCKED_DEPTHWISE, {"data": (1, 2, 8, 8, 2), "kernel": (2, 1, 3, 3, 1, 2)}, {}),
    (cpu.SPATIAL_PACK, UNEVEN, {}),
    (cpu.SPATIAL_PACK, {"kernel": (2, 4, 3, 3, 4)}, {}),
    (cpu.SPATIAL_PACK, INT8 | NO_PADDING, {"tile_co": 1, "tile_oh": 1, "tile_ow": 6}),
    (cpu.SPATIAL_PACK, {"dtype": "float16", "out_dtype": "float16"}, {}),
    (cpu.TRANSPOSED, {"out_dtype": ""}, {}),
    (cpu.DEPTHWISE, UNEVEN, {"tile_c": 3, "tile_h": 3, "tile_w": 5}),
    (cpu.DEPTHWISE, INT8 | {"kernel": (4, 3, 3, 3)}, {}),
    (cpu.DEPTHWISE, {"kernel": (8, 1, 3, 3)}, {}),
    (cpu.WINOGRAD, NO_PADDING | {"data": (3, 4, 7, 12)}, {"tile_p": 9, "tile_c": 3}),
    (cpu.WINOGRAD, {"kernel": (6, 6, 2, 4, 4)}, {}),
    (cpu.WINOGRAD, {"data": (1, 1, 4, 4), "kernel": (1, 1, 3, 3)}, {"tile_p": 1, "tile_k": 1}),
    (cpu.DENSE, INT8, {"tile_y": 3, "tile_x": 5}),
    (cpu.PACKED_DENSE, {}, {"tile_y": (1, 3), "tile_x": (5, 4), "tile_k": 3, "tile_inner": 2}),
]


@pytest.mark.parametrize(("template", "shapes", "knobs"), FORMS)
def test_the_template_equals_the_reference(template, shapes, knobs):
    verdict = cpu.verdict(cpu.record(cpu.key(template, **shapes), **knobs))
    assert verdict.verdict == "correct", verdict.reason


@pytest.mark.parametrize(
    ("template", "shapes"),
    [
        (cpu.SPATIAL_PACK, UNEVEN),
        (cpu.TRANSPOSED, {}),
        (cpu.DENSE, INT8),
        (cpu.DEPTHWISE, {"kernel": (4, 3, 3, 3)}),
        (cpu.DEPTHWISE, {"kernel": (8, 1, 3, 3)} | NO_PADDING),
    ],
)
def test_the_unscheduled_baseline_is_the_same_operator(template, shapes):
    record = cpu.record(cpu.key(template, **shapes))
    verdict = judge(unscheduled(cpu.kernel(record).operator), cpu.case(record))
    assert verdict.verdict == "correct", verdict.reason
