"""The reader of printed tuples, against Python's own."""

import ast
import warnings

from hypothesis import given, settings
from hypothesis import strategies as st

from tophub_server.core.records.literals import read_literal

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.lists(inner, max_size=3).map(tuple),
    max_leaves=8,
)
PIECES = [*"()[],,, -.'\"\\", "'a'", "0", "12", "1e", "0x", "_", "None", "\0", "é", "²"]


def as_lists(value):
    return list(map(as_lists, value)) if isinstance(value, list | tuple) else value


@settings(max_examples=300)
@given(VALUES)
def test_what_python_prints_reads_back(value):
    assert repr(read_literal(repr(value))) == repr(as_lists(value))


@settings(max_examples=1500)
@given(st.lists(st.sampled_from(PIECES), max_size=7).map("".join))
def test_any_text_is_refused_or_means_what_it_does_in_python(text):
    try:
        ours = read_literal(text)
    except ValueError:
        return
    if "\0" in text:  # Python takes it in no source, and a key refuses it later.
        return
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(text.strip(), mode="eval") if "²" not in text else None
    if tree and not any(isinstance(node, ast.Name) for node in ast.walk(tree)):
        assert ours == as_lists(ast.literal_eval(tree))
