"""How soon the dashboard shows a large diff, from a server that has cached nothing of it."""

import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Row, seconds
from benchmarks.serving import synthetic_log, upload
from tests.support.servers import Server

RECORDS = 100_000
RETUNED = 1000
RESTARTS = 3


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with Server(folder) as server:
            for seed, number in enumerate(("v0.01", "v0.02")):
                log = synthetic_log(folder / "whole.log", RECORDS, seed=seed)
                upload(server, "large", log, version=number)
            upload(server, "large", synthetic_log(folder / "part.log", RETUNED, seed=2))
        yield _row(folder, "every record changed", "v0.01", "v0.02")
        yield _row(folder, f"after an upload of {RETUNED:,}", "v0.02", "v0.03")


def _row(folder: Path, case: str, old: str, new: str) -> Row:
    rounds = [_after_a_restart(folder, old, new) for _ in range(RESTARTS)]
    small, first, second = map(statistics.median, zip(*rounds, strict=True))
    name = f"First page of a diff of {RECORDS:,} records, {case}"
    detail = f"the next page {second:.2f} s; before it, the process's first page {small:.2f} s"
    return Row(name, first, " s", 1, detail=detail)


def _after_a_restart(folder: Path, old: str, new: str) -> tuple[float, float, float]:
    """A starter package's diff, which compiles the templates; then two pages of the large one."""
    with Server(folder) as server:

        def show(page: int) -> None:
            shown = server.get("/packages/large/diff", page=page, **{"from": old, "to": new})
            assert f"{new} line " in shown.text

        small = seconds(lambda: server.get("/packages/starter-cpu/diff"))
        return small, seconds(lambda: show(1)), seconds(lambda: show(2))
