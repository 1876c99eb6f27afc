"""Which packages a `Database` reads, what it says of one that is absent, and what it lists."""

import logging

import pytest
import tvm
import tvm_ffi
from tvm.s_tir import meta_schedule as ms

from tests.support.layers import assert_computes, conv, function_of
from tests.support.meta_schedule import FUSED, LAYER, increment, reasons, same
from tests.support.tuning import CPU, draw, record_of
from tophub_server.autotvm.port.layers import layer
from tophub_server.client import Client
from tophub_server.compiler import records as wire
from tophub_server.integrations.meta_schedule import Database, MissingSchedule


@pytest.fixture
def client(server):
    return Client(server.url, server.token)


def is_listed(client, module):
    asked = ["meta_schedule", str(tvm_ffi.structural_hash(module))]
    return any(miss["workload"] == asked for miss in client.misses(limit=1000)["misses"])


@pytest.mark.parametrize(
    "pair",
    [
        ("aws/cpu/c5.large", "aws/cpu/c5.12xlarge"),
        ({"kind": "llvm"}, {"kind": "llvm", "mtriple": "aarch64-linux-gnu"}),
    ],
)
def test_each_device_gets_its_own_record_whichever_is_cheaper(connect, module, schedules, pair):
    targets = [tvm.target.Target(each) for each in pair]
    for target, schedule, cost in zip(targets, schedules, (0.3, 0.1), strict=False):
        connect().commit_tuning_record(record_of(schedule, module, target, cost))
    database = connect()
    for target, schedule in zip(targets, schedules, strict=False):
        assert same(database.query_schedule(module, target, "main"), schedule)
    assert [outcome.fit for outcome in database.outcomes] == ["own", "own"]


def test_of_several_packages_the_first_answers_and_takes_the_trials(
    client, package, module, schedules
):
    first, second = f"{package}-a", f"{package}-b"
    Database(second, client=client).commit_tuning_record(record_of(schedules[0], module, CPU, 0.1))
    both = Database([first, second], client=client)
    assert same(both.query_schedule(module, CPU, "main"), schedules[0])
    both.commit_tuning_record(record_of(schedules[1], module, CPU, 0.5))
    later = Database([first, second], client=client)
    assert same(later.query_schedule(module, CPU, "main"), schedules[1])
    assert later.outcomes[0].source == f"{first}@v0.01 line 1"


def test_a_bad_record_does_not_hide_the_same_line_of_the_next_package(
    client, package, module, schedules
):
    streams = [wire.stream([record_of(schedule, module, CPU)]) for schedule in schedules]
    client.upload(f"{package}-a", streams[0].replace(b'"root"', b'"gone"'))
    client.upload(f"{package}-b", streams[1])
    database = Database([f"{package}-a", f"{package}-b"], client=client)
    assert same(database.query_schedule(module, CPU, "main"), schedules[1])
    assert f"{package}-a@v0.01 line 1" in reasons(database)


def test_a_package_that_does_not_exist_is_warned_of_once(connect, package, caplog):
    database = connect()
    with caplog.at_level(logging.WARNING, "tophub_server.meta_schedule"):
        for step in (1, 2, 3):
            assert database.query_tuning_record(increment(step=step), CPU, "add") is None
    assert caplog.text.count(f"no package {package}") == 1
    assert database.summary().count(f"no package {package}") == 1


@pytest.mark.parametrize("suggest", [False, True])
def test_in_strict_mode_a_package_that_does_not_exist_is_an_error(connect, package, suggest):
    with pytest.raises(MissingSchedule, match=f"no package {package}"):
        connect(strict=True, suggest=suggest).query_tuning_record(increment(), CPU, "add")


def test_a_pinned_version_that_is_absent_is_an_error(client, package, connect, module, schedules):
    connect().commit_tuning_record(record_of(schedules[0], module, CPU))
    database = Database(f"{package}@v0.99", client=client)
    with pytest.raises(MissingSchedule, match=r"v0\.99"):
        ms.relax_integration.compile_relax(database, layer(LAYER, FUSED), CPU, None)


@pytest.mark.parametrize(
    ("step", "is_named", "suggest"), [(101, False, False), (102, True, False), (103, True, True)]
)
def test_a_miss_is_listed_with_no_package_with_a_new_one_and_when_suggested(
    client, package, step, is_named, suggest
):
    module = increment(step=step)
    database = Database(package if is_named else None, client=client, suggest=suggest)
    assert not database.has_workload(module) and not is_listed(client, module)
    assert (database.query_tuning_record(module, CPU, "add") is not None) == suggest
    assert is_listed(client, module)


def test_a_record_of_an_anchor_block_database_serves_whatever_is_fused(
    server, client, package, connect, tmp_path
):
    convolution = conv((1, 4, 8, 8), (12, 4, 3, 3), padding=1)
    tuned, fused = function_of(convolution, ("relu",)), function_of(convolution, FUSED)
    theirs = ms.database.JSONDatabase(work_dir=str(tmp_path), module_equality="anchor-block")
    trace = draw(tuned, CPU)[0].trace
    theirs.commit_tuning_record(
        ms.database.TuningRecord(trace, theirs.commit_workload(tuned), [1e-3], CPU)
    )
    assert server.cli("upload", tmp_path, "--package", package).returncode == 0

    database = connect(strict=True)
    for module, epilogue in ((tuned, ("relu",)), (fused, FUSED)):
        scheduled = database.query_ir_module(module, CPU, "main")
        assert "T.parallel" in scheduled.script()
        assert_computes(scheduled, convolution, epilogue)
        assert (database.outcomes[-1].status, database.outcomes[-1].reasons) == ("hit", ())
        assert not is_listed(client, module)


def test_eighteen_trials_into_a_draft_and_a_promotion_make_one_version(
    client, package, connect, module
):
    tuner, drawn = connect(draft="nightly"), draw(module, CPU, 18)
    assert tuner.query_tuning_record(module, CPU, "main") is None
    for number, schedule in enumerate(drawn):
        tuner.commit_tuning_record(record_of(schedule, module, CPU, cost=0.5 - number / 100))
    assert tuner.flush()

    for reader in (connect(draft="nightly"), Database(f"{package}@draft:nightly", client=client)):
        assert same(reader.query_schedule(module, CPU, "main"), drawn[-1])
        assert reader.outcomes[0].source.startswith(f"{package}@draft:nightly")
    assert connect().query_tuning_record(module, CPU, "main") is None

    assert client.promote(package, "nightly")["version"] == "v0.01"
    assert same(connect().query_schedule(module, CPU, "main"), drawn[-1])


def test_a_draft_lies_over_the_newest_version(connect, module, schedules):
    connect().commit_tuning_record(record_of(schedules[0], module, CPU))
    assert same(connect(draft="new").query_schedule(module, CPU, "main"), schedules[0])
    (schedule,) = draw(increment(), CPU)
    schedule.get_sblock("result")
    connect(draft="new").commit_tuning_record(record_of(schedule, increment(), CPU))
    database = connect(draft="new", strict=True)
    assert same(database.query_schedule(module, CPU, "main"), schedules[0])
    # Its blocks have other names, so the module has to be read from the draft.
    assert same(database.query_schedule(increment("sum"), CPU, "main"), schedule)


@pytest.mark.parametrize(
    ("named", "options"), [(None, {}), ("team@v0.01", {}), ("team", {"lock": "tophub.lock"})]
)
def test_a_draft_needs_a_package_and_cannot_be_pinned(named, options):
    with pytest.raises(ValueError, match="draft"):
        Database(named, draft="nightly", **options)
