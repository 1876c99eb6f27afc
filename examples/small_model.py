"""Writes small.onnx, the model of the tutorial: two dense layers with seeded weights."""

import numpy as np
import onnx

model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 18]>
    small (float[64, 256] features) => (float[64, 32] scores) {
        product = MatMul(features, first)
        hidden = Relu(product)
        scores = MatMul(hidden, second)
    }
""")
random = np.random.default_rng(0)
for name, shape in {"first": (256, 512), "second": (512, 32)}.items():
    weights = random.standard_normal(shape, "float32") / 16
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
onnx.save(model, "small.onnx")
