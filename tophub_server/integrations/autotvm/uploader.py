"""The callback through which an AutoTVM tuner publishes its trials."""

from __future__ import annotations

import atexit
import logging
import os
import time
from typing import Any, Sequence

from tvm.autotvm.record import encode

from tophub_server.client import Client, Spool

logger = logging.getLogger("tophub_server.autotvm")


class Uploader:
    """A callback for `Tuner.tune` that publishes the trials to a package.

    Each batch is on disk at once. What waits is uploaded when a task ends, at intervals within a
    long one, and when the process exits, by Ctrl-C too. A fault of the server never stops the
    tuning: the trials stay in the spool, and go with the next upload to that package.

    Args:
        client: by default, one for `TOPHUB_URL` and `TOPHUB_TOKEN`.
        message: shown with each version.
        model: the device, if the target names none.
        draft: add the trials to this draft of the package, and make no version.
        interval: seconds between uploads within one task.
        spool: the spool's folder; by default `TOPHUB_SPOOL`, or one in the user's state folder.
    """

    def __init__(
        self,
        package: str,
        *,
        client: Client | None = None,
        message: str = "AutoTVM tuning",
        model: str | None = None,
        draft: str | None = None,
        interval: float = 900.0,
        spool: str | os.PathLike[str] | None = None,
    ) -> None:
        if "@" in package:
            raise ValueError(f"an upload makes the next version, so name no version: {package!r}")
        self.version: dict[str, Any] | None = None
        """The Version that the last upload gave, or with `draft`, the Draft."""
        self._spool = Spool(
            client or Client(), package, folder=spool, message=message, model=model, draft=draft
        )
        self._interval, self._last_attempt = interval, time.monotonic()
        self._has_valid_trial = False
        self._process = os.getpid()

    def __call__(self, tuner: Any, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        self._spool.add("".join(f"{encode(*trial)}\n" for trial in zip(inputs, results)).encode())
        # The server refuses a log of nothing but failures; they go with the next valid trial.
        if not self._has_valid_trial and any(result.error_no == 0 for result in results):
            self._has_valid_trial = True
            atexit.register(self._flush_at_exit)
        is_due = time.monotonic() - self._last_attempt >= self._interval
        if self._has_valid_trial and (is_due or _has_finished(tuner)):
            self._send(insist=False)

    def flush(self) -> bool:
        """Upload what waits, from earlier runs too. Return whether nothing is left waiting."""
        return self._send(insist=True)

    def _send(self, *, insist: bool) -> bool:
        version = self._spool.send(insist=insist)
        self._last_attempt = time.monotonic()
        if version is not None:
            self.version = version
            logger.info("The trials are in %s@%s.", version["package"], version["version"])
        if version is None and len(self._spool):
            return False
        self._has_valid_trial = False
        atexit.unregister(self._flush_at_exit)
        return True

    def _flush_at_exit(self) -> None:
        # A builder's process, forked from this one, inherits the exit handlers.
        if os.getpid() == self._process:
            self.flush()


def _has_finished(tuner: Any) -> bool:
    """Tell whether a task is over. `ttl` counts the trials left before it stops."""
    return tuner is not None and (tuner.ttl <= 0 or not tuner.has_next())
