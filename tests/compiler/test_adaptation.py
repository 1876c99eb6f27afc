import pytest

from tests.support.layers import assert_computes, conv, function_of
from tests.support.rules import describe, kernel, suggest
from tests.support.tuning import CPU, GPU, draw
from tophub_server.autotvm.cuda.program import lower
from tophub_server.autotvm.port.fusion import NotPortable
from tophub_server.compiler import adaptation, traces

FUSED = ("bias", "relu")


def layer(batch=1, channels=8, size=12, taps=3, **rest):
    kernel = (channels, channels // rest.get("groups", 1), taps, taps)
    return conv((batch, channels, size, size), kernel, padding=taps // 2, **rest)


def tilings(trace):
    return [each for at, each in trace[1] if trace[0][at][0] == "SamplePerfectTile"]


@pytest.mark.parametrize(
    ("stored", "asked", "is_nearby"),
    [
        (layer(), layer(batch=64), True),
        (layer(), layer(size=18, channels=16), True),
        (layer(groups=8), layer(channels=16, groups=16), True),
        (layer(), layer(size=30), False),
        (layer(), layer(taps=1), False),
        (layer(), layer(strides=2), False),
        (layer(), layer(dtype="float16"), False),
    ],
)
def test_a_nearby_layer_is_the_same_kind_at_a_like_size(stored, asked, is_nearby):
    descriptions = (describe(function_of(each)["main"]) for each in (stored, asked))
    assert adaptation.is_nearby(*descriptions) == is_nearby


@pytest.mark.parametrize(
    "stored", [(), ("prim_func",), ("prim_func", 3), ("prim_func", ("TENSOR", ("n",), "float32"))]
)
def test_a_description_that_someone_made_up_is_not_nearby(stored):
    assert not adaptation.is_nearby(stored, ("prim_func", ("TENSOR", (8, 8), "float32")))


def test_a_searched_trace_keeps_its_tiles_at_another_batch():
    asked = layer(batch=4)
    for tuned in draw(function_of(layer(), FUSED), CPU, 3):
        trace = traces.to_json(tuned.trace)
        schedule = adaptation.adapt(trace, kernel(function_of(asked, FUSED), CPU))
        assert tilings(traces.to_json(schedule.trace)) == [[4, 1, 1, 1], *tilings(trace)[1:]]
        assert "T.parallel" in schedule.mod.script()
        assert_computes(schedule.mod, asked, FUSED)


def test_a_tile_that_no_longer_divides_shrinks_and_does_not_swallow_its_axis():
    asked = layer(size=14)
    for tuned in draw(function_of(layer(), FUSED), CPU, 3):
        trace = traces.to_json(tuned.trace)
        schedule = adaptation.adapt(trace, kernel(function_of(asked, FUSED), CPU))
        for old, new in zip(tilings(trace), tilings(traces.to_json(schedule.trace)), strict=True):
            assert all(after <= before for before, after in zip(old[1:], new[1:], strict=True))
        assert_computes(schedule.mod, asked, FUSED)


def test_a_searched_gpu_trace_gets_more_blocks_at_another_batch():
    (tuned,) = draw(function_of(layer(), FUSED), GPU)
    schedule = adaptation.adapt(
        traces.to_json(tuned.trace), kernel(function_of(layer(4), FUSED), GPU)
    )
    (old,), (new,) = (lower(each.mod).kernels for each in (tuned, schedule))
    assert (new.launch.grid[0], new.launch.block) == (4 * old.launch.grid[0], old.launch.block)


def test_a_trace_for_another_kind_of_function_is_refused():
    module, depthwise = function_of(layer()), function_of(layer(groups=8))
    for schedule in (draw(module, CPU)[0], suggest(module, CPU).schedule):
        with pytest.raises(NotPortable):
            adaptation.adapt(traces.to_json(schedule.trace), kernel(depthwise, CPU))
