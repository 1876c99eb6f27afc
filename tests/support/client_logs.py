"""Small logs and queries for the tests of the clients."""

import json
import uuid

TARGET = "llvm -keys=cpu"


def new_package():
    return f"client-{uuid.uuid4().hex[:8]}"


def query(size):
    return {"target": TARGET, "workload": ["client_test", size]}


def trial(size, cost=0.5, tile=4, error=0):
    return line(TARGET, ["client_test", size], [["tile", "sp", [-1, tile]]], cost, error)


def line(target, workload, knobs, cost, error=0):
    record = {
        "input": [target, workload[0], workload[1:], {}],
        "config": {"index": 1, "code_hash": None, "entity": knobs},
        "result": [[cost], error, 1.0, 1.0],
        "version": 0.2,
        "tvm_version": "0.19.0",
    }
    return json.dumps(record).encode() + b"\n"
