import psutil

from tests.support.servers import Server, wait_until
from tests.support.trials import codes, layers, tensor, trial
from tophub_server.service import processes

LARGE = layers(600)


def test_a_large_log_gives_the_same_version_in_another_process(api, monkeypatch):
    log = LARGE + trial(cost=0.0) + b"oops\n"
    assert len(log) > processes.SMALL_LOG_BYTES

    def publish(package):
        sent = (api.upload(package, log, force=True, **how) for how in ({}, {"version": "v1.0"}))
        return [(each.json()["sha256"], each.json()["findings"]) for each in sent]

    there = publish("a")
    monkeypatch.setattr(processes, "SMALL_LOG_BYTES", len(log))
    assert publish("b") == there
    assert api.get("/tophub/a_v0.01.log").content == LARGE


def test_the_process_knows_the_users_templates_is_replaced_and_ends_with_the_server(tmp_path):
    (tmp_path / "t.toml").write_text('[templates.mine]\nrevisions = [{ arguments = ["data"] }]')
    log = LARGE + trial(["mine", tensor(4)])
    with Server(tmp_path, "--no-starter", templates=tmp_path / "t.toml") as server:
        assert codes(server.upload("p", log).json()) == []
        for child in psutil.Process(server.process.pid).children():
            child.kill()
        assert [server.upload("q", log).status_code for _ in range(2)] == [503, 201]
        children = psutil.Process(server.process.pid).children()
        server.kill()
        wait_until(lambda: not any(map(is_alive, children)), "the parsers to end")


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
