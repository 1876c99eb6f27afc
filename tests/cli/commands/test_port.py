import json

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx
from tvm.s_tir import meta_schedule as ms

from benchmarks import model_zoo
from tests.support.servers import tophub
from tophub_server.autotvm.port.layers import fused_functions
from tophub_server.formats import log
from tophub_server.formats.text import MAX_LINE_BYTES

TARGET = tvm.target.Target("llvm")


def model(activation, filters=64):
    """The layer of line 14, as an importer writes it: weights are constants."""
    builder = relax.BlockBuilder()
    image = relax.Var("image", relax.TensorType((1, 64, 56, 56), "float32"))
    kernel, bias = (np.ones(s, "float32") for s in [(filters, 64, 1, 1), (1, filters, 1, 1)])
    with builder.function("main", [image]):
        with builder.dataflow():
            value = relax.op.nn.conv2d(image, relax.const(kernel)) + relax.const(bias)
            output = builder.emit_output(activation(value))
        builder.emit_func_output(output)
    return builder.get()


@pytest.fixture
def source(data, tmp_path):
    """One record that ports to a CPU, one for Winograd and one for a GPU."""
    cpu = (data / "tophub/llvm_v0.04.log").read_text().splitlines()[13]
    gpu = (data / "tophub/cuda_v0.10.log").read_text().splitlines()
    path = tmp_path / "old.log"
    path.write_text("\n".join([cpu, next(line for line in gpu if "winograd" in line), gpu[0]]))
    return path


def answer(folder, module):
    (function,) = fused_functions(module).values()
    database = ms.database.JSONDatabase(work_dir=str(folder), allow_missing=False)
    return database.query_tuning_record(function, TARGET, "main")


def test_tvms_own_database_compiles_from_a_ported_log_with_no_server(source, tmp_path):
    ran = tophub("port", source, "--target", "llvm", "-o", tmp_path / "db", "--json")
    report = json.loads(ran.stdout)
    assert (ran.returncode, report["functions"]) == (0, 4)
    assert [record["ported"] for record in report["records"]] == [True, False, False]
    assert "Winograd" in report["records"][1]["reason"]
    assert "another kind of target" in report["records"][2]["reason"]
    assert {record.costs for record in log.read_file(tmp_path / "db").records} == {(1e9,)}

    module = model(relax.op.nn.relu)
    assert answer(tmp_path / "db", module) is not None
    assert answer(tmp_path / "db", model(relax.op.sigmoid)) is None
    database = ms.database.JSONDatabase(work_dir=str(tmp_path / "db"))
    built = ms.relax_integration.compile_relax(database, module, TARGET, None)
    image = tvm.runtime.tensor(np.ones((1, 64, 56, 56), "float32"))
    assert (relax.VirtualMachine(built, tvm.cpu())["main"](image).numpy() == 65).all()


def test_a_model_is_ported_with_whatever_it_fuses(source, tmp_path):
    saved = tmp_path / "model.json"
    saved.write_text(tvm.ir.save_json(model(relax.op.sigmoid)))
    ran = tophub("port", source, "--target", "llvm", "--model", saved, "-o", tmp_path / "db")
    assert "Wrote 1 function" in ran.stdout and "1 of those ported are foreign" in ran.stdout
    assert answer(tmp_path / "db", model(relax.op.sigmoid)) is not None


def test_when_nothing_ports_the_answer_is_no_and_nothing_is_written(source, tmp_path):
    saved = tmp_path / "model.json"
    saved.write_text(tvm.ir.save_json(model(relax.op.sigmoid, filters=24)))
    ran = tophub("port", source, "--target", "llvm", "--model", saved, "-o", tmp_path / "db")
    assert ran.returncode == 1
    assert "No record ports to the model's fused_conv2d" in ran.stdout
    assert not (tmp_path / "db").exists()


def test_bad_input_is_named(data, source, tmp_path):
    (tmp_path / "model.json").write_text("{}")
    for arguments, cause in [
        ((data / "wild/ansor06_cuda_droplet.log", "-o", tmp_path / "db"), "holds Ansor records"),
        ((source, "-o", data / "wild/ms_cuda_a100_resnet34"), "holds a database already"),
        ((source, "-o", tmp_path / "db", "--model", tmp_path / "model.json"), "not an IRModule"),
    ]:
        ran = tophub("port", *arguments, "--target", "llvm")
        assert ran.returncode == 2
        assert cause in ran.stderr and "Traceback" not in ran.stderr


def test_resnet_18_ports_with_its_weights(data, tmp_path):
    saved = tmp_path / "resnet18.json"
    saved.write_text(tvm.ir.save_json(from_onnx(model_zoo.resnet18())))
    assert saved.stat().st_size > 3 * MAX_LINE_BYTES
    arguments = ("--target", "llvm -mcpu=znver3", "--model", saved, "-o", tmp_path / "db", "--json")
    ran = tophub("port", data / "tophub/llvm_v0.04.log", *arguments)
    assert ran.returncode == 0, ran.stderr
    report = json.loads(ran.stdout)
    assert report["functions"] >= 11
    assert {record["fit"] for record in report["records"] if record["ported"]} == {"foreign"}
