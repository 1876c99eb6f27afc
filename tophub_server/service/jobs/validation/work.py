"""A worker's side of validation."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tophub_server.core.records import line_digest
from tophub_server.core.records.traits import traits_of
from tophub_server.core.registry import Registry
from tophub_server.core.verdicts import Verdict
from tophub_server.formats import FORMATS
from tophub_server.service.jobs.tasks import Task
from tophub_server.service.settings import Settings
from tophub_server.validation import runner
from tophub_server.validation.case import ValidationOptions


class ValidationWork:
    def __init__(self, registry: Registry, settings: Settings) -> None:
        self._runs_programs = settings.run_meta_schedule
        self._runners = {"current": _runner(settings, registry, None)}
        if settings.legacy_python:
            self._runners["legacy"] = _runner(settings, registry, settings.legacy_python)
        self.slots = self._runners["current"].jobs

    def run(self, task: Task, report: Callable[[Any], None]) -> Any:
        engine, format = task.payload["engine"], task.payload["format"]
        if engine not in self._runners:
            setting = "TOPHUB_LEGACY_PYTHON"
            reason = f"the worker has no legacy engine; its operator sets {setting}"
        elif traits_of(format).is_program and not self._runs_programs:
            setting = "TOPHUB_RUN_META_SCHEDULE"
            reason = (
                "a MetaSchedule record is a program, and running one is off until the operator "
                f"sets {setting}=1"
            )
        else:
            records = [FORMATS[format].decode(t.encode(), n) for n, t in task.payload["records"]]
            modules = {line_digest(t.encode()): t.encode() for t in task.payload["attachments"]}
            return [v.to_json() for v in self._runners[engine].validate(records, modules)]
        return _for_each(task, Verdict.of("not_enabled", None, reason, setting=setting))

    def lost(self, task: Task, reason: str) -> Any:
        reason = f"{reason} while they held this record"
        return _for_each(task, Verdict.of("worker_lost", None, reason))

    def cancel(self) -> None:
        """A record's run is short, so it goes on, and its verdict is dropped."""

    def rest(self) -> None:
        for each in self._runners.values():
            each.rest()

    def close(self) -> None:
        for each in self._runners.values():
            each.close()


def _for_each(task: Task, verdict: Verdict) -> list[dict[str, Any]]:
    lines, engine = (line for line, _ in task.payload["records"]), task.payload["engine"]
    return [replace(verdict, line=line, engine=engine).to_json() for line in lines]


def _runner(settings: Settings, registry: Registry, python: str | None) -> runner.Runner:
    spare = None if python else settings.legacy_python
    options = ValidationOptions(
        rpc=settings.rpc, device=settings.device_model, python=python, spare_python=spare
    )
    limits = settings.validation_jobs, settings.validation_timeout, settings.validation_memory_mib
    return runner.Runner(runner.RunnerSettings(options, *limits), registry)
