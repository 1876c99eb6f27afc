"""The dispatch context through which an AutoTVM build asks the server."""

from __future__ import annotations

import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Callable, Sequence

from tvm.autotvm.task import DispatchContext, get_workload

from tophub_server.client import Client
from tophub_server.client.lock_file import LockFile
from tophub_server.integrations.autotvm import selection
from tophub_server.integrations.autotvm.answers import Asker, GivenConfig
from tophub_server.integrations.autotvm.lock_migration import migrate
from tophub_server.integrations.autotvm.outcomes import MissingSchedule, Outcome, summarise
from tophub_server.integrations.autotvm.questions import Question, plain, question_of


class TopHub(DispatchContext):  # type: ignore[misc]
    """Builds inside `with TopHub():` take their configs from the server.

    Args:
        package: `package` or `package@version`, or several, of which the first that answers wins.
            By default, the package that TVM would load for the target, then the server's own list.
        with_package: one or several to ask before those, such as a team's own. By default, the
            comma-separated names in `TOPHUB_WITH`, unless `package` is given.
        client: by default, one for `TOPHUB_URL` and `TOPHUB_TOKEN`.
        strict: raise `MissingSchedule` for an operator that would get TVM's default schedule.
        allow: patterns of templates that may fall back all the same, such as `"dense_*"`.
        suggest: give the server's safe default, if it has one, to an operator that is untuned, or
            tuned only for another kind of processor.
        same_model: refuse records that were tuned on another device.
        lock: a file that pins versions and configs. The first build writes it.
        quiet: do not print the summary when the block ends.
    """

    def __init__(
        self,
        package: str | Sequence[str] | None = None,
        *,
        with_package: str | Sequence[str] | None = None,
        client: Client | None = None,
        strict: bool = False,
        allow: str | Sequence[str] = (),
        suggest: bool = False,
        same_model: bool = False,
        lock: str | os.PathLike[str] | None = None,
        quiet: bool = False,
    ) -> None:
        super().__init__()
        self._packages, self._client = _listed(package), client or Client()
        if with_package is None and not self._packages:
            with_package = os.environ.get("TOPHUB_WITH", "").replace(",", " ").split()
        self._first = _listed(with_package)
        self._strict, self._allow, self._suggest = strict, _listed(allow), suggest
        self._same_model, self._quiet = same_model, quiet
        self._lock_path = None if lock is None else Path(lock).absolute()
        self._undo: ExitStack | None = None
        self._start(None)

    def _start(self, lock: LockFile | None) -> None:
        self._lock = lock
        self._asker = Asker(self._client, self._first, self._packages, self._same_model, lock)
        self._answers: dict[Question, GivenConfig] = {}
        self._rewritten: dict[Question, Any] = {}
        self._outcomes: dict[Question, Outcome] = {}
        self._candidates: list[Question] | None = None
        """The templates that Relay has asked about while it chooses one for an operator."""

    @property
    def outcomes(self) -> list[Outcome]:
        """The outcome of each distinct operator of the last `with` block, in order."""
        return list(self._outcomes.values())

    def summary(self) -> str:
        """Return the counts, then each repair and each miss with its cause."""
        return summarise(self.outcomes, self._asker.notes())

    def __enter__(self) -> TopHub:
        if self._undo is not None:
            raise RuntimeError("this TopHub context is in use; make another")
        path = self._lock_path
        pinned = [*(f"with {name}" for name in self._first), *self._packages]
        self._start(LockFile(path, self._client, pinned) if path else None)
        if self._lock:
            migrate(self._lock, self._client, self._same_model)
        undo = ExitStack()
        undo.enter_context(selection.wrapped(self._select))
        super().__enter__()
        undo.callback(super().__exit__, None, None, None)
        self._undo = undo
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: object) -> None:
        if self._undo is not None:
            self._undo.close()
            self._undo = None
        if not self._quiet and (kind is None or self._outcomes):
            print(self.summary(), file=sys.stderr)
        if self._lock and kind is None:
            self._lock.save()

    def update(self, target: Any, workload: Any, cfg: Any) -> None:
        """Keep an operator's config under the new key that TVM gives it with another layout."""
        # As in ApplyHistoryBest: no other template may outbid the one that the layout was made for.
        cfg.cost = 0
        self._rewritten[question_of(target, workload)] = cfg

    def _query_inside(self, target: Any, workload: Any) -> Any:
        if target is None or workload is None or selection.is_extracting_tasks():
            return None
        question = question_of(target, workload)
        if question in self._rewritten:
            return self._rewritten[question]
        if question not in self._answers:
            self._answers[question] = self._answer(question, target, workload)
        if self._candidates is None:
            # A template is being scheduled, or was called without Relay: this config is used.
            self._settle(question, [])
        else:
            self._candidates.append(question)
        return self._answers[question].config

    def _answer(self, question: Question, target: Any, workload: Any) -> GivenConfig:
        answer = self._asker.stored(question)
        if answer.config is not None and not answer.gives_way:
            return answer
        outer = self._old_ctx.query(target, workload)
        return answer if outer.is_fallback else GivenConfig("local", outer)

    def _select(self, select: Callable[[], Any]) -> Any:
        """Let Relay choose a template, and choose again if a suggestion gives it a config."""
        chosen, candidates = self._with_candidates(select)
        workload = plain(get_workload(chosen[1]))
        question = next((asked for asked in candidates if asked.workload == workload), None)
        if question is not None and self._settle(question, candidates):
            chosen, _ = self._with_candidates(select)
        return chosen

    def _with_candidates(self, select: Callable[[], Any]) -> tuple[Any, list[Question]]:
        candidates: list[Question] = []
        enclosing, self._candidates = self._candidates, candidates
        try:
            return select(), candidates
        finally:
            self._candidates = enclosing

    def _settle(self, question: Question, candidates: Sequence[Question]) -> bool:
        """Record the chosen template's outcome. Return whether it has just got a suggestion."""
        is_new = question not in self._outcomes
        if is_new:
            answer = self._answers[question]
            if answer.status == "miss" or answer.gives_way:
                if selection.has_another_tuner():
                    return False
                self._asker.count_miss(question)
                question = self._with_suggestion(question, candidates)
                answer = self._answers[question]
            self._outcomes[question] = Outcome(
                answer.status,
                question.target,
                question.workload,
                answer.source,
                answer.reasons,
                answer.fit,
            )
        outcome = self._outcomes[question]
        is_allowed = any(fnmatchcase(question.workload[0], pattern) for pattern in self._allow)
        if outcome.status == "miss" and self._strict and not is_allowed:
            raise MissingSchedule(outcome)
        return is_new and outcome.status == "suggested"

    def _with_suggestion(self, question: Question, candidates: Sequence[Question]) -> Question:
        """Return the first template that gets a suggestion, starting with TVM's own choice."""
        if not self._suggest:
            return question
        before = self._answers[question]
        passed_over = (f"It replaces the foreign record {before.source}.",) if before.source else ()
        for candidate in dict.fromkeys([question, *candidates]):
            answer = self._asker.suggested(candidate)
            reasons = before.reasons + answer.reasons
            if answer.config is not None:
                self._answers[candidate] = replace(answer, reasons=passed_over + reasons)
                return candidate
            if candidate == question:
                self._answers[question] = replace(before, reasons=reasons)
        return question


def _listed(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())
