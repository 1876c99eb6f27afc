"""What a user does with a checkout: once with a release, to pin it, and again in the tests."""

import json
import subprocess
from pathlib import Path

from tests.support.client_logs import line
from tests.support.servers import clean_environment

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
RELEASES = sorted(path.parent for path in HERE.glob("*/tophub.lock"))

URL = "http://tophub.test"
"""Spools are filed under the server's address, and a test server's port changes. So a spool's
client is given this address, and the test server as its proxy."""
PACKAGE, SPOOLED_PACKAGE = "released-team", "released-spool"


def _record(cpu, channels, cost):
    tensors = [["TENSOR", s, "float32"] for s in ([1, channels, 14, 14], [32, channels, 3, 3])]
    key = ["conv2d_NCHWc.x86", *tensors, [1, 1], [1, 1, 1, 1], [1, 1], "NCHW", "NCHW", "float32"]
    tiles = [[f"tile_{axis}", "sp", [-1, n]] for axis, n in (("ic", 4), ("oc", 32), ("ow", 2))]
    return line(f"llvm -keys=cpu -mcpu={cpu}", key, [*tiles, ["unroll_kw", "ot", True]], cost)


LOG = _record("znver3", 8, 0.001) + _record("skylake-avx512", 32, 0.002)
_SAME = {"kernel_size": [3, 3], "padding": [1, 1]}
NETWORK = {
    "target": "llvm -keys=cpu -mcpu=znver3",
    "shape": [1, 8, 14, 14],
    "layers": [
        ["conv2d", [32, 8, 3, 3], _SAME],  # Tuned on this processor.
        ["conv2d", [32, 32, 3, 3], _SAME],  # Tuned on another.
        ["conv2d", [64, 32, 3, 3], _SAME],  # Not tuned, like the next two.
        ["conv2d", [64, 1, 3, 3], _SAME | {"groups": 64, "channels": 64}],
        ["conv2d", [128, 64, 1, 1], {"kernel_size": [1, 1]}],
    ],
}


def run(python, checkout, *arguments, proxy=None, stdin=None):
    """The output of a Python program that imports `checkout`."""
    environment = clean_environment(PYTHONPATH=str(checkout), TVM_NUM_THREADS="1")
    done = subprocess.run(
        [python, "-P", *map(str, arguments)],
        env=environment | ({"http_proxy": proxy} if proxy else {}),
        input=stdin,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def build(checkout, legacy_python, url, lock):
    """A strict Relay build with a lock file. Returns the hashes of its kernels."""
    call = json.dumps(["build", build_options(url, lock)])
    program = ROOT / "tests/support/tvm019_client.py"
    report = json.loads(run(legacy_python, checkout, program, stdin=call))["value"]
    assert not report["error"], report["error"]
    return report["value"]


def build_options(url, lock):
    options = {"package": PACKAGE, "strict": True, "suggest": True, "lock": str(lock)}
    return {"client": {"url": url, "cache": False}, **options, **NETWORK}
