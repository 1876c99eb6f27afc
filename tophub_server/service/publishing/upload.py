"""Upload: a log's best trials make the next version, if they pass the gate."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from tophub_server.core.diff import lost_keys
from tophub_server.core.findings import Finding, has_error
from tophub_server.core.records import Format
from tophub_server.core.records.traits import traits_of
from tophub_server.core.registry import DEFAULT_RELEASE, Registry
from tophub_server.core.targets import checked_device
from tophub_server.core.versions import checked_package
from tophub_server.service import checks
from tophub_server.service.eligibility import Bar, Eligibility
from tophub_server.service.errors import Refused
from tophub_server.service.packages.catalog import Catalog
from tophub_server.service.packages.indexes import Indexes
from tophub_server.service.publishing.merge import Merge
from tophub_server.service.publishing.receive import Received, TempList, refuse_broken_lines
from tophub_server.service.publishing.screening import Candidates, Screening, Validate
from tophub_server.service.publishing.transaction import (
    Publication,
    Published,
    checked_message,
    publication,
)
from tophub_server.store import chains, contents, failures, versions
from tophub_server.store.versions import Content, Version


@dataclass(frozen=True)
class Upload:
    package: str
    publisher: str
    message: str = ""
    device: str | None = None
    replace: bool = False
    force: bool = False
    validate: Validate | None = None
    remeasured: bool = False
    """Whether the trials were timed beside the stored records, and so replace them."""

    def __post_init__(self) -> None:
        checked_package(self.package)
        checked_message(self.message)
        if self.device:
            checked_device(self.device)


def require_format(held: object, format: Format, offered: Format) -> None:
    if format != offered:
        message = (
            f"{held} holds {traits_of(format).title} records, and this log "
            f"{traits_of(offered).title} records. Upload it to a package of its own."
        )
        raise Refused(message, [Finding("other_format", "error", message)])


@dataclass(frozen=True)
class Uploads:
    registry: Registry
    catalog: Catalog
    indexes: Indexes
    eligibility: Eligibility
    screening: Screening
    stamp: str
    max_bytes: int

    def publish(self, upload: Upload, body: Iterable[bytes]) -> Published:
        with ExitStack() as files:
            received = Received(body, self.max_bytes, files.enter_context(TempList()))
            newest = None if upload.replace else self.catalog.newest(upload.package)
            candidates = self.screen(upload, received, files, upload.package, newest)
            superseded = self.screening.superseded(candidates, newest) if upload.remeasured else ()
            notes = [*candidates.selection.broken, *candidates.findings()]
            message = upload.message.strip()
            with publication(self.catalog, upload.package, upload.publisher, message) as new:
                new.keep(received, upload.device, candidates.selection.tvm_version)
                published = self.merge(new, upload, candidates, notes, superseded)
                if published.is_new:
                    new.note("published", published.version.number, published)
                return published

    def screen(
        self, upload: Upload, log: Received, files: ExitStack, source: str, stored: Version | None
    ) -> Candidates:
        """Refuses a log that has broken lines, or nothing to offer."""
        candidates = self.screening.candidates(
            log.as_logs(upload.device),
            files,
            self.eligibility.unpublishable(source),
            None if upload.remeasured else stored,
            force=upload.force,
            validate=upload.validate,
        )
        broken = candidates.selection.broken
        refuse_broken_lines(broken, upload.force)
        # A doubtful cost alone is no fault of the log's: the upload warns, and changes nothing.
        is_doubted = any(f.code == "implausible_cost" for f in candidates.left_out.values())
        if not (is_doubted or any(trials for trials, _ in candidates.batches())):
            findings = checks.capped([*broken, *candidates.findings()])
            raise Refused("The log holds no usable trial.", findings)
        return candidates

    def merge(
        self,
        new: Publication,
        upload: Upload,
        candidates: Candidates,
        notes: Sequence[Finding],
        superseded: Collection[Bar],
        relocate: bool = False,
    ) -> Published:
        """Lays the candidates over whatever is newest now, and passes them through the gate."""
        connection, selection = new.connection, candidates.selection
        chains.add_lines(connection, selection.attachments)
        failures.add(connection, upload.package, selection.failures, self.registry)
        previous = versions.newest(connection, upload.package)
        parent = None if upload.replace else previous
        if parent:
            require_format(parent, parent.content.format, selection.format)
        with connection.begin_nested() as attempt:
            merge = Merge(
                chains.follow(connection, parent.content, renumber=parent.is_verbatim)
                if parent
                else chains.start(connection, selection.format, self.stamp),
                parent.sha256 if parent else "",
                self.eligibility.unpublishable(upload.package) | superseded,
                relocate,
            )
            for batch in candidates.batches():
                merge.write(connection, *batch)
            unchanged = not merge.changes
            if previous and upload.replace:
                unchanged = contents.same_records(connection, previous.content, merge.content)
                merge.findings.add(self._losses(new, previous, merge.content))
            merge.findings.add(notes)
            findings = merge.findings.findings()
            if previous and unchanged:
                attempt.rollback()
                return Published(previous, findings, is_new=False)
        if not merge.changes:
            raise Refused("There is no usable trial.", findings)
        if has_error(findings) and not upload.force:
            first = findings[0]
            where = f"line {first.line}: " if first.line else ""
            raise Refused(f"Nothing was published. {where}{first.message}", findings)
        return new.add(new.next_number(), "upload", merge.content, merge.sha256, findings)

    def _losses(self, new: Publication, previous: Version, content: Content) -> list[Finding]:
        """A key that today's TVM no longer asks for may give way to another spelling of it."""
        before, after = (contents.summaries(new.connection, c) for c in (previous.content, content))
        lost = lost_keys(before, after)
        kept = {summary.signature for summary in after}
        entries = self.indexes.at(previous.content, [summary.line for summary in lost])
        findings = []
        for summary in lost:
            record = entries[summary.line].record
            where = f"{previous} line {record.line} ({record.template} for {record.target})"
            if summary.signature in kept and not self.registry.finds(record, DEFAULT_RELEASE):
                message = (
                    f"The key of {where} is respelled; an older TVM finds it through the channel."
                )
                findings.append(Finding("lost_key", "warning", message))
            elif not self.eligibility.objection(previous.package, entries[summary.line]):
                message = (
                    f"Replacing would lose the key of {where}. "
                    "Upload without replacing, or force it."
                )
                findings.append(Finding("lost_key", "error", message))
        return findings
