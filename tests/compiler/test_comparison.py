import numpy as np
import pytest

from tophub_server.compiler.check.comparison import compare

RNG = np.random.default_rng(0)
NORMAL = RNG.standard_normal(10_000).astype("float32")


def shaken(values, size):
    return (values + size * RNG.standard_normal(values.shape)).astype(values.dtype)


@pytest.mark.parametrize(
    ("ours", "expected"),
    [
        (np.float32([1e6, 0.5, 1]), np.float32([1e6, 1, 1])),
        (np.float32([*[-1e9] * 9, 0.5]), np.float32([*[-1e9] * 9, 1])),
        (np.float32([2e-20, 1e-20]), np.float32([1e-20, 1e-20])),
        (np.float32([0, 1]), np.float32([np.nan, 1])),
        (np.float32([-3.4e38]), np.float32([-np.inf])),
        (np.float32([1e-3]), np.float32([0])),
        (np.int64([2**53]), np.int64([2**53 + 1])),
        (np.float32([1]), np.float64([1])),
        (np.float32([[1]]), np.float32([1])),
    ],
)
def test_a_difference_is_seen_on_its_own_scale(ours, expected):
    assert compare(expected, expected).fault is None
    assert compare(ours, expected).fault
    assert compare(ours, expected, [expected]).fault


def test_a_library_may_be_as_far_off_as_roundings_move_the_reference():
    runs = [shaken(NORMAL, 0.01) for _ in range(16)]
    assert compare(shaken(NORMAL, 0.01), NORMAL).fault
    assert compare(shaken(NORMAL, 0.01), NORMAL, runs).fault is None
    assert compare(NORMAL + np.float32(0.06), NORMAL, runs, quantises=True).fault


def test_an_integer_may_differ_only_where_a_rounding_changes_it():
    labels, moved = np.int64([3, 5, 7, 1]), np.int64([4, 5, 7, 1])
    assert compare(moved, labels, [moved]).fault is None
    assert compare(np.int64([3, 6, 7, 1]), labels, [moved]).fault
