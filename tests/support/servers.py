"""Real servers on loopback: ours, PostgreSQL and Redis."""

import os
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import httpx

from tophub_server.cli import COMMANDS

ADMIN_TOKEN = "test-admin-token"
TOPHUB = [sys.executable, "-m", "tophub_server"]
_NO_AUTHORITIES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
"""Spares each client of plain HTTP the loading of every authority's certificate."""

parents = None
"""The tests' `forking.Parents`. Benchmarks have none, and measure processes that start afresh."""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, what, seconds=120):
    deadline, pause = time.monotonic() + seconds, 0.005
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause := min(1.5 * pause, 0.1))
    return result


def clean_environment(**variables):
    kept = {k: v for k, v in os.environ.items() if not k.startswith("TOPHUB_")}
    return kept | {"TOPHUB_LOCATION": "NONE", "no_proxy": "127.0.0.1"} | variables


def without_torch(environment):
    folders = Path(__file__).with_name("without_torch"), environment.get("PYTHONPATH")
    return environment | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, folders)))}


def launch(program, arguments, **how):
    if parents and program == TOPHUB and arguments and arguments[0] in COMMANDS:
        return parents.fork(arguments, **how)
    return subprocess.Popen([*program, *arguments], **how)


def tophub(*arguments, env=None, cwd=None):
    """Run the command as a user does."""
    arguments = list(map(str, arguments))
    environment = env or clean_environment(TOPHUB_URL=f"http://127.0.0.1:{free_port()}")
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = launch(TOPHUB, arguments, env=environment, cwd=cwd, stdout=stdout, stderr=stderr)
        try:
            status = process.wait()
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(arguments, status, stdout.read(), stderr.read())


class Calls:
    """Shorthand for the API, on `self.http`, which sends the admin token."""

    def upload(self, package, log, **parameters):
        body = log.read_bytes() if isinstance(log, Path) else log
        return self.http.post(f"/v1/packages/{package}/versions", content=body, params=parameters)

    def post(self, path, body=None, token=None, **parameters):
        """To a route below `/v1/packages/`, with JSON or a log."""
        content = {"content": body} if isinstance(body, bytes) else {"json": body}
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return self.http.post(f"/v1/packages/{path}", params=parameters, headers=headers, **content)

    def retire(self, line, version="newest", package="p", **options):
        body = {"line": line, "reason": "wrong on the board", **options}
        return self.post(f"{package}/versions/{version}/retirements", body)

    def yank(self, version, package="p", **options):
        return self.post(f"{package}/versions/{version}/yank", {"reason": "throttled", **options})

    def token_for(self, *packages, name="ci", **options):
        made = self.http.post("/v1/tokens", json={"name": name, "packages": packages, **options})
        return made.json()["token"]

    def channel(self, package="p"):
        return self.get(f"/tophub/for/0.19/{package}_v0.01.log").content

    def import_file(self, *paths):
        for path in paths:
            package, _, version = path.stem.rpartition("_")
            self.upload(package, path, version=version).raise_for_status()

    def lookup(self, package, target, workload, **options):
        query = {"target": target, "workload": workload}
        response = self.http.post(
            "/v1/lookup", json={"package": package, "queries": [query], **options}
        )
        assert response.status_code == 200, response.text
        return response.json()["results"][0]

    def get(self, path, **parameters):
        response = self.http.get(path, params=parameters or None)
        assert response.status_code == 200, response.text
        return response


class Server(Calls):
    """`tophub serve` in a process of its own. Keyword arguments are settings."""

    def __init__(self, folder, *flags, **settings):
        self.folder, self.flags, self.port = Path(folder), flags, free_port()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.url, self.token = f"http://127.0.0.1:{self.port}", ADMIN_TOKEN
        self.env = clean_environment(
            TOPHUB_HOME=str(self.folder),
            TOPHUB_ADMIN_TOKEN=ADMIN_TOKEN,
            TOPHUB_URL=self.url,
            TOPHUB_TOKEN=ADMIN_TOKEN,
            **{f"TOPHUB_{name.upper()}": str(value) for name, value in settings.items()},
        )
        self.http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {ADMIN_TOKEN}"},
            timeout=600,
            trust_env=False,
            verify=_NO_AUTHORITIES,
        )
        self.log = self.folder / f"server-{self.port}.log"
        self.command = TOPHUB
        self.process = None

    def start(self):
        arguments = ["serve", "--port", str(self.port), *self.flags]
        with self.log.open("a") as log:
            self.process = launch(
                self.command, arguments, env=self.env, cwd=self.folder, stdout=log, stderr=log
            )
        wait_until(self._is_up, "the server to start")
        return self

    def _is_up(self):
        assert self.process.poll() is None, self.log.read_text()
        try:
            return self.http.get("/healthz").is_success
        except httpx.TransportError:
            return False

    def stop(self):
        self.process.terminate()
        self.process.wait(60)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def cli(self, *arguments):
        return tophub(*arguments, env=self.env)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.http.close()
        self.stop()


def postgres_programs():
    """The folder of initdb and pg_ctl, or None."""
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    return found and Path(found).resolve().parent


class Postgres:
    """A cluster of its own. PostgreSQL will not run as root, so there it runs as `postgres`."""

    def __init__(self, fsync=True):
        self.port, self._fsync = free_port(), fsync
        self.folder = Path(tempfile.mkdtemp(prefix="tophub-postgres-"))
        self._user = "postgres" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(self.folder, self._user)
        self._run("initdb", "--auth=trust", "--username=tophub", "--encoding=UTF8", "--no-sync")

    def _run(self, program, *arguments):
        command = [postgres_programs() / program, "-D", self.folder / "data", *arguments]
        subprocess.run(
            command, user=self._user, cwd=self.folder, check=True, stdout=subprocess.DEVNULL
        )

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k {self.folder} -c max_connections=300"
        options += f" -c fsync={self._fsync}"
        self._run("pg_ctl", "start", "--wait", "-l", self.folder / "log", "-o", options)

    def stop(self):
        self._run("pg_ctl", "stop", "--wait", "--mode=immediate")

    def new_database(self):
        import psycopg

        name, address = f"t{uuid.uuid4().hex}", f"postgresql://tophub@127.0.0.1:{self.port}"
        with psycopg.connect(f"{address}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{address}/{name}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)


def accepts_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
