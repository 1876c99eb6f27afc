import socket
from dataclasses import replace

import pytest
import tvm.rpc

from tests.support import cpu
from tophub_server.execution import devices
from tophub_server.formats.log import read_file
from tophub_server.validation.engines import cpu as engine
from tophub_server.validation.engines.cpu import compiler, runs
from tophub_server.validation.runner import Runner, RunnerSettings

RECORD = cpu.record(cpu.key(cpu.TRANSPOSED))
HERE = tvm.target.codegen.llvm_get_system_cpu()
RISCV = "llvm -mtriple=riscv64-linux-gnu -model=d1"

SAMPLE = {
    "llvm_v0.04.log": [4, 28],
    "arm_cpu_v0.08.log": [25, 608, 1037, 1103, 1127, 1166],
}


@pytest.mark.parametrize("name", SAMPLE)
@pytest.mark.full
def test_both_engines_find_a_sample_of_each_published_template_correct(name, data, legacy_python):
    published = read_file(data / "tophub" / name).records
    records = [record for record in published if record.line in SAMPLE[name]]
    options = replace(RunnerSettings().options, python=str(legacy_python))
    with Runner(RunnerSettings(jobs=1)) as ours, Runner(RunnerSettings(options, jobs=1)) as theirs:
        pairs = list(zip(ours.validate(records), theirs.validate(records), strict=True))
    assert [current.line for current, _ in pairs] == SAMPLE[name]
    for current, legacy in pairs:
        assert (current.engine, current.verdict) == ("current", "correct"), current.reason
        assert (legacy.engine, legacy.verdict) == ("legacy", "correct"), legacy.reason


def test_a_record_for_this_processor_runs_on_its_device():
    verdict = cpu.verdict(replace(RECORD, target=f"llvm -mcpu={HERE}"))
    assert (verdict.verdict, verdict.evidence, verdict.device) == ("correct", "device", HERE)
    assert verdict.metrics["max_error"] <= verdict.metrics["tolerance"]
    assert verdict.metrics["time_s"] > 0
    assert verdict.metrics["unscheduled_time_s"] > 0


def test_a_record_for_another_processor_claims_no_time_for_it():
    verdict = cpu.verdict(replace(RECORD, target="llvm -mtriple=armv7a-linux-eabi -model=pynq"))
    assert (verdict.verdict, verdict.evidence) == ("correct", "host")
    assert "the times are not those of pynq" in verdict.reason
    assert "also compiled for armv7a-linux-eabi" in verdict.reason


@pytest.mark.parametrize(
    ("triple", "elf_machine"), [("armv7l-linux-gnueabihf", 40), ("arm64-linux-android", 183)]
)
def test_compiling_for_a_triple_gives_that_architectures_code(triple, elf_machine):
    options = (("mtriple", triple), ("mattr", "+neon"))
    code = compiler.object_code(compiler.build(cpu.kernel(RECORD).function, options))
    assert (code[:4], code[18]) == (b"\x7fELF", elf_machine)


@pytest.mark.parametrize("option", ["-mtriple=pdp11-dec-unix", "-mcpu=z80"])
def test_a_target_that_llvm_lacks_is_no_fault_of_the_record(option):
    verdict = cpu.verdict(replace(RECORD, target=f"llvm {option}"))
    assert (verdict.verdict, verdict.evidence) == ("correct", "host")
    assert "which this LLVM does not know" in verdict.reason


def test_a_template_or_form_that_we_lack_is_unsupported():
    library = ("dense_cblas.x86", *cpu.key(cpu.DENSE)[1:])
    biased = (*cpu.key(cpu.DENSE)[:3], ("TENSOR", (24,), "float32"), "float32")
    half = cpu.key(cpu.WINOGRAD, dtype="float16", out_dtype="float16")
    for record in replace(RECORD, key=library), cpu.record(biased), cpu.record(half):
        verdict = cpu.verdict(record)
        assert (verdict.verdict, verdict.evidence) == ("unsupported", None)


def test_the_unscheduled_operator_is_timed_once_for_all_its_records(monkeypatch):
    built = []
    unscheduled = runs.unscheduled
    monkeypatch.setattr(runs, "unscheduled", lambda conv: built.append(conv) or unscheduled(conv))
    for template in cpu.SPATIAL_PACK, cpu.BLOCKED:
        cpu.verdict(cpu.record(cpu.key(template, data=(1, 4, 2, 22))))
    assert len(built) == 1


def test_the_listing_is_the_scheduled_function():
    assert "T.vectorized(4)" in cpu.verdict(RECORD, listing=True).metrics["listing"]


@pytest.fixture(scope="module")
def server():
    server = tvm.rpc.Server(host="127.0.0.1", port=9190, port_end=9990, silent=True)
    yield f"127.0.0.1:{server.port}"
    server.terminate()


def test_a_record_runs_and_is_timed_on_an_rpc_server(server):
    verdict = cpu.verdict(replace(RECORD, target=f"llvm -mcpu={HERE}"), rpc=server)
    assert (verdict.verdict, verdict.evidence) == ("correct", "device"), verdict.reason
    assert verdict.device == f"{HERE} at the RPC server {server}"
    assert verdict.metrics["time_s"] > 0
    assert verdict.metrics["unscheduled_time_s"] > 0


def test_an_rpc_server_of_another_architecture_is_only_a_host(server):
    verdict = cpu.verdict(replace(RECORD, target=RISCV), rpc=server, device="d1")
    assert (verdict.verdict, verdict.evidence) == ("correct", "host"), verdict.reason


def test_a_board_without_llvm_is_sent_the_code_of_the_records_own_triple(server, monkeypatch):
    monkeypatch.setattr(devices, "_DESCRIPTION", ("absent.triple", "absent.cpu"))
    refused = cpu.verdict(replace(RECORD, target="llvm -mtriple=armv7a-linux-eabi"), rpc=server)
    assert (refused.verdict, refused.evidence) == ("unsupported", None)
    assert "cannot load the kernel" in refused.reason
    declared = cpu.verdict(replace(RECORD, target="llvm -model=rack7"), rpc=server, device="rack7")
    assert (declared.verdict, declared.evidence) == ("correct", "device"), declared.reason


@pytest.mark.parametrize(
    ("index", "verdict"), [(16, ("wrong_result", "device")), (2**40, ("crashed", None))]
)
def test_a_write_past_the_output_is_caught_on_the_server(index, verdict, server, monkeypatch):
    monkeypatch.setattr(engine, "out_of_bounds", lambda function: [])
    kernel = cpu.kernel(RECORD)
    function = kernel.function
    place = [tvm.tirx.const(position, "int64") for position in (0, 7, 15, index)]
    stray = tvm.tirx.BufferStore(function.params[-1], tvm.tirx.const(1.0), place)
    function = function.with_body(tvm.tirx.SeqStmt([function.body, stray]))
    judged = engine.judge(replace(kernel, function=function), cpu.case(RECORD, rpc=server))
    assert (judged.verdict, judged.evidence) == verdict, judged.reason


def test_an_unreachable_server_is_no_fault_of_the_record():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        verdict = cpu.verdict(RECORD, rpc=f"127.0.0.1:{unused.getsockname()[1]}")
    assert (verdict.verdict, verdict.evidence) == ("unsupported", None)
    assert verdict.reason.startswith("cannot reach the RPC server")
