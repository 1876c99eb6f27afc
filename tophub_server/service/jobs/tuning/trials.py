"""The trials of tuning runs, by operator and device. None of them is ever served."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tophub_server.core.records.keys import checked_text, fingerprint, parse_workload
from tophub_server.core.targets import parse_target
from tophub_server.core.targets.devices import device_of
from tophub_server.core.versions import checked_package
from tophub_server.store import trials
from tophub_server.store.database import Database
from tophub_server.store.trials import Trial


@dataclass(frozen=True)
class TrialStore:
    database: Database

    def add(self, package: str, tried: Sequence[tuple[Any, str, Trial]]) -> None:
        """Store trials, each of which comes with its workload and target."""
        for *_, trial in tried:
            checked_text(trial.config + (trial.error or ""))
        by_kernel = [(_kernel(workload, target), trial) for workload, target, trial in tried]
        with self.database.writing() as connection:
            trials.add(connection, package, by_kernel)

    def of(self, package: str, workload: Any, target: str) -> list[Trial]:
        with self.database.reading() as connection:
            return trials.of_kernel(connection, checked_package(package), _kernel(workload, target))


def _kernel(workload: Any, target: str) -> int:
    """A hash of device and key. It is not of the signature, since a config is one template's."""
    device = device_of(parse_target(target))
    return fingerprint(parse_workload(workload), device.kind, device.traits, device.cores)
