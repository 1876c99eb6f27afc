"""`python -m tests.released.pin CHECKOUT NAME` keeps the files that a release writes, in NAME.

Run it once for each release, with that release checked out in CHECKOUT. It needs `make legacy-tvm`.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import onnx

from tests.released import relax_build, usage
from tests.support.servers import Server, tophub

WRITE_SPOOL_AND_JOURNAL = f"""
import pathlib, sys
from tophub_server.client import Client, Spool
from tophub_server.core.verdicts import Verdict
from tophub_server.validation.journal import Journal

folder = pathlib.Path(sys.argv[1])
client = Client({usage.URL!r}, cache=False)
for model, trial in zip((None, "board"), sys.stdin.buffer):
    Spool(client, {usage.SPOOLED_PACKAGE!r}, folder=folder / "spool", model=model).add(trial)
verdict = Verdict("wrong_result", "host", "3 outputs differ", {{"seed": 5}})
Journal(folder / "journal.jsonl", "circumstances").add("work", verdict)
"""


def pin_autotvm(checkout, folder, server, legacy_python):
    server.upload(usage.PACKAGE, usage.LOG).raise_for_status()
    locked = usage.build(checkout, legacy_python, server.url, folder / "tophub.lock")
    (folder / "kernels.json").write_text(json.dumps(locked) + "\n")


def pin_relax(checkout, folder, server):
    onnx.save(relax_build.TUNED, server.folder / "tuned.onnx")
    options = "--package", "tuning", "--target", "llvm", "--threads", 1, "--minutes", 0.2
    tophub("tune", "tuned.onnx", *options, env=server.env, cwd=server.folder).check_returncode()
    records = server.get("/v1/packages/tuning/versions/newest/log").content
    (folder / "tuned.jsonl").write_bytes(records)
    server.upload(relax_build.PACKAGE, records, version="v0.01").raise_for_status()
    program = relax_build.__file__, server.url, folder / "relax.lock"
    (folder / "relax-kernels.json").write_text(usage.run(sys.executable, checkout, *program))


def pin(checkout, folder, legacy_python):
    folder.mkdir()
    program = "-c", WRITE_SPOOL_AND_JOURNAL, folder
    usage.run(sys.executable, checkout, *program, stdin=usage.LOG.decode())
    with tempfile.TemporaryDirectory() as home:
        server = Server(home, "--no-starter")
        server.env["PYTHONPATH"] = str(checkout)
        with server:
            pin_autotvm(checkout, folder, server, legacy_python)
            pin_relax(checkout, folder, server)


if __name__ == "__main__":
    checkout, name = sys.argv[1:]
    python = os.environ.get("TOPHUB_TEST_LEGACY_PYTHON", usage.ROOT / ".venv-tvm019/bin/python")
    pin(Path(checkout).resolve(), usage.HERE / name, python)
