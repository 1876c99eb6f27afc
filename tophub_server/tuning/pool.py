"""The warm children that build and time candidates: all build at once, then one times at a time."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

from tophub_server.core.errors import BadInput
from tophub_server.execution.children import CannotStart, Child, Limits, clean_environment
from tophub_server.execution.machine import child_count, child_memory_mib, core_count
from tophub_server.execution.protocol import CallFailed
from tophub_server.tuning.values import TuningOptions

TUNERS = {
    "current": "tophub_server.tuning.functions.tuner:FunctionTuner",
    "legacy": "tophub_server.tuning.child.autotvm:TemplateTuner",
}

_MOST_JOBS = 8
_PATIENT_SECONDS = 300.0
"""The time limit for what is no candidate's doing, such as importing TVM."""

_RECOVERY_SECONDS = 1000.0
"""An RPC server ends a session that hangs after a quarter of an hour."""

Times = list[list[float]]


class TuningPool(AbstractContextManager["TuningPool"]):
    """Children that build at once and time by turns. A lost one is replaced at its next call."""

    def __init__(self, options: TuningOptions) -> None:
        self.jobs = options.jobs or min(child_count(), _MOST_JOBS)
        self._memory_mib = child_memory_mib(self.jobs + 1)
        self._timeout = options.timeout
        # Children take turns, so each may use all cores, and none may pin its threads.
        environment = clean_environment() | {
            "TVM_NUM_THREADS": str(core_count()),
            "TVM_BIND_THREADS": "0",
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
        }
        served = "tophub_server.tuning.child.calls:TunerCalls", TUNERS[options.engine]
        self._children = [
            Child(*served, python=options.python, environment=environment) for _ in range(self.jobs)
        ]
        self._threads = ThreadPoolExecutor(self.jobs, "tune")

    def __exit__(self, *exception: object) -> None:
        for child in self._children:
            child.cancel()
        self._threads.shutdown()
        for child in self._children:
            child.stop()

    def start(self) -> None:
        try:
            self._children[0].start(Limits(_PATIENT_SECONDS))
        except CallFailed as failure:
            raise BadInput(f"{self._children[0].python} cannot tune: {failure}") from None

    def require_device(self, kind: str, rpc: tuple[str, int] | None) -> None:
        """Ends the run if the device has gone, since every later trial would fail for nothing."""
        try:
            self._ask(0, _RECOVERY_SECONDS, "describe", kind=kind, rpc=rpc, own_triple=None)
        except CallFailed as failure:
            raise BadInput(f"the device was lost, and nothing is published: {failure}") from None

    def ask(self, method: str, **arguments: Any) -> Any:
        """Call a method of `child.calls.TunerCalls`. The first child holds each search's state."""
        return self._ask(0, _PATIENT_SECONDS, method, **arguments)

    def race(
        self, kernel: str, races: Sequence[Sequence[str]], is_final: bool = False
    ) -> list[Times | CallFailed]:
        """For each list of configs, their times in each round. There are at most `jobs` lists."""

        def build(number: int) -> CallFailed | None:
            try:
                self._ask(number, _PATIENT_SECONDS, "open", kernel=kernel)
                self._ask(number, self._timeout, "build", kernel=kernel, configs=races[number])
            except CallFailed as failure:
                return failure
            return None

        def run(number: int) -> Times | CallFailed:
            request = {"kernel": kernel, "configs": races[number], "is_final": is_final}
            try:
                times: Times = self._ask(number, self._timeout, "race", **request)
            except CallFailed as failure:
                # A failed run leaves a GPU's context unusable.
                self._children[number].stop()
                return failure
            if self._children[number].resident_mib() > self._memory_mib / 2:
                self._children[number].stop()
            return times

        # The list is complete, and so every build is over, before the first timing starts.
        failures = list(self._threads.map(build, range(len(races))))
        return [failure or run(number) for number, failure in enumerate(failures)]

    def _ask(self, number: int, seconds: float, method: str, /, **arguments: Any) -> Any:
        limits = Limits(seconds, self._memory_mib)
        try:
            return self._children[number].call(method, limits=limits, **arguments)
        except CannotStart as error:
            raise BadInput(str(error)) from None
