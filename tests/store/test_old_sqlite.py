"""Debian 11 and RHEL 9 have SQLite 3.34, which lacks `RETURNING`."""

import sqlite3
import subprocess
import sys

import pytest

from tests.support.servers import clean_environment
from tests.support.sweeps import sized
from tophub_server.core.errors import BadInput
from tophub_server.store.database import Database


@pytest.mark.slow
def test_the_store_works_on_sqlite_3_34(pytestconfig):
    libraries = pytestconfig.rootpath / ".venv-sqlite/lib"
    environment = clean_environment(LD_LIBRARY_PATH=str(libraries))

    def python(code, *arguments):
        # Python may be built for a later one, and name functions that we never call.
        code = f"import os, sys; sys.setdlopenflags(os.RTLD_LAZY); import sqlite3; {code}"
        options = {"env": environment, "cwd": pytestconfig.rootpath, "text": True}
        command = [sys.executable, "-c", code, *arguments]
        return subprocess.run(command, capture_output=True, **options)

    if not python("print(sqlite3.sqlite_version)").stdout.startswith("3.34"):
        pytest.skip("no SQLite 3.34 that this Python can load; `.ci/run` installs one")
    suites = [f"tests/store/test_{name}.py" for name in ("contract", "schema", "jobs")]
    suites += sized([], full=["tests/service/publishing/test_drafts.py"])
    run = python("import pytest; sys.exit(pytest.main())", "-q", "-k", "not postgres", *suites)
    assert run.returncode == 0, run.stdout[-4000:]


def test_an_older_one_is_named_as_the_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 26, 0))
    with pytest.raises(BadInput, match=r"SQLite .* needs 3\.32 or later"):
        Database(f"sqlite:///{tmp_path}/db")
