"""A worker's side of tuning. The run is a child process, which reaches the server by HTTP."""

import logging
import os
from collections.abc import Callable
from typing import Any

from tophub_server.core.verdicts import Engine
from tophub_server.execution.children import Child, Limits, Stopped, Terminated, clean_environment
from tophub_server.execution.machine import core_count
from tophub_server.execution.protocol import CallFailed
from tophub_server.service.jobs.tasks import Machine, Task
from tophub_server.service.settings import Settings

_SECONDS_TO_DESCRIBE = 300.0

log = logging.getLogger("tophub")


class TuningWork:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._child: Child | None = None
        self._is_closed = False

    def described(self, machine: Machine) -> Machine:
        """The machine with its devices filled in, if its operator lets it tune."""
        engines = tuning_engines(self._settings)
        if not engines or not self._settings.url:
            return machine
        try:
            found = self._call("describe", _SECONDS_TO_DESCRIBE, options=self._options(engines[0]))
        except Stopped:
            return machine
        except CallFailed as failure:
            log.warning("this machine cannot tune: %s", failure)
            return machine
        facts = {"engines": engines, "cores": core_count(), "model": self._settings.device_model}
        return Machine(**machine.model_dump() | facts | found)

    def run(self, task: Task, report: Callable[[Any], None]) -> Any:
        payload = task.payload
        options = payload["options"] | self._options(payload["engine"])
        try:
            return self._call(
                "tune",
                payload["seconds"],
                on_progress=report,
                wanted=payload["wanted"],
                options=options,
                url=self._settings.url,
                token=payload["token"],
            )
        except CallFailed as failure:
            return self.lost(task, str(failure))

    def lost(self, task: Task, reason: str) -> Any:
        skipped = [{"name": each["name"], "reason": reason} for each in task.payload["wanted"]]
        return {"kernels": [], "skipped": skipped}

    def cancel(self) -> None:
        if child := self._child:
            child.cancel()

    def rest(self) -> None:
        """Nothing is kept warm, since the child ends with each task."""

    def close(self) -> None:
        self._is_closed = True
        self.cancel()

    def _options(self, engine: Engine) -> dict[str, Any]:
        """A request never names an interpreter or an RPC server; those are the operator's."""
        settings = self._settings
        python = settings.legacy_python if engine == "legacy" else None
        return {"python": python, "rpc": settings.rpc, "device": settings.device_model}

    def _call(self, function: str, seconds: float, **arguments: Any) -> Any:
        environment = clean_environment() | _network_settings()
        with Child("tophub_server.tuning.job", environment=environment) as self._child:
            if self._is_closed:
                raise Stopped
            try:
                return self._child.call(function, limits=Limits(seconds), **arguments)
            except Terminated:
                raise Stopped from None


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
