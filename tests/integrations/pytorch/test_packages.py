"""A model's misses are listed, tuned and served, as a `.pt2` file and under `torch.compile`."""

import json
import subprocess
import sys

import pytest

from tests.support.servers import Server

PROGRAM = """
import logging, sys, torch
logging.basicConfig(format="%(message)s")
logging.getLogger("tophub_server").setLevel(logging.INFO)
torch.manual_seed(0)
model, x = torch.nn.Sequential(torch.nn.Linear(64, 48), torch.nn.ReLU()), torch.randn(16, 64)
torch.export.save(torch.export.export(model, (x,)), "model.pt2")
assert "tophub_server" not in sys.modules
with torch.no_grad():
    fast = torch.compile(model, backend="tophub", options={"package": "team", "threads": 1})
    torch.testing.assert_close(fast(x), model(x))
if sys.argv[1:]:  # The command, without another import of PyTorch.
    from tophub_server import cli
    cli.main()
"""


@pytest.mark.full
def test_a_miss_of_torch_compile_is_tuned_and_serves_it_and_the_files_build(tmp_path):
    pytest.importorskip("torch", reason="the extra torch is not installed")

    def run(*command):
        done = subprocess.run(command, env=hub.env, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    flags = "model.pt2", "--package", "team", "--threads", "1", "--json"
    with Server(tmp_path / "server", "--no-starter") as hub:
        assert ": suggested from rule" in run(sys.executable, "-c", PROGRAM).stderr
        assert hub.get("/v1/misses").json()["total"] == 1
        hub.cli("tune", "--misses", "--package", "team", "--minutes", 0).check_returncode()
        built = run(sys.executable, "-c", PROGRAM, "build", *flags)
        report = json.loads(built.stdout)
        assert [each["status"] for each in report["kernels"]] == ["hit"]
        assert report["check"]["reference"] == "torch"
        assert ": hit from team@v0.01" in built.stderr


def test_without_the_extra_the_message_says_what_to_install(tmp_path, monkeypatch):
    from tophub_server.compiler import frontend

    monkeypatch.setitem(sys.modules, "onnxscript", None)
    monkeypatch.delitem(sys.modules, "tophub_server.integrations.pytorch", raising=False)
    (path := tmp_path / "model.pt2").write_bytes(b"PK\x03\x04")
    with pytest.raises(ValueError, match=r"pip install 'tophub-server\[torch\]'"):
        frontend.load(path)
    with pytest.raises(ImportError, match=r"pip install 'tophub-server\[torch\]'"):
        import tophub_server.integrations.pytorch  # noqa: F401
