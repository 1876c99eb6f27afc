"""A tuner whose kernels only claim their times, so that a test decides who wins.

A kernel's name lists its configs, the default first. A config is a number of milliseconds, and
perhaps a fault, as in `2`, `1-wrong` and `1-crash`.
"""

import ctypes
import json
import os
import time
from pathlib import Path

from tophub_server.execution.protocol import Refusal
from tophub_server.tuning.child.tuner import Tuner

FOLDER = Path(os.environ["TVM_PLANTED_FOLDER"])
BUILDING, UNPLUGGED = FOLDER / "building", FOLDER / "unplugged"


class ScriptedTuner(Tuner):
    def __init__(self, kernel):
        super().__init__(kernel)
        self.configs = kernel["name"].split()
        self.races = 0

    @staticmethod
    def describe(kind, rpc, own_triple):
        if UNPLUGGED.exists():
            raise Refusal("it is unplugged")
        if kind != "llvm":
            raise Refusal(f"there is no {kind} device")
        return {"cpu": {"name": "toy", "triple": "x86_64-linux-gnu", "cpu": "znver3"}, "gpu": None}

    def starts(self, incumbent):
        return [incumbent[0][2] if incumbent else self.configs[0]]

    def propose(self, costs, hints, count):
        return [config for config in self.configs if config not in costs][:count]

    def build(self, config):
        if config.endswith("unbuildable"):
            raise Refusal("planted")
        if config.endswith("slow"):
            # A timing that sees this file overlaps a build.
            BUILDING.touch()
            time.sleep(0.5)
            BUILDING.unlink(missing_ok=True)
        return config

    def timers(self, builds):
        self.races += 1
        return [lambda config=config: self._run(config) for config in builds]

    def _run(self, config):
        milliseconds, _, fault = config.partition("-")
        if fault == "unplug":
            UNPLUGGED.touch()
        if fault in ("crash", "unplug"):
            ctypes.string_at(0)
        time.sleep({"hang": 1000, "watchful": 0.02}.get(fault, 0))
        if BUILDING.exists():
            raise Refusal("it was timed during a build")
        is_out_of_luck = fault == "lucky" and self.races > 2
        return float(self.configs[0] if is_out_of_luck else milliseconds) / 1000

    def log(self, config, seconds):
        name, *arguments = self.kernel["workload"]
        record = {
            "input": [self.kernel["target"], name, arguments, {}],
            "config": {"index": 0, "code_hash": None, "entity": [["planted", "ot", config]]},
            "result": [[seconds], 0, 0.0, 1.0],
            "version": 0.2,
        }
        return json.dumps(record) + "\n"
