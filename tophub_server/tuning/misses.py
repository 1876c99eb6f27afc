"""The miss list as kernels to tune, and the states that a run gives its misses."""

import json
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from tophub_server.client import Client, TopHubError
from tophub_server.core.errors import BadInput
from tophub_server.core.findings import show_value
from tophub_server.core.records.hashed import is_hashed
from tophub_server.core.records.keys import freeze
from tophub_server.core.targets import parse_asked_target
from tophub_server.formats.meta_schedule import META_SCHEDULE
from tophub_server.tuning.values import KernelToTune

_MOST_MISSES = 10_000
_RENEW_SECONDS = 20 * 60
"""The server opens a miss again after an hour of `tuning`."""
_LONGEST_NAME = 100


def open_misses(client: Client) -> list[KernelToTune]:
    return kernels_for(client.misses(limit=_MOST_MISSES, state="open")["misses"], client)


def kernels_for(misses: Iterable[dict[str, Any]], client: Client) -> list[KernelToTune]:
    """One kernel for each workload and target, however many packages were asked for it."""
    groups: dict[tuple[Any, str], list[dict[str, Any]]] = {}
    for miss in misses:
        target = miss["target"]
        with suppress(BadInput):
            target = parse_asked_target(target).identity
        groups.setdefault((freeze(miss["workload"]), target), []).append(miss)
    return [_kernel(group, client) for group in groups.values()]


def _kernel(misses: Sequence[dict[str, Any]], client: Client) -> KernelToTune:
    first, workload, function = misses[0], freeze(misses[0]["workload"]), None
    is_function = is_hashed(workload) and workload[0] == META_SCHEDULE
    if is_function and any(miss["has_function"] for miss in misses):
        function = json.dumps(client.function(workload[1]))
    return KernelToTune(
        first["name"] or show_value(first["described"] or workload)[:_LONGEST_NAME],
        first["target"],
        workload,
        function,
        sum(miss["count"] * (miss["calls"] or 1) for miss in misses),
        tuple(dict.fromkeys(package for miss in misses for package in miss["packages"])),
        tuple(miss["id"] for miss in misses),
    )


class Claims:
    """Marks misses as being tuned, and opens again those that a run leaves unsettled."""

    def __init__(self, client: Client, kernels: Iterable[KernelToTune]) -> None:
        self._client = client
        self._held = {miss for kernel in kernels for miss in kernel.misses}
        self._renewed: float | None = None

    def renew(self) -> None:
        if self._renewed is None or time.monotonic() - self._renewed > _RENEW_SECONDS:
            self._renewed = time.monotonic()
            self._set_all("tuning")

    def settle(self, kernel: KernelToTune, state: str, reason: str) -> None:
        for miss in kernel.misses:
            self._client.set_miss_state(miss, state, reason)
            self._held.discard(miss)

    def release(self) -> None:
        self._set_all("open")

    def _set_all(self, state: str) -> None:
        """A claim is advice to other tuners, and lapses by itself."""
        with suppress(TopHubError):
            for miss in self._held:
                self._client.set_miss_state(miss, state)
