"""Validation jobs: making them, reporting on them, and screening an upload with one."""

import time
import uuid
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec

from tophub_server.core.errors import BadInput
from tophub_server.core.records import Format, Record
from tophub_server.core.records.index import Entry
from tophub_server.core.registry import Registry
from tophub_server.core.verdicts import Engine, Verdict
from tophub_server.formats import FORMATS
from tophub_server.formats.base import Attachments
from tophub_server.formats.log import attachments_of
from tophub_server.service.access import EVERYTHING, Caller
from tophub_server.service.errors import Unavailable
from tophub_server.service.jobs.queue import LISTED_JOBS, JobProgress, Queue
from tophub_server.service.packages.catalog import Catalog
from tophub_server.service.packages.indexes import Indexes
from tophub_server.service.publishing.screening import Validate
from tophub_server.service.settings import Settings
from tophub_server.store import chains, contents, jobs, verdicts
from tophub_server.store.database import Connection, Database
from tophub_server.store.jobs import Job, Lease, NewTask
from tophub_server.store.versions import Version
from tophub_server.validation.triage import grouped

UNATTENDED_SECONDS = 60.0
"""An upload gives up when no worker has held work of a back end that it needs for this long."""
_POLL_SECONDS = 0.1


class ValidationReport(NamedTuple):
    progress: JobProgress
    verdicts: list[Verdict]
    """The verdicts that are known so far, by line."""

    def to_json(self) -> dict[str, Any]:
        return self.progress.to_json() | {
            "summary": dict(Counter(verdict.verdict for verdict in self.verdicts)),
            "verdicts": [verdict.to_json() for verdict in self.verdicts],
        }


@dataclass(frozen=True)
class Validations:
    database: Database
    registry: Registry
    catalog: Catalog
    indexes: Indexes
    queue: Queue
    settings: Settings

    def start(
        self, version: Version, engine: Engine, by: Caller, lines: Collection[int] = ()
    ) -> Job:
        """Queue a version's records. Asked again meanwhile, it gives the job that is under way."""
        self._require(engine)
        content, number = version.content, str(version.number)
        records = self._records(version, set(lines))
        tasks = self._tasks(records)
        with self.database.writing() as connection:
            for job in jobs.of_version(connection, version.package, number, LISTED_JOBS):
                progress = JobProgress.of(connection, job)
                is_same = (job.engine, job.scope) == (engine, by.scope) and not content.overlay
                whole = progress.total == len(records) == content.records
                if whole and is_same and progress.status != "done":
                    return job
            if content.overlay:
                chains.add_lines(connection, {record.digest: record.text for record in records})
            job = _job(version.package, number, content.format, engine, by)
            self.queue.add(connection, job, tasks)
        return job

    def report(self, job: Job) -> ValidationReport:
        with self.database.snapshot() as connection:
            report = ValidationReport(JobProgress.of(connection, job), _verdicts(connection, job))
        # Whoever is told of a verdict must find it in the next lookup.
        self.catalog.refresh()
        return report

    def screen(self, package: str, by: Caller, engine: Engine) -> Validate:
        """Validates an upload's records as a job, so that the workers that suit them run them."""
        self._require(engine)

        def validate(records: Sequence[Record], attachments: Attachments) -> list[Verdict]:
            # Lines of joined logs can repeat, so each record is numbered by its place.
            tasks = self._tasks([replace(r, line=index) for index, r in enumerate(records)])
            job = _job(package, None, records[0].format, engine, by)
            with self.database.writing() as connection:
                chains.add_lines(connection, {**attachments, **{r.digest: r.text for r in records}})
                self.queue.add(connection, job, tasks)
            try:
                return self._await(job)
            finally:
                with self.catalog.changing() as connection:
                    jobs.remove(connection, job.id)

        return validate

    def may_work(self, caller: Caller, job: Job) -> bool:
        return caller.may_write(job.package, to_a_draft=(job.version or "").startswith("draft:"))

    def payload(self, connection: Connection, lease: Lease) -> dict[str, Any]:
        records = _stored_records(connection, lease)
        return {
            "engine": lease.job.engine,
            "format": lease.job.format,
            "records": [(record.line, record.text.decode(errors="replace")) for record in records],
            "attachments": [
                contents.text_of(connection, d).decode() for d in attachments_of(records)
            ],
        }

    def accept(self, connection: Connection, lease: Lease, result: Any, worker: Caller) -> Any:
        records, job = _stored_records(connection, lease), lease.job
        try:
            judged = zip(records, msgspec.convert(result, list[Verdict]), strict=True)
            found = {r.line: (r, _storable(replace(v, line=r.line))) for r, v in judged}
        except (ValueError, msgspec.ValidationError) as error:
            raise BadInput(f"the result is not one verdict for each record: {error}") from None
        scope = job.scope
        if worker.scope != EVERYTHING.scope:  # The word of a narrow token counts no further.
            is_draft = (job.version or "").startswith("draft:")
            scope = [f"{job.package}@draft:*" if is_draft else job.package]
        distinct = {r.digest: (Entry.of(r, self.registry), v) for r, v in found.values()}
        verdicts.add(connection, list(distinct.values()), scope)
        return [verdict.to_json() for _, verdict in found.values()]

    def _await(self, job: Job) -> list[Verdict]:
        attended: dict[str, float] = {}
        while True:
            with self.database.reading() as connection:
                waiting = jobs.waiting_backends(connection, job.id)
                if not waiting:
                    return _verdicts(connection, job)
                busy = {name for name, state in jobs.backlog(connection) if state == "running"}
            now = time.monotonic()
            # The server's own pool takes every back end in turn.
            attended |= dict.fromkeys(busy if self.settings.broker or not busy else waiting, now)
            for backend in sorted(waiting):
                if now - attended.setdefault(backend, now) > UNATTENDED_SECONDS:
                    raise Unavailable(
                        f"no worker takes {backend} records, so nothing was validated or "
                        f"published; start one with `tophub worker --backend {backend}`"
                    )
            time.sleep(_POLL_SECONDS)

    def _require(self, engine: Engine) -> None:
        """Refuse an engine that we lack. With a broker, only the workers know that."""
        if engine == "legacy" and not (self.settings.legacy_python or self.settings.broker):
            raise BadInput(
                "this server has no legacy engine; its operator sets TOPHUB_LEGACY_PYTHON"
            )

    def _records(self, version: Version, lines: set[int]) -> list[Record]:
        if not lines:
            return list(self.indexes.records(version.content))
        found = self.indexes.at(version.content, lines)
        if missing := lines - found.keys():
            raise BadInput(f"{version} has no record on line {min(missing)}")
        return [entry.record for entry in found.values()]

    def _tasks(self, records: Sequence[Record]) -> list[NewTask]:
        return [
            NewTask(backend, [(record.line, record.digest.hex()) for record in equals])
            for backend, equals in grouped(records, self.registry)
        ]


def _job(package: str, version: str | None, format: Format, engine: Engine, by: Caller) -> Job:
    return Job(uuid.uuid4().hex, package, version, format, engine, by.name, time.time(), by.scope)


def _verdicts(connection: Connection, job: Job) -> list[Verdict]:
    return [Verdict(**stored) for stored in jobs.verdicts_of(connection, job.id)]


def _stored_records(connection: Connection, lease: Lease) -> list[Record]:
    decode = FORMATS[lease.job.format].decode
    return [decode(contents.text_of(connection, bytes.fromhex(d)), n) for n, d in lease.records]


def _storable(verdict: Verdict) -> Verdict:
    """A reason may quote a dying process, and PostgreSQL holds no NUL."""
    reason = verdict.reason.replace("\0", "").encode(errors="replace").decode()
    return replace(verdict, reason=reason)
