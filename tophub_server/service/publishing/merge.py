"""Puts an upload's best trials into a version, wherever they beat what it holds."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from tophub_server.core.findings import Finding
from tophub_server.core.records.index import Staged, Summary
from tophub_server.core.targets import parse_target
from tophub_server.service.checks import FindingList
from tophub_server.service.eligibility import Barred
from tophub_server.store import chains, contents
from tophub_server.store.database import Connection
from tophub_server.store.versions import Content


def slot(summary: Summary) -> tuple[int, str]:
    """A version needs one record for each key and target."""
    return summary.key, parse_target(summary.target).identity


class Merge:
    """A better record takes the line of the one it beats, and a new one goes at the end."""

    def __init__(
        self, content: Content, parent_sha256: str, barred: Barred, relocate: bool = False
    ) -> None:
        """With `relocate`, findings name the lines of the version, and not those of the log."""
        self._relocate = relocate
        self.content = content
        self.changes = 0
        self.findings = FindingList()
        """The findings about the records that were placed."""
        self._barred, self._has_parent = barred, bool(parent_sha256)
        self._digest = hashlib.sha256(parent_sha256.encode())

    @property
    def sha256(self) -> str:
        """Hashes the parent's hash and the changes, or without a parent the version's lines."""
        return self._digest.hexdigest()

    def place(
        self, connection: Connection, trials: Sequence[Staged], findings: Sequence[Finding]
    ) -> dict[int, Staged]:
        """The line of each trial that wins one. Nothing is written."""
        incumbents = self._incumbents(connection, trials) if self._has_parent else {}
        placed: dict[int, Staged] = {}
        last = self.content.last_line
        for trial in trials:
            incumbent = incumbents.get(slot(trial.summary))
            if incumbent is None:
                last += 1
                placed[last] = trial
            elif self._beats(trial.summary, incumbent):
                placed[incumbent.line] = trial
        records = self.content.records + last - self.content.last_line
        self.content = replace(self.content, records=records, last_line=last)
        self.changes += len(placed)
        for line, trial in placed.items():
            self._digest.update(b"%d " % line if self._has_parent else b"")
            self._digest.update(trial.text + b"\n")
        lines = {trial.summary.line: line for line, trial in placed.items()}
        kept = (finding for finding in findings if finding.line in lines)
        self.findings.add(
            [replace(f, line=lines[f.line or 0]) if self._relocate else f for f in kept]
        )
        return placed

    def write(
        self, connection: Connection, trials: Sequence[Staged], findings: Sequence[Finding]
    ) -> None:
        last = self.content.last_line
        placed = self.place(connection, trials, findings)
        chains.clear(connection, self.content, [line for line in placed if line <= last])
        chains.put(connection, self.content, placed)

    def _incumbents(
        self, connection: Connection, trials: Sequence[Staged]
    ) -> dict[tuple[int, str], Summary]:
        """For each key and target, the record that TVM would pick."""
        signatures = {trial.summary.signature for trial in trials}
        rivals = contents.summaries_of(connection, self.content, signatures)
        rivals.sort(key=lambda rival: (rival.cost is None, rival.cost or 0))
        return {slot(rival): rival for rival in reversed(rivals)}

    def _beats(self, trial: Summary, incumbent: Summary) -> bool:
        if (trial.config, trial.cost) == (incumbent.config, incumbent.cost):
            return False
        return not incumbent.cost or (trial.cost or 0) < incumbent.cost or incumbent in self._barred
