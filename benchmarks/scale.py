"""Lookups in a very large package. Each query is new to the server, so no cache answers it."""

import os
import random
import statistics
from collections.abc import Iterator

from benchmarks.harness import Row
from benchmarks.serving import (
    TARGET,
    Connection,
    lookup_request,
    scratch_server,
    synthetic_log,
    upload,
    workload,
)
from benchmarks.uploads import peak_mib

SMALL = 10_000
LARGE = int(os.environ.get("TOPHUB_BENCHMARK_SIGNATURES", 1_000_000))
PER_UPLOAD = 1_000_000
QUERIES = 2000


def measure() -> Iterator[Row]:
    with scratch_server() as small, scratch_server() as large:
        upload(small, "p", synthetic_log(small.folder / "log", SMALL))
        for first in range(0, LARGE, PER_UPLOAD):
            log = synthetic_log(large.folder / "log", min(PER_UPLOAD, LARGE - first), first=first)
            seconds = upload(large, "p", log)
        name = (
            f"Peak server memory during an upload of {min(PER_UPLOAD, LARGE):,} distinct workloads"
        )
        yield Row(name, peak_mib(large), " MiB", 400, 200, detail=f"{seconds:.0f} s")

        chance, rounds = random.Random(0), []
        numbers = (chance.sample(range(size), QUERIES) for size in (SMALL, LARGE, LARGE, SMALL))
        with Connection(small.port) as few, Connection(large.port) as many:
            for in_small, in_large, missed, filler in zip(*numbers, strict=True):
                asked = (
                    (few, workload(in_small), "hit"),
                    (many, workload(in_large), "hit"),
                    (many, workload(missed, batch=2), "miss"),
                    (few, workload(filler, batch=2), "miss"),
                )
                # A server that has just answered is quicker, so both are kept equally busy,
                # in an order that is drawn each time.
                times = [0.0] * len(asked)
                for index in chance.sample(range(len(asked)), len(asked)):
                    connection, key, status = asked[index]
                    times[index] = connection.timed(lookup_request("p", TARGET, key), status)
                rounds.append(times)
    base, hit, miss, _ = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
    name = f"Median lookup with {LARGE:,} stored signatures, against {SMALL:,}"
    yield Row(name, hit / base, "×", 1.5, 1.1, detail=f"{hit:.2f} ms; {base:.2f} ms")
    name = "An explained miss, against a hit, at that size"
    yield Row(name, miss / hit, "×", 10, 3, detail=f"{miss:.2f} ms; {hit:.2f} ms")
