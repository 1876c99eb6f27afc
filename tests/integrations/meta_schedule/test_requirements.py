import runpy
import subprocess

import pytest
import tvm
import tvm_ffi

from tophub_server.compiler import requirements


@pytest.mark.parametrize(
    ("module", "version"),
    [
        (tvm, "0.25.0"),
        (tvm, "0.26.0"),
        (tvm, "0.28.dev0"),
        (tvm_ffi, "0.1.15"),
        (tvm_ffi, "0.1.16"),
    ],
)
def test_an_unsupported_version_is_refused_with_what_to_install(monkeypatch, module, version):
    monkeypatch.setattr(module, "__version__", version)
    with pytest.raises(ImportError, match=f"this is {version}; run pip install 'apache-tvm>=0.27"):
        runpy.run_path(requirements.__file__)


def test_the_refusal_comes_before_anything_that_an_old_tvm_lacks(legacy_python, request):
    command = [legacy_python, "-c", "import tophub_server.integrations.meta_schedule"]
    ran = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert "needs TVM 0.27, and this is 0.19" in ran.stderr.splitlines()[-1]
