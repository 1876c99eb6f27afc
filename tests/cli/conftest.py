import signal
import socket
import subprocess
import sys

import pytest

from tophub_server import cli


@pytest.fixture
def nobody():
    """The address of a port that is ours, and that refuses connections."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
def build(server, tmp_path, monkeypatch, capsys):
    """The command in this process, which spares each test the import of TVM."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOPHUB_URL", server.url)
    monkeypatch.setenv("TVM_NUM_THREADS", "1")
    monkeypatch.setenv("TOPHUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def build(*arguments):
        monkeypatch.setattr(sys, "argv", ["tophub", "build", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return subprocess.CompletedProcess(arguments, stop.value.code, *capsys.readouterr())

    return build
