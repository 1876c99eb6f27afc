"""The trials that may take the place of withdrawn records, found among a package's kept logs."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from typing import Literal

from tophub_server.core.lint.costs import impossible_cost, is_glitch
from tophub_server.core.operators.signatures import Signature
from tophub_server.core.records import Record
from tophub_server.core.records.index import Entry
from tophub_server.core.registry import Registry
from tophub_server.core.targets.devices import Device, device_of
from tophub_server.core.versions import parse_number
from tophub_server.formats.log import Reader
from tophub_server.service.eligibility import Barred
from tophub_server.service.processes import Processes
from tophub_server.service.publishing.receive import Logs, TempList
from tophub_server.service.publishing.select import with_device
from tophub_server.store import logs
from tophub_server.store.database import Database
from tophub_server.store.versions import Version

KEPT = 16
"""How many runners-up of one operator are tried, cheapest first."""

OperatorOnDevice = tuple[Signature, Device]
Standing = Literal["published", "taken back", "unused"]
"""What became of a log."""


def operator_on_device(entry: Entry) -> OperatorOnDevice:
    return entry.signature, device_of(entry.target)


@dataclass(frozen=True)
class RunnersUp:
    database: Database
    processes: Processes

    def find(
        self, history: Sequence[Version], wanted: Collection[OperatorOnDevice], barred: Barred
    ) -> dict[OperatorOnDevice, list[Record]]:
        """Finds runners-up in the logs of `history`, a package's versions from the oldest."""
        package = history[0].package
        with self.database.reading() as connection:
            kept, made = logs.of_package(connection, package), logs.promoted(connection, package)
        made += [(v.log_id, str(v.number)) for v in history if v.log_id and not v.reverted_to]
        in_force = _in_force(history)
        standings: dict[int, Standing] = {log_id: "taken back" for log_id, _ in made}
        standings |= {log_id: "published" for log_id, number in made if number in in_force}
        with TempList() as file:
            joined = Logs(file)
            by_id, of_each = {log.id: log for log in kept}, []
            stored = logs.chunks_of_each(self.database, list(by_id))
            for log_id, chunks in groupby(stored, itemgetter(0)):
                joined.add((chunk for _, chunk in chunks), by_id[log_id].model, by_id[log_id].size)
                of_each.append(standings.get(log_id, "unused"))
            return self.processes.run(joined.size, _cheapest, joined, of_each, set(wanted), barred)


def _in_force(history: Sequence[Version]) -> set[str]:
    """The versions that are neither yanked nor undone by a revert."""
    found, limit = set(), None
    for version in reversed(history):
        if version.yank_reason is None and (limit is None or version.rank <= limit):
            found.add(str(version.number))
            limit = parse_number(version.reverted_to) if version.reverted_to else limit
    return found


def _cheapest(
    registry: Registry,
    kept: Logs,
    standings: Sequence[Standing],
    wanted: Collection[OperatorOnDevice],
    barred: Barred,
) -> dict[OperatorOnDevice, list[Record]]:
    """A trial that was taken back stays so in every other log, unless it was published before."""
    trials: dict[tuple[int, float], Entry] = {}
    fates: dict[tuple[int, float], Standing] = {}
    signatures = {signature for signature, _ in wanted}
    is_wanted = lru_cache(4096)(lambda key: registry.signature(key) in signatures)
    for (chunks, device), standing in zip(kept, standings, strict=True):
        for record in Reader().records(chunks):
            if record.failed or not record.cost or not is_wanted(record.meaning):
                continue
            entry = Entry.of(with_device(record, device), registry)
            if operator_on_device(entry) in wanted:
                measurement = entry.schedule, entry.cost
                trials.setdefault(measurement, entry)
                if standing != "unused":
                    fates.setdefault(measurement, standing)
    first_costs: dict[int, float] = {}
    found = defaultdict(list)
    for (schedule, cost), entry in trials.items():
        if fates.get((schedule, cost)) == "taken back" or entry in barred:
            continue
        is_doubtful = is_glitch(cost, first_costs.setdefault(schedule, cost))
        if not (is_doubtful or impossible_cost(entry.record, registry)):
            found[operator_on_device(entry)].append(entry.record)
    return {operator: sorted(its, key=lambda r: r.cost)[:KEPT] for operator, its in found.items()}
