"""A warm child process that answers one request at a time, under limits on time and memory.

A request is its length on a line, then its bytes. The child replies with lines of JSON: any
number of `{"running": evidence or null}`, then one `{"answer": …}`.
"""

import json
import math
import os
import re
import selectors
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import psutil

from tophub_server.core.verdicts import Evidence

_POLL_SECONDS = 0.2

_INHERITED = re.compile(
    r"PATH|HOME|LANG|CC|CXX|PYTHON(PATH|HOME|USERBASE)|CONDA_PREFIX|(DY)?LD_LIBRARY_PATH"
    r"|(LC|TVM|VTA|CUDA|NVIDIA|ROCM|HIP|OCL|OMP|OPENBLAS)_\w+"
)
_SECRET = re.compile(r"TOKEN|SECRET|PASSW|KEY|CREDENTIAL|AUTH")

# The signals that a faulty kernel brings on itself. SIGKILL comes from outside, and SIGILL says
# that this processor lacks an instruction.
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGABRT")

# Leads the child's process group, and ends it and its files when our end of its input closes.
# That works even if we are killed outright while the child spins in native code.
_WATCHDOG = ("/bin/sh", "-c", 'read line; rm -rf "$0"; kill -s KILL 0')


@dataclass(frozen=True, slots=True)
class Limits:
    seconds: float = math.inf
    memory_mib: float = math.inf
    """Resident memory. Address space is not limited, since CUDA maps terabytes of it."""


class ChildLost(Exception):
    """The child died, or was ended for passing a limit."""

    def __init__(self, reason: str, evidence: Evidence | None = None) -> None:
        super().__init__(reason)
        self.evidence = evidence
        """Set only if a running kernel brought the death on itself."""


class TimedOut(ChildLost):
    pass


class Terminated(ChildLost):
    """It was asked to stop from outside, as when a service manager stops a whole group."""


def clean_environment() -> dict[str, str]:
    """The variables that compilers and drivers need, and so no token or database URL."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if _INHERITED.fullmatch(name) and not _SECRET.search(name)
    }
    # TVM would otherwise download tuning logs from inside a schedule function.
    return {**kept, "TOPHUB_LOCATION": "NONE"}


class Child:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self.answers = 0
        self._unread = bytearray()
        self._running: Evidence | None = None
        with ExitStack() as stack:
            self.folder = Path(tempfile.mkdtemp(prefix="tophub-"))
            """The child's temporary files, which go when it does."""
            stack.callback(shutil.rmtree, self.folder, ignore_errors=True)
            self._log = stack.enter_context(tempfile.TemporaryFile("a+b"))
            self._watchdog = stack.enter_context(
                subprocess.Popen(
                    [*_WATCHDOG, self.folder],
                    stdin=subprocess.PIPE,
                    env={"PATH": os.defpath},
                    process_group=0,
                )
            )
            self._process = stack.enter_context(
                subprocess.Popen(
                    command,
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._log,
                    env={**environment, "TMPDIR": str(self.folder)},
                    process_group=self._watchdog.pid,
                )
            )
            assert self._process.stdin and self._process.stdout
            self._input, self._output = self._process.stdin.fileno(), self._process.stdout.fileno()
            os.set_blocking(self._input, False)
            self._cleanup = stack.pop_all()

    def ask(
        self,
        request: bytes,
        limits: Limits,
        on_running: Callable[[Evidence | None], None] = lambda evidence: None,
    ) -> Any:
        """The child's answer. After `ChildLost`, only `close` may be called."""
        self._log.truncate(0)
        deadline = time.monotonic() + limits.seconds
        unsent = memoryview(b"%d\n%b" % (len(request), request))
        while True:
            unsent = self._exchange(unsent)
            while message := self._next_message():
                if "answer" in message:
                    self.answers += 1
                    return message["answer"]
                self._running = cast("Evidence | None", message["running"])
                on_running(self._running)
            self._enforce(limits, deadline)

    def resident_mib(self) -> float:
        """Of the child and of all that it started."""
        total = 0
        with suppress(psutil.Error):
            process = psutil.Process(self._process.pid)
            for member in (process, *process.children(recursive=True)):
                with suppress(psutil.Error):
                    total += member.memory_info().rss
        return total / 2**20

    def kill(self) -> None:
        """End the child and all that it started. Any thread may call this."""
        # Until the watchdog is reaped, no other group can have its id.
        if self._watchdog.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._watchdog.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._cleanup.close()

    def _exchange(self, unsent: memoryview) -> memoryview:
        """Wait a moment for either pipe, move what can be moved, and return what is left."""
        exited = self._process.poll() is not None
        with selectors.DefaultSelector() as selector:
            selector.register(self._output, selectors.EVENT_READ)
            if unsent and not exited:
                selector.register(self._input, selectors.EVENT_WRITE)
            ready = {key.fd for key, _ in selector.select(_POLL_SECONDS)}
        if self._output in ready:
            received = os.read(self._output, 1 << 20)
            if not received:
                raise self._death()
            self._unread += received
        elif exited:
            raise self._death()
        if self._input in ready:
            with suppress(BrokenPipeError, BlockingIOError):
                return unsent[os.write(self._input, unsent) :]
        return unsent

    def _next_message(self) -> dict[str, Any] | None:
        while (end := self._unread.find(b"\n")) >= 0:
            line = self._unread[:end]
            del self._unread[: end + 1]
            # An interpreter's start-up scripts may print before the child takes over its output.
            with suppress(ValueError):
                message = json.loads(line)
                if isinstance(message, dict) and message.keys() & {"answer", "running"}:
                    return message
        return None

    def _enforce(self, limits: Limits, deadline: float) -> None:
        if time.monotonic() > deadline:
            raise TimedOut(f"no answer within {limits.seconds:g} s{self._stage()}")
        if limits.memory_mib < math.inf and self.resident_mib() > limits.memory_mib:
            raise ChildLost(f"passed the memory limit of {limits.memory_mib:,g} MiB{self._stage()}")

    def _death(self) -> ChildLost:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self.kill()
        status = self._process.wait()
        cause = _signal_name(-status) if status < 0 else f"exit status {status}"
        reason = f"the process ended with {cause}{self._stage()}{self._last_words()}"
        if cause == "SIGTERM":
            return Terminated(reason)
        return ChildLost(reason, self._running if cause in _FAULTS else None)

    def _stage(self) -> str:
        return ", while the kernel ran" if self._running else ", with no kernel running"

    def _last_words(self) -> str:
        size = self._log.seek(0, os.SEEK_END)
        self._log.seek(max(0, size - 4096))
        lines = self._log.read().decode(errors="replace").replace("\0", "").strip().splitlines()
        return f": {lines[-1].strip()[:300]}" if lines else ""


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
