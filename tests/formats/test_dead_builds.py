"""An audit fails on a log that holds no finished build."""

import json

import pytest

from tophub_server.core.build_tags import tag
from tophub_server.formats.build_log import parse_lines

TRACEBACK = 'Traceback (most recent call last):\n  File "build.py", line 1\nValueError: no'
DEATHS = [
    TRACEBACK,
    "2026-01-01T00:00:00.0000000Z Traceback (most recent call last):",
    "Segmentation fault (core dumped)",
    "ci.sh: line 3:  4711 Killed                  python build.py",
    "terminate called after throwing an instance of 'tvm::Error'",
    "Fatal Python error: Aborted",
    "tophub: team@v0.01 cannot be read: this token is unknown or revoked",
]


def codes(text):
    return [finding.code for finding in parse_lines(text.splitlines()).findings]


@pytest.mark.parametrize("text", ["", "\n  \r\n", *(f"Compiling\n{each}\n" for each in DEATHS)])
def test_an_empty_log_and_a_build_that_died_hold_no_build(text):
    assert codes(text) == ["no_build"]


@pytest.mark.parametrize("end", [tag([("dense", "hit")]), json.dumps({"kernels": []})])
def test_only_a_build_that_finishes_afterwards_makes_up_for_a_death(end):
    assert codes(f"{TRACEBACK}\n{end}") == []
    assert codes(f"{end}\n{TRACEBACK}") == ["no_build"]


@pytest.mark.parametrize(
    "text",
    [
        "Built resnet.so",
        f"Exception ignored in: <function Pool.__del__>\n{TRACEBACK}",
        "result: MeasureResult(costs=('Traceback (most recent call last):\\n  File'))",
        "Killed 3 idle workers",
    ],
)
def test_a_build_that_only_mentions_a_failure_is_a_build(text):
    assert codes(text) == []


def test_the_command_says_that_no_build_is_there_and_exits_1(server, tmp_path):
    (tmp_path / "build.txt").write_text("")
    done = server.cli("audit", tmp_path / "build.txt", "--against", "starter-cpu")
    assert (done.returncode, "No build is there" in done.stdout) == (1, True)
