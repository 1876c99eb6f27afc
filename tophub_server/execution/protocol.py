"""The child's end of the protocol, for Python 3.8 or later. `children.Child` is the other end.

Every message is one line of JSON. A request names an object, a method and its arguments. The child
replies with any number of `progress` and `running` messages, and then with one `value`, `refusal`
or `error`.
"""

from __future__ import annotations

import importlib
import json
import os
import resource
import sys
import threading
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Iterator

_parent: IO[str] | None = None
"""The pipe to the parent, if this process is a child."""
_sending = threading.Lock()


class CallFailed(Exception):
    """A call gave no value. The message is for people, and the code and fields for programs."""

    def __init__(self, reason: str, code: str = "refused", **fields: Any) -> None:
        super().__init__(reason)
        self.code, self.fields = code, fields


class Refusal(CallFailed):
    """Work cannot be done, for a foreseen reason. Raised in a child, it is raised in its parent."""


def report(progress: Any) -> None:
    """Hand a value to the `on_progress` of the call in hand. Outside a child it does nothing."""
    _send({"progress": progress})


@contextmanager
def running(label: str | None) -> Iterator[None]:
    """Wrap the run of a built kernel, and nothing else, so that a crash is blamed rightly.

    If the kernel kills the process, the parent finds `label` in `ChildLost.culprit`.
    """
    announce(label)
    try:
        yield
    finally:
        announce(None)


def announce(label: str | None) -> None:
    """Tell the parent that a kernel runs under this label, or with None that none runs."""
    _send({"running": label})


def summary(error: BaseException) -> str:
    """An exception on one line. TVM's messages end with their cause, after a stack trace."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    traced = bool(lines) and lines[0].startswith("Traceback")
    text = lines[-1] if traced else " ".join(lines)
    name = type(error).__name__
    return (text if text.startswith(name) else f"{name}: {text}".rstrip(": "))[:400]


def encode(message: Any) -> str:
    """One line of JSON, in which NumPy's numbers and arrays are plain ones."""
    return json.dumps(message, default=_plain)


def serve() -> None:
    """Answer requests until the parent closes the pipe."""
    requests = _take_standard_streams()
    # A child leaves no core file, and is the first to go when the machine runs out of memory.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    served = None
    for request in map(json.loads, requests):
        try:
            served = _load(*request["object"]) if served is None else served
            method = request["method"]
            _send({"value": method and getattr(served, method)(**request["arguments"])})
        except Refusal as refusal:
            _send({"refusal": {"reason": str(refusal), "code": refusal.code, **refusal.fields}})
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            fields = {"exception": type(error).__name__, "at": f"{frame.name}, line {frame.lineno}"}
            _send({"error": {"reason": summary(error), "code": "exception", **fields}})


def _load(name: str, *arguments: Any) -> Any:
    path, _, factory = name.partition(":")
    module = importlib.import_module(path)
    return getattr(module, factory)(*arguments) if factory else module


def _take_standard_streams() -> IO[bytes]:
    """Keep the pipes for the protocol alone, so that a library's prints cannot garble a reply."""
    global _parent
    requests, _parent = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return requests


def _send(message: dict[str, Any]) -> None:
    if _parent:
        line = encode(message)
        with _sending:
            _parent.write(f"\n{line}\n")
            _parent.flush()


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} cannot travel as JSON")
    return value.tolist()
