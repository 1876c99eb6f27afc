"""Calls a Python object in a warm child process, under limits on time and memory.

    with Child("tophub_server.some.module") as child:
        value = child.call("function", size=4, limits=Limits(seconds=10))

Arguments and values travel as JSON. Code in the child uses `protocol` to report progress, to say
that a kernel is running, and to refuse.
"""

import math
import os
import re
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tophub_server.execution.process import Ended, Process
from tophub_server.execution.protocol import CallFailed, Refusal, announce, encode

_PROGRAM = Path(__file__).with_name("__main__.py")

_INHERITED = re.compile(
    r"PATH|HOME|LANG|CC|CXX|PYTHON(PATH|HOME|USERBASE)|CONDA_PREFIX|(DY)?LD_LIBRARY_PATH"
    r"|(LC|TVM|VTA|CUDA|NVIDIA|ROCM|HIP|OCL|OMP|OPENBLAS)_\w+"
)
_SECRET = re.compile(r"TOKEN|SECRET|PASSW|KEY|CREDENTIAL|AUTH")

# The signals that a faulty kernel brings on itself. SIGKILL comes from outside, and SIGILL says
# that this processor lacks an instruction.
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGABRT")


@dataclass(frozen=True, slots=True)
class Limits:
    seconds: float = math.inf
    memory_mib: float = math.inf
    """Resident memory. Address space is not limited, since CUDA maps terabytes of it."""


NO_LIMITS = Limits()


class CannotStart(CallFailed):
    """The interpreter could not be started."""


class Raised(CallFailed):
    """The call raised an exception that was no `Refusal`. The child lives on."""


class ChildLost(CallFailed):
    """The child died, or was ended for passing a limit."""

    culprit: Any = None
    """The label given to `protocol.running`, if that kernel brought the death on itself."""


class TimedOut(ChildLost):
    """The call passed its limit on time."""


class Terminated(ChildLost):
    """The child was asked to stop from outside, as when a service manager stops a whole group."""


class Stopped(Exception):
    """The work was cancelled from another thread, and so has no result."""


def clean_environment() -> dict[str, str]:
    """The variables that compilers and drivers need, and so no token or database URL."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if _INHERITED.fullmatch(name) and not _SECRET.search(name)
    }
    # TVM would otherwise download tuning logs from inside a schedule function.
    return {**kept, "TOPHUB_LOCATION": "NONE"}


class Child(AbstractContextManager["Child"]):
    """Takes one call at a time. Its process starts with the first, and again after it is lost."""

    def __init__(
        self,
        name: str,
        *arguments: Any,
        python: str | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        """Serve the module `name`, or the object that `module:callable` makes of `arguments`.

        `python` may be any interpreter from 3.8 on, and need not have this package installed.
        """
        self.python = python or sys.executable
        self._object = (name, *arguments)
        self._environment = clean_environment() if environment is None else environment
        self._process: Process | None = None
        self._running: str | None = None
        self._is_cancelled = False

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def is_warm(self) -> bool:
        """Whether the next call goes to a process that has answered before."""
        return self._process is not None

    def resident_mib(self) -> float:
        """The memory of the process and of all that it started."""
        return self._process.resident_mib() if self._process else 0.0

    def start(self, limits: Limits = NO_LIMITS) -> None:
        """Make the object now, so that its imports do not count against the next call's time."""
        self.call(None, limits=limits)

    def call(
        self,
        method: str | None,
        /,
        *,
        limits: Limits = NO_LIMITS,
        on_progress: Callable[[Any], None] = lambda progress: None,
        **arguments: Any,
    ) -> Any:
        """The value of a method or function of the object. Raises a `CallFailed`, or `Stopped`."""
        request = encode({"object": self._object, "method": method, "arguments": arguments})
        try:
            reply = self._reply(request, limits, on_progress)
        except BaseException:
            self.stop()  # A late reply would pass for that of the next call.
            raise
        if "refusal" in reply:
            raise Refusal(**reply["refusal"])
        if "error" in reply:
            raise Raised(**reply["error"])
        return reply["value"]

    def stop(self) -> None:
        """End the process and all that it started. The next call starts another."""
        process, self._process = self._process, None
        if process:
            process.close()
        self._set_running(None)

    def cancel(self) -> None:
        """Make the call in hand, and every later one, raise `Stopped`. Any thread may do this."""
        self._is_cancelled = True

    def _reply(
        self, request: str, limits: Limits, on_progress: Callable[[Any], None]
    ) -> dict[str, Any]:
        deadline = time.monotonic() + limits.seconds
        if self._is_cancelled:
            raise Stopped
        process = self._process = self._process or self._new_process()
        process.send(request)
        while True:
            try:
                messages = process.receive()
            except Ended as end:
                raise (Stopped() if self._is_cancelled else self._loss(end)) from None
            for message in messages:
                if "running" in message:
                    self._set_running(message["running"])
                elif "progress" in message:
                    on_progress(message["progress"])
                elif message.keys() & {"value", "refusal", "error"}:
                    return message
            self._enforce(limits, deadline)

    def _new_process(self) -> Process:
        try:
            return Process([self.python, str(_PROGRAM)], self._environment)
        except OSError as error:
            reason = f"cannot start {self.python}: {error.strerror}"
            raise CannotStart(reason, "cannot_start", python=self.python) from None

    def _set_running(self, label: str | None) -> None:
        """Note what is running, and tell our own parent if this process is a child too."""
        if label != self._running:
            self._running = label
            announce(label)

    def _enforce(self, limits: Limits, deadline: float) -> None:
        if self._is_cancelled:
            raise Stopped
        if time.monotonic() > deadline:
            reason = f"no answer within {limits.seconds:g} s{self._stage()}"
            raise TimedOut(reason, "time_limit", seconds=limits.seconds)
        if limits.memory_mib < math.inf and self.resident_mib() > limits.memory_mib:
            reason = f"passed the memory limit of {limits.memory_mib:,g} MiB{self._stage()}"
            raise ChildLost(reason, "memory_limit", memory_mib=limits.memory_mib)

    def _loss(self, end: Ended) -> ChildLost:
        last_words = f": {end.last_words}" if end.last_words else ""
        reason = f"the process ended with {end.cause}{self._stage()}{last_words}"
        kind = Terminated if end.cause == "SIGTERM" else ChildLost
        lost = kind(reason, "process_ended", cause=end.cause)
        lost.culprit = self._running if end.cause in _FAULTS else None
        return lost

    def _stage(self) -> str:
        return ", while the kernel ran" if self._running else ", with no kernel running"
