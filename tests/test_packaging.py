"""An installed copy carries all that it needs."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv

import onnx
import pytest

from benchmarks.model_zoo import Graph
from tests.support.servers import Server
from tests.support.sweeps import sized

PIP = (sys.executable, "-m", "pip", "--quiet")


def wheel(root, folder):
    subprocess.run(
        [*PIP, "wheel", "--no-deps", "--no-build-isolation", "-w", folder, root], check=True
    )
    return next(folder.glob("*.whl"))


def git_url(root, _):
    if not (shutil.which("git") and (root / ".git").exists()):
        pytest.skip("this is no git checkout")
    return f"git+{root.as_uri()}"


@pytest.mark.parametrize("source", sized([wheel], full=[wheel, git_url]))
@pytest.mark.slow
def test_an_installed_copy_serves_and_builds_from_another_folder(source, tmp_path, pytestconfig):
    home = tmp_path / "environment"
    venv.create(home)
    site = next(home.glob("lib/*/site-packages"))
    requirement = source(pytestconfig.rootpath, tmp_path)
    options = ["--no-deps", "--no-build-isolation", "--target", site]
    subprocess.run([*PIP, "install", *options, requirement], check=True)
    # The dependencies are this environment's; its link to the checkout is not followed.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    server = Server(tmp_path / "elsewhere")
    server.env.pop("PYTHONPATH", None)
    server.command = [home / "bin/python", site / "bin/tophub"]
    where = [home / "bin/python", "-c", "import tophub_server; print(tophub_server.__file__)"]
    found = subprocess.check_output(where, env=server.env, cwd=server.folder, text=True)
    assert found.startswith(str(site))
    with server:
        diff = [*server.command, "diff", "starter-cpu@v0.01", "starter-cpu@v0.02", "--json"]
        shown = subprocess.check_output(diff, env=server.env, cwd=server.folder)
        assert json.loads(shown)["summary"]["rekeyed"] > 0
        assert "starter-cpu" in server.get("/").text
        graph = Graph([1, 3, 8, 8])
        model = graph.model(graph.classifier(graph.conv_bn(graph.input, 3, 8, 3), 8))
        onnx.save(model, server.folder / "model.onnx")
        build = [*server.command, "build", "model.onnx", "--run", "-o", "model.so"]
        subprocess.run(build, env=server.env, cwd=server.folder, check=True)
        assert (server.folder / "model.so").stat().st_size > 0
        assert server.get("/v1/misses").json()["total"] > 0
