"""The user's interpreter, kept warm between records."""

import json
import os
from pathlib import Path
from typing import Any

from tophub_server.execution.process import Child, ChildLost, Limits
from tophub_server.validation import legacy_child, stage
from tophub_server.validation.legacy_child.failures import Failure, Unsupported

_PROGRAM = Path(legacy_child.__file__).with_name("__main__.py")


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
                raise Unsupported(
                    f"{self._python} is no working Python 3.8 or later: {lost}"
                ) from None
            if do not in ("run", "replay"):
                raise Unsupported(
                    f"{self._python} failed, but not over the record: {lost}"
                ) from None
            raise Failure("crashed", lost.evidence, str(lost)) from None
        finally:
            stage.announce(None)
        if "failure" not in answer:
            return answer
        failure = answer["failure"]
        if failure["verdict"] == "unsupported":
            raise Unsupported(failure["reason"])
        if failure["evidence"] != "static":
            # A failed run leaves CUDA's context and VTA's queues unusable.
            self.stop()
        raise Failure(**failure)

    def stop(self) -> None:
        if self._child:
            self._child.close()
        self._child = None

    def _start(self) -> Child:
        try:
            return Child([self._python, str(_PROGRAM)], os.environ)
        except OSError as error:
            raise Unsupported(f"cannot start {self._python}: {error.strerror}") from None
