"""Validation jobs in a server's own pool."""

import pytest

from tests.support import databases
from tests.support.inprocess import serving
from tests.support.servers import Server, wait_until
from tests.support.validating import (
    ARM,
    VTA,
    cpu_line,
    finished,
    is_gone,
    log_line,
    planted_engine,
    runs,
    start_job,
    transposed_key,
    vta_key,
    vta_line,
)
from tophub_server.service.jobs import worker

planted = pytest.fixture(planted_engine)


def validated(api, *lines, **parameters):
    api.upload("team", b"".join(lines), version="v0.01", force=True).raise_for_status()
    return finished(api, start_job(api, **parameters))


def codes(result):
    return [finding["code"] for finding in result["findings"]]


def test_a_refuted_record_is_passed_over_for_the_next_best(database_url):
    with serving(database_url, validation_jobs=1) as api:
        job = validated(api, vta_line(tile_ci=2, cost=0.001), vta_line(cost=0.002))
        result = api.lookup("team", VTA, vta_key())
        listed = api.get("/v1/packages/team/versions/v0.01/validations").json()["jobs"]
    assert [(v["line"], v["verdict"]) for v in job["verdicts"]] == [(1, "illegal"), (2, "correct")]
    assert (job["total"], job["done"], job["summary"]) == (2, 2, {"illegal": 1, "correct": 1})
    assert (result["status"], result["source"]["line"]) == ("hit", 2)
    assert "refuted" in codes(result)
    assert [(v["verdict"], v["evidence"]) for v in result["verdicts"]] == [("correct", "simulated")]
    assert [(entry["id"], entry["status"]) for entry in listed] == [(job["id"], "done")]


def test_on_a_cpu_the_current_engine_warns_and_removes_nothing(planted, api):
    validated(api, cpu_line("wrong", size=4), cpu_line("slow", size=6))
    wrong, slow = (api.lookup("team", ARM, transposed_key(size)) for size in (4, 6))
    assert (wrong["status"], wrong["verdicts"][0]["verdict"]) == ("hit", "wrong_result")
    assert any("planted" in finding["message"] for finding in wrong["findings"])
    assert "slower_than_unscheduled" in codes(slow)


def test_the_legacy_engine_is_the_operators_and_refutes(legacy_python, tmp_path):
    with serving(f"sqlite:///{tmp_path}/db", legacy_python=str(legacy_python)) as api:
        job = validated(api, log_line(ARM, transposed_key(), []), engine="legacy")
        result = api.lookup("team", ARM, transposed_key())
    assert [(v["verdict"], v["engine"]) for v in job["verdicts"]] == [("illegal", "legacy")]
    assert result["status"] == "miss"
    assert "refuted" in codes(result)


def test_identical_records_are_one_run_and_a_job_under_way_is_not_started_twice(planted, api):
    lines = cpu_line("gated", cost=0.1) + cpu_line("gated", cost=0.2)
    api.upload("team", lines, version="v0.01").raise_for_status()
    url = start_job(api)
    assert start_job(api) == url
    (planted / "gate").touch()
    assert finished(api, url)["summary"] == {"correct": 2}
    assert len(runs(planted)) == 1
    assert [v["line"] for v in finished(api, start_job(api, line=2))["verdicts"]] == [2]


def test_an_upload_with_validate_publishes_only_what_passes(database_url):
    best_but_illegal, next_best = vta_line(tile_ci=2, cost=0.001), vta_line(cost=0.002)
    hopeless = vta_line(size=12, tile_ci=2)
    with serving(database_url, validation_jobs=1) as api:
        response = api.upload("team", best_but_illegal + next_best + hopeless, validate=True)
        assert response.status_code == 201, response.text
        assert api.get("/tophub/team_v0.01.log").content == next_best
        assert api.lookup("team", VTA, vta_key())["verdicts"][0]["verdict"] == "correct"
        assert {f["line"] for f in response.json()["findings"] if f["code"] == "refuted"} == {1, 3}
        assert api.upload("other", hopeless, validate=True).status_code == 422


def test_a_meta_schedule_record_is_not_run_until_the_operator_says_so(planted, tmp_path):
    # The planted engine stands in for the replay too, and notes each call.
    database = databases.workload(), databases.trial()
    with serving(f"sqlite:///{tmp_path}/db") as api:
        [verdict] = validated(api, *database)["verdicts"]
    assert verdict["verdict"] == "unsupported"
    assert "TOPHUB_RUN_META_SCHEDULE" in verdict["reason"]
    assert not runs(planted)
    with serving(f"sqlite:///{tmp_path}/db", run_meta_schedule=True) as api:
        assert finished(api, start_job(api))["summary"] == {"correct": 1}


@pytest.mark.parametrize(
    ("path", "parameters", "status", "words"),
    [
        ("team/versions/v0.01", {"engine": "legacy"}, 422, "TOPHUB_LEGACY_PYTHON"),
        ("team/versions/v0.01", {"engine": "/bin/sh"}, 422, "engine"),
        ("team/versions/v0.01", {"line": 10**30}, 422, "no record on line"),
        ("team/versions/v0.02", {}, 404, "no version"),
        ("nobody/versions/v0.01", {}, 404, "no package"),
    ],
)
def test_a_job_that_cannot_start_says_why(api, path, parameters, status, words):
    api.upload("team", vta_line()).raise_for_status()
    response = api.http.post(f"/v1/packages/{path}/validations", params=parameters)
    assert response.status_code == status
    assert words in response.json()["detail"]


def test_starting_a_job_needs_a_token_and_an_unknown_job_is_not_found(api):
    api.upload("team", vta_line()).raise_for_status()
    del api.http.headers["Authorization"]
    assert api.http.post("/v1/packages/team/versions/v0.01/validations").status_code == 401
    assert api.http.get(f"/v1/validations/{'0' * 32}").status_code == 404
    assert api.http.get("/v1/validations/%00").status_code == 404


@pytest.mark.slow
def test_a_job_survives_a_server_that_is_killed(planted, database_url, tmp_path):
    settings = {"database": database_url, "lease_seconds": 2, "validation_jobs": 1}
    with Server(tmp_path, "--no-starter", **settings) as server:
        lines = cpu_line(size=2) + cpu_line("gated", size=4) + cpu_line(size=6)
        server.upload("team", lines, version="v0.01").raise_for_status()
        url = start_job(server)
        wait_until(lambda: len(runs(planted)) == 2, "the second record")
        server.kill()
    wait_until(lambda: is_gone(runs(planted)[1][0]), "the child to end")
    (planted / "gate").touch()
    with serving(**settings) as api:
        assert finished(api, url)["summary"] == {"correct": 3}
        assert len(api.lookup("team", ARM, transposed_key(4))["verdicts"]) == 1
    assert sorted(fault for _, fault in runs(planted)) == ["gated", "gated", "none", "none"]


def test_an_orderly_stop_hands_the_work_back_at_once(planted, tmp_path):
    settings = {"database": f"sqlite:///{tmp_path}/db", "lease_seconds": 3600}
    with serving(**settings) as api:
        api.upload("team", cpu_line("gated")).raise_for_status()
        url = start_job(api)
        wait_until(lambda: runs(planted), "the kernel")
    (planted / "gate").touch()
    with serving(**settings) as api:
        assert finished(api, url)["summary"] == {"correct": 1}


def test_two_servers_share_a_job_and_do_each_record_once(planted, database_url):
    with serving(database_url) as first, serving(database_url) as second:
        lines = b"".join(cpu_line(size=size) for size in range(2, 14))
        first.upload("team", lines, version="v0.01").raise_for_status()
        assert finished(second, start_job(first))["summary"] == {"correct": 12}
    assert len(runs(planted)) == 12


def test_a_record_that_has_used_up_its_workers_gets_a_verdict_that_refutes_nothing(
    api, monkeypatch
):
    monkeypatch.setattr(worker, "MAX_ATTEMPTS", 0)
    [verdict] = validated(api, vta_line())["verdicts"]
    assert (verdict["verdict"], verdict["evidence"]) == ("crashed", None)
    assert api.lookup("team", VTA, vta_key())["status"] == "hit"
