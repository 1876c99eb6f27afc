"""The child's end of the protocol in `validation.process`. Children of both engines use it."""

from __future__ import annotations

import json
import os
import resource
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterator


class Channel:
    """Takes over standard input and output, so that a library's prints cannot garble a reply."""

    def __init__(self) -> None:
        self._requests = os.fdopen(os.dup(0), "rb")
        self._replies = os.fdopen(os.dup(1), "w")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        sys.stdout = sys.stderr

    def requests(self) -> Iterator[bytes]:
        for length in self._requests:
            yield self._requests.read(int(length))

    def running(self, evidence: str | None) -> None:
        self._send({"running": evidence})

    def answer(self, answer: Any) -> None:
        self._send({"answer": answer})

    def _send(self, message: dict[str, Any]) -> None:
        self._replies.write(f"\n{json.dumps(message)}\n")
        self._replies.flush()


def become_expendable() -> None:
    """Leave no core file, and be the first to go when the machine runs out of memory."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def summary(error: BaseException) -> str:
    """An exception on one line. TVM's messages end with their cause, after a stack trace."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    traced = bool(lines) and lines[0].startswith("Traceback")
    text = lines[-1] if traced else " ".join(lines)
    name = type(error).__name__
    return (text if text.startswith(name) else f"{name}: {text}".rstrip(": "))[:400]
