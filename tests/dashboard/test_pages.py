"""What holds for every page: its twin, its links, its policy, and its errors."""

import pytest

from tests.support.inprocess import serving
from tests.support.pages import Page, judge, page, store, twin
from tests.support.servers import wait_until
from tests.support.trials import TARGET, layers, tensor, transposed, trial
from tophub_server.core.verdicts import Verdict
from tophub_server.dashboard.documents import derived

MARKUP = "\"'><blink/x=`<blink>`>"
BROWSER = {"accept": "text/html"}


def crawl(api, *starts):
    """Every page that links lead to."""
    waiting, seen = list(starts), {}
    while waiting:
        path = waiting.pop().partition("#")[0]
        if path and path not in seen:
            seen[path] = response = api.get(path)
            if response.headers["content-type"].startswith("text/html"):
                links = Page(response.text).links
                waiting += [a for a in links if not a.startswith(("/openapi.json", "/login"))]
    return {
        path: r for path, r in seen.items() if r.headers["content-type"].startswith("text/html")
    }


def test_every_link_works_and_every_page_has_a_twin_a_policy_and_no_injected_markup(api):
    target = f"llvm -model='{MARKUP[2:]}'"
    workload = [MARKUP, tensor(1, MARKUP, dtype=MARKUP), MARKUP]
    old, new = (trial(workload, c, target, entity=[[MARKUP, "ot", f"{MARKUP}{c}"]]) for c in (2, 1))
    api.upload("team", old, message=MARKUP)
    api.upload("team", new, message=MARKUP)
    api.http.post("/v1/packages/team/versions/v0.01/yank", json={"reason": MARKUP})
    judge(api, new, Verdict("illegal", "static", MARKUP, {MARKUP: MARKUP}, device=MARKUP))
    api.lookup("team", target, [*workload, MARKUP])
    api.post(
        "team/drafts/next", trial(workload, 0.5, target, entity=[[MARKUP, "ot", 1]]), message=MARKUP
    )
    assert twin(api, "/packages/team")["versions"][1]["yanked"] == MARKUP

    pages = crawl(api, "/")

    assert {path.partition("?")[0] for path in pages} >= {
        *("/records", "/why", "/misses", "/jobs", "/packages/team", "/packages/team/diff"),
        *("/tuning", "/docs", "/packages/team/drafts/next", "/packages/team/devices"),
        *("/packages/team/versions/v0.01", "/packages/team/versions/v0.02/lines/1"),
    }
    for path, response in pages.items():
        shown = Page(response.text)
        assert not {"blink", "script", "style"} & {tag for tag, _ in shown.elements}, path
        assert "default-src 'none'" in response.headers["content-security-policy"]
        assert isinstance(api.get(shown.link("alternate")).json(), dict)
    assert MARKUP in Page(pages["/packages/team"].text).text


@pytest.mark.parametrize("name", ["ansor03_cuda_resnet18.json", "autotvm01_tx2_arm.log", "ms"])
def test_the_pages_show_logs_of_every_format(api, data, name):
    if name == "ms":
        folder = data / "wild/ms_cuda_a100_resnet34"
        files = (folder / f"database_{part}.json" for part in ("workload", "tuning_record"))
        log = b"\n".join(file.read_bytes().strip() for file in files)
    else:
        log = (data / "wild" / name).read_bytes()
    store(api, "wild", trial(), log)
    first = twin(api, "/records")["records"][0]
    record = f"/packages/wild/versions/v0.02/lines/{first['line']}"
    for path in ("/packages/wild", "/packages/wild/diff", "/records", record):
        assert first["device"] in page(api, path).text


@pytest.mark.parametrize("cost", [0.0, 5e-324, 1e-300, 1e8])
def test_an_extreme_cost_breaks_no_page(api, cost):
    store(api, "team", trial(cost=1.0), trial(cost=cost))
    for query in ({}, {"from": "v0.02", "to": "v0.01"}):
        assert "changed" in page(api, "/packages/team/diff", **query).text
    assert "1 s" in page(api, "/packages/team/versions/v0.02/lines/1").text


def test_empty_pages_say_what_to_do_next(api):
    advice = {"/": "tophub upload", "/records": "Clear the", "/misses": "paste", "/jobs": "curl"}
    for path, text in advice.items():
        assert text in page(api, path).text


def test_errors_are_pages_for_people_and_problem_documents_for_programs(api):
    store(api, "team", trial())
    for path, status, text in (
        ("/packages/tame", 404, "this server has team"),
        ("/packages/team/diff?from=v0.09", 404, "Versions of team"),
        ("/packages/team/diff?from=<blink>", 422, "'<blink>' is no version"),
        ("/packages/team/diff?kind=worse", 422, "there are lost, slower"),
        (f"/packages/team/versions/v0.01/lines/{10**30}", 404, "its last is on line 1"),
        ("/packages/team/drafts/none", 404, "team has no draft"),
        ("/packages/team/devices?target=%7B", 422, "target"),
        ("/misses/7", 404, "is no miss"),
        ("/tuning/7", 404, "no tuning job"),
        ("/records?shape=big", 422, "write it like 64x56x56"),
        ("/records?verdict=fine", 422, "one of correct"),
        ("/records?package=%00", 422, "no package name"),
        ("/misses?page=0", 422, "page"),
        ("/jobs/7", 404, "no validation job"),
    ):
        response = api.http.get(path)
        assert (response.status_code, text in Page(response.text).text) == (status, True), path
        assert response.headers["content-type"].startswith("text/html")
        as_json = api.http.get(f"{path}{'&' if '?' in path else '?'}format=json")
        assert as_json.json()["status"] == status
    assert "All packages" in api.http.get("/elsewhere", headers=BROWSER).text
    assert "GET" in api.http.post("/records").headers["allow"]
    for path in ("/v1/packages/tame", "/tophub/tame_v0.01.log"):
        assert api.http.get(path, headers=BROWSER).json()["status"] == 404


def test_pages_stay_out_of_the_openapi_document(api):
    paths = api.get("/openapi.json").json()["paths"]
    assert {path.split("/")[1] for path in paths} == {"v1", "tophub", "healthz", "metrics"}


def test_next_links_walk_each_list_once_and_keep_its_filter(api):
    store(api, "team", layers(60), layers(60, cost=0.02), *(trial(cost=n) for n in range(1, 11)))
    queries = [{"target": TARGET, "workload": transposed(batch=n)} for n in range(2, 54)]
    api.http.post("/v1/lookup", json={"package": "team", "queries": queries})
    for path, name, total in (
        ("/packages/team/diff?from=v0.01&to=v0.02&kind=slower", "entries", 60),
        ("/records?package=team&version=v0.01", "records", 60),
        ("/packages/team", "versions", 12),
        ("/misses", "misses", 52),
    ):
        first = page(api, path)
        second = page(api, first.link("next").partition("#")[0])
        lists = [api.get(each.link("alternate")).json()[name] for each in (first, second)]
        assert second.link("next") is None
        assert first.link("next").partition("#")[2] in (e.get("id") for _, e in second.elements)
        assert len({str(item) for items in lists for item in items}) == total
        assert sum(map(len, lists)) == total
        past = api.get(first.link("alternate") + "&page=99").json()
        assert past[name] == lists[1]


def test_a_large_version_is_read_in_the_background_while_its_page_reloads(api, monkeypatch):
    monkeypatch.setattr(derived, "SHORT_READ_RECORDS", 2)
    store(api, "team", layers(3), layers(3) + trial(transposed(9, None)))

    early = api.get("/packages/team")
    assert "refresh" in early.headers
    assert "Stop reloading" in early.text

    wait_until(lambda: not twin(api, "/packages/team")["pending"], "the survey")
    assert "refresh" not in api.get("/packages/team").headers
    document = twin(api, "/packages/team")
    assert (document["newest"]["keys"]["missed"], document["versions"][0]["diff"]["added"]) == (
        1,
        1,
    )


def test_a_waiting_job_shows_its_progress_and_its_page_can_be_paused(tmp_path, redis_url):
    with serving(f"sqlite:///{tmp_path}/jobs.db", broker=redis_url) as api:
        store(api, "team", layers(2))
        job = api.http.post("/v1/packages/team/versions/v0.01/validations").json()
        for path in ("/jobs", f"/jobs/{job['id']}"):
            assert "0 of 2" in page(api, path).text
            assert "refresh" in api.get(path).headers
            assert "refresh" not in api.get(path, paused=1).headers


def test_a_package_whose_versions_are_all_yanked_still_has_pages(api):
    store(api, "team", trial())
    api.http.post("/v1/packages/team/versions/v0.01/yank", json={"reason": "wrong board"})
    assert "every version is yanked" in page(api, "/").text
    assert "wrong board" in page(api, "/packages/team").text


def test_the_style_sheet_is_cached_only_under_the_address_of_its_content(api):
    address = page(api, "/").link("stylesheet")
    assert "immutable" in api.get(address).headers["cache-control"]
    assert api.get(address + "0").headers["cache-control"] == "no-cache"
    assert api.http.get("/static/..%2Fassets.py").status_code == 404
