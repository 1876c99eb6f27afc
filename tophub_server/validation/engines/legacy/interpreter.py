"""The user's interpreter, kept warm between records."""

import os
from typing import Any

from tophub_server.execution.children import CannotStart, Child, ChildLost, Raised
from tophub_server.execution.protocol import Refusal
from tophub_server.validation.failures import RecordFailed, Unsupported


class Interpreter:
    """A child under the user's Python, which counts towards the limits of the one that made it."""

    def __init__(self, python: str) -> None:
        start = "tophub_server.validation.user_tvm:start"
        self._child = Child(start, python=python, environment=os.environ)

    def ask(self, method: str, **arguments: Any) -> Any:
        """Call a method of `user_tvm.bench.Bench`. Every failure is a `Refusal`."""
        try:
            return self._child.call(method, **arguments)
        except Refusal as refusal:
            if refusal.fields.get("evidence", "static") != "static":
                # A failed run leaves CUDA's context and VTA's queues unusable.
                self._child.stop()
            raise
        except CannotStart as error:
            raise Unsupported("not_installed", str(error)) from None
        except Raised as error:
            reason = f"the legacy engine failed, which is not the record's fault: {error}"
            raise Unsupported("engine_failed", reason) from None
        except ChildLost as lost:
            raise self._blame(method, lost) from None

    def _blame(self, method: str, lost: ChildLost) -> Refusal:
        python = self._child.python
        if method == "version":
            reason = f"{python} is no working Python 3.8 or later: {lost}"
            return Unsupported("not_installed", reason)
        if method not in ("run", "replay"):
            return Unsupported("engine_failed", f"{python} failed, but not over the record: {lost}")
        return RecordFailed("process_ended", lost.culprit, str(lost), **lost.fields)
