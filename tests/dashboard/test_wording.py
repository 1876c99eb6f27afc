import pytest

from tophub_server.dashboard import wording
from tophub_server.dashboard.plot import cost_plot


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(2.5, "2.5 s"), (0.0242735, "24.3 ms"), (0.0009999, "1 ms"), (5.56e-5, "55.6 µs"), (0, "0 s")],
)
def test_a_cost_has_three_digits_and_a_fitting_unit(seconds, text):
    assert wording.duration(seconds) == text


@pytest.mark.parametrize(
    ("ratio", "text"),
    [(2, "2.00× slower"), (0.25, "4.00× faster"), (1.001, "under 1% slower"), (1, "same cost")],
)
def test_a_change_of_cost_is_said_in_words(ratio, text):
    assert wording.pace(ratio) == text


def test_two_targets_show_only_the_options_that_differ():
    difference = {"name": "target", "stored": "llvm -target=arm", "asked": "llvm -mtriple=arm"}
    assert wording.sides(difference) == ("-target=arm", "-mtriple=arm")


def test_backticks_become_code_and_all_else_is_escaped():
    assert wording.prose("run `a <b>` & <i>") == "run <code>a &lt;b&gt;</code> &amp; &lt;i&gt;"


def test_regressions_lie_above_the_diagonal_and_ticks_at_their_costs():
    plot = cost_plot([{"from": 1e-3, "to": to} for to in (1e-1, 1e-3, 1e-5)])
    heights = {mark.trend: plot.side - mark.y for mark in plot.marks}
    x = plot.marks[0].x
    assert heights["slower"] > x > heights["faster"]
    assert heights["same"] == pytest.approx(x, abs=0.1)
    assert (x, pytest.approx(1e-3)) in plot.ticks
