import subprocess
from pathlib import Path

import pytest

from tests.support.client_logs import new_package

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture
def run(legacy_python, server, tmp_path):
    def run(name, *arguments):
        environment = server.env | {
            "PYTHONPATH": str(ROOT),
            "TOPHUB_CACHE": str(tmp_path / "cache"),
            "TOPHUB_SPOOL": str(tmp_path / "spool"),
        }
        command = [legacy_python, ROOT / "examples" / name, *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    return run


def test_old_keys_build_without_a_fallback_and_strict_mode_names_an_untuned_shape(run):
    done = run("autotvm_build.py")
    assert "TopHub: 0 hit, 3 migrated, 0 missed" in done.stderr
    right, refused = done.stdout.splitlines()
    assert right == "Nothing fell back, and the output is right."
    assert "'conv2d_transpose_nchw.arm_cpu', ('TENSOR', (1, 128, 5, 5)" in refused


def test_a_layer_is_tuned_into_a_package_and_built_from_it(run):
    package = new_package()
    assert run("autotvm_tune.py", package).stdout == f"Built from {package}@v0.01 line 1.\n"
