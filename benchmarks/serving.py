"""What the server's benchmarks share: synthetic logs, a lean HTTP client, and TVM as a peer."""

import json
import random
import selectors
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from benchmarks.harness import LEGACY_PYTHON
from tests.support.servers import Server, clean_environment

# Without -arch, TVM would spend its time on a warning for each line.
TARGET = "cuda -arch=sm_70 -model=v100"


def workload(number: int, batch: int = 1) -> list[Any]:
    """Each number is another convolution, of the shapes that networks have."""
    number, inputs = divmod(number, 64)
    number, outputs = divmod(number, 64)
    width, height = divmod(number, 64)
    channels = 8 * (inputs + 1)
    data = ["TENSOR", [batch, channels, 4 * (height + 1), 4 * (width + 1)], "float32"]
    kernel = ["TENSOR", [8 * (outputs + 1), channels, 3, 3], "float32"]
    return ["conv2d_nchw.cuda", data, kernel, [1, 1], [1, 1, 1, 1], [1, 1], "float32"]


def synthetic_log(path: Path, records: int, trials: int = 1, seed: int = 0, first: int = 0) -> Path:
    """`trials` lines for each of `records` workloads, as a tuner writes them; a tenth fail."""
    chance = random.Random(seed)
    with path.open("w") as file:
        for number in range(first, first + records):
            name, *arguments = workload(number)
            task = json.dumps([TARGET, name, arguments, {}])
            for trial in range(trials):
                failed = trial > 0 and chance.random() < 0.1
                cost = 1e9 if failed else chance.uniform(1e-4, 1e-2)
                f, y, x = (chance.choice((1, 2)) for _ in range(3))
                file.write(
                    f'{{"input": {task}, "config": {{"index": {chance.randrange(10**7)}, '
                    f'"code_hash": null, "entity": [["tile_f", "sp", [-1, {f}, 4, 1]], '
                    f'["tile_y", "sp", [-1, 1, 2, {y}]], ["tile_x", "sp", [-1, {x}, 2, 1]], '
                    '["tile_rc", "sp", [-1, 4]], ["tile_ry", "sp", [-1, 3]], '
                    '["tile_rx", "sp", [-1, 1]], ["auto_unroll_max_step", "ot", 512], '
                    f'["unroll_explicit", "ot", 1]]}}, "result": [[{cost}], {4 * failed}, '
                    f"{chance.uniform(1, 9)}, {1.7e9 + chance.uniform(0, 1e6)}], "
                    '"version": 0.2, "tvm_version": "0.19.0"}\n'
                )
    return path


@contextmanager
def scratch_server(**settings: object) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder, Server(folder, "--no-starter", **settings) as up:
        yield up


def upload(server: Server, package: str, path: Path, **parameters: object) -> float:
    """Seconds from the first byte sent until the version is committed."""
    with path.open("rb") as file:
        start = time.perf_counter()
        chunks = iter(lambda: file.read(1 << 20), b"")
        response = server.http.post(
            f"/v1/packages/{package}/versions", content=chunks, params=parameters, timeout=None
        )
    assert response.status_code == 201, response.text
    return time.perf_counter() - start


def published_queries(log: Path) -> list[tuple[str, list[Any]]]:
    """The target and workload of each record."""
    inputs = [json.loads(line)["input"] for line in log.read_text().splitlines() if line[0] == "{"]
    return [(target, [name, *arguments]) for target, name, arguments, _ in inputs]


def lookup_request(package: str, target: str, asked: object) -> bytes:
    query = urlencode({"package": package, "target": target, "workload": json.dumps(asked)})
    return f"GET /v1/lookup?{query} HTTP/1.1\r\nHost: benchmark\r\n\r\n".encode()


def batch_request(document: object) -> bytes:
    body = json.dumps(document)
    head = f"POST /v1/lookup HTTP/1.1\r\nHost: benchmark\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


class Connection(socket.socket):
    """Just enough HTTP that the client's own time does not hide the server's."""

    def __init__(self, port: int) -> None:
        super().__init__()
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connect(("127.0.0.1", port))

    def answer(self) -> bytes:
        head, _, body = self.recv(1 << 16).partition(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200"), (head, body)
        length = int(head.partition(b"content-length: ")[2].partition(b"\r")[0])
        while len(body) < length:
            body += self.recv(1 << 16)
        return body

    def timed(self, request: bytes, status: str) -> float:
        start = time.perf_counter()
        self.sendall(request)
        body = self.answer()
        elapsed = time.perf_counter() - start
        assert f'"status":"{status}"'.encode() in body, body
        return elapsed


def rate(port: int, requests: Sequence[bytes], count: int, connections: int = 16) -> float:
    """Requests a second, over connections that each keep one request under way."""
    with selectors.DefaultSelector() as waiting:
        opened = [Connection(port) for _ in range(connections)]
        start = time.perf_counter()
        for sent, connection in enumerate(opened):
            connection.sendall(requests[sent % len(requests)])
            waiting.register(connection, selectors.EVENT_READ, connection)
        sent, answered = connections, 0
        while answered < count:
            for key, _ in waiting.select():
                key.data.answer()
                answered += 1
                if sent < count:
                    key.data.sendall(requests[sent % len(requests)])
                    sent += 1
        elapsed = time.perf_counter() - start
    for connection in opened:
        connection.close()
    return count / elapsed


def in_legacy_tvm(script: str, *arguments: object) -> float:
    """Runs a script under TVM 0.19. Its last line of output is a time that it measured."""
    command = [str(LEGACY_PYTHON), "-c", script, *map(str, arguments)]
    run = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-2000:]
    return float(run.stdout.split()[-1])
