"""An upload's candidates: its best trials, once those that cannot be trusted have given way."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from tophub_server.core.findings import Finding
from tophub_server.core.lint.costs import is_glitch
from tophub_server.core.records import Record
from tophub_server.core.records.index import Staged, Summary
from tophub_server.core.verdicts import FAULTS, Verdict
from tophub_server.formats import FORMATS
from tophub_server.formats.base import Attachments
from tophub_server.service.eligibility import Bar, Barred
from tophub_server.service.processes import Processes
from tophub_server.service.publishing.merge import slot
from tophub_server.service.publishing.receive import Logs, TempList, unpack
from tophub_server.service.publishing.select import Selection, best_trials, stage
from tophub_server.store import contents
from tophub_server.store.database import Database
from tophub_server.store.versions import Version

Validate = Callable[[Sequence[Record], Attachments], Sequence[Verdict]]
"""A function that runs records, and stores their verdicts."""
ROUNDS = 4
"""How many of a key's trials are screened, best first, before the key is left out."""


@dataclass
class Candidates:
    selection: Selection
    staged: TempList
    barred: Barred
    """The stored records that lose their line to any candidate."""
    left_out: dict[int, Finding] = field(default_factory=dict)
    """Why trials were left out, by line."""
    doubts: dict[int, Finding] = field(default_factory=dict)

    def batches(self) -> Iterator[tuple[list[Staged], list[Finding]]]:
        """Gives the candidates in batches, each with what the gate found in it."""
        for trials, findings in map(unpack, self.staged):
            yield [t for t in trials if t.summary.line not in self.left_out], findings

    def findings(self) -> list[Finding]:
        """The findings about trials that are no candidates, and about doubtful costs."""
        found = self.selection.findings
        notes = (f for f in found if f.code != "refuted" or f.line not in self.left_out)
        return [*notes, *self.left_out.values(), *self.doubts.values()]


@dataclass(frozen=True)
class Screening:
    database: Database
    processes: Processes

    def candidates(
        self,
        logs: Logs,
        files: ExitStack,
        barred: Barred,
        stored: Version | None,
        *,
        force: bool = False,
        validate: Validate | None = None,
    ) -> Candidates:
        """Costs are checked against `stored`. A log with broken lines is not validated."""
        left_out: dict[int, Finding] = {}
        validated: set[int] = set()
        rejected: set[Bar] = set()
        for _ in range(ROUNDS):
            staged = files.enter_context(TempList())
            with TempList() as best:
                found = self.processes.run(
                    logs.size, best_trials, logs, barred | rejected, force, best
                )
                for batch in self.processes.map(found.size, stage, found.format, items=best):
                    staged.add(batch)
            candidates = Candidates(found, staged, barred, left_out)
            more = self._glitches(candidates, stored, force) if stored else set()
            if validate and (force or not any(f.severity == "error" for f in found.broken)):
                more |= _faults(candidates, validate, validated)
            if not more:
                break
            rejected |= more
        return candidates

    def superseded(self, candidates: Candidates, stored: Version | None) -> set[Bar]:
        """The stored measurements that would keep the candidates off their lines."""
        return {
            (rival.schedule, rival.cost)
            for trial, rivals in (self._with_rivals(candidates, stored) if stored else ())
            for rival in rivals
            if slot(rival) == slot(trial) and (rival.cost or 0) < (trial.cost or 0)
        }

    def _with_rivals(
        self, candidates: Candidates, stored: Version
    ) -> Iterator[tuple[Summary, list[Summary]]]:
        for batch, _ in candidates.batches():
            signatures, rivals = {trial.summary.signature for trial in batch}, defaultdict(list)
            with self.database.reading() as connection:
                for rival in contents.summaries_of(connection, stored.content, signatures):
                    rivals[rival.signature].append(rival)
            yield from ((trial.summary, rivals[trial.summary.signature]) for trial in batch)

    def _glitches(self, candidates: Candidates, stored: Version, force: bool) -> set[Bar]:
        """Bars a cost far below the stored one of its schedule, and warns of one far above."""
        found: set[Bar] = set()
        for trial, rivals in self._with_rivals(candidates, stored):
            for rival in (r for r in rivals if r.config == trial.config):
                if rival.schedule != trial.schedule or rival in candidates.barred:
                    continue
                facts = (
                    f"This trial took {trial.cost:.3g} s, and {stored} line {rival.line} has the "
                    f"same schedule at {rival.cost or 0:.3g} s."
                )
                findings = candidates.doubts
                if is_glitch(rival.cost, trial.cost):
                    advice = (
                        "If the stored cost is a glitch, drop it with "
                        f"`tophub retire {stored} --line {rival.line} --measurement`."
                    )
                elif not is_glitch(trial.cost, rival.cost):
                    continue
                elif force:
                    advice = "It was forced, so it counts all the same."
                else:
                    advice, findings = (
                        "It was left out; if it is true, force it.",
                        candidates.left_out,
                    )
                    found.add((trial.schedule, trial.cost))
                message = f"{facts} {advice}"
                findings[trial.line] = Finding("implausible_cost", "warning", message, trial.line)
        return found


def _faults(candidates: Candidates, validate: Validate, passed: set[int]) -> set[Bar]:
    """Validates the lines that have not `passed` yet, and gives the schedules with a fault."""
    decode, faulty = FORMATS[candidates.selection.format].decode, set[Bar]()
    trials = [t for batch, _ in candidates.batches() for t in batch if t.summary.line not in passed]
    records = [decode(trial.text, trial.summary.line) for trial in trials]
    verdicts = validate(records, candidates.selection.attachments) if records else ()
    for trial, verdict in zip(trials, verdicts, strict=True):
        line = trial.summary.line
        if verdict.verdict == "correct":
            passed.add(line)
            continue
        if verdict.verdict in FAULTS:
            faulty.add((trial.summary.schedule, None))
        code = "refuted" if verdict.verdict in FAULTS else "not_validated"
        message = f"Left out, since its verdict is {verdict.verdict}: {verdict.reason}"
        candidates.left_out[line] = Finding(code, "warning", message, line)
    return faulty
