import logging

import pytest
import tvm
import tvm_ffi
from tvm import relax, te
from tvm.s_tir import meta_schedule as ms

from tests.support.layers import assert_computes, conv, function_of
from tests.support.meta_schedule import (
    FUSED,
    LAYER,
    autotvm_line,
    increment,
    reasons,
    same,
    x86_line,
)
from tests.support.servers import Server, free_port
from tests.support.tuning import CPU, GPU, draw, record_of
from tophub_server.autotvm.port.layers import layer
from tophub_server.client import Client
from tophub_server.compiler import records as wire
from tophub_server.integrations.meta_schedule import Database, MissingSchedule


def test_the_best_trial_reaches_another_database_without_a_flush(connect, module, schedules):
    tuner = connect()
    for schedule, cost in zip(schedules, (0.3, 0.1, 0.2), strict=True):
        tuner.commit_tuning_record(record_of(schedule, module, CPU, cost))
    compiler = connect(strict=True)
    schedule = compiler.query_schedule(module, CPU, "main")
    assert same(schedule, schedules[1])
    assert not same(schedule, schedules[0])
    assert_computes(schedule.mod, LAYER, FUSED)
    assert compiler.summary().startswith("1 tuned, 0 ported, 0 missed")


def test_relax_applies_the_stored_schedule_to_its_fused_function(connect, module, schedules):
    connect().commit_tuning_record(record_of(schedules[0], module, CPU))
    with CPU, connect(strict=True):
        applied = relax.get_pipeline("zero")(layer(LAYER, FUSED))
    function = applied["fused_conv2d_add_relu"]
    assert function.attrs["tirx.is_scheduled"]
    assert tvm_ffi.structural_equal(
        function.body, schedules[0].mod["main"].body, map_free_vars=True
    )


def test_a_search_sees_its_own_trials_and_the_stored_best(connect, module, schedules):
    connect().commit_tuning_record(record_of(schedules[0], module, CPU, 0.2))
    database = connect(target=CPU)
    assert database.has_workload(module) and not database.has_workload(increment())
    for schedule, cost in zip(schedules, (1e10, 0.3, 0.4), strict=True):
        database.commit_tuning_record(record_of(schedule, module, CPU, cost))
    top = database.get_top_k(database.commit_workload(module), 2)
    assert [float(record.run_secs[0]) for record in top] == [0.2, 0.3]
    assert len(database) == len(database.get_all_tuning_records()) == 3


def test_an_evolutionary_search_starts_from_the_stored_best(connect, module, schedules):
    connect().commit_tuning_record(record_of(schedules[2], module, CPU))
    search = ms.search_strategy.EvolutionarySearch(
        population_size=4,
        init_measured_ratio=0.5,
        init_min_unmeasured=1,
        genetic_num_iters=0,
        eps_greedy=0.0,
    )
    for database, is_seeded in ((connect(target=CPU), True), (connect(), False)):
        candidates = draw(module, CPU, 8, search, database, seed=2)
        assert any(same(each, schedules[2]) for each in candidates) == is_seeded


def test_a_record_for_another_target_is_not_used(connect, module, schedules):
    tuner = connect(port=False)
    tuner.commit_tuning_record(record_of(schedules[0], module, CPU))
    for database in (tuner, connect(port=False)):
        assert database.query_tuning_record(module, GPU, "main") is None
        assert "only for targets" in reasons(database)


def test_a_record_from_a_larger_gpu_is_skipped(connect):
    schedule = tvm.s_tir.Schedule(increment())
    block, thread = schedule.split(schedule.get_loops("result")[0], [None, 1024])
    schedule.bind(block, "blockIdx.x")
    schedule.bind(thread, "threadIdx.x")
    connect().commit_tuning_record(record_of(schedule, increment(), GPU))
    database = connect()
    small = tvm.target.Target({"kind": "cuda", "arch": "sm_70", "max_num_threads": 256})
    assert database.query_tuning_record(increment(), GPU, "main") is not None
    assert database.query_tuning_record(increment(), small, "main") is None
    assert "max_num_threads is 256" in reasons(database)


def test_a_bad_record_gives_way_to_the_next_best(server, package, connect, module, schedules):
    records = [record_of(s, module, CPU, c) for s, c in zip(schedules, (1, 2, 3), strict=True)]
    workload, first, second, third = wire.stream(records).splitlines(keepends=True)
    first, second = first.replace(b"GetSBlock", b"GetBlock"), second.replace(b'"root"', b'"gone"')
    server.upload(package, workload + first + second + third, version="v0.01").raise_for_status()
    database = connect(strict=True)
    assert same(database.query_schedule(module, CPU, "main"), schedules[2])
    assert database.outcomes[0].source == f"{package}@v0.01 line 3"
    assert "renamed GetBlock to GetSBlock" in reasons(database)
    assert "line 2" in reasons(database) and "gone" in reasons(database)


def test_an_equal_function_whose_blocks_have_other_names_is_a_hit(connect):
    (schedule,) = draw(increment(), CPU)
    schedule.get_sblock("result")
    connect().commit_tuning_record(record_of(schedule, increment(), CPU))
    assert same(connect(strict=True).query_schedule(increment("sum"), CPU, "main"), schedule)


def test_a_module_stored_under_another_functions_hash_is_never_compiled(server, package, connect):
    asked, other = increment(), increment("other", step=2)
    schedule = tvm.s_tir.Schedule(other)
    schedule.parallel(schedule.get_loops("other")[0])
    hashes = (str(tvm_ffi.structural_hash(each)).encode() for each in (other, asked))
    server.upload(package, wire.stream([record_of(schedule, other, CPU)]).replace(*hashes))
    database = connect()
    assert database.query_tuning_record(asked, CPU, "main") is None
    assert "not the function that its hash names" in reasons(database)


def test_a_near_miss_names_output_padding(connect):
    stored, asked = (function_of(conv((1, 4, 8, 8), (4, 8, 3, 3), 2, 1, extra=n)) for n in (0, 1))
    connect().commit_tuning_record(record_of(draw(stored, CPU)[0], stored, CPU))
    database = connect()
    assert database.query_tuning_record(asked, CPU, "deconv") is None
    assert "output_padding: (0, 0) → (1, 1)" in reasons(database)
    assert "another hash" not in reasons(database)


def test_a_database_of_an_older_tvm_is_migrated_and_says_so(data, server, package, connect):
    server.cli("upload", data / "tvm-0.19/samples/metaschedule", "--package", package)
    left, right, k = te.placeholder((32, 32)), te.placeholder((32, 32)), te.reduce_axis((0, 32))
    product = te.compute((32, 32), lambda i, j: te.sum(left[i, k] * right[k, j], k))
    matmul = tvm.IRModule({"main": te.create_prim_func([left, right, product])})
    database = connect()
    assert database.query_tuning_record(matmul, CPU, "matmul") is not None
    assert database.summary().startswith("0 tuned, 1 migrated, 0 ported, 0 missed")
    assert "under another hash, from TVM 0.19.0" in reasons(database)


def test_a_miss_is_logged_and_strict_mode_raises(connect, module, caplog):
    connect().commit_tuning_record(record_of(draw(increment(), CPU)[0], increment(), CPU))
    with caplog.at_level(logging.WARNING, "tophub_server.meta_schedule"):
        assert connect().query_tuning_record(module, CPU, "layer_7") is None
    assert "layer_7: miss" in caplog.text
    with pytest.raises(MissingSchedule, match="fused_conv2d_add_relu"):
        ms.relax_integration.compile_relax(connect(strict=True), layer(LAYER, FUSED), CPU, None)


def test_strict_mode_can_be_for_convolutions_alone(connect, module):
    database = connect(strict="convolutions")
    assert database.query_tuning_record(increment(), CPU, "add") is None
    with pytest.raises(MissingSchedule):
        database.query_tuning_record(module, CPU, "conv")


def test_a_miss_is_ported_without_a_cost_until_it_is_tuned(
    server, package, connect, module, schedules
):
    server.upload(f"{package}-old", x86_line()).raise_for_status()
    database = connect(port=f"{package}-old", strict=True)
    assert database.query_tuning_record(module, CPU, "main").run_secs is None
    assert_computes(database.query_ir_module(module, CPU, "main"), LAYER, FUSED)
    connect().commit_tuning_record(record_of(schedules[0], module, CPU))
    assert same(database.query_schedule(module, CPU, "main"), schedules[0])
    assert [outcome.status for outcome in database.outcomes] == ["ported", "ported", "hit"]


def test_a_published_gpu_record_that_tvm_0_19_misses_is_ported(published):
    database = Database(client=Client(published.url), strict=True)
    deconvolution = conv((1, 128, 144, 64), (128, 32, 3, 3), 2, 1, extra=1)
    schedule = database.query_schedule(function_of(deconvolution, FUSED), GPU, "main")
    assert "threadIdx.x" in schedule.mod.script()
    assert database.outcomes[0].source.startswith("cuda@v0.10")


def test_a_convolution_stored_only_as_winograd_says_so(server, package, connect, module):
    tensors = [["TENSOR", tensor.shape, "float32"] for tensor in (LAYER.data, LAYER.kernel)]
    arguments = [*tensors, [1, 1], [1, 1, 1, 1], [1, 1], "float32"]
    line = autotvm_line("conv2d_nchw_winograd.cuda", arguments, [], target="cuda")
    server.upload(f"{package}-old", line, version="v0.01").raise_for_status()
    database = connect(port=f"{package}-old")
    assert database.query_tuning_record(module, GPU, "main") is None
    assert "Winograd is another algorithm" in reasons(database)


def test_with_the_server_down_tuning_goes_on_and_its_trials_are_used(package, module, schedules):
    database = Database(package, client=Client(f"http://127.0.0.1:{free_port()}", retries=0))
    assert database.query_tuning_record(module, CPU, "main") is None
    assert "cannot reach" in reasons(database)
    database.commit_tuning_record(record_of(schedules[0], module, CPU))
    assert same(database.query_schedule(module, CPU, "main"), schedules[0])


def test_trials_that_could_not_be_sent_go_with_a_later_upload(
    server, package, connect, module, schedules
):
    locked_out = Database(package, client=Client(server.url, "wrong"))
    locked_out.commit_tuning_record(record_of(schedules[0], module, CPU))
    assert not locked_out.flush()
    assert connect().query_tuning_record(module, CPU, "main") is None
    assert connect().flush()
    assert same(connect().query_schedule(module, CPU, "main"), schedules[0])


def test_with_the_server_down_a_build_repeats_from_the_cache(tmp_path, module, schedules):
    with Server(tmp_path, "--no-starter") as server:
        online = Database("team", client=Client(server.url, server.token))
        online.commit_tuning_record(record_of(schedules[0], module, CPU))
        online.query_tuning_record(module, CPU, "main")
    offline = Database("team", client=Client(server.url, retries=0), strict=True)
    assert same(offline.query_schedule(module, CPU, "main"), schedules[0])
    assert "from the cache" in reasons(offline)


def test_what_was_tuned_into_the_service_loads_in_tvms_own_database(
    server, package, connect, module, schedules, tmp_path
):
    connect().commit_tuning_record(record_of(schedules[0], module, CPU))
    assert server.cli("pull", package, "-o", tmp_path).returncode == 0
    pulled = ms.database.JSONDatabase(work_dir=str(tmp_path), allow_missing=False)
    assert same(pulled.query_schedule(module, CPU, "main"), schedules[0])
