import json

import pytest

from tests.support.sample_keys import conv_key, published, tensor
from tophub_server.core.errors import BadInput
from tophub_server.core.registry.format01 import upgrade
from tophub_server.formats import log
from tophub_server.formats.autotvm import format01

WORKLOAD = ("conv2d", (1, 8, 16, 16, "float32"), (4, 8, 3, 3, "float32"), (1, 1), (1, 1))
WORKLOAD += ((1, 1), "NCHW", "float32")


def document(target="cuda", task="topi_nn_conv2d", arguments=(), workload=WORKLOAD, **changes):
    config = {"i": 3, "t": "direct", "c": None, "e": [["tile_f", "sp", [1, 2]]]} | changes
    return {"i": [target, task, arguments, {}, workload, config], "r": [[0.5], 0, 1, 2], "v": 0.1}


def decoded(content):
    text = json.dumps(content).encode()
    return format01.decode(json.loads(text), text, 5)


@pytest.mark.parametrize(
    ("target", "template_key", "template"),
    [
        ("cuda -model=tx2", "direct", "conv2d_nchw.cuda"),
        ("rocm", "winograd", "conv2d_nchw_winograd.cuda"),
        ("opencl -device=mali", "direct", "conv2d_nchw_spatial_pack.mali"),
        ("llvm -device=arm_cpu", "winograd", "conv2d_nchw_winograd.arm_cpu"),
        ("llvm -target=aarch64-linux-gnu", "direct", "conv2d_NCHWc.x86"),
    ],
)
def test_target_and_template_key_choose_the_template(target, template_key, template):
    record = decoded(document(target, t=template_key))
    assert (record.key, record.legacy_key) == (conv_key(template), WORKLOAD)
    assert (record.line, record.cost, record.config["tile_f"]) == (5, 0.5, (1, 2))


def test_the_workload_field_counts_and_not_the_arguments(data):
    (record,) = (r for r in published(data, "cuda_v0.07") if r.line == 688)
    assert json.loads(record.text)["i"][2][-1] == [0, 0]
    assert record.key[-1] == "float32"


def test_a_log_from_before_dilation_reads_as_undilated(data):
    read = log.read_file(data / "wild" / "autotvm01_tx2_arm.log")
    assert (len(read.records), read.findings) == (38, [])
    assert {record.key[5] for record in read.records} == {(1, 1)}


def test_a_layout_without_a_template_is_not_passed_off_as_nchw():
    workload = (*WORKLOAD[:6], "NHWC", "float32")
    assert decoded(document(workload=workload)).key == workload


def test_a_users_template_is_keyed_by_its_task():
    arguments = [tensor(4), None]
    for workload in (["mine", [4, "float32"], 0], None):
        record = decoded(document(task="mine", arguments=arguments, workload=workload))
        assert record.key == ("mine", *arguments)


def test_what_is_written_is_what_tvm_06_wrote(data):
    for name in ("cuda_v0.06", "mali_v0.05"):
        for record in published(data, name):
            assert json.loads(format01.encode(record)) == json.loads(record.text)


def test_a_workload_from_a_warning_is_upgraded_and_other_keys_are_not():
    assert upgrade(WORKLOAD, ["gpu"]) == conv_key()
    for key in (conv_key(), ("conv2d", *conv_key()[1:]), ("dense", 1, 2, 3), ("conv2d",)):
        assert upgrade(key, ["gpu"]) is None


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"i": ["cuda"], "r": []}, "in format 0.1"),
        (document(workload=[3]), "workload field"),
        (document(target="gpu9"), "cannot read the target"),
        (document(e=[["tile_f", "xx", 1]]), "not an AutoTVM record"),
        (document() | {"r": [[-1], 0, 1, 2]}, "not negative"),
        (document() | {"r": [[float("nan")], 0, 1, 2]}, "NaN"),
    ],
)
def test_a_broken_line_is_refused_with_its_cause(content, cause):
    with pytest.raises(BadInput, match=cause):
        decoded(content)
