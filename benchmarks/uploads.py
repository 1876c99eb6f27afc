"""Uploads: speed against TVM's own reader, memory, and the cost of a small change."""

import sqlite3
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import psutil

from benchmarks.harness import DATA, Row
from benchmarks.serving import in_legacy_tvm, scratch_server, synthetic_log, upload
from tests.support.servers import Server
from tophub_server.core.targets.kinds import PINNED_PACKAGES
from tophub_server.formats.log import Reader
from tophub_server.formats.text import file_chunks

LOAD = """
import sys, time
from tvm import autotvm
start = time.perf_counter()
assert sum(1 for _ in autotvm.record.load_from_file(sys.argv[1])) == int(sys.argv[2])
print(time.perf_counter() - start)
"""


def measure() -> Iterator[Row]:
    yield _speed()
    yield from _distinct()
    yield _ruling_out()
    yield _memory()
    yield from _small_change()


def _speed() -> Row:
    with scratch_server() as server:
        log = synthetic_log(server.folder / "log", records=100, trials=1000)
        rounds = [
            (upload(server, f"p{n}", log), in_legacy_tvm(LOAD, log, 100_000)) for n in range(3)
        ]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    name = "Upload of 100,000 trials until committed, against TVM 0.19's `load_from_file`"
    return Row(name, theirs / ours, "×", 10, 20, True, f"{ours:.2f} s; TVM {theirs:.1f} s")


def _distinct() -> Iterator[Row]:
    """Each round has a new server, so nothing is stored and no process has started yet."""
    with tempfile.TemporaryDirectory() as folder:
        published = Path(folder) / "published"
        pinned = (DATA / "tophub" / f"{name}_{v}.log" for name, v in PINNED_PACKAGES.items())
        published.write_bytes(b"".join(path.read_bytes() for path in pinned))
        synthetic = synthetic_log(Path(folder) / "synthetic", 50_000)
        for name, log in (("50,000 synthetic", synthetic), ("the ten pinned packages", published)):
            count, rounds = log.read_bytes().count(b'"input"'), []
            for _ in range(3):
                with scratch_server() as server:
                    taken = upload(server, "p", log, force=True)
                rounds.append((taken, in_legacy_tvm(LOAD, log, count)))
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            measure = f"Distinct records published a second, against `load_from_file`: {name}"
            detail = f"{count / ours:,.0f}; TVM {count / theirs:,.0f}"
            yield Row(measure, theirs / ours, "×", 2, 5, True, detail)


def peak_mib(server: Server, with_parsers: bool = True) -> float:
    """The peaks of the server and of the processes that read its logs, added up."""
    own = psutil.Process(server.process.pid)
    statuses = (
        Path(f"/proc/{each.pid}/status").read_text()
        for each in [own, *own.children() * with_parsers]
    )
    return sum(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses) / 1024


def _ruling_out() -> Row:
    """Whether it pays to rule out losing trials before they are built into records."""

    def cpu_seconds(bars: dict[bytes, float] | None) -> float:
        start = time.process_time()
        assert sum(1 for _ in Reader().records(file_chunks(log), bars)) >= 100
        return time.process_time() - start

    with tempfile.TemporaryDirectory() as folder:
        log = synthetic_log(Path(folder) / "log", records=100, trials=1000)
        quick, plain = cpu_seconds({}), cpu_seconds(None)
    name = "Reading 100,000 trials with the losers ruled out, against reading every one"
    return Row(name, plain / quick, "×", 1.5, None, True, f"{quick:.2f} s; {plain:.2f} s")


def _memory() -> Row:
    with scratch_server() as server:
        idle = peak_mib(server)
        seconds = upload(server, "p", synthetic_log(server.folder / "log", 1000, 1000))
        name = "Peak server memory during an upload of 1,000,000 trials of 1,000 workloads"
        detail = f"{idle:.0f} MiB idle; {seconds:.0f} s"
        return Row(name, peak_mib(server), " MiB", 400, 200, detail=detail)


def _stored_bytes(server: Server) -> int:
    with closing(sqlite3.connect(server.folder / "tophub.db")) as database:
        return int(database.execute("SELECT sum(pgsize - unused) FROM dbstat").fetchone()[0])


def _small_change() -> Iterator[Row]:
    times: dict[int, list[float]] = {100: [], 100_000: []}
    sizes: dict[int, list[int]] = {100: [], 100_000: []}
    with scratch_server() as small, scratch_server() as large:
        servers = {100: small, 100_000: large}
        for records, server in servers.items():
            upload(server, "p", synthetic_log(server.folder / "log", records))
        for round_ in range(9):
            for records, server in servers.items():
                log = synthetic_log(server.folder / "log", 10, first=200_000 + 10 * round_)
                before = _stored_bytes(server)
                times[records].append(upload(server, "p", log))
                sizes[records].append(_stored_bytes(server) - before)
    name = "A 10-record upload to a package of 100,000, against one of 100"
    few, many = (statistics.median(taken) * 1e3 for taken in times.values())
    yield Row(f"{name}: time", many / few, "×", 5, 1.5, detail=f"{many:.1f} ms; {few:.1f} ms")
    few, many = (statistics.median(grown) for grown in sizes.values())
    yield Row(f"{name}: bytes stored", many / few, "×", 5, 1.5, detail=f"{many:,}; {few:,}")
