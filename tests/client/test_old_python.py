"""The wheel, installed as docs/clients.md says, on Python 3.8 with nothing else."""

import json
import subprocess
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.support.client_logs import new_package, query, trial
from tests.support.faulty import HANG_UP
from tests.support.servers import clean_environment

ROOT = Path(__file__).resolve().parents[2]
INSTALL = "pip install --no-deps --ignore-requires-python"


@pytest.fixture(scope="module")
def installed(old_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    site = folder / "site"
    flags = ["--no-index", "--no-compile", "--target", site]
    subprocess.run([old_python, "-m", *INSTALL.split(), *flags, wheel], check=True)
    return site


@pytest.fixture
def run(old_python, installed, tmp_path):
    def run(program, *arguments, **variables):
        """`-S` leaves out the interpreter's own packages."""
        environment = clean_environment(
            PYTHONPATH=str(installed),
            TOPHUB_CACHE=str(tmp_path / "cache"),
            TOPHUB_SPOOL=str(tmp_path / "spool"),
            **variables,
        )
        command = [old_python, "-S", "-c", program, *arguments]
        done = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done

    return run


def test_the_manual_gives_the_command_that_is_tested():
    assert INSTALL in (ROOT / "docs/clients.md").read_text()


def test_the_wheel_says_that_the_client_is_typed(installed):
    assert (installed / "tophub_server/client/py.typed").exists()


def test_the_client_uploads_looks_up_and_outlives_the_server(run, proxy, server):
    program = """if True:
        import json, sys
        from tophub_server.client import Client, Spool
        package, log, query = sys.argv[1:]
        client = Client(retries=0)
        spool = Spool(client, package)
        spool.add(log.encode())
        spool.send()
        (result,) = client.lookup([json.loads(query)], package=package)
        print(result["status"], len(spool), client.download(package).count(b"client_test"))
    """
    arguments = new_package(), trial(1).decode(), json.dumps(query(1))
    variables = {"TOPHUB_URL": proxy.url, "TOPHUB_TOKEN": server.token}
    online = run(program, *arguments, **variables)
    assert (online.stdout, online.stderr) == ("hit 0 1\n", "")
    proxy.fault = HANG_UP
    offline = run(program, *arguments, **variables)
    assert offline.stdout == "hit 1 1\n"
    assert "cached answers are used" in offline.stderr


def test_the_autotvm_integration_answers_with_nothing_but_tvm(run, server, package):
    """No build of TVM is to be had for 3.8, so here alone its few names are stand-ins."""
    program = """if True:
        import sys
        from unittest.mock import MagicMock
        for name in ("", ".autotvm", ".autotvm.record", ".autotvm.task", ".autotvm.task.space",
                     ".ir.transform", ".relay.backend.te_compiler"):
            sys.modules["tvm" + name] = MagicMock()
        task = sys.modules["tvm.autotvm.task"]
        task.TaskExtractEnv.current = None
        task.DispatchContext = type("DispatchContext", (), {
            "__enter__": lambda self: self, "__exit__": lambda self, *_: None})
        from tophub_server.integrations.autotvm import TopHub
        for _ in range(2):
            with TopHub(sys.argv[1], strict=True, lock="tophub.lock") as hub:
                hub._query_inside("llvm -keys=cpu", ("client_test", 1))
    """
    assert run(program, package, TOPHUB_URL=server.url).stderr.count("TopHub: 1 hit") == 2
