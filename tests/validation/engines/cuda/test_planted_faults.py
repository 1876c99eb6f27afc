"""Each fault is planted in a real kernel, and must be caught without a GPU."""

from dataclasses import replace

import pytest
from tvm import tirx

from tests.support import cuda
from tests.support.cuda import case_of, config, conv_key, published
from tests.support.mutants import mutants
from tophub_server.autotvm import convolution
from tophub_server.autotvm.cuda import TEMPLATES, tiling
from tophub_server.autotvm.cuda.program import lower
from tophub_server.core.operators.conv import Convolution
from tophub_server.validation.engines.cuda import judge, validate

pytestmark = pytest.mark.usefixtures("no_gpu")

TILES = {"tile_f": (1, 4, 2), "tile_y": (1, 2, 2), "tile_x": (2, 4, 1)}
TRANSPOSED = config(**TILES, tile_n=(1, 1, 1), tile_rc=(2, 2), fuse_yx=0)
STEPS = {"tile_rc": (4,), "tile_ry": (1,), "tile_rx": (3,)}
LAYER = conv_key("conv2d_nchw.cuda", (1, 8, 8, 8), (16, 8, 3, 3))
SMALL = {
    "direct": (LAYER, config(**TILES, **STEPS)),
    "unrolled": (LAYER, config(**TILES, **STEPS, auto_unroll_max_step=1500, unroll_explicit=1)),
    "depthwise": (
        conv_key("depthwise_conv2d_nchw.cuda", (1, 16, 8, 8), (16, 1, 3, 3)),
        config(**TILES),
    ),
    "winograd": (
        conv_key("conv2d_nchw_winograd.cuda", (1, 8, 16, 16), (16, 8, 3, 3)),
        config(**TILES, tile_b=(1, 1, 1), tile_rc=(4,)),
    ),
    "transposed": (cuda.transposed_key((1, 8, 4, 4), (8, 8, 3, 3), 2, 1, 1), TRANSPOSED),
}


def small(name):
    """As an OpenCL record, which spares compiling each mutant."""
    return case_of(cuda.record(*SMALL[name], "opencl"))


def program_of(case):
    build = TEMPLATES[case.signature.template]
    return lower(build(Convolution.of(case.signature), case.record.config).mod)


def without_each_barrier(case):
    program = program_of(case)
    removed = list(mutants(program, tirx.Evaluate, lambda _: tirx.Evaluate(0)))
    assert len(removed) == program.source().count("__syncthreads") > 0
    return [judge(mutant, case) for mutant in removed]


@pytest.mark.parametrize("name", SMALL)
def test_the_kernels_are_correct_before_a_fault_is_planted(name):
    assert validate(small(name)).verdict == "correct"


@pytest.mark.parametrize("name", SMALL)
def test_each_barrier_removed_in_turn_is_a_race(name):
    for verdict in without_each_barrier(small(name)):
        assert (verdict.verdict, verdict.evidence) == ("wrong_result", "emulated")
        assert "no barrier between them" in verdict.reason


def test_each_barrier_of_line_689_is_needed(data):
    for verdict in without_each_barrier(case_of(replace(published(data)[689], target="opencl"))):
        assert "no barrier between them" in verdict.reason


@pytest.fixture(params=["the gradient of a 1×1 convolution", "line 689"])
def short_padding(request, monkeypatch):
    """A transposed convolution whose trailing pad leaves out `output_padding`."""
    if request.param == "line 689":
        record = published(request.getfixturevalue("data"))[689]
    else:
        key = cuda.transposed_key((1, 16, 8, 8), (16, 4, 1, 1), stride=2, extra=1)
        record = cuda.record(key, TRANSPOSED)
    case = case_of(replace(record, target="opencl"))
    assert validate(case).verdict == "correct"
    right = convolution.padded_size
    monkeypatch.setattr(
        convolution, "padded_size", lambda conv: right(replace(conv, output_padding=(0, 0)))
    )
    return case


def test_padding_that_leaves_out_output_padding_is_caught_twice_over(short_padding):
    static = validate(short_padding)
    assert (static.verdict, static.evidence) == ("illegal", "static")
    assert "axis 2 of padded_shared" in static.reason

    emulated = judge(program_of(short_padding), short_padding)
    assert (emulated.verdict, emulated.evidence) == ("wrong_result", "emulated")
    assert "reads padded_shared[" in emulated.reason


@pytest.mark.parametrize("name", ["direct", "depthwise", "winograd", "transposed"])
@pytest.mark.parametrize("error", [-1, 1])
def test_each_loop_of_a_kernel_off_by_one_is_caught(name, error):
    case = small(name)

    def off_by_one(loop):
        # A guard makes an extra turn of a copy harmless, so such a loop loses a turn instead.
        change = -1 if isinstance(loop.body, tirx.IfThenElse) else error
        return tirx.For(loop.loop_var, loop.min, loop.extent + change, loop.kind, loop.body)

    verdicts = [judge(mutant, case) for mutant in mutants(program_of(case), tirx.For, off_by_one)]
    assert len(verdicts) >= 5
    assert {verdict.verdict for verdict in verdicts} == {"wrong_result"}


def test_a_tile_one_too_long_is_caught_before_anything_runs(monkeypatch):
    def overshooting(sch, knobs, **axes):
        factors = {knob: list(knobs.inner_factors(knob, 4)) for knob in axes}
        factors["tile_y"][-1] += 1
        splits = [
            sch.split(loop, [None, *factors[knob]], disable_predication=True)
            for knob, loop in axes.items()
        ]
        return [list(level) for level in zip(*splits, strict=True)]

    monkeypatch.setattr(tiling, "tile", overshooting)
    verdict = validate(small("direct"))
    assert (verdict.verdict, verdict.evidence) == ("illegal", "static")
    assert "leaves its buffers" in verdict.reason


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"tile_f": (1, 32, 1), "tile_y": (1, 8, 1), "tile_x": (1, 8, 1)}, "2,048 threads"),
        ({"tile_rc": (256,), "tile_ry": (3,)}, "135,168 bytes of shared memory"),
    ],
)
def test_a_launch_past_the_devices_limits_is_illegal_there(changes, words):
    key = conv_key("conv2d_nchw.cuda", (1, 256, 8, 8), (32, 256, 3, 3))
    verdict = validate(case_of(cuda.record(key, config(**{**TILES, **STEPS, **changes}))))
    assert (verdict.verdict, verdict.evidence) == ("illegal", "static")
    assert words in verdict.reason
    assert verdict.metrics["device_limit"]
