"""What a release tuned is still used, and all that its server knew of it still holds."""

import gzip
import json

import pytest

from tests.released import tuned_model, usage
from tests.support.servers import Server
from tophub_server.client import Client
from tophub_server.formats import log

ASSETS = [path / "tuned.db.gz" for path in usage.RELEASES if (path / "tuned.db.gz").exists()]


@pytest.fixture(scope="module", params=ASSETS, ids=lambda path: path.parent.name)
def upgraded(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("upgraded")
    (folder / "tophub.db").write_bytes(gzip.decompress(request.param.read_bytes()))
    with Server(folder, "--no-starter") as server:
        yield server


def lookups(server, source):
    """Each of the package's functions, asked for by its signature under another hash."""
    client = Client(server.url, cache=False)
    queries = [
        {"target": each.target, "workload": ["meta_schedule", "1"], "function": each.function}
        for each in log.read([client.download("tuned")]).records
    ]
    return client.lookup(queries, package=source, count=False)


def test_its_records_have_signatures_and_keep_their_verdicts(upgraded):
    results = lookups(upgraded, "tuned")
    assert {each["status"] for each in results} == {"migrated"}
    assert {tuple(v["verdict"] for v in each["verdicts"]) for each in results} == {("correct",)}


def test_a_retirement_holds_and_can_be_undone(upgraded):
    assert [each["status"] for each in lookups(upgraded, "retired@v0.01")].count("miss") == 1
    Client(upgraded.url, upgraded.token).unretire("retired@v0.01", 1, "it has cooled")
    assert {each["status"] for each in lookups(upgraded, "retired")} == {"migrated"}


def test_a_draft_still_replaces_the_costs_that_it_was_timed_against(upgraded):
    diff = upgraded.get("/v1/packages/tuned/diff", **{"from": "v0.01", "to": "draft:again"}).json()
    assert {round(each["cost_ratio"]) for each in diff["entries"]} == {10}


@pytest.mark.slow
def test_a_build_uses_each_record_or_says_why_it_is_left_behind(upgraded, tmp_path):
    model = tuned_model.save_model(tmp_path / "model.onnx")
    run = upgraded.cli("build", model, "--package", "tuned", *tuned_model.OPTIONS, "--json")
    report = json.loads(run.stdout)
    (other,) = [each for each in report["kernels"] if each["status"] not in ("hit", "migrated")]
    (behind,) = [each for each in report["findings"] if each["code"] == "left_behind"]
    # The sigmoid of 0.2.0 was wrong for large values. The convolution's config is still used.
    assert (other["status"], other["source"]) == ("suggested", "tuned@v0.01 line 4, adapted")
    assert (behind["line"], [each["name"] for each in behind["fields"]]) == (4, ["stages"])
