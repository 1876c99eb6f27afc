import json

from hypothesis import given
from hypothesis import strategies as st

from tests.support.trials import trial
from tophub_server.formats.autotvm import format02

SCALARS = st.none() | st.booleans() | st.integers(-9, 9) | st.sampled_from([0.5, "a", "é"])
FLAT = SCALARS | st.lists(SCALARS, max_size=3)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3), max_leaves=6)


def line_of(arguments, knob):
    return trial(["t", *arguments], entity=[["k", "ot", knob]]).strip()


@given(st.lists(VALUES, max_size=4), FLAT)
def test_the_fast_reader_takes_a_flat_knob_and_agrees_with_the_plain_one(arguments, knob):
    line = line_of(arguments, knob)
    fast = format02.decode_usual(line, 1)
    assert fast == format02.decode(line, 1)
    # As text, since True == 1 in Python.
    assert json.dumps(fast.config.knobs) == json.dumps([["k", "ot", knob]])


@given(st.lists(VALUES, max_size=3))
def test_the_fast_reader_leaves_a_nested_knob_to_the_plain_one(inner):
    line = line_of([], [inner])
    assert format02.decode_usual(line, 1) is None
    assert json.dumps(format02.decode(line, 1).config.knobs[0].value) == json.dumps([inner])


@given(st.lists(VALUES, max_size=4))
def test_a_key_is_the_same_whichever_reader_takes_its_task(arguments):
    line = line_of(arguments, 1)
    # An escape in the task keeps it from the fast reader of tasks.
    assert format02.decode(line.replace(b'"t"', b'"\\u0074"'), 1) == format02.decode(line, 1)


def test_a_usual_task_needs_no_plain_reader(monkeypatch):
    monkeypatch.setattr(format02, "_decode_input", None)
    format02._task.cache_clear()
    assert format02.decode(trial().strip(), 1).key[1] == ("TENSOR", (1, 16, 8, 8), "float32")
