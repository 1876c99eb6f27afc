"""TVM 0.19 builds transposed convolutions from a package whose keys lack `output_padding`.

With a server running (`make serve`), from the repository's root:

    PYTHONPATH=. .venv-tvm019/bin/python examples/autotvm_build.py
"""

import numpy as np
import tvm
from tvm import relay
from tvm.contrib.graph_executor import GraphModule

from tophub_server.integrations.autotvm import MissingSchedule, TopHub

PACKAGE = "starter-cpu@v0.01"
# TVM's one CPU template for transposed convolution is Arm's, which runs on any processor.
TARGET = "llvm -device=arm_cpu"

random = np.random.default_rng(0)
kernels = [
    random.uniform(-0.1, 0.1, (*channels, 4, 4)).astype("float32")
    for channels in [(128, 64), (64, 32), (32, 3)]
]


def build(shape):
    """A small image generator, in which each layer doubles the height and the width."""
    layer = relay.var("data", shape=shape)
    for kernel in kernels:
        layer = relay.nn.conv2d_transpose(layer, relay.const(kernel), (2, 2), padding=(1, 1))
        layer = relay.nn.relu(layer)
    with TopHub(PACKAGE, strict=True), tvm.transform.PassContext(opt_level=3):
        return relay.build(tvm.IRModule.from_expr(layer), TARGET)


def reference(image, kernel):
    """Each pixel adds its multiple of the kernel to the output, two pixels from the last."""
    height, width = image.shape[2:]
    full = np.zeros((1, kernel.shape[1], 2 * height + 2, 2 * width + 2))
    for y, x in np.ndindex(4, 4):
        tap = np.einsum("nihw,io->nohw", image, kernel[:, :, y, x])
        full[:, :, y : y + 2 * height : 2, x : x + 2 * width : 2] += tap
    return np.maximum(full[:, :, 1:-1, 1:-1], 0)


data = random.uniform(-1, 1, (1, 128, 4, 4)).astype("float32")
module = GraphModule(build(data.shape)["default"](tvm.cpu()))
module.run(data=data)

expected = data
for kernel in kernels:
    expected = reference(expected, kernel)
np.testing.assert_allclose(module.get_output(0).numpy(), expected, rtol=1e-4, atol=1e-5)
print("Nothing fell back, and the output is right.")

try:
    build((1, 128, 5, 5))
except MissingSchedule as error:
    print(f"Strict mode refused a shape that nobody tuned: {error.outcome.workload}")
else:
    raise SystemExit("Strict mode let a fallback through.")
