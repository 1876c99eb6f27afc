"""What a release wrote on a user's disk is read and used."""

import json
import shutil
import sys

import onnx
import pytest

from tests.integrations.autotvm.conftest import tvm019 as tvm019
from tests.released import relax_build, usage
from tests.support.servers import Server, tophub
from tests.support.validating import vta_line
from tophub_server.validation.journal import Journal

SEND = f"""
import sys
from tophub_server.client import Client, Spool

client = Client({usage.URL!r}, sys.argv[1], cache=False)
for model in (None, "board"):
    spool = Spool(client, {usage.SPOOLED_PACKAGE!r}, folder=sys.argv[2], model=model)
    print(len(spool), spool.send()["records"], len(spool))
"""


@pytest.fixture(params=usage.RELEASES, ids=lambda path: path.name)
def files(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "release")


@pytest.fixture(
    params=[path for path in usage.RELEASES if (path / "tuned.jsonl").exists()],
    ids=lambda path: path.name,
)
def tuned(request, tmp_path):
    """A server that holds what a release's `tophub tune` made, and a copy of its files."""
    files = shutil.copytree(request.param, tmp_path / "release")
    with Server(tmp_path / "server", "--no-starter") as own:
        own.upload(relax_build.PACKAGE, files / "tuned.jsonl", version="v0.01").raise_for_status()
        yield own, files


def test_a_locked_relay_build_keeps_its_kernels(files, tvm019, server):
    server.upload(usage.PACKAGE, usage.LOG).raise_for_status()
    lock, written = files / "tophub.lock", []
    for _ in range(2):
        report = tvm019("build", **usage.build_options(server.url, lock))
        assert report.get("value") == json.loads((files / "kernels.json").read_text()), report
        written.append(lock.read_bytes())
    assert written[0] == written[1]


def locked_functions(lock):
    return [sorted(entry["configs"]) for entry in json.loads(lock.read_text())["targets"].values()]


@pytest.mark.slow
def test_tuned_records_are_hits_and_a_locked_relax_build_keeps_its_schedules(tuned):
    server, files = tuned
    functions = locked_functions(files / "relax.lock")
    kernels = relax_build.build(server.url, files / "relax.lock")
    named = [[status, source.removeprefix("lock file: ")] for status, source in kernels]
    assert named == json.loads((files / "relax-kernels.json").read_text())
    # A function that the lock did not know would have been added to it.
    assert locked_functions(files / "relax.lock") == functions

    onnx.save(relax_build.TUNED, model := files / "tuned.onnx")
    options = "--package", relax_build.PACKAGE, "--target", "llvm", "--threads", 1, "--run"
    report = json.loads(server.cli("build", model, *options, "--json").stdout)
    (kernel,) = report["kernels"]
    assert (kernel["status"], kernel["fit"], kernel["calls"]) == ("hit", "own", 1)
    assert {"name", "source", "reasons", "time_s"} <= kernel.keys()
    assert report["time_s"] > 0 and report["max_error"] < 1e-5


def test_spooled_trials_are_sent(files, tmp_path):
    with Server(tmp_path / "server", "--no-starter") as server:
        arguments = "-c", SEND, server.token, files / "spool"
        output = usage.run(sys.executable, usage.ROOT, *arguments, proxy=server.url)
    assert output == "1 1 0\n1 2 0\n"


def test_a_journal_gives_its_verdicts_and_takes_more(files):
    path, log = files / "journal.jsonl", files / "tuning.log"
    written = path.read_bytes()
    log.write_bytes(vta_line())
    assert tophub("validate", log, "--journal", path).returncode == 0
    assert path.read_bytes().startswith(written) and path.read_bytes() != written
    kept = Journal(path, "circumstances").get("work")
    assert (kept.verdict, kept.evidence, kept.metrics) == ("wrong_result", "host", {"seed": 5})
