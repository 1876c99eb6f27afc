import json
from dataclasses import replace

import pytest
from tvm.s_tir import meta_schedule as ms

from tests.support.meta_schedule import FUSED, LAYER, increment, same, x86_line
from tests.support.rules import suggest
from tests.support.servers import free_port
from tests.support.tuning import CPU, draw, record_of
from tophub_server.autotvm.port.layers import layer
from tophub_server.client import Client
from tophub_server.compiler import backends
from tophub_server.compiler.rules.cpu.tiles import TileSpace
from tophub_server.compiler.rules.space import config_of
from tophub_server.compiler.splitting import split
from tophub_server.integrations.meta_schedule import (
    Database,
    LockError,
    MissingSchedule,
    compile_model,
)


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


def code_of(database):
    executable = compile_model(layer(LAYER, FUSED), CPU, database)
    return executable.mod.imports[0].inspect_source("s")


@pytest.mark.usefixtures("with_another_function")
@pytest.mark.parametrize("way", ["suggested", "left to compile_model", "adapted", "unscheduled"])
@pytest.mark.slow
def test_a_locked_build_keeps_its_code_when_a_rule_changes(connect, lock, monkeypatch, way):
    if way == "adapted":
        larger = replace(LAYER, data=replace(LAYER.data, shape=(2, *LAYER.data.shape[1:])))
        for kernel in split(layer(larger, FUSED), CPU).kernels:
            record = record_of(suggest(kernel.module, CPU).schedule, kernel.module, CPU)
            connect().commit_tuning_record(record)
    options = {"suggest": way != "left to compile_model"}
    with monkeypatch.context() as patch:
        if way == "unscheduled":
            patch.setattr(backends, "BACKENDS", [replace(backends.CPU, rules=())])
        database = connect(lock=lock, **options)
        first, written = code_of(database), lock.read_bytes()
    assert ("adapted" in database.summary()) == (way == "adapted")

    fit = TileSpace.fit
    monkeypatch.setattr(TileSpace, "fit", lambda *given: replace(fit(*given), rows=1))
    # A record is adapted in a child, which would not see that change.
    monkeypatch.setattr("tophub_server.compiler.adaptation.is_nearby", lambda *_: False)
    assert code_of(connect(lock=lock, **options)) == first != code_of(connect(**options))
    assert lock.read_bytes() == written


@pytest.mark.usefixtures("with_another_function")
def test_a_lock_that_holds_a_config_is_applied_and_then_holds_its_trace(connect, module, lock):
    def config():
        database = connect(suggest=True, lock=lock)
        return config_of(database.query_tuning_record(module, CPU, "main").trace)

    held, document = config().replace(rows=1), json.loads(lock.read_text())
    (entry,) = (each for each in document["targets"].values() if each["configs"])
    entry["configs"] = dict.fromkeys(entry["configs"], held.to_json())
    lock.write_text(json.dumps(document))
    assert config() == held == config()
    assert "GetSBlock" in lock.read_text()


def test_retiring_a_locked_record_of_tvms_own_function_fails_a_whole_build(
    server, package, connect, module, schedules, lock
):
    connect().commit_tuning_record(record_of(schedules[0], module, CPU))
    code_of(connect(lock=lock))
    written = lock.read_bytes()
    Client(server.url, server.token).retire(f"{package}@v0.01", 1, "wrong on large inputs")
    with pytest.raises(LockError, match="wrong on large inputs"):
        code_of(connect(lock=lock))
    assert lock.read_bytes() == written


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
