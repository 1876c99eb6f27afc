"""`python -m benchmarks.kernels` lists the kernels and traces that the benchmark models get.

A change that should leave builds alone must leave this list alone: compare it before and after.
"""

import json
import tempfile
from hashlib import sha256
from pathlib import Path

import onnx

from benchmarks.model_zoo import MODELS
from tophub_server.compiler import targets
from tophub_server.compiler.frontend import load
from tophub_server.compiler.plan import plan
from tophub_server.compiler.splitting import split
from tophub_server.compiler.suggestions import Rules

TARGETS = ("llvm -mcpu=haswell -num-cores=2", "llvm -mcpu=znver4 -num-cores=1", "cuda -arch=sm_80")

if __name__ == "__main__":
    for name, make in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(make(), path := Path(folder, "model.onnx"))
            module = load(path).module
        for target in TARGETS:
            for choice in plan(split(module, targets.resolve(target)).kernels, [Rules()]):
                kernel, offer = choice.kernel, choice.offer
                trace = sha256(json.dumps(offer.trace).encode()).hexdigest()[:16]
                facts = name, target, kernel.name, kernel.calls, kernel.hash, offer.source, trace
                print(*facts, sep="\t")
