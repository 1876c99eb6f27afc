"""Fixtures for the data and programs that tests may lack."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

ROOT = Path(__file__).resolve().parent.parent

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
os.environ["TOPHUB_LOCATION"] = "NONE"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"only GPU tests may skip in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def data():
    """The folder of published logs and of real TVM's recorded answers."""
    path = Path(os.environ.get("TOPHUB_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not (path / "tophub").is_dir():
        pytest.skip("no reference data; set TOPHUB_TEST_DATA to its folder")
    return path


@pytest.fixture(scope="session")
def legacy_python():
    """A Python interpreter with TVM 0.19."""
    path = Path(os.environ.get("TOPHUB_TEST_LEGACY_PYTHON", ROOT / ".venv-tvm019/bin/python"))
    if not path.exists():
        pytest.skip("no TVM 0.19; `make legacy-tvm` installs it")
    return path
