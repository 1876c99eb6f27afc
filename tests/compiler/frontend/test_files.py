"""A model builds however it was saved, and its library says what it takes and gives."""

import gzip
import json

import numpy as np
import onnx
import pytest
import tvm
from tvm import relax

from benchmarks.model_zoo import Graph
from tests.support.onnx_models import built, parse, reference_outputs
from tophub_server.compiler import frontend, linking, targets
from tophub_server.compiler.check import Check
from tophub_server.compiler.running import Run
from tophub_server.core.errors import BadInput

TEXT = """<ir_version: 10, opset_import: ["" : 18]>

g (float[2] "my input") => (float[2] sum, bool[2] "is/big") <float[2] w = {1, 2}> {
    sum = Add("my input", w)
    "is/big" = Greater(sum, w)
}
"""


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        f"\n\n{TEXT}".encode("utf-16"),
        gzip.compress(TEXT.encode()),
    ],
    ids=["plain", "windows", "utf-16", "gzip"],
)
def test_a_model_in_text_is_read_and_has_a_reference(tmp_path, content):
    (tmp_path / "model.onnxtxt").write_bytes(content)
    model = frontend.load(tmp_path / "model.onnxtxt")
    assert [each.name for each in (*model.inputs, *model.outputs)] == ["my input", "sum", "is/big"]
    reference = model.reference()
    assert reference.run([np.float32([1, -1])])[0].tolist() == [2, 1]
    reference.close()


def test_a_mistake_in_the_text_is_named_with_its_line(tmp_path):
    (tmp_path / "model.onnxtxt").write_text(TEXT.replace("Add(", "Add["))
    with pytest.raises(BadInput, match=r"model\.onnxtxt .*line: 4"):
        frontend.load(tmp_path / "model.onnxtxt")


def test_weights_behind_the_links_of_a_cache_are_read_and_other_links_are_not(tmp_path):
    g = Graph([1, 64])
    model = g.model(g.op("MatMul", g.input, g.weight([64, 64], 1)))
    blobs, snapshot, private = (
        tmp_path / name for name in ("blobs", "snapshots/1/onnx", "private")
    )
    for folder in (blobs, snapshot, private):
        folder.mkdir(parents=True)
    executable = built(model).executable
    onnx.save(model, snapshot / "model.onnx", save_as_external_data=True, location="model.data")
    for name, blob in (("model.onnx", "1a2b"), ("model.data", "3c4d")):
        (snapshot / name).symlink_to((snapshot / name).rename(blobs / blob))
    loaded = frontend.load(snapshot / "model.onnx")
    check = Check(loaded, {})
    assert check.of(executable).difference.fault is None
    check.close()
    assert blobs / "3c4d" in loaded.files

    (snapshot / "model.data").unlink()
    (snapshot / "model.data").symlink_to((blobs / "3c4d").rename(private / "secret"))
    with pytest.raises(BadInput, match="leads out of the model's folder"):
        frontend.load(snapshot / "model.onnx")


def linked(model, path):
    linking.link(built(model).executable, targets.resolve(), path)
    return tvm.runtime.load_module(str(path))


@pytest.mark.parametrize("name", ['a "b" \\c.so', "model.tar"])
def test_a_library_carries_its_signature(tmp_path, name):
    library = linked(onnx.parser.parse_model(TEXT), tmp_path / name)
    assert json.loads(relax.VirtualMachine(library, tvm.cpu())["signature"]()) == {
        "inputs": [{"name": "my input", "dtype": "float32", "shape": [2]}],
        "outputs": [
            {"name": "sum", "dtype": "float32", "shape": [2]},
            {"name": "is/big", "dtype": "bool", "shape": [2]},
        ],
    }


@pytest.mark.parametrize(
    "product",
    [
        "t = Transpose(w) y = MatMul(h, t)",
        "y = Gemm<transB=1>(h, w)",
        "a = Gemm<transB=1>(h, w) n = Neg(h) b = Gemm<transB=1>(n, w) y = Concat<axis=0>(a, b)",
        "a = Gemm<transB=1>(h, w) y = MatMul(a, w)",
    ],
)
def test_a_weight_that_is_used_twice_is_stored_once(tmp_path, product):
    model = parse(f"g (int64[5] ids) => (float[] y) {{ e = Gather(w, ids) h = Relu(e) {product} }}")
    weights = np.random.default_rng(0).standard_normal((4001, 96), "float32")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    ids = {"ids": np.int64([0, 4000, 17, -1, 2048])}
    (ours,) = Run(linked(model, tmp_path / "model.so"), [*ids.values()]).outputs()
    (expected,) = reference_outputs(model, ids)
    np.testing.assert_allclose(ours, expected, atol=1e-5 * np.abs(expected).max())
    # Two products that run along different axes each need a layout of their own.
    copies = 2 if "MatMul(a" in product else 1
    assert (tmp_path / "model.so").stat().st_size < (copies + 0.3) * weights.nbytes
