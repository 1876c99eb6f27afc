import json
import sys

import pytest

from tests.support.servers import tophub
from tests.support.validating import cpu_line, log_line, planted_engine, runs, tensor, vta_line

planted = pytest.fixture(planted_engine)

UNKNOWN = log_line("llvm", ["my_own.template", tensor(4)], [])


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "tuning.log"
    path.write_bytes(b"# a comment\n" + vta_line() + b"\n" + vta_line(tile_ci=2) + UNKNOWN)
    return path


def verdicts(result):
    return [(v["line"], v["verdict"], v["evidence"]) for v in json.loads(result.stdout)["verdicts"]]


def test_each_record_gets_a_verdict_in_order_and_a_bad_one_means_no(log):
    result = tophub("validate", log, "--json")
    assert verdicts(result) == [
        (2, "correct", "simulated"),
        (4, "illegal", "static"),
        (5, "unsupported", None),
    ]
    assert result.returncode == 1


def test_unsupported_is_no_bad_verdict_unless_strict(log):
    result = tophub("validate", log, "--line", 5)
    assert (result.returncode, "nothing was checked" in result.stderr) == (0, True)
    assert tophub("validate", log, "--line", 5, "--strict").returncode == 1


def test_people_get_a_table_and_on_request_the_listing(log):
    result = tophub("validate", log, "--line", 5, "--line", 2, "--listing")
    assert result.returncode == 0
    assert "GEMM" in result.stdout
    assert result.stdout.endswith("1 correct, 1 unsupported.\n")


def test_a_listing_that_tvm_wrote_comes_back_from_the_child(tmp_path):
    (tmp_path / "cpu.log").write_bytes(cpu_line())
    result = tophub("validate", tmp_path / "cpu.log", "--listing")
    assert (result.returncode, "T.prim_func" in result.stdout) == (0, True), result.stdout


def test_a_stored_version_is_validated_here(server):
    server.upload("validate-here", vta_line()).raise_for_status()
    result = server.cli("validate", "validate-here@v0.01", "--json")
    assert verdicts(result) == [(1, "correct", "simulated")]


def test_the_seed_and_the_journal_reach_the_runner(planted, log):
    log.write_bytes(cpu_line())
    command = "validate", log, "--seed", 5, "--journal", planted / "journal", "--json"
    first, second = tophub(*command), tophub(*command)
    assert json.loads(first.stdout)["verdicts"][0]["metrics"]["seed"] == 5
    assert second.stdout == first.stdout
    assert len(runs(planted)) == 1


def test_the_legacy_engine_runs_under_the_interpreter_named(legacy_python, log):
    log.write_bytes(cpu_line())
    result = tophub("validate", log, "--engine", "legacy", "--python", legacy_python, "--json")
    assert verdicts(result) == [(1, "correct", "host")]
    assert json.loads(result.stdout)["verdicts"][0]["tvm_version"] == "0.19.0"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--line", 3], "tuning.log:3: there is no record"),
        (["--engine", "legacy"], "needs --python"),
        (["--python", "/no/such/python"], "no such program"),
        (["--engine", "current", "--python", sys.executable], "is for --engine legacy"),
        (["--rpc", "board"], "HOST:PORT"),
        (["--timeout", "nan"], "above zero"),
        (["--vta-config", __file__], "test_validate.py"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(log, flags, words):
    result = tophub("validate", log, *flags)
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr
