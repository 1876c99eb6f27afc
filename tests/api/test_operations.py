import json
import stat

import pytest

from tests.support.inprocess import serving
from tests.support.servers import Server, clean_environment, tophub
from tests.support.trials import TARGET, layers, transposed, trial

ANONYMOUS = {"Authorization": ""}


def test_closed_reads_need_a_token_everywhere_but_the_health_check(tmp_path):
    with serving(f"sqlite:///{tmp_path}/db", closed_reads=True) as api:
        api.upload("p", trial())
        reader = api.http.post("/v1/tokens", json={"name": "reader"}).json()["token"]
        for path in ("/v1/packages", "/tophub/p_v0.01.log", "/metrics", "/openapi.json"):
            assert api.http.get(path, headers=ANONYMOUS).status_code == 401
            assert api.http.get(path, headers={"Authorization": f"Bearer {reader}"}).is_success
        assert api.http.post("/v1/lookup", json={}, headers=ANONYMOUS).status_code == 401
        assert api.http.get("/healthz", headers=ANONYMOUS).is_success


def test_the_dashboards_cookie_cannot_write(api):
    headers = ANONYMOUS | {"Cookie": "tophub_token=test-admin-token"}
    response = api.http.post("/v1/packages/p/versions", content=trial(), headers=headers)
    assert response.status_code == 401


def test_a_rate_limit_holds_each_client_apart(tmp_path):
    with serving(f"sqlite:///{tmp_path}/db", rate_limit=0.001) as api:
        first, second = (api.http.get("/v1/packages") for _ in range(2))
        assert (first.status_code, second.status_code) == (200, 429)
        assert int(second.headers["retry-after"]) > 0
        assert api.http.get("/v1/packages", headers=ANONYMOUS).is_success


@pytest.mark.parametrize(("rate", "allowed", "seconds"), [(0.3, 3, 10), (0.01, 1, 100)])
def test_a_rate_limit_need_not_be_whole(tmp_path, rate, allowed, seconds):
    with serving(f"sqlite:///{tmp_path}/db", rate_limit=rate) as api:
        *served, refused = (api.http.get("/v1/packages") for _ in range(allowed + 1))
    assert {each.status_code for each in served} == {200}
    assert (refused.status_code, 0 < int(refused.headers["retry-after"]) <= seconds) == (429, True)


def test_a_file_is_gzipped_and_revalidated(api):
    api.upload("p", layers(50))
    for path in ("/tophub/p_v0.01.log", "/tophub/for/0.19/p_v0.07.log"):
        response = api.get(path)
        assert (response.headers["content-encoding"], response.content) == ("gzip", layers(50))
        held = {"If-None-Match": response.headers["etag"]}
        assert api.http.get(path, headers=held).status_code == 304


@pytest.mark.parametrize(
    "path", ["/tophub/p_v0.02.log", "/tophub/x", "/tophub/for/0.19/q_v0.01.log", "/v1/nothing"]
)
def test_what_is_not_there_is_a_404_problem(api, path):
    api.upload("p", trial())
    assert api.http.get(path).json()["status"] == 404


def test_metrics_add_up_over_workers_and_logs_are_json(tmp_path):
    with Server(tmp_path, "--workers", "2", "--no-starter") as server:
        server.upload("p", trial(), version="v0.01")
        server.http.headers["Connection"] = "close"
        for workload in (transposed(), transposed(8, None), transposed(9)) * 4:
            server.lookup("p@v0.01", TARGET, workload)
        text = server.get("/metrics").text
    for status in ("hit", "migrated", "miss"):
        assert f'tophub_lookups_total{{package="p",status="{status}"}} 4.0' in text
    assert 'tophub_request_seconds_count{method="POST",route="/v1/lookup",status="200"} 12' in text
    lines = [json.loads(line) for line in server.log.read_text().splitlines()]
    assert [line["status"] for line in lines if line["message"] == "request"] == [201]


def test_the_first_start_writes_a_private_token_that_the_local_command_finds(tmp_path):
    server = Server(tmp_path)
    del server.env["TOPHUB_ADMIN_TOKEN"], server.env["TOPHUB_TOKEN"]
    (tmp_path / "run.log").write_bytes(trial())
    with server:
        assert server.cli("upload", tmp_path / "run.log", "--package", "p").returncode == 0
    assert stat.S_IMODE((tmp_path / "admin-token").stat().st_mode) == 0o600
    assert (tmp_path / "admin-token").read_text().strip() not in server.log.read_text()


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("TOPHUB_MAX_BATCH", "many", "TOPHUB_MAX_BATCH"),
        ("TOPHUB_DATABASE", "tophub.db", "no database URL"),
        ("TOPHUB_DATABASE", f"sqlite:///{__file__}", "not a database"),
    ],
)
def test_a_bad_setting_is_one_plain_error(tmp_path, name, value, cause):
    run = tophub("serve", env=clean_environment(TOPHUB_HOME=str(tmp_path), **{name: value}))
    assert (run.returncode, cause in run.stderr, "Traceback" in run.stderr) == (2, True, False)
