import json

import pytest

from tests.support.advice import run
from tests.support.servers import tophub
from tophub_server.core.findings import Finding
from tophub_server.formats import log
from tophub_server.service import checks


def test_errors_are_grouped_with_their_lines_and_exit_1(data):
    done = tophub("lint", data / "tophub" / "vta_v0.08.log")
    assert done.returncode == 1
    assert "error stale_signature (3)\n  lines 65–67: " in done.stdout
    assert "error malformed_signature (10)\n  lines 79–88: " in done.stdout


def test_a_stored_version_gives_the_findings_of_its_file(data, server):
    path = data / "tophub" / "vta_v0.08.log"
    server.upload("linted", path, version="v0.08").raise_for_status()
    stored = server.cli("lint", "linted@v0.08", "--json")
    assert stored.returncode == 1
    assert json.loads(stored.stdout) == json.loads(tophub("lint", path, "--json").stdout)


def test_a_retired_record_of_a_stored_version_is_refuted(data, server):
    path = data / "tophub" / "llvm_v0.04.log"
    server.upload("relinted", path, version="v0.04").raise_for_status()
    retirement = {"line": 5, "reason": "slow on Zen"}
    server.http.post("/v1/packages/relinted/versions/v0.04/retirements", json=retirement)
    (finding,) = json.loads(server.cli("lint", "relinted@v0.04", "--json").stdout)["findings"]
    assert (finding["code"], finding["line"]) == ("refuted", 5)
    assert "slow on Zen" in finding["message"]


def test_a_log_that_is_fine_for_its_release_exits_0(data):
    path = data / "wild" / "autotvm02_micro_riscv.log.best"
    done = tophub("lint", path, "--for-tvm", "0.9", "--json")
    assert (done.returncode, json.loads(done.stdout)) == (0, {"findings": []})


def test_a_broken_line_is_a_finding_and_declared_templates_are_checked(tmp_path):
    line = {"input": ["llvm", "mine", [1], {}], "config": {"entity": []}, "result": [[1], 0, 1, 1]}
    (tmp_path / "a.log").write_text(f"{json.dumps(line)}\nnot a record\n")
    (tmp_path / "t.toml").write_text('[templates.mine]\nrevisions = [{arguments = ["m", "n"]}]')
    done = tophub("lint", "a.log", "--templates", "t.toml", "--json", cwd=tmp_path)
    findings = [(f["line"], f["code"]) for f in json.loads(done.stdout)["findings"]]
    assert findings == [(1, "malformed_signature"), (2, "unreadable_line")]


def test_an_odd_release_exits_2(data):
    done = tophub("lint", data / "tophub" / "llvm_v0.04.log", "--for-tvm", "0.27")
    assert done.returncode == 2
    assert "TVM 0.27 has no AutoTVM" in done.stderr


def findings_of(path, status):
    done = run("lint", path, "--json")
    assert done.exit_code == status
    return [f for f in json.loads(done.stdout)["findings"] if f["severity"] != "info"]


@pytest.fixture
def database(data, tmp_path):
    """A MetaSchedule database of one record."""
    source = data / "wild" / "ms_cuda_a100_resnet34"
    workloads, records = log.files_of(source)
    (tmp_path / workloads.name).write_bytes(workloads.read_bytes())
    (tmp_path / records.name).write_bytes(records.read_bytes().splitlines(keepends=True)[0])
    return tmp_path / workloads.name, tmp_path / records.name


def test_a_log_of_failed_trials_is_an_error_in_every_format(data, tmp_path, database):
    ansor = (data / "reports" / "ansor-other.log").read_text()
    (tmp_path / "ansor.log").write_text(ansor.replace("], 0, 1, 17", "], 2, 1, 17"))
    trial = json.loads(database[1].read_text())
    trial[1][1] = [1e10]
    database[1].write_text(json.dumps(trial) + "\n")
    for path, said in [
        (data / "reports" / "all-failed.log", "3 RUN_TIMEOUT: no run finished in time"),
        (tmp_path / "ansor.log", "2 COMPILE_HOST: the host's compiler failed"),
        (tmp_path, "1 NOT_MEASURED"),
    ]:
        (finding,) = findings_of(path, 1)
        assert (finding["code"], said in finding["message"]) == ("no_valid_trial", True)


def test_blank_lines_after_the_workloads_are_named_and_move_no_record(database):
    with database[0].open("a") as file:
        file.write("\n\n")
    assert [record.line for record in log.read_file(database[0]).records] == [1]
    assert [f["code"] for f in findings_of(database[0], 0)].count("unloadable") == 2


def test_a_retired_option_of_ansors_host_target_is_found(data, tmp_path):
    ansor = (data / "reports" / "ansor-other.log").read_text()
    (tmp_path / "a.log").write_text(ansor.replace('"", 2', '"llvm -link-params=0", 2'))
    assert [f["code"] for f in findings_of(tmp_path / "a.log", 1)] == ["retired_option"] * 2


def test_errors_past_those_that_are_stored_are_counted():
    *_, more = checks.capped([Finding("legacy_format", "error", "", line) for line in range(1200)])
    assert "200 errors among them" in more.message
