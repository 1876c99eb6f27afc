import pytest
from tvm import s_tir, te, tirx

from tophub_server.autotvm import bounds
from tophub_server.autotvm.bounds import out_of_bounds


def reading(shape, read, size=10):
    data = te.placeholder((size,), name="data")
    return te.create_prim_func([data, te.compute(shape, lambda *i: read(data, *i), name="out")])


def guarded(low, high, choose=tirx.if_then_else):
    def read(data, outer, inner):
        index = outer * 4 + inner
        return choose(tirx.all(index >= low, index < high), data[index - 1], tirx.const(0.0))

    return reading((3, 4), read)


@pytest.mark.parametrize(("shift", "span"), [(1, "1 to 10"), (-1, "-1 to 8")])
def test_a_read_one_past_either_end_is_named(shift, span):
    faults = out_of_bounds(reading((10,), lambda data, i: data[i + shift]))
    assert faults == [f"axis 0 of data has 10 elements, but is indexed from {span}"]


def test_a_guard_on_a_compound_index_is_understood():
    assert out_of_bounds(guarded(1, 11)) == []


@pytest.mark.parametrize(("low", "high"), [(0, 11), (1, 12)])
def test_a_guard_that_is_off_by_one_is_caught(low, high):
    assert out_of_bounds(guarded(low, high))


def test_a_select_guards_nothing_since_both_sides_are_read():
    assert out_of_bounds(guarded(1, 11, tirx.Select))


def test_a_row_that_overruns_into_the_next_is_caught():
    data = te.placeholder((4, 4), name="data")
    out = te.compute((3, 4), lambda i, j: data[i, j + 1], name="out")
    (fault,) = out_of_bounds(te.create_prim_func([data, out]))
    assert fault.startswith("axis 1 of data")


@pytest.mark.parametrize("predicated", [True, False])
def test_an_uneven_split_needs_its_predicate(predicated):
    schedule = s_tir.Schedule(reading((10,), lambda data, i: data[i]))
    schedule.split(schedule.get_loops("out")[0], [None, 4], disable_predication=not predicated)
    faults = out_of_bounds(schedule.mod)
    assert faults == [
        f"axis 0 of {name} has 10 elements, but is indexed from 0 to 11"
        for name in ([] if predicated else ["out", "data"])
    ]


def test_the_ends_of_loops_too_long_to_enumerate_are_still_checked(monkeypatch):
    monkeypatch.setattr(bounds, "MAX_POINTS", 64)

    def read(data, i, j):
        return data[i * 100 + j]

    assert out_of_bounds(reading((100, 100), read, size=10_000)) == []
    assert out_of_bounds(reading((100, 100), read, size=9_999))
