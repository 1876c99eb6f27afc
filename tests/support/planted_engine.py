"""Copied to `sitecustomize.py`: a CPU engine that does what a record's knob `planted` says."""

import ctypes
import itertools
import mmap
import os
import signal
import sys
import time
import types
from pathlib import Path

FOLDER = Path(__file__).parent
damage = []


def wait_for_gate():
    while not (FOLDER / "gate").exists():
        time.sleep(0.05)


def hoard():
    held = b"x" * (400 << 20)
    time.sleep(len(held))


def segfault():
    ctypes.string_at(0)


IN_KERNEL = {
    "segfault": segfault,
    # A loop in C that never lets go of the interpreter, so no handler or thread can end it.
    "endless": lambda: any(itertools.repeat(False)),
    "hoard": hoard,
    "map": lambda: mmap.mmap(-1, 1 << 40, mmap.MAP_PRIVATE, prot=0),
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "gated": wait_for_gate,
    "damage": lambda: damage.append(True),
    "noise": lambda: os.write(1, b'{"value": "noise"}\n'),
}
IN_ENGINE = {"compiler_segfault": segfault, "exception": lambda: 1 / 0}


def validate(case):
    from tophub_server.core.verdicts import Verdict
    from tophub_server.execution.protocol import running

    fault = "none" if case.module else case.record.config["planted"]
    with (FOLDER / "runs").open("a") as runs:
        print(os.getpid(), fault, file=runs)
    IN_ENGINE.get(fault, int)()
    with running("host"):
        if damage:
            segfault()
        IN_KERNEL.get(fault, int)()
    if fault == "wrong":
        return Verdict("wrong_result", "host", "planted")
    if fault == "slow":
        return Verdict("correct", "device", "planted", {"time_s": 2.0, "unscheduled_time_s": 1.0})
    metrics = {"seed": case.options.seed, "environment": dict(os.environ), "nan": float("nan")}
    return Verdict("correct", "host", "planted", metrics)


for name in ("cpu", "meta_schedule"):
    engine = types.ModuleType(f"tophub_server.validation.engines.{name}")
    engine.validate = validate
    sys.modules[engine.__name__] = engine
