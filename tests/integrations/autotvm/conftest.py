import json
import subprocess
from pathlib import Path

import pytest

from tests.support.faulty import proxy as proxy
from tests.support.servers import clean_environment

ROOT = Path(__file__).resolve().parents[3]


class Tvm:
    """Calls the functions of tests/support/tvm019_client.py in a process of TVM 0.19."""

    def __init__(self, python, folder):
        self.process = subprocess.Popen(
            [python, ROOT / "tests/support/tvm019_client.py"],
            env=clean_environment(PYTHONPATH=str(ROOT), TMPDIR=str(folder), TVM_NUM_THREADS="1"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def send(self, function, **arguments):
        print(json.dumps([function, arguments], default=str), file=self.process.stdin, flush=True)

    def __call__(self, function, **arguments):
        self.send(function, **arguments)
        answer = json.loads(self.process.stdout.readline())
        assert "value" in answer, answer["failure"]
        return answer["value"]


@pytest.fixture(scope="session")
def tvm019(legacy_python, tmp_path_factory):
    tvm = Tvm(legacy_python, tmp_path_factory.mktemp("tvm019"))
    with tvm.process:
        yield tvm


@pytest.fixture
def own_tvm019(legacy_python, tmp_path):
    """For a test that ends the process."""
    tvm = Tvm(legacy_python, tmp_path)
    with tvm.process:
        yield tvm


@pytest.fixture
def client(proxy, server, tmp_path):
    return {"url": proxy.url, "token": server.token, "cache": tmp_path / "cache", "retries": 0}
