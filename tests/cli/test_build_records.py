"""A build runs each stored record before it trusts it, and says which it gave up."""

import json
import uuid

import numpy as np
import onnx
import pytest
import tvm
from tvm import te
from tvm.s_tir import meta_schedule as ms

from tests.support import stored_traces as stored
from tests.support.onnx_models import parse
from tests.support.servers import Server
from tests.support.tuning import CPU, GPU, record_of
from tophub_server.client import Client, ServerError
from tophub_server.compiler import frontend, running, stock, targets, traces
from tophub_server.compiler.kernels import Kernel
from tophub_server.compiler.splitting import split
from tophub_server.core.registry import BUILTIN
from tophub_server.formats import log
from tophub_server.integrations.meta_schedule import Database, LockError, compile_model
from tophub_server.sources import checks
from tophub_server.validation.case import ValidationOptions
from tophub_server.validation.engines.meta_schedule import validate
from tophub_server.validation.triage import prepare

pytestmark = pytest.mark.usefixtures("records_win")

HERE = targets.resolve()


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TOPHUB_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def client(server):
    return Client(server.url, server.token)


@pytest.fixture
def package():
    return f"records-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def product(tmp_path):
    """Gives the file of a model, and its one function."""

    def product(depth=64, rows=64):
        path = tmp_path / f"product-{rows}-{depth}.onnx"
        inputs = f"float[{rows},{depth}] a, float[{depth},64] b"
        onnx.save(parse(f"g ({inputs}) => (float[{rows},64] y) {{ y = MatMul(a, b) }}"), path)
        (kernel,) = split(frontend.load(path, {}).module, HERE).kernels
        return path, kernel.module

    return product


def built(build, path, package):
    """The source of the one kernel of a checked build, and its warnings by code."""
    done = build(path, "--package", package, "--json")
    assert done.returncode == 0, done.stderr
    document = json.loads(done.stdout)
    assert document["check"]["fault"] is None
    warnings = {f["code"]: f["message"] for f in document["findings"] if f["severity"] == "warning"}
    return document["kernels"][0]["source"], warnings


def result_for(client, source, module):
    kernel = Kernel(module, HERE)
    query = {"target": kernel.target_text, "workload": ["meta_schedule", kernel.hash]}
    return client.lookup([query], package=source, count=False)[0]


def test_a_wrong_record_gives_way_is_named_and_with_a_token_is_refuted(
    build, client, server, package, product, monkeypatch
):
    path, module = product()
    client.import_log(
        package, "v0.01", stored.log_of(module, HERE, stored.transposing, stored.sound)
    )
    source, warnings = built(build, path, package)
    assert source == f"{package}@v0.01 line 2"
    assert f"{package}@v0.01 line 1 was given up" in warnings["wrong_record"]
    assert "not reported" in warnings["wrong_record"]
    assert result_for(client, package, module)["source"]["line"] == 1

    monkeypatch.setattr(checks, "_attempt", lambda *_: pytest.fail("a record was run again"))
    monkeypatch.setenv("TOPHUB_TOKEN", client.create_token(package, ["another"])["token"])
    assert "not reported: the token" in build(path, "--package", package).stdout
    monkeypatch.setenv("TOPHUB_TOKEN", server.token)
    assert "reported, and is no longer served" in built(build, path, package)[1]["wrong_record"]
    assert result_for(client, package, module)["source"]["line"] == 2
    assert "wrong_result (device)" in client.refuted(package)[0]["message"]


def test_a_record_that_unrolls_a_product_wholly_is_given_up_and_not_refuted(
    build, client, server, package, product, monkeypatch
):
    monkeypatch.setenv("TOPHUB_RECORD_SECONDS", "1")
    monkeypatch.setenv("TOPHUB_TOKEN", server.token)
    path, module = product()
    client.upload(package, stored.log_of(module, HERE, stored.unrolling))
    for _ in range(2):
        source, warnings = built(build, path, package)
        assert source.startswith("rule: ")
        assert "line 1 was given up: it takes over 1 s" in warnings["stalled_record"]
    assert [each["verdict"] for each in result_for(client, package, module)["verdicts"]] == [
        "timeout"
    ]


def test_a_record_of_tvms_own_function_is_named_though_that_function_is_then_rewritten(
    build, client, package, tmp_path
):
    path = tmp_path / "tanh.onnx"
    onnx.save(parse("g (float[8,8] x) => (float[8,8] y) { y = Tanh(x) }"), path)
    *_, fused = stock.stages(frontend.load(path, {}).module, HERE)
    (function,) = (f for f in fused.functions.values() if isinstance(f, tvm.tirx.PrimFunc))
    client.upload(
        package, stored.log_of(Kernel.of(function, HERE).module, HERE, stored.transposing)
    )
    assert f"{package}@v0.01 line 1" in built(build, path, package)[1]["wrong_record"]


def test_a_fault_after_adapting_is_reported_and_refutes_nothing(
    build, client, server, package, product, monkeypatch
):
    def folding(schedule, block):
        """It changes nothing where there are only 64 columns."""
        schedule.transform_layout(block, ("read", 0), lambda i, k: (i + k // 64 * 64, k % 64))

    monkeypatch.setenv("TOPHUB_TOKEN", server.token)
    path, module = product()
    client.upload(package, stored.log_of(module, HERE, folding))
    source, warnings = built(build, product(depth=128)[0], package)
    assert source.startswith("rule: ")
    assert "line 1, adapted was given up" in warnings["wrong_record"]
    (verdict,) = result_for(client, package, module)["verdicts"]
    assert (verdict["verdict"], "another function" in verdict["reason"]) == ("unsupported", True)
    assert built(build, path, package) == (f"{package}@v0.01 line 1", {})


@pytest.mark.parametrize("steps", [stored.narrowing, stored.unguarded])
@pytest.mark.parametrize("depth", [64, 72])
def test_a_forbidden_trace_from_an_older_server_or_the_cache_is_not_replayed(
    build, client, package, product, monkeypatch, steps, depth
):
    module = product()[1]
    client.upload(package, stored.log_of(module, HERE, stored.sound))
    trace, lookup = traces.to_json(stored.scheduled(module, steps).trace), Client.lookup

    def as_without_a_gate(*arguments, **options):
        results = lookup(*arguments, **options)
        for each in (*results, *results[0]["nearby"]):
            if each["record"]:
                each["record"]["tuning_record"][0] = trace
        return results

    monkeypatch.setattr(Client, "lookup", as_without_a_gate)
    source, warnings = built(build, product(depth)[0], package)
    assert source.startswith("rule: ")
    assert f"{package}@v0.01 line 1" in warnings["forbidden_instruction"]


def test_a_module_under_another_functions_hash_is_refused(build, client, package, product):
    (path, module), other = product(), product(depth=8)[1]
    client.upload(f"{package}-honest", stored.log_of(module, HERE, stored.sound))
    assert built(build, path, f"{package}-honest")[1] == {}
    forged = stored.under_the_hash_of(stored.log_of(other, HERE, stored.sound), other, module)
    client.upload(package, forged)
    source, warnings = built(build, path, package)
    assert source.startswith("rule: ")
    assert "not the function that its hash names" in warnings["wrong_record"]

    database = log.read([forged])
    verdict = validate(
        prepare(database.records[0], ValidationOptions(), database.modules, BUILTIN).case
    )
    assert (verdict.verdict, verdict.code) == ("illegal", "hash_mismatch")


def test_a_pinned_version_with_a_revoked_token_is_an_error(tmp_path, build, product, monkeypatch):
    path, module = product()
    with Server(tmp_path / "server", "--no-starter", closed_reads="true") as server:
        admin = Client(server.url, server.token)
        admin.upload("team", stored.log_of(module, HERE, stored.sound))
        monkeypatch.setenv("TOPHUB_URL", server.url)
        monkeypatch.setenv("TOPHUB_TOKEN", admin.create_token("ci")["token"])
        assert built(build, path, "team@v0.01") == ("team@v0.01 line 1", {})
        admin.revoke_token("ci")
        done = build(path, "--package", "team@v0.01", "-o", "model.so")
    assert done.returncode == 2 and "team@v0.01 cannot be read" in done.stderr
    assert not (tmp_path / "model.so").exists()


def test_compile_model_gives_up_a_wrong_record_of_tvms_own_database(product, caplog):
    path, module = product()
    database = ms.database.MemoryDatabase()
    database.commit_workload(module)
    database.commit_tuning_record(
        record_of(stored.scheduled(module, stored.transposing), module, HERE)
    )
    executable = compile_model(frontend.load(path, {}).module, HERE, database, check=False)
    a, b = np.random.default_rng(0).integers(0, 4, (2, 64, 64)).astype("float32")
    assert np.array_equal(running.Run(executable, [a, b]).outputs()[0], a @ b)
    assert "the record of MemoryDatabase was given up" in caplog.text


def test_a_lock_file_is_held_to_the_allow_list(client, package, product, tmp_path):
    module, lock = product()[1], tmp_path / "tophub.lock"
    other = product(depth=8)[1]
    client.upload(package, stored.log_of(other, HERE, stored.sound))
    Database(package, client=client, suggest=True, lock=lock).query_tuning_record(module, HERE, "y")
    document = json.loads(lock.read_text())
    configs = document["targets"][Kernel(module, HERE).target_text]["configs"]
    trace = traces.to_json(stored.scheduled(module, stored.narrowing).trace)
    configs[Kernel(module, HERE).hash]["trace"] = json.dumps(trace)
    lock.write_text(json.dumps(document))
    with pytest.raises(LockError, match="UnsafeSetDType"):
        Database(package, client=client, suggest=True, lock=lock).query_tuning_record(
            module, HERE, "y"
        )


def check_of(module, target, steps):
    trace = traces.to_json(stored.scheduled(module, steps).trace)
    return checks.RecordChecks().of(Kernel(module, target), checks.StoredTrace(trace))


def module_of(*tensors):
    return tvm.IRModule({"main": te.create_prim_func(list(tensors))})


def test_a_target_that_cannot_run_here_is_checked_as_far_as_it_can_be_and_says_how(product):
    def bound(schedule, block):
        rows, columns, _ = schedule.get_loops(block)
        schedule.bind(rows, "blockIdx.x")
        schedule.bind(columns, "threadIdx.x")

    module = product()[1]
    riscv = tvm.target.Target({"kind": "llvm", "mtriple": "riscv64-linux-gnu"})
    for target, steps, how in (
        (riscv, stored.sound, "for this processor"),
        (GPU, bound, "emulator"),
    ):
        (finding,) = check_of(module, target, steps).findings("line 1")
        assert (finding.code, how in finding.message) == ("record_checked", True)
    wrong = check_of(module, GPU, lambda *at: (stored.transposing(*at), bound(*at)))
    assert (wrong.trace, wrong.verdict.code, wrong.verdict.evidence) == (
        None,
        "outputs_differ",
        "emulated",
    )


@pytest.mark.parametrize("dtype", ["int64", "uint8"])
def test_indices_into_a_table_of_one_row_and_divisors_are_valid(dtype):
    def copying(schedule, block):
        schedule.cache_read(block, 0, "global")

    table, ids = te.placeholder((1, 8)), te.placeholder((16,), dtype)
    rows = te.compute((16, 8), lambda i, j: table[ids[i], j])
    quotients = te.compute((16,), lambda i: te.const(100, dtype) // ids[i])
    for module in (module_of(table, ids, rows), module_of(ids, quotients)):
        assert check_of(module, CPU, copying).verdict.verdict == "correct"


def test_a_sum_that_rounds_to_another_step_in_another_order_is_kept():
    def reordered(schedule, block):
        schedule.rfactor(schedule.split(schedule.get_loops(block)[-1], [None, 16])[1], 0)

    data, k = te.placeholder((4096, 64)), te.reduce_axis((0, 64))
    sums = te.compute((4096,), lambda i: te.sum(data[i, k] * 1.7, k))
    steps = te.compute((4096,), lambda i: te.sin(te.floor(sums[i] * 1000)))
    check = check_of(module_of(data, steps), CPU, reordered)
    assert check.trace is not None and check.verdict.verdict in ("correct", "unsupported")


def test_a_replay_that_does_not_end_is_given_up(product, monkeypatch):
    monkeypatch.setenv("TOPHUB_RECORD_SECONDS", "0.2")
    endless = [
        ["GetSBlock", [], ["matmul", "main"], ["b"]],
        *[["AddUnitLoop", ["b"], [], ["l"]]] * 9999,
    ]
    check = checks.RecordChecks().of(Kernel(product()[1], CPU), checks.StoredTrace([endless, []]))
    assert (check.trace, check.verdict.fields) == (None, {"step": "replay"}), check.verdict


def test_a_record_that_kills_its_process_is_given_up():
    def overflowing(schedule, block):
        schedule.storage_align(schedule.cache_read(block, 0, "global"), 0, 0, 2**30, 0)

    data = te.placeholder((4, 4))
    module = module_of(data, te.compute((4, 4), lambda i, j: data[j, i] + 1))
    (finding,) = check_of(module, CPU, overflowing).findings("line 1")
    assert (finding.code, "SIGSEGV" in finding.message) == ("wrong_record", True)


def test_a_report_needs_the_records_own_trace_and_a_run_to_refute(client, package, product):
    module = product()[1]
    client.upload(package, stored.log_of(module, HERE, stored.sound))
    trace = result_for(client, package, module)["record"]["tuning_record"][0]
    seen = {"code": "outputs_differ", "evidence": "host", "reason": "it differs"}
    drafter = client.create_token(package, [package], drafts_only=True)["token"]
    for token, status in ((None, 401), (drafter, 403)):
        with pytest.raises(ServerError) as refusal:
            Client(client.url, token).report(package, 1, trace, seen, own_function=True)
        assert refusal.value.status == status
    for line, sent, words in ((2, trace, "no MetaSchedule record"), (1, [[], []], "another trace")):
        with pytest.raises(ServerError, match=words):
            client.report(package, line, sent, seen, own_function=True)
    for lack in ({"code": "memory_limit"}, {"code": "process_ended", "evidence": None}):
        assert not client.report(package, 1, trace, seen | lack, own_function=True)["withdrawn"]
    assert client.report(package, 1, trace, seen, own_function=True)["withdrawn"]
