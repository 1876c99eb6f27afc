"""A full disk and a lost database: a 5xx that says so, and service again without a restart."""

import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

from tests.support.inprocess import serving
from tests.support.servers import Postgres, Server, accepts_connections, wait_until
from tests.support.trials import TARGET, layers, transposed, trial


@pytest.fixture
def small_disk():
    with tempfile.TemporaryDirectory() as folder:
        mount = ["mount", "-t", "tmpfs", "-o", "size=32m,mode=0755", "tmpfs", folder]
        if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
            pytest.skip("this user cannot mount a small disk")
        yield Path(folder)
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def filled(disk):
    filler = disk / "filler"
    filler.write_bytes(bytes(shutil.disk_usage(disk).free - 65536))
    yield
    filler.unlink()


@pytest.fixture(params=["sqlite", "postgresql"])
def database_on_small_disk(request, small_disk):
    if request.param == "sqlite":
        yield f"sqlite:///{small_disk}/tophub.db"
        return
    request.getfixturevalue("postgres")
    with Postgres(fsync=False) as cluster:
        url, space = cluster.new_database(), small_disk / "space"
        space.mkdir()
        shutil.chown(space, cluster.folder.owner())
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(f"CREATE TABLESPACE small LOCATION '{space}'")
            connection.execute("ALTER ROLE tophub SET default_tablespace = small")
        yield url


def test_a_full_disk_is_named_and_loses_nothing(database_on_small_disk, small_disk):
    with serving(database_on_small_disk) as api:
        api.upload("p", layers(2))
        with filled(small_disk):
            refused = api.upload("p", layers(1500))
            assert (refused.status_code, "disk is full" in refused.text) == (507, True)
            assert api.lookup("p", TARGET, transposed(2))["status"] == "hit"
        assert api.upload("p", layers(1500)).json()["version"] == "v0.02"
        assert api.get("/tophub/p_v0.01.log").content == layers(2)


def test_a_full_folder_for_temporary_files_is_named(api, small_disk, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(small_disk))
    with filled(small_disk):
        assert api.upload("p", trial() * 5000).status_code == 507
    assert api.upload("p", trial() * 5000).status_code == 201


@pytest.mark.usefixtures("postgres")
def test_service_resumes_when_the_database_is_back():
    with Postgres(fsync=False) as cluster, serving(cluster.new_database()) as api:
        api.upload("p", layers(2))
        api.lookup("p", TARGET, transposed(1))
        cluster.stop()
        for response in (api.upload("p", layers(3)), api.http.get("/healthz")):
            assert (response.status_code, "database is not available" in response.text) == (
                503,
                True,
            )
        assert "tophub_database_up 0.0" in api.get("/metrics").text
        assert api.lookup("p", TARGET, transposed(2))["status"] == "hit"
        cluster.start()
        assert api.upload("p", layers(3)).json()["version"] == "v0.02"


def test_an_upload_under_way_is_finished_at_shutdown(tmp_path):
    server, log = Server(tmp_path, "--no-starter").start(), layers(2)
    head = (
        f"POST /v1/packages/p/versions HTTP/1.1\r\nHost: test\r\nContent-Length: {len(log)}\r\n"
        f"Authorization: Bearer {server.token}\r\nExpect: 100-continue\r\n\r\n"
    )
    try:
        with socket.create_connection(("127.0.0.1", server.port), timeout=60) as sender:
            sender.sendall(head.encode())
            assert b" 100 " in sender.recv(100)
            server.process.terminate()
            wait_until(lambda: not accepts_connections(server.port), "the port to close")
            sender.sendall(log)
            assert b" 201 " in sender.recv(100)
        server.process.wait(60)
    finally:
        server.kill()
