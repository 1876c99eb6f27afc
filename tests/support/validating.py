"""Small records for the runner, and an engine with planted faults that stands in for `cpu`."""

import json
from pathlib import Path

import psutil

from tests.support.servers import wait_until
from tophub_server.formats.autotvm import decode

ARM = "llvm -device=arm_cpu -model=rk3399 -mtriple=aarch64-linux-gnu -mattr=+neon"
VTA = "ext_dev -device=vta -keys=cpu -model=pynq_1x16_i8w8a32_15_15_18_17"


def tensor(*shape, dtype="float32"):
    return ["TENSOR", list(shape), dtype]


def log_line(target, key, knobs, cost=0.001, error_no=0):
    config = {"index": 0, "code_hash": None, "entity": knobs}
    result = [[cost], error_no, 1.0, 1700000000.0]
    document = {"input": [target, key[0], key[1:], {}], "config": config, "result": result}
    return json.dumps(document | {"version": 0.2}).encode() + b"\n"


def transposed_key(size=4, output_padding=(1, 1), dtype="float32"):
    tensors = tensor(1, 4, size, size, dtype=dtype), tensor(4, 8, 3, 3, dtype=dtype)
    steps = [2, 2], [1, 1, 1, 1], dtype, list(output_padding)
    return ["conv2d_transpose_nchw.arm_cpu", *tensors, *steps]


TRANSPOSED_KNOBS = [
    ["tile_co", "sp", [-1, 4]],
    ["tile_oh", "sp", [-1, 2]],
    ["tile_ow", "sp", [-1, 4]],
    ["reorder_0", "re", [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]],
    ["ann_reduce", "an", ["none", "none"]],
    ["ann_spatial", "an", ["none", "none", "vec"]],
]


def cpu_line(fault="none", size=4, target=ARM, **result):
    """A sound record. Only a planted engine or template reads its extra knob."""
    knobs = [*TRANSPOSED_KNOBS, ["planted", "ot", fault]]
    return log_line(target, transposed_key(size), knobs, **result)


def vta_key(size=8):
    tensors = (
        tensor(1, 2, size, size, 1, 16, dtype="int8"),
        tensor(2, 2, 3, 3, 16, 16, dtype="int8"),
    )
    return ["conv2d_packed.vta", *tensors, [1, 1], [1, 1, 1, 1], [1, 1], "NCHW1n16c", "int32"]


def vta_line(size=8, tile_ci=1, **result):
    """With `tile_ci=2`, a padded load of two channel blocks, which VTA cannot do."""
    tiles = {"b": 1, "h": 4, "w": size, "ci": tile_ci, "co": 2}
    knobs = [[f"tile_{axis}", "sp", [-1, factor]] for axis, factor in tiles.items()]
    threads = [["oc_nthread", "ot", 1], ["h_nthread", "ot", 1]]
    return log_line(VTA, vta_key(size), knobs + threads, **result)


def records(*lines):
    return [decode(line.strip(), number) for number, line in enumerate(lines, 1)]


def planted_engine(tmp_path, monkeypatch):
    """A fixture: every child gets the planted engine for CPU records. Gives the engine's folder."""
    folder = tmp_path / "planted"
    folder.mkdir()
    source = Path(__file__).with_name("planted_engine.py")
    (folder / "sitecustomize.py").write_text(source.read_text())
    monkeypatch.setenv("PYTHONPATH", str(folder))
    return folder


def runs(folder):
    """The process id and the fault of each call of the planted engine so far."""
    path = folder / "runs"
    lines = path.read_text().splitlines() if path.exists() else []
    return [(int(pid), fault) for pid, fault in map(str.split, lines)]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def start_job(api, **parameters):
    """Validate the first version of the package `team`. Gives the address to poll."""
    response = api.http.post("/v1/packages/team/versions/v0.01/validations", params=parameters)
    assert response.status_code == 202, response.text
    return response.headers["Location"]


def finished(api, url):
    wait_until(lambda: api.get(url).json()["status"] == "done", "the job to finish")
    return api.get(url).json()
