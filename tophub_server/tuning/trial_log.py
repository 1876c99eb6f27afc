"""The server's store of trials, from which a later run goes on."""

import math
from typing import Any

from tophub_server.client import Client, TopHubError
from tophub_server.client.errors import is_outage
from tophub_server.tuning.values import KernelToTune

_LONGEST_ERROR = 500


class TrialLog:
    def __init__(self, client: Client, package: str) -> None:
        self._client, self._package = client, package
        self._unsent: list[dict[str, Any]] = []

    def earlier(self, kernel: KernelToTune) -> dict[str, float | None]:
        trials = self._client.trials(self._package, kernel.workload, kernel.target)
        return {
            trial["config"]: trial["cost"] if 0 < (trial["cost"] or 0) < math.inf else None
            for trial in trials
        }

    def add(self, kernel: KernelToTune, config: str, cost: float | None, error: str | None) -> None:
        trial = {"config": config, "cost": cost, "error": error and error[:_LONGEST_ERROR]}
        self._unsent.append({"workload": kernel.workload, "target": kernel.target, **trial})

    def flush(self) -> None:
        """While the server is down, trials wait for the next flush and tuning goes on."""
        try:
            if self._unsent:
                self._client.add_trials(self._package, self._unsent)
        except TopHubError as error:
            if not is_outage(error):
                raise
        else:
            self._unsent = []
