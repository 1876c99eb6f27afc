"""The allow-list of traces, and the gate, lint and lookups that hold to it."""

import json
import uuid

import pytest
import tvm
from tvm import te, topi

from tests.support import stored_traces as stored
from tests.support.sampled import A100, OPERATORS
from tests.support.tuning import CPU, draw
from tophub_server.client import Client, ServerError
from tophub_server.compiler import traces
from tophub_server.compiler.kernels import Kernel
from tophub_server.core.lint.allowed import FORBIDDEN, forbidden


def module_of(shapes, compute):
    inputs = [te.placeholder(shape) for shape in shapes]
    return tvm.IRModule({"main": te.create_prim_func([*inputs, compute(*inputs)])})


PRODUCT = module_of([(32, 32), (32, 32)], topi.matmul)


def layout(index_map=lambda i, j: (j, i), **options):
    return lambda s, b: s.transform_layout(
        s.cache_read(b, 0, "global"), ("write", 0), index_map, **options
    )


def annotation(key, value):
    return lambda s, b: s.annotate(s.get_loops(b)[0], key, value)


@pytest.mark.parametrize(
    ("steps", "named"),
    [
        (stored.narrowing, "UnsafeSetDType"),
        (stored.unguarded, "disable_predication"),
        (lambda s, b: s.unsafe_hide_buffer_access(b, "read", [0]), "UnsafeHideBufferAccess"),
        (annotation("pragma_import_llvm", "define void @f() { ret void }"), "pragma_import_llvm"),
        (annotation("pragma_import_c", "void f() {}"), "pragma_import_c"),
        (annotation("pragma_debug_skip_region", 1), "pragma_debug_skip_region"),
        (layout(assume_injective_transform=True), "assume_injective_transform"),
        (layout(lambda i, j: (i, j // 5, j % 5), pad_value=0.0), "pad_value"),
        (lambda s, b: s.cache_read(b, 0, "global;x"), "scope"),
    ],
)
def test_a_trace_that_could_change_a_result_is_never_replayed(steps, named):
    trace = traces.to_json(stored.scheduled(PRODUCT, steps).trace)
    with pytest.raises(traces.ForbiddenTrace, match=named):
        traces.replay(trace, PRODUCT)


def test_an_index_map_may_hold_no_call():
    call = tvm.tirx.call_extern("int32", "rand")
    index_map = tvm.ir.save_json(tvm.tirx.IndexMap.from_func(lambda i: [i + call]))
    for instruction in (
        ["TransformLayout", ["b0", index_map], [0, 0, None, False], []],
        ["TransformBlockLayout", ["b0"], [index_map], []],
    ):
        assert "more than arithmetic" in forbidden([[instruction], []])


@pytest.mark.parametrize("instruction", [["Split", [], [1, 0, 1], []], ["Novel", [], [], []]])
def test_what_a_later_release_adds_is_not_allowed_unseen(instruction):
    assert forbidden([[instruction], []])


def test_every_trace_that_tvms_releases_wrote_is_allowed(data):
    files = list(data.rglob("database_tuning_record.json"))
    lines = [line for file in files for line in file.read_text().splitlines()]
    assert len(files) >= 8
    assert {forbidden(json.loads(line)[1][0]) for line in lines} == {None}


@pytest.mark.parametrize("target", [CPU, A100], ids=["cpu", "gpu"])
def test_what_tvm_samples_is_allowed(target):
    kind = target.kind.name
    space = tvm.s_tir.meta_schedule.space_generator.PostOrderApply
    for shapes, compute in OPERATORS.values():
        module = module_of(shapes, compute)
        # With weights of a free layout, TVM writes index maps too.
        module["main"] = module["main"].with_attr("layout_free_buffers", [len(shapes) - 1])
        rules = space(sch_rules=kind, postprocs=kind, mutator_probs=kind)
        drawn = draw(module, target, 4, space=rules)
        assert {forbidden(traces.to_json(each.trace)) for each in drawn} == {None}


@pytest.fixture
def client(server):
    return Client(server.url, server.token, cache=False)


@pytest.fixture
def package():
    return f"allowed-{uuid.uuid4().hex[:8]}"


def served(client, source):
    kernel = Kernel(PRODUCT, CPU)
    query = {"target": kernel.target_text, "workload": ["meta_schedule", kernel.hash]}
    (result,) = client.lookup([query], package=source, count=False)
    return result["record"] and [each[0] for each in result["record"]["tuning_record"][0][0]]


@pytest.mark.parametrize("way", ["upload", "draft", "import"])
def test_the_gate_refuses_it_and_force_does_not_get_it_served(client, package, way):
    log = stored.log_of(PRODUCT, CPU, stored.narrowing, stored.sound)

    def publish(force):
        if way == "import":
            return client.import_log(package, "v0.01", log, force=force)
        return client.upload(package, log, force=force, draft="new" if way == "draft" else None)

    with pytest.raises(ServerError, match=r"line 1: .* UnsafeSetDType") as refusal:
        publish(force=False)
    assert refusal.value.findings[0]["code"] == FORBIDDEN
    assert FORBIDDEN in [finding["code"] for finding in publish(force=True)["findings"]]
    assert "Parallel" in served(client, package + "@draft:new" * (way == "draft"))


def test_it_is_no_runner_up(client, package):
    def fused(schedule, block):
        schedule.fuse(*schedule.get_loops(block)[:2])

    log = stored.log_of(PRODUCT, CPU, fused, stored.narrowing, stored.sound)
    client.upload(package, log, force=True)
    client.retire(package, 1, "slow")
    assert "Parallel" in served(client, package)


def test_lint_reports_it(server, tmp_path):
    (tmp_path / "log.json").write_bytes(stored.log_of(PRODUCT, CPU, stored.sound, stored.unguarded))
    done = server.cli("lint", tmp_path / "log.json", "--json")
    errors = [f for f in json.loads(done.stdout)["findings"] if f["severity"] == "error"]
    assert (done.returncode, [(f["code"], f["line"]) for f in errors]) == (1, [(FORBIDDEN, 2)])
