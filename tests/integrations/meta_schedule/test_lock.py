import json

import pytest
from tvm.s_tir import meta_schedule as ms

from tests.support.meta_schedule import FUSED, LAYER, increment, same, x86_line
from tests.support.servers import free_port
from tests.support.tuning import CPU, draw, record_of
from tophub_server.autotvm.port.layers import layer
from tophub_server.client import Client
from tophub_server.compiler.rules import config_of
from tophub_server.compiler.rules.cpu.tiles import TileSpace
from tophub_server.integrations.meta_schedule import Database, LockError, MissingSchedule


@pytest.fixture
def lock(tmp_path):
    return tmp_path / "tophub.lock"


@pytest.fixture
def with_another_function(connect):
    connect().commit_tuning_record(record_of(draw(increment(), CPU)[0], increment(), CPU))


def test_a_locked_build_keeps_its_version_after_a_better_record(connect, module, schedules, lock):
    connect().commit_tuning_record(record_of(schedules[0], module, CPU, 0.2))
    connect(lock=lock).query_tuning_record(module, CPU, "main")
    written = lock.read_bytes()
    connect().commit_tuning_record(record_of(schedules[1], module, CPU, 0.1))
    assert same(connect(lock=lock).query_schedule(module, CPU, "main"), schedules[0])
    assert same(connect().query_schedule(module, CPU, "main"), schedules[1])
    assert lock.read_bytes() == written


def test_a_locked_build_fails_when_its_record_is_retired(
    server, package, connect, module, schedules, lock
):
    connect().commit_tuning_record(record_of(schedules[0], module, CPU))
    connect(lock=lock).query_tuning_record(module, CPU, "main")
    Client(server.url, server.token).retire(f"{package}@v0.01", 1, "wrong on large inputs")
    with pytest.raises(LockError, match=r"no longer gets the same.*wrong on large inputs"):
        ms.relax_integration.compile_relax(connect(lock=lock), layer(LAYER, FUSED), CPU, None)


@pytest.mark.usefixtures("with_another_function")
def test_the_packages_that_are_ported_from_are_pinned_too(server, package, connect, module, lock):
    server.upload(f"{package}-old", x86_line()).raise_for_status()
    first = connect(lock=lock, port=f"{package}-old").query_schedule(module, CPU, "main")
    faster = x86_line().replace(b"0.001", b"0.0005").replace(b"true", b"false")
    server.upload(f"{package}-old", faster).raise_for_status()
    assert same(connect(lock=lock, port=f"{package}-old").query_schedule(module, CPU, "m"), first)
    assert not same(connect(port=f"{package}-old").query_schedule(module, CPU, "m"), first)


@pytest.mark.usefixtures("with_another_function")
def test_a_locked_suggestion_keeps_its_config_when_the_rule_changes(
    connect, module, lock, monkeypatch
):
    def config(**options):
        record = connect(suggest=True, **options).query_tuning_record(module, CPU, "main")
        return config_of(record.trace)

    first, pick = config(lock=lock), TileSpace.pick
    monkeypatch.setattr(TileSpace, "pick", lambda space: pick(space).replace(rows=1))
    assert config(lock=lock) == first != config()


@pytest.mark.usefixtures("with_another_function")
def test_a_miss_that_fails_a_strict_build_is_not_locked_in(connect, module, lock):
    with pytest.raises(MissingSchedule):
        connect(lock=lock, strict=True).query_tuning_record(module, CPU, "main")
    assert not lock.exists()


def test_a_locked_build_does_not_go_on_without_answers(package, module, lock):
    database = Database(
        package, client=Client(f"http://127.0.0.1:{free_port()}", retries=0), lock=lock
    )
    with pytest.raises(LockError, match="cannot go on without answers"):
        database.query_tuning_record(module, CPU, "main")


def test_a_lock_for_other_packages_or_a_damaged_one_is_named(connect, lock):
    lock.write_text(json.dumps({"format": 1, "packages": ["a"], "versions": {}, "targets": {}}))
    with pytest.raises(LockError, match="it pins a, and this build asks for ms-"):
        connect(lock=lock)
    lock.write_text('{"format": 1')
    with pytest.raises(LockError, match=r"tophub\.lock: it is not JSON"):
        connect(lock=lock)
