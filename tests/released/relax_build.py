"""A locked build on today's TVM. As a script, it prints its kernels for `pin.py`."""

import json
import sys

import numpy as np
import onnx
from tvm.relax.frontend.onnx import from_onnx

from tophub_server.client import Client
from tophub_server.integrations.meta_schedule import Database, compile_model

PACKAGE = "released-tuned"
TARGET = {"kind": "llvm", "num-cores": 1}


def model(*widths):
    """A dense layer with ReLU for each width, on 8 rows of 32."""
    nodes, weights, last = [], [], "x"
    for at, shape in enumerate(zip((32, *widths), widths, strict=False)):
        values = np.random.default_rng(at).standard_normal(shape, "float32")
        weights.append(onnx.numpy_helper.from_array(values, f"w{at}"))
        nodes.append(onnx.helper.make_node("MatMul", [last, f"w{at}"], [f"m{at}"]))
        nodes.append(onnx.helper.make_node("Relu", [f"m{at}"], [last := f"y{at}"]))
    x = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [8, 32])
    y = onnx.helper.make_tensor_value_info(last, onnx.TensorProto.FLOAT, [8, widths[-1]])
    graph = onnx.helper.make_graph(nodes, "dense", [x], [y], weights)
    opsets = [onnx.helper.make_opsetid("", 18)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)


TUNED, BUILT = model(64), model(64, 16)


def build(url, lock):
    """The status and source of each kernel. The first layer is tuned, and the second is not."""
    database = Database(PACKAGE, client=Client(url, cache=False), suggest=True, lock=lock)
    compile_model(from_onnx(BUILT), TARGET, database)
    return sorted([outcome.status, outcome.source] for outcome in database.outcomes)


if __name__ == "__main__":
    print(json.dumps(build(*sys.argv[1:])))
