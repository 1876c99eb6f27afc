"""Builds and runs a small ONNX model in this process, with the check left out."""

import tempfile
from pathlib import Path

import onnx
import onnxruntime

from tophub_server.compiler import frontend, targets
from tophub_server.compiler.build import build
from tophub_server.compiler.check.comparison import compare
from tophub_server.compiler.running import Run
from tophub_server.compiler.suggestions import Rules


def load(model, shapes=None):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "model.onnx"))
        return frontend.load(path, shapes)


def built(model, shapes=None):
    return build(load(model, shapes).module, targets.resolve(threads=1), [Rules()])


def our_outputs(model, inputs, shapes=None):
    return Run(built(model, shapes).executable, list(inputs.values())).outputs()


def reference_outputs(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def assert_agrees(model, inputs, shapes=None):
    pairs = zip(our_outputs(model, inputs, shapes), reference_outputs(model, inputs), strict=True)
    assert [fault for pair in pairs if (fault := compare(*pair).fault)] == []


def parse(graph, opset=18):
    """A graph in ONNX's text syntax."""
    imports = f'"" : {opset}, "com.microsoft" : 1, "my" : 1'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {graph}")
