"""TVM 0.19 tunes a layer into a package, and then builds it from there.

With a server running (`make serve`) and `TOPHUB_TOKEN` set, from the repository's root:

    PYTHONPATH=. .venv-tvm019/bin/python examples/autotvm_tune.py [PACKAGE]
"""

import sys

import tvm
from tvm import autotvm, relay

from tophub_server.integrations.autotvm import TopHub, Uploader

package = sys.argv[1] if len(sys.argv) > 1 else "example-autotvm"

data, kernel = relay.var("data", shape=(1, 8, 14, 14)), relay.var("kernel", shape=(16, 8, 3, 3))
layer = relay.nn.conv2d(data, kernel, padding=(1, 1), channels=16, kernel_size=(3, 3))
model = tvm.IRModule.from_expr(layer)

measure = autotvm.measure_option(
    autotvm.LocalBuilder(timeout=120, n_parallel=1), autotvm.LocalRunner(timeout=120)
)
uploader = Uploader(package)
for task in autotvm.task.extract_from_program(model, params={}, target="llvm"):
    # A real search takes hundreds of trials.
    autotvm.tuner.RandomTuner(task).tune(2, measure, callbacks=[uploader])

with TopHub(package, strict=True) as hub, tvm.transform.PassContext(opt_level=3):
    relay.build(model, "llvm")
print(f"Built from {hub.outcomes[0].source}.")
