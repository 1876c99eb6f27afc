"""Lines of MetaSchedule databases and Ansor logs, made without TVM."""

import base64
import json

from tophub_server.formats.log import source_chunks

CPU = {"keys": ["cpu"], "kind": "llvm"}
ARGUMENTS = [["TENSOR", "float32", [1, 512]], ["TENSOR", "float32", [1000, 512]]]


def workload(structural_hash="7", version="0.19.0", described=None):
    module = json.dumps({"nodes": [structural_hash], "attrs": {"tvm_version": version}}).encode()
    encoded = base64.b64encode(len(module).to_bytes(8, "little") + module).decode()
    return _line([structural_hash, encoded, *([described] if described else [])])


def trial(
    index=0, costs=(0.001,), target=CPU, tile=(4, 8), arguments=ARGUMENTS, get="GetBlock", block="C"
):
    instructions = [
        [get, [], [block, "main"], ["b0"]],
        ["GetLoops", ["b0"], [], ["l1"]],
        ["SamplePerfectTile", ["l1"], [2, 64], ["v2", "v3"]],
    ]
    return _line([index, [[instructions, [[2, tile]]], costs, target, arguments]])


def transposed(output_padding):
    data, kernel = ["TENSOR", [1, 4, 8, 8], "float32"], ["TENSOR", [4, 6, 3, 3], "float32"]
    attributes = [[2, 2], [1, 1, 1, 1], output_padding, 1, "NCHW", "float32"]
    return ["conv_transpose.meta_schedule", data, kernel, *attributes]


def ansor(key, cost=0.001, error_no=0, target="llvm -keys=cpu", factor=8):
    task = [json.dumps(key), target, [1, 64, 64, 0, 0, 0, 0, 0], "", 0, []]
    steps = [["SP", 2, 0, 512, [factor], 1], ["AN", 2, 0, 3]]
    return _line({"i": [task, [[], steps]], "r": [[cost], error_no, 1.5, 1700000000], "v": "v0.6"})


def _line(value):
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def stream_of(folder):
    return b"".join(source_chunks(folder))
