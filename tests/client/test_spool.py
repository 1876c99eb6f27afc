import pytest

from tests.support.client_logs import new_package, query, trial
from tests.support.faulty import HANG_UP, reply
from tophub_server.client import Client, Spool


@pytest.fixture
def spool(proxy, server, tmp_path):
    """Each call stands for another process."""

    def make(package, folder=tmp_path, **options):
        client = Client(proxy.url, server.token, cache=False, retries=0)
        return Spool(client, package, folder=folder, **options)

    return make


@pytest.mark.parametrize("fault", [HANG_UP, reply(503), reply(401), reply(200, b"<html>")])
def test_pieces_outlive_a_failure_and_their_process_and_make_one_version(
    spool, proxy, fault, caplog
):
    name = new_package()
    first = spool(name)
    first.add(trial(1).rstrip())
    first.add(trial(2))
    proxy.script = [fault]
    assert first.send() is None
    assert str(first.folder) in caplog.text
    second = spool(name)
    assert len(second) == 2
    version = second.send()
    assert (version["version"], version["records"], len(first)) == ("v0.01", 2, 0)


def test_a_server_that_just_failed_is_left_alone_unless_one_insists(spool, proxy):
    waiting = spool(new_package())
    waiting.add(trial(1))
    proxy.script = [HANG_UP]
    assert [waiting.send(insist=False) for _ in range(3)] == [None] * 3
    assert len(proxy.requests) == 1
    assert waiting.send()["records"] == 1


def test_a_refused_piece_is_kept_aside_and_holds_up_no_other(spool, caplog):
    waiting = spool(new_package())
    for piece in (trial(1), b"nonsense\n", trial(2), trial(3)):
        waiting.add(piece)
    assert (waiting.send()["records"], len(waiting)) == (3, 0)
    (refused,) = (waiting.folder / "refused").iterdir()
    assert refused.read_bytes() == b"nonsense\n"
    assert str(refused) in caplog.text


def test_a_log_that_is_refused_throughout_costs_a_bounded_number_of_requests(spool, proxy):
    waiting, pieces = spool("team"), [trial(size) for size in range(100)]
    for piece in pieces:
        waiting.add(piece)
    proxy.fault = reply(422)
    assert (waiting.send(), len(waiting), len(proxy.requests)) == (None, 0, 63)
    kept = sorted((waiting.folder / "refused").iterdir())
    assert b"".join(path.read_bytes() for path in kept) == b"".join(pieces)


def test_pieces_go_only_to_their_own_package_and_model(spool, proxy):
    name = new_package()
    spool(name, model="board").add(trial(1))
    assert spool(name).send() is spool(new_package(), model="board").send() is None
    assert proxy.requests == []
    assert spool(name, model="board").send()["records"] == 1


@pytest.mark.parametrize("name", [{"model": "RTX 3090"}, {"model": "-x"}, {"draft": "a/b"}])
def test_a_name_that_the_server_would_refuse_is_refused_at_once(spool, name):
    with pytest.raises(ValueError, match=r"is no (device|draft) name"):
        spool("team", **name)


def test_a_piece_goes_to_the_draft_that_it_was_spooled_for(spool, server):
    name = new_package()
    server.upload(name, trial(1)).raise_for_status()
    spool(name, draft="night").add(trial(2))
    assert spool(name).send() is spool(name, draft="day").send() is None
    assert spool(name, draft="night").send() is not None
    assert server.get(f"/v1/packages/{name}").json()["newest"] == "v0.01"
    assert server.lookup(f"{name}@draft:night", **query(2))["status"] == "hit"


def test_without_a_usable_folder_the_trials_are_still_sent(spool, tmp_path):
    (tmp_path / "file").touch()
    waiting = spool(new_package(), folder=tmp_path / "file")
    waiting.add(trial(1))
    assert (waiting.send()["records"], len(waiting)) == (1, 0)
