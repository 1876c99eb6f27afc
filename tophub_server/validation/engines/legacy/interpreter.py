"""The user's interpreter, kept warm between records."""

import json
import os
from pathlib import Path
from typing import Any

import msgspec

from tophub_server.core.verdicts import Verdict
from tophub_server.validation import legacy_child, stage
from tophub_server.validation.process import Child, ChildLost, Limits

_PROGRAM = Path(legacy_child.__file__).with_name("__main__.py")


class Refused(Exception):
    """A request ended in a verdict, and not in what it asked for."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict.reason)
        self.verdict = verdict


class Interpreter:
    """It has no limits of its own: it counts towards those of the child that started it."""

    def __init__(self, python: str) -> None:
        self._python = python
        self._child: Child | None = None

    def ask(self, do: str, **arguments: Any) -> Any:
        """Call a method of `legacy_child.bench.Bench`."""
        request = json.dumps({"do": do, **arguments}).encode()
        child = self._child = self._child or self._start()
        try:
            answer = child.ask(request, Limits(), stage.announce)
        except ChildLost as lost:
            self.stop()
            if do == "version":
                raise lack(f"{self._python} is no working Python 3.8 or later: {lost}") from None
            if do != "run":
                raise lack(f"{self._python} failed, but not over the record: {lost}") from None
            raise Refused(Verdict("crashed", lost.evidence, str(lost))) from None
        finally:
            stage.announce(None)
        if "failure" not in answer:
            return answer
        verdict = msgspec.convert(answer["failure"], Verdict)
        if verdict.verdict != "unsupported" and verdict.evidence != "static":
            # A failed run leaves CUDA's context and VTA's queues unusable.
            self.stop()
        raise Refused(verdict)

    def stop(self) -> None:
        if self._child:
            self._child.close()
        self._child = None

    def _start(self) -> Child:
        try:
            return Child([self._python, str(_PROGRAM)], os.environ)
        except OSError as error:
            raise lack(f"cannot start {self._python}: {error.strerror}") from None


def lack(reason: str) -> Refused:
    return Refused(Verdict("unsupported", None, reason))
