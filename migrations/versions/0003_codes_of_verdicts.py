"""Verdicts get a code and fields, and the faults of rules that proved wrong are marked."""

import re
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_PAGE = 1000
_FAULTS = ("wrong_result", "illegal", "crashed")

# The earlier schemas have only the words of a reason, so this is the one place that reads them.
_RETRACTED = re.compile(
    "which is stale|which was never written|which it never wrote"  # Pipelines; unused cells.
    r"|writes \S+], which|red_buf"  # Threads that write one value; a warp's sum, in step.
    "|Symbols not found|OUT_OF_MEMORY|out of memory"  # A lack of the machine.
)
_CODES = (
    ("correct", "", "outputs_equal"),
    ("timeout", "", "time_limit"),
    ("wrong_result", "the kernel wrote ", "stray_write"),
    ("wrong_result", ".*(outputs differ|the output has the shape)", "outputs_differ"),
    ("illegal", "no such operator", "invalid_operator"),
    ("illegal", "the kernel leaves its buffers", "out_of_bounds"),
    ("crashed", "the process ended", "process_ended"),
    ("crashed", "passed the memory limit", "memory_limit"),
    ("crashed", "the kernel failed as it ran", "run_failed"),
    ("unsupported", "cannot reach", "unreachable"),
)

_verdicts = sa.table(
    "verdicts",
    *map(sa.column, ("id", "digest", "verdict", "reason", "code")),
    sa.column("metrics", sa.JSON()),
)
_lines = sa.table("lines", sa.column("digest"), sa.column("text", sa.LargeBinary()))
_tasks = sa.table(
    "tasks", *map(sa.column, ("id", "job_id", "state")), sa.column("verdicts", sa.JSON())
)
_jobs = sa.table("jobs", *map(sa.column, ("id", "kind", "format")))


def upgrade() -> None:
    with op.batch_alter_table("verdicts") as table:
        table.add_column(sa.Column("code", sa.Text(), server_default="unstated", nullable=False))
        table.add_column(sa.Column("fields", sa.JSON(), server_default="{}", nullable=False))

    judged = _verdicts.outerjoin(_lines, _lines.c.digest == _verdicts.c.digest)
    _rewrite(_verdicts, sa.select(_verdicts, _lines.c.text).select_from(judged), _coded_verdict)
    of_validations = (_jobs.c.id == _tasks.c.job_id) & (_jobs.c.kind == "validation")
    results = sa.select(_tasks, _jobs.c.format).where(of_validations, _tasks.c.state == "done")
    _rewrite(_tasks, results, _coded_task)


def _coded_verdict(row: Any) -> dict[str, Any]:
    """The first schema does not store a verdict's template, so its line has to tell the format."""
    return {"code": _code(row, (row["text"] or b"").startswith(b'{"workload":'))}


def _coded_task(row: Any) -> dict[str, Any]:
    is_meta_schedule = row["format"] == "meta_schedule"
    coded = [v | {"code": _code(v, is_meta_schedule), "fields": {}} for v in row["verdicts"]]
    return {"verdicts": coded}


def _code(verdict: Any, is_meta_schedule: bool) -> str:
    outcome, reason, metrics = verdict["verdict"], verdict["reason"], verdict["metrics"]
    if outcome in _FAULTS and "rules_version" not in metrics:
        # The first rules held all shared memory to the static limit, and a trace may use dynamic.
        took_dynamic_for_static = is_meta_schedule and "bytes of shared memory" in reason
        if took_dynamic_for_static or _RETRACTED.search(reason):
            return "retracted"
    if outcome == "illegal" and metrics.get("device_limit"):
        return "device_limit"
    codes = (code for of, words, code in _CODES if of == outcome and re.match(words, reason))
    return next(codes, "unstated")


def _rewrite(table: Any, query: Any, changes: Callable[[Any], dict[str, Any]]) -> None:
    """Update each row of a query with `changes(row)`, a page at a time."""
    connection, last = op.get_bind(), 0
    page = query.order_by(table.c.id).limit(_PAGE)
    while rows := connection.execute(page.where(table.c.id > last)).mappings().all():
        last = rows[-1]["id"]
        changed = [{"of": row["id"], **changes(row)} for row in rows]
        connection.execute(table.update().where(table.c.id == sa.bindparam("of")), changed)
