"""The journal that lets an interrupted run resume: one JSON line for each finished verdict."""

import platform
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import msgspec

from tophub_server.core.errors import BadInput
from tophub_server.core.verdicts import Verdict
from tophub_server.execution.children import Child, Limits
from tophub_server.execution.protocol import CallFailed

_HEADER = b'{"tophub_journal": 1}\n'


class _Entry(msgspec.Struct):
    key: str
    verdict: Verdict


class Journal:
    """An entry counts only for the same work under the same `circumstances`."""

    def __init__(self, path: Path, circumstances: str) -> None:
        self._path = path
        self._circumstances = circumstances
        self._lock = threading.Lock()
        self._verdicts: dict[str, Verdict] = {}
        try:
            self._load()
        except OSError as error:
            raise BadInput(f"cannot use the journal {path}: {error.strerror}") from None

    def get(self, work: str) -> Verdict | None:
        return self._verdicts.get(self._key(work))

    def add(self, work: str, verdict: Verdict) -> None:
        """Keep a verdict, unless it tells only of a limit or a lack, which may pass."""
        if verdict.evidence is None or verdict.verdict in ("timeout", "unsupported"):
            return
        line = msgspec.json.encode(_Entry(self._key(work), verdict)) + b"\n"
        try:
            with self._lock, self._path.open("ab") as file:
                file.write(line)
        except OSError as error:
            raise BadInput(f"cannot write the journal {self._path}: {error.strerror}") from None

    def _key(self, work: str) -> str:
        return sha256(f"{self._circumstances} {work}".encode()).hexdigest()

    def _load(self) -> None:
        with self._path.open("a+b") as file:
            file.seek(0)
            line = file.readline(len(_HEADER))
            if not line:
                file.write(_HEADER)
                return
            if line != _HEADER:
                raise BadInput(f"{self._path} is not a validation journal; name a new file")
            for line in file:
                # A run that was killed may have left half a line.
                with suppress(msgspec.MsgspecError, ValueError):
                    entry = msgspec.json.decode(line, type=_Entry)
                    self._verdicts[entry.key] = entry.verdict
            if not line.endswith(b"\n"):
                file.write(b"\n")


def circumstances(legacy_python: str | None, environment: Mapping[str, str]) -> str:
    """All that can change a verdict but the work itself: code, TVM, machine and environment."""
    installed = [_fingerprint(sys.executable, ["tophub_server", "tvm", "tvm_ffi"], environment)]
    if legacy_python:
        installed.append(_fingerprint(legacy_python, ["tvm", "vta"], environment))
    return ascii((installed, platform.node(), platform.machine(), sorted(environment.items())))


def _fingerprint(python: str, packages: list[str], environment: Mapping[str, str]) -> str:
    child = Child("tophub_server.validation.fingerprint", python=python, environment=environment)
    try:
        with child:
            return str(child.call("fingerprint", packages=packages, limits=Limits(seconds=120)))
    except CallFailed as error:
        raise BadInput(f"cannot tell which TVM {python} has: {error}") from None
