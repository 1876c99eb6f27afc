"""A MetaSchedule `Database` backed by the service."""

import logging
import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

import tvm
import tvm_ffi
from tvm.ir.utils import derived_object
from tvm.s_tir.meta_schedule.database import PyDatabase, TuningRecord, Workload

from tophub_server.client import Client, Spool
from tophub_server.client.lock_file import LockFile
from tophub_server.integrations.meta_schedule import locking, trials, wire
from tophub_server.integrations.meta_schedule.choosing import Chooser
from tophub_server.integrations.meta_schedule.outcomes import MissingSchedule, Outcome, summarise
from tophub_server.integrations.meta_schedule.question import CALLS, Answer, Question
from tophub_server.integrations.meta_schedule.remote import Remote

_DRAFT = "@draft:"

logger = logging.getLogger("tophub_server.meta_schedule")


@derived_object
class Database(PyDatabase):  # type: ignore[misc]
    """Pass it wherever TVM takes a database: `tune_tir`, `tune_relax`, `compile_relax`.

    Args:
        package: `package` or `package@version` to read, or several, of which the first that answers
            wins. Trials go to the first. By default, the server's usual packages are read.
        client: by default, one for `TOPHUB_URL` and `TOPHUB_TOKEN`.
        port: on a miss, schedule a convolution from an AutoTVM record. True takes them from the
            server's usual packages for the target; a name or a list of names, from those.
        strict: raise `MissingSchedule` for any function without a schedule, or for
            `"convolutions"` only.
        target: the target for `get_top_k` and `has_workload`, to which TVM passes none. By default,
            the last one seen. With it, a search starts from the stored best.
        suggest: give a function with no record for this kind of device an adapted record of a
            nearby shape, or else the schedule of a rule.
        lock: a file that pins versions and schedules. The first build writes it.
        allow: patterns of functions that may miss in strict mode, such as `"*reshape*"`.
        draft: a draft of the first package. Trials go to it, and lookups see it.
    """

    def __init__(
        self,
        package: str | Sequence[str] | None = None,
        *,
        client: Client | None = None,
        port: bool | str | Sequence[str] = True,
        strict: bool | Literal["convolutions"] = False,
        target: Any = None,
        suggest: bool = False,
        lock: str | os.PathLike[str] | None = None,
        allow: str | Sequence[str] = (),
        draft: str | None = None,
    ) -> None:
        if strict not in (True, False, "convolutions"):
            raise ValueError(f'strict is True, False or "convolutions", not {strict!r}')
        self.outcomes: list[Outcome] = []
        """One for each function that TVM has asked for, in order."""
        packages, client = _with_draft(_listed(package), draft), client or Client()
        if lock is not None and any(_DRAFT in source for source in packages):
            raise ValueError("a draft can change, so a lock cannot pin it; promote it first")
        self._strict, self._allow, self._suggest = strict, _listed(allow), suggest
        self._lock = None if lock is None else LockFile(Path(lock).absolute(), client, packages)
        port_packages = [] if isinstance(port, bool) else _listed(port)
        self._remote = Remote(client, packages, port_packages, suggest, self._lock)
        self._chooser = Chooser(self._remote, bool(port), suggest)
        self._target = None if target is None else tvm.target.Target(target)
        self._hashes: set[int] = set()
        self._trials = trials.Trials()
        self._spool = None
        if packages:
            name, draft = packages[0].partition("@")[0], packages[0].partition(_DRAFT)[2] or None
            self._spool = Spool(client, name, message="MetaSchedule tuning", draft=draft)

    def summary(self) -> str:
        """The counts, then each outcome."""
        notes = [*self._remote.absent, *(self._lock.notes if self._lock else ())]
        return summarise(self.outcomes, notes)

    def flush(self) -> bool:
        """Upload the trials that wait, and return False if some still do.

        Each new best is uploaded without this. Trials that cannot be sent are spooled on disk.
        """
        if self._spool is not None:
            self._send(self._spool, insist=True)
        return not self._spool

    def query_tuning_record(self, mod: Any, target: Any, workload_name: str | None = None) -> Any:
        self._target = target
        if mod["main"].attrs.get("tirx.is_scheduled"):
            return None
        name = str(workload_name or "main")
        question = Question(mod, target, name, CALLS.get())
        own = self._trials.best(question.workload, target)
        answer = self._chooser.choose(question, own[0] if own else None)
        is_refused = self._is_refused(name, question, answer)
        if self._lock and not is_refused:
            answer = locking.hold(self._lock, name, question, answer)
            self._lock.save()
        outcome = Outcome(name, answer.status, answer.source, tuple(answer.reasons), answer.fit)
        self.outcomes.append(outcome)
        logger.log(logging.INFO if answer.suits else logging.WARNING, "%s", outcome)
        if is_refused:
            raise MissingSchedule("\n  ".join([str(outcome), *self._remote.absent]))
        return answer.record

    def has_workload(self, mod: Any) -> bool:
        if tvm_ffi.structural_hash(mod) in self._hashes:
            return True
        return bool(self._top(Workload(mod)))

    def commit_workload(self, mod: Any) -> Any:
        self._hashes.add(tvm_ffi.structural_hash(mod))
        return Workload(mod)

    def commit_tuning_record(self, record: Any) -> None:
        if self._spool is None:
            raise ValueError("name a package to tune into: Database(package)")
        target = self._target if record.target is None else record.target
        if target is None:
            raise ValueError("the record has no target; give it one, or Database(target=…)")
        self._target = target
        self.commit_workload(record.workload.mod)
        own = TuningRecord(record.trace, record.workload, record.run_secs, target, record.args_info)
        if self._trials.add(own):
            self._send(self._spool, insist=False)

    def get_top_k(self, workload: Any, top_k: int) -> list[Any]:
        return self._top(workload)[:top_k]

    def get_all_tuning_records(self) -> list[Any]:
        """The trials of this process. `tophub pull` gives the package's."""
        return list(self._trials.all)

    def __len__(self) -> int:
        """The number of trials, but never zero: Relax's pipelines pass over an empty database."""
        return max(1, len(self._trials.all))

    def _send(self, spool: Spool, insist: bool) -> None:
        unsent = self._trials.unsent
        # The server refuses a log of nothing but failures; they go with the next valid trial.
        if any(map(trials.is_valid, unsent)):
            spool.add(wire.stream(unsent))
            unsent.clear()
        spool.send(insist=insist)

    def _top(self, workload: Any) -> list[Any]:
        """This process's trials and the server's best, the fastest first."""
        if self._target is None:
            return []
        own = self._trials.best(workload, self._target)
        stored = self._remote.tuned(Question(workload.mod, self._target))
        if stored.record is None or (self._suggest and not stored.suits):
            return [*own]
        if stored.fit != "own":
            return [*own, stored.record]  # Its cost is another device's.
        is_new = all(trials.cost(stored.record) != trials.cost(record) for record in own)
        return sorted([*own, stored.record] if is_new else own, key=trials.cost)

    def _is_refused(self, name: str, question: Question, answer: Answer) -> bool:
        """In strict mode, a suggestion must not hide that a package's name is misspelled."""
        if answer.record is not None and not (answer.status == "suggested" and self._remote.absent):
            return False
        is_required = self._strict is True or bool(self._strict and question.convolution)
        return is_required and not any(fnmatchcase(name, pattern) for pattern in self._allow)


def _with_draft(packages: list[str], draft: str | None) -> list[str]:
    if draft is None:
        return packages
    if not (draft and packages) or "@" in packages[0]:
        raise ValueError("a draft needs a name, and a package without a version to lie over")
    return [f"{packages[0]}{_DRAFT}{draft}", *packages[1:]]


def _listed(names: str | Sequence[str] | None) -> list[str]:
    return [names] if names and isinstance(names, str) else list(names or ())
