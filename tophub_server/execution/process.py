"""A process that exchanges lines of JSON with this one, and never outlives it."""

import json
import os
import selectors
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import psutil

_POLL_SECONDS = 0.2

# Leads the process group, and ends it and its files when our end of its input closes.
# That works even if we are killed outright while the process spins in native code.
_WATCHDOG = ("/bin/sh", "-c", 'read line; rm -rf "$0"; kill -s KILL 0')


class Ended(Exception):
    """The process is gone. `cause` is the name of a signal, or an exit status."""

    def __init__(self, cause: str, last_words: str) -> None:
        self.cause, self.last_words = cause, last_words


class Process:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._unsent, self._unread = memoryview(b""), bytearray()
        with ExitStack() as stack:
            folder = tempfile.mkdtemp(prefix="tophub-")
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            self._log = stack.enter_context(tempfile.TemporaryFile("a+b"))
            self._watchdog = stack.enter_context(
                subprocess.Popen(
                    [*_WATCHDOG, folder],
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
                    env={**environment, "TMPDIR": folder},
                    process_group=self._watchdog.pid,
                )
            )
            assert self._process.stdin and self._process.stdout
            self._input, self._output = self._process.stdin.fileno(), self._process.stdout.fileno()
            os.set_blocking(self._input, False)
            self._cleanup = stack.pop_all()

    def send(self, line: str) -> None:
        """Queue a line, which `receive` writes as fast as the process takes it."""
        self._log.truncate(0)
        self._unsent = memoryview(f"{line}\n".encode())

    def receive(self) -> list[dict[str, Any]]:
        """The messages that arrive within a moment, perhaps none. Raises `Ended`."""
        exited = self._process.poll() is not None
        with selectors.DefaultSelector() as selector:
            selector.register(self._output, selectors.EVENT_READ)
            if self._unsent and not exited:
                selector.register(self._input, selectors.EVENT_WRITE)
            ready = {key.fd for key, _ in selector.select(_POLL_SECONDS)}
        if self._input in ready:
            with suppress(BrokenPipeError, BlockingIOError):
                self._unsent = self._unsent[os.write(self._input, self._unsent) :]
        if self._output not in ready and not exited:
            return []
        received = os.read(self._output, 1 << 20) if self._output in ready else b""
        if not received:
            raise self._end()
        self._unread += received
        return self._whole_messages() if b"\n" in received else []

    def resident_mib(self) -> float:
        total = 0
        with suppress(psutil.Error):
            process = psutil.Process(self._process.pid)
            for member in (process, *process.children(recursive=True)):
                with suppress(psutil.Error):
                    total += member.memory_info().rss
        return total / 2**20

    def close(self) -> None:
        """End the process and all that it started, and remove their temporary files."""
        self._kill()
        self._cleanup.close()

    def _whole_messages(self) -> list[dict[str, Any]]:
        *lines, self._unread = self._unread.split(b"\n")
        messages = []
        for line in lines:
            # An interpreter's start-up scripts may print before the program takes over its output.
            with suppress(ValueError):
                messages.append(json.loads(line))
        return [message for message in messages if isinstance(message, dict)]

    def _kill(self) -> None:
        # Until the watchdog is reaped, no other group can have its id.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._watchdog.pid, signal.SIGKILL)

    def _end(self) -> Ended:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._kill()
        status = self._process.wait()
        size = self._log.seek(0, os.SEEK_END)
        self._log.seek(max(0, size - 4096))
        lines = self._log.read().decode(errors="replace").replace("\0", "").strip().splitlines()
        cause = _signal_name(-status) if status < 0 else f"exit status {status}"
        return Ended(cause, lines[-1].strip()[:300] if lines else "")


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
