"""Small tuning logs, written as TVM writes them."""

import json

TARGET = "llvm -model=epyc"


def tensor(*shape, dtype="float32"):
    return ["TENSOR", list(shape), dtype]


def transposed(size=8, output_padding=(0, 0), batch=1, dtype="float32", stride=2):
    """A workload; `output_padding=None` is its spelling before TVM 0.7."""
    data, kernel = tensor(batch, 16, size, size, dtype=dtype), tensor(16, 8, 4, 4, dtype=dtype)
    key = ["conv2d_transpose_nchw.arm_cpu", data, kernel, [stride] * 2, [1, 1, 1, 1], dtype]
    return key if output_padding is None else [*key, list(output_padding)]


def knobs(tile=4):
    return [
        ["tile_co", "sp", [-1, tile]],
        ["tile_oh", "sp", [-1, 1]],
        ["tile_ow", "sp", [-1, 2]],
        ["reorder_0", "re", [0, 1, 2, 3, 4, 5, 6, 9, 7, 8]],
        ["ann_reduce", "an", ["none", "unroll"]],
        ["ann_spatial", "an", ["none", "unroll", "vec"]],
    ]


def trial(workload=None, cost=0.01, target=TARGET, tile=4, error_no=0, entity=None):
    name, *arguments = workload or transposed()
    document = {
        "input": [target, name, arguments, {}],
        "config": {"index": tile, "code_hash": None, "entity": entity or knobs(tile)},
        "result": [[1e9 if error_no else cost], error_no, 0.5, 1700000000.0],
        "version": 0.2,
        "tvm_version": "0.19.0",
    }
    return json.dumps(document).encode() + b"\n"


def layers(count, cost=0.01, first=1):
    return b"".join(trial(transposed(size), cost) for size in range(first, first + count))


def asked(path, line):
    """The target and workload of a format 0.2 line."""
    target, name, arguments, _ = json.loads(path.read_text().splitlines()[line - 1])["input"]
    return target, [name, *arguments]


def codes(answer):
    return [finding["code"] for finding in answer["findings"]]


def finding(answer, code):
    assert code in codes(answer), answer["findings"]
    return answer["findings"][codes(answer).index(code)]


def field_names(answer, code):
    return [field["name"] for field in finding(answer, code)["fields"]]


def cost_of(result):
    return result["record"]["result"][0][0]
