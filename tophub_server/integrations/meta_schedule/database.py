"""A MetaSchedule `Database` backed by the service."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import tvm
import tvm_ffi
from tvm.ir.utils import derived_object
from tvm.s_tir.meta_schedule.database import PyDatabase, TuningRecord, Workload

from tophub_server.client import Client, Spool, TopHubError
from tophub_server.integrations.meta_schedule import remote, trials, wire
from tophub_server.kernels.port.recognise import Recognised, recognise

logger = logging.getLogger("tophub_server.meta_schedule")


@dataclass(frozen=True)
class Outcome:
    """What a function that TVM asked for was given."""

    name: str
    status: Literal["hit", "ported", "miss"]
    source: str | None
    """Such as `llvm@v0.04 line 4`."""
    reasons: tuple[str, ...]
    """Why it missed, or what was passed over."""

    def __str__(self) -> str:
        head = f"{self.name}: {self.status}" + (f" from {self.source}" if self.source else "")
        return "\n  ".join([head, *self.reasons])


class MissingSchedule(TopHubError):
    """In strict mode, a function has no schedule."""


# An unregistered exception would come out of TVM's passes as a RuntimeError.
tvm_ffi.register_error("tophub_server.MissingSchedule", MissingSchedule)


@derived_object
class Database(PyDatabase):  # type: ignore[misc]
    """Pass it wherever TVM takes a database: `tune_tir`, `tune_relax`, `compile_relax`.

    Args:
        package: `package` or `package@version`, to read from and to upload trials to.
            None only ports.
        client: by default, one for `TOPHUB_URL` and `TOPHUB_TOKEN`.
        port: on a miss, schedule a convolution from an AutoTVM record. True takes them from the
            server's usual packages for the target; a name or a list of names, from those.
        strict: raise `MissingSchedule` for any function without a schedule, or for
            `"convolutions"` only.
        target: the target for `get_top_k` and `has_workload`, to which TVM passes none. By default,
            the last one seen. With it, a search starts from the stored best.
    """

    def __init__(
        self,
        package: str | None = None,
        *,
        client: Client | None = None,
        port: bool | str | Sequence[str] = True,
        strict: bool | Literal["convolutions"] = False,
        target: Any = None,
    ) -> None:
        if strict not in (True, False, "convolutions"):
            raise ValueError(f'strict is True, False or "convolutions", not {strict!r}')
        self.outcomes: list[Outcome] = []
        """One for each function that TVM has asked for, in order."""
        self._package, self._client = package, client or Client()
        self._port, self._strict = [port] if isinstance(port, str) else port, strict
        self._target = None if target is None else tvm.target.Target(target)
        self._hashes: set[int] = set()
        self._trials = trials.Trials()
        self._spool = None
        if package:
            name = package.partition("@")[0]
            self._spool = Spool(self._client, name, message="MetaSchedule tuning")

    def summary(self) -> str:
        """The counts, then each outcome."""
        counts = Counter(outcome.status for outcome in self.outcomes)
        head = f"{counts['hit']} tuned, {counts['ported']} ported, {counts['miss']} missed"
        return "\n".join([head, *map(str, self.outcomes)])

    def flush(self) -> bool:
        """Upload the trials that wait, and return False if some still do.

        Each new best is uploaded without this. Trials that cannot be sent are spooled on disk.
        """
        if self._spool is not None:
            self._send(self._spool, insist=True)
        return not self._spool

    def query_tuning_record(self, mod: Any, target: Any, workload_name: str | None = None) -> Any:
        self._target = target
        function = mod["main"]
        if function.attrs.get("tirx.is_scheduled"):
            return None
        found = recognise(function)
        outcome, record = self._find(str(workload_name or "main"), mod, found, target)
        self.outcomes.append(outcome)
        logger.log(logging.INFO if record is not None else logging.WARNING, "%s", outcome)
        if record is None and (self._strict is True or (self._strict and found)):
            raise MissingSchedule(str(outcome))
        return record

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
        stored = self._tuned(workload, None, self._target, count=False).record
        is_new = stored is not None and all(trials.cost(stored) != trials.cost(r) for r in own)
        return sorted([*own, stored] if is_new else own, key=trials.cost)

    def _tuned(
        self, workload: Any, found: Recognised | None, target: Any, count: bool
    ) -> remote.Answer:
        if self._package is None:
            return remote.Answer()
        return remote.tuned(self._client, self._package, workload, found, target, count=count)

    def _find(
        self, name: str, mod: Any, found: Recognised | None, target: Any
    ) -> tuple[Outcome, Any]:
        workload = Workload(mod)
        own = self._trials.best(workload, target)
        answer = self._tuned(workload, found, target, count=not own)
        if own and (answer.record is None or trials.cost(own[0]) < trials.cost(answer.record)):
            return Outcome(name, "hit", "this process's tuning", ()), own[0]
        if answer.record is not None:
            return Outcome(name, "hit", answer.source, tuple(answer.reasons)), answer.record
        reasons = answer.reasons
        if self._port and found:
            packages = None if isinstance(self._port, bool) else self._port
            answer = remote.ported(self._client, packages, workload, found, target)
            if answer.record is not None:
                skipped = tuple(reasons + answer.reasons)
                return Outcome(name, "ported", answer.source, skipped), answer.record
            reasons += answer.reasons
        elif self._port:
            reasons.append("no convolution was recognised in it, so nothing ports")
        return Outcome(name, "miss", None, tuple(dict.fromkeys(reasons))), None
