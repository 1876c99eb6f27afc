import pytest

from tests.support import databases
from tests.support.validating import VTA, log_line, records, tensor, transposed_key, vta_key
from tophub_server.core.registry import BUILTIN
from tophub_server.formats.log import read, read_file
from tophub_server.validation.case import ValidationOptions
from tophub_server.validation.triage import Assignment, grouped, prepare, remarks


def prepared(target, key, **options):
    [record] = records(log_line(target, key, []))
    return prepare(record, ValidationOptions(**options), {}, BUILTIN)


def direct(data=(1, 4, 8, 8), kernel=(4, 4, 3, 3), padding=1, dtype="float32"):
    tensors = tensor(*data, dtype=dtype), tensor(*kernel, dtype=dtype)
    return ["conv2d_nchw.cuda", *tensors, [1, 1], [padding] * 4, [1, 1], dtype]


@pytest.mark.parametrize(
    ("target", "key", "engine"),
    [
        ("llvm -device=arm_cpu", transposed_key(), "cpu"),
        ("cuda", direct(), "cuda"),
        ("rocm", direct(), "cuda"),
        ("vulkan -model=v1000", direct(), "cuda"),
        (VTA, vta_key(), "vta"),
    ],
)
def test_the_template_and_the_target_choose_the_engine(target, key, engine):
    assert prepared(target, key).engine == engine
    assert prepared(target, key, python="python3").engine == "legacy"


@pytest.mark.parametrize(
    ("key", "words"),
    [
        (["my_own.template", tensor(4)], "unknown template"),
        (direct()[:3], "malformed"),
        (direct(data=("any_dim", 4, 8, 8)), "symbolic"),
        (direct(dtype="int4"), "int4"),
        (direct(data=(1, 4, 10**9, 10**9)), "limit"),
        (direct(padding=10**6), "limit"),
        (direct((1, 4096, 200, 200), (4096, 4096, 3, 3)), "multiplications"),
        ([*transposed_key()[:3], [10**6] * 2, *transposed_key()[4:]], "limit"),
        (["dense_nopack.x86", tensor(10**6, 2), tensor(10**6, 2), None, "float32"], "limit"),
    ],
)
def test_what_cannot_be_run_is_unsupported_at_once(key, words):
    verdict = prepared("cuda", key)
    assert (verdict.verdict, verdict.evidence) == ("unsupported", None)
    assert words in verdict.reason


def test_an_operator_that_cannot_exist_is_illegal_and_no_verdict_of_the_users_tvm():
    verdict = prepared("llvm", transposed_key(output_padding=(2, 2)), python="python3")
    assert (verdict.verdict, verdict.evidence, verdict.engine) == ("illegal", "static", "current")
    assert "output_padding" in verdict.reason


def test_a_malformed_key_is_the_same_work_as_its_repair_and_says_so():
    doubled = [*vta_key()[:7], "NCHW1n16c", "int32"]
    sound, malformed = records(log_line(VTA, vta_key(), []), log_line(VTA, doubled, []))
    assert grouped([sound, malformed], BUILTIN) == [("vta", [sound, malformed])]
    assert remarks(sound, BUILTIN) == []
    assert "repaired" in remarks(malformed, BUILTIN)[0]


def test_a_meta_schedule_record_brings_its_workload_and_an_ansor_record_has_none():
    log = read([databases.workload(), databases.trial()])
    work = prepare(log.records[0], ValidationOptions(), log.modules, BUILTIN)
    assert (work.engine, work.case.module) == ("meta_schedule", databases.workload().strip())
    [ansor] = read([databases.ansor(["a" * 32, [1, 512]])]).records
    assert prepare(ansor, ValidationOptions(), {}, BUILTIN).verdict == "unsupported"


@pytest.mark.parametrize("name", ["llvm_v0.04", "arm_cpu_v0.08", "cuda_v0.10", "vta_v0.10"])
def test_every_published_record_reaches_an_engine(data, name):
    for record in read_file(data / "tophub" / f"{name}.log").records:
        assert isinstance(prepare(record, ValidationOptions(), {}, BUILTIN), Assignment), (
            record.line
        )
