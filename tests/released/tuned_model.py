"""A model that a release tunes. `python -m tests.released.tuned_model FILE.gz` saves its server.

Run that in a checkout of the release, once. The server also has a retirement, verdicts and a draft.
"""

import gzip
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx

from tests.support.servers import Server

OPTIONS = "--target", "llvm", "--threads", "1"
_TEXT = """
<ir_version: 8, opset_import: ["" : 17]>
net (float[1,8,12,12] x) => (float[1,10] y) {
  a = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)
  b = Relu (a)
  c = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (b)
  d = Conv (c, w2, b1)
  e = Sigmoid (d)
  f = Mul (d, e)
  g = Flatten (f)
  h = MatMul (g, w3)
  y = Softmax (h)
}
"""
_WEIGHTS = {"w1": (16, 8, 3, 3), "b1": (16,), "w2": (16, 16, 1, 1), "w3": (576, 10)}


def save_model(path):
    model, rng = onnx.parser.parse_model(_TEXT), np.random.default_rng(0)
    for name, shape in _WEIGHTS.items():
        values = rng.standard_normal(shape, "float32") / 10
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, path)
    return path


def _fill(server, model):
    for package in ("tuned", "retired"):
        server.cli("tune", model, "--package", package, "--minutes", 0, *OPTIONS).check_returncode()
    server.cli("validate", "tuned", "--on-server").check_returncode()
    server.cli("retire", "retired@v0.01", "--line", 1, "--reason", "too hot").check_returncode()
    slower = server.get("/v1/packages/tuned/versions/v0.01/log").content.replace(b"e-6]", b"e-5]")
    server.post("tuned/drafts/again", slower, remeasured=True).raise_for_status()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with Server(folder, "--no-starter", run_meta_schedule=True) as running:
            _fill(running, save_model(folder / "model.onnx"))
        with closing(sqlite3.connect(folder / "tophub.db")) as database:
            database.execute("VACUUM INTO ?", [str(folder / "whole.db")])
        Path(sys.argv[1]).write_bytes(gzip.compress((folder / "whole.db").read_bytes(), mtime=0))
