"""Lookups in the published CUDA package: against an empty route, TVM, and under uploads."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle
from typing import Any

from fastapi import FastAPI

from benchmarks.harness import DATA, ROOT, Row
from benchmarks.serving import (
    Connection,
    batch_request,
    in_legacy_tvm,
    lookup_request,
    published_queries,
    rate,
    scratch_server,
    synthetic_log,
    upload,
)
from tests.support.servers import Postgres, Server, accepts_connections, free_port, wait_until

LOG = DATA / "tophub/cuda_v0.10.log"
ROUNDS = 5
APPLY = """
import json, statistics, sys, time
import tvm
from tvm import autotvm
freeze = lambda value: tuple(map(freeze, value)) if isinstance(value, list) else value
queries = [(tvm.target.Target(t), freeze(w)) for t, w in json.loads(sys.argv[2])]
def once():
    start = time.perf_counter()
    best = autotvm.apply_history_best(sys.argv[1])
    assert not any(best.query(target, key).is_fallback for target, key in queries)
    return time.perf_counter() - start
print(statistics.median(once() for _ in range(7)))
"""

empty = FastAPI()


@empty.get("/v1/lookup")
async def nothing() -> None:
    return None


def measure() -> Iterator[Row]:
    queries = published_queries(LOG)
    requests = [lookup_request("cuda", *query) for query in queries]
    yield from _throughput(list(dict.fromkeys(requests)))
    yield from _model(queries[:50])
    with scratch_server() as server:
        server.import_file(LOG)
        yield _under_uploads(server, requests, "SQLite")
        yield _spread(server, queries[0], "SQLite")
    with Postgres() as cluster, scratch_server(database=cluster.new_database()) as server:
        server.import_file(LOG)
        yield _under_uploads(server, requests, "PostgreSQL")
        yield _spread(server, queries[0], "PostgreSQL")


@contextmanager
def _new_server() -> Iterator[Server]:
    """It has the package, and nobody has looked anything up."""
    with scratch_server() as server:
        server.import_file(LOG)
        time.sleep(1)
        yield server


def _throughput(requests: list[bytes]) -> Iterator[Row]:
    port, rounds = free_port(), []
    command = [sys.executable, "-m", "uvicorn", f"{__name__}:empty", "--port", str(port)]
    with subprocess.Popen([*command, "--no-access-log", "--log-level=warning"], cwd=ROOT) as peer:
        try:
            wait_until(lambda: accepts_connections(port), "the empty route")
            for _ in range(ROUNDS):
                with _new_server() as server:
                    runs = (port, 2000), (server.port, len(requests)), (server.port, 2000)
                    rounds.append([rate(each, requests, count) for each, count in runs])
        finally:
            peer.terminate()
    theirs, first, again = map(statistics.median, zip(*rounds, strict=True))
    name = "Single lookups a second, {}, against an empty FastAPI route"
    for when, ours, bounds in (("the first time", first, (0.5, 0.8)), ("again", again, (0.7, 0.9))):
        detail = f"{ours:,.0f}; empty {theirs:,.0f}"
        yield Row(name.format(when), ours / theirs, "×", *bounds, True, detail)


def _model(queries: list[tuple[str, Any]]) -> Iterator[Row]:
    asked = [{"target": target, "workload": workload} for target, workload in queries]
    request, rounds = batch_request({"package": "cuda@v0.10", "queries": asked}), []
    for _ in range(ROUNDS):
        with _new_server() as server, Connection(server.port) as connection:
            times = [connection.timed(request, "hit") for _ in range(50)]
        rounds.append((times[0], statistics.median(times)))
    theirs = in_legacy_tvm(APPLY, LOG, json.dumps(queries))
    name = "50 workloads in one request, {}, against TVM 0.19's `apply_history_best`"
    for when, times in zip(("the first time", "again"), zip(*rounds, strict=True), strict=True):
        ours = statistics.median(times)
        detail = f"{ours * 1e3:.2f} ms; TVM {theirs * 1e3:.0f} ms"
        yield Row(name.format(when), theirs / ours, "×", 50, 100, True, detail)


def _under_uploads(server: Server, requests: list[bytes], database: str) -> Row:
    logs = [synthetic_log(server.folder / f"{n}", 100, 100, first=100 * n) for n in range(16)]
    asking, busy = cycle(requests), []
    with Connection(server.port) as connection, ThreadPoolExecutor(16) as pool:
        idle = statistics.median(connection.timed(next(asking), "hit") for _ in range(2000))
        uploads = [pool.submit(upload, server, "busy", log) for log in logs]
        while not all(each.done() for each in uploads):
            busy.append(connection.timed(next(asking), "hit"))
            time.sleep(0.005)
        for each in uploads:
            each.result()
    slowest = statistics.quantiles(busy, n=100, method="inclusive")[98]
    detail = f"{idle * 1e3:.2f} ms idle; 99th percentile {slowest * 1e3:.0f} ms"
    name = f"Median lookup during 16 uploads of 10,000 trials at once, {database}"
    return Row(name, statistics.median(busy) * 1e3, " ms", 25, detail=detail)


def _spread(server: Server, query: tuple[str, Any], database: str) -> Row:
    delays = []
    url = server.env.get("TOPHUB_DATABASE", "")
    with Server(server.folder, "--no-starter", database=url) as other:
        for number in range(10):
            version = f"v1.{number:02d}"
            server.upload("cuda", LOG.read_bytes().splitlines()[0], version=version)
            start = time.perf_counter()
            while other.lookup("cuda", *query)["source"]["version"] != version:
                assert time.perf_counter() - start < 10
            delays.append(time.perf_counter() - start)
    name = f"Until another process answers from a new version, longest of 10, {database}"
    return Row(name, max(delays), " s", 1)
