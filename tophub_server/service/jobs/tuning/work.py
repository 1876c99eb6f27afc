"""A worker's side of tuning. The run is a child process, which reaches the server by HTTP."""

import json
import logging
import math
import os
import sys
from collections.abc import Callable
from contextlib import closing
from typing import Any

from tophub_server.core.verdicts import Engine
from tophub_server.execution.machine import core_count
from tophub_server.execution.process import Child, ChildLost, Limits, Terminated, clean_environment
from tophub_server.service.jobs.tasks import Hardware, Machine, Task
from tophub_server.service.settings import Settings
from tophub_server.validation.runner import Stopped

_SECONDS_TO_DESCRIBE = 300.0

log = logging.getLogger("tophub")


class TuningWork:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._child: Child | None = None
        self._is_closed = self._is_cancelled = False

    def described(self, machine: Machine) -> Machine:
        """With its device, if its operator lets it tune."""
        engines = tuning_engines(self._settings)
        if not engines or not self._settings.url:
            return machine
        try:
            found = self._ask({"options": self._options(engines[0])}, _SECONDS_TO_DESCRIBE)
        except Stopped:
            return machine
        if "error" in found:
            log.warning("this machine cannot tune: %s", found["error"])
            return machine
        devices = {name: each and Hardware(**each) for name, each in found.items()}
        facts = {"engines": engines, "cores": core_count(), "model": self._settings.device_model}
        return machine.model_copy(update=facts | devices)

    def run(self, task: Task, report: Callable[[Any], None]) -> Any:
        payload = task.payload
        options = payload["options"] | self._options(payload["engine"])
        request = payload | {"options": options, "url": self._settings.url}
        result = self._ask(request, payload["seconds"], lambda text: report(json.loads(text)))
        return self.lost(task, result["error"]) if "error" in result else result

    def lost(self, task: Task, reason: str) -> Any:
        skipped = [{"name": each["name"], "reason": reason} for each in task.payload["wanted"]]
        return {"kernels": [], "skipped": skipped}

    def cancel(self) -> None:
        self._is_cancelled = True
        if child := self._child:
            child.kill()

    def rest(self) -> None:
        """Its child ends with each task."""

    def close(self) -> None:
        self._is_closed = True
        self.cancel()

    def _options(self, engine: Engine) -> dict[str, Any]:
        """A request never names an interpreter or an RPC server; those are the operator's."""
        settings = self._settings
        python = settings.legacy_python if engine == "legacy" else None
        return {"python": python, "rpc": settings.rpc, "device": settings.device_model}

    def _ask(
        self,
        request: dict[str, Any],
        seconds: float,
        report: Callable[[Any], None] = lambda _: None,
    ) -> dict[str, Any]:
        self._is_cancelled = False
        command = [sys.executable, "-m", "tophub_server.tuning.job"]
        with closing(Child(command, clean_environment() | _network_settings())) as self._child:
            try:
                if self._is_closed:
                    raise Stopped
                return dict(
                    self._child.ask(json.dumps(request).encode(), Limits(seconds, math.inf), report)
                )
            except ChildLost as lost:
                if self._is_cancelled or isinstance(lost, Terminated):
                    raise Stopped from None
                return {"error": str(lost)}


def tuning_engines(settings: Settings) -> list[Engine]:
    """A function is a program, so only a worker that has opted in tunes one."""
    allowed: dict[Engine, object] = {
        "current": settings.run_meta_schedule,
        "legacy": settings.legacy_python,
    }
    return [engine for engine, is_on in allowed.items() if is_on]


def _network_settings() -> dict[str, str]:
    names = ("ssl_cert_file", "ssl_cert_dir", "http_proxy", "https_proxy", "no_proxy")
    return {name: value for name, value in os.environ.items() if name.lower() in names}
