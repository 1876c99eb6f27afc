"""A long read gives the same answer in a child process, and waits in a bounded queue."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import load
from tests.support.inprocess import serving
from tests.support.pages import judge, twin
from tests.support.servers import wait_until
from tests.support.trials import TARGET, layers, transposed, trial
from tophub_server.api import packages
from tophub_server.core.verdicts import Verdict
from tophub_server.dashboard import exports, why
from tophub_server.dashboard.documents import library
from tophub_server.service.lookups import miss_list
from tophub_server.service.packages import channel
from tophub_server.service.processes import MAX_READS

WHY = load.why_link(load.warnings([transposed(2), transposed(77)], TARGET))
READS = [
    "/v1/packages/p/diff?from=v0.01",
    "/v1/packages/p/diff?from=v0.01&to=draft:d&offset=1&limit=2",
    "/packages/p/diff.csv",
    "/packages/p/diff.json?to=draft:d",
    "/v1/misses?state=all",
    "/misses?format=json",
    f"{WHY}&package=p",
    f"{WHY}&package=p&format=json",
    f"{WHY}&package=absent&format=json",
]


@pytest.fixture(scope="module")
def stocked(tmp_path_factory):
    with serving(f"sqlite:///{tmp_path_factory.mktemp('reads')}/db") as api:
        api.upload("p", layers(3))
        api.upload("p", layers(3, first=4))
        api.post("p/drafts/d", trial(transposed(9)))
        api.lookup("p", TARGET, transposed(77))
        yield api


def take_all_reads_for_long(api, monkeypatch):
    """Gives a list that grows with each read that goes to a child process."""
    for module in (packages, exports, library, channel):
        monkeypatch.setattr(module, "SHORT_READ_RECORDS", 0)
    monkeypatch.setattr(miss_list, "SHORT_READ_MISSES", 0)
    monkeypatch.setattr(why, "SHORT_PASTE_CHARS", 0)
    sent, real = [], api.service.processes.read
    monkeypatch.setattr(api.service.processes, "read", lambda *a: sent.append(a) or real(*a))
    return sent


@pytest.mark.parametrize("path", READS, ids=range(len(READS)))
def test_a_child_process_answers_as_the_server_does(stocked, monkeypatch, path):
    here = stocked.http.get(path)
    sent = take_all_reads_for_long(stocked, monkeypatch)
    there = stocked.http.get(path)
    assert here.status_code == (404 if "absent" in path else 200)
    assert (there.status_code, there.content, len(sent)) == (here.status_code, here.content, 1)


def test_a_child_process_writes_channels_and_lints_versions(stocked, monkeypatch):
    sent = take_all_reads_for_long(stocked, monkeypatch)
    stocked.upload("q", layers(3) + trial(transposed(4), cost=0.0), version="v0.01", force=True)
    assert stocked.channel("q").startswith(layers(3))
    assert stocked.get("/tophub/for/0.19/with/p/llvm_v0.01.log").content == layers(6)
    assert len(sent) == 2
    assert 4 in {f["line"] for f in twin(stocked, "/packages/q/versions/v0.01")["findings"]}
    assert len(sent) == 4


def test_a_child_process_sees_what_has_just_changed(stocked, monkeypatch):
    take_all_reads_for_long(stocked, monkeypatch)

    def status():
        link = load.why_link(load.warnings([transposed(50)], TARGET))
        return stocked.get(f"{link}&package=r&format=json").json()["results"][0]["status"]

    stocked.upload("r", trial(transposed(50)))
    assert status() == "hit"
    judge(stocked, trial(transposed(50)), Verdict("wrong_result", "host", "", engine="legacy"))
    assert status() == "miss"


def test_a_full_queue_refuses_long_reads_and_leaves_the_rest_alone(stocked, monkeypatch):
    sent = take_all_reads_for_long(stocked, monkeypatch)
    processes, go_on = stocked.service.processes, threading.Event()
    real = processes.run

    def held_up(size, *work):
        if size > 1 << 40:
            go_on.wait()
        return real(size, *work)

    monkeypatch.setattr(processes, "run", held_up)
    with ThreadPoolExecutor(MAX_READS + 1) as callers:
        try:
            asked = [callers.submit(stocked.http.get, READS[0]) for _ in range(MAX_READS + 1)]
            [refused] = wait_until(lambda: [a.result() for a in asked if a.done()], "a refusal")
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            assert stocked.upload("large", layers(600)).status_code == 201
            assert stocked.lookup("p", TARGET, transposed(78), count=False)["status"] == "miss"
            assert stocked.get("/v1/packages").json()["packages"]
        finally:
            go_on.set()
    assert sum(each.result().is_success for each in asked) == MAX_READS == len(sent) - 1
