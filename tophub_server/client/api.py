"""What a compiler or a tuner asks of the service."""

from __future__ import annotations

import io
import os
from typing import IO, Any, Mapping, Sequence
from urllib.parse import quote

from tophub_server.client.transport import Transport

DEFAULT_URL = "http://127.0.0.1:8000"
BATCH = 500
PUBLISH_TIMEOUT = 3600.0


def version_path(source: str) -> str:
    """The route of `package[@version]`."""
    package, _, version = source.partition("@")
    return f"/v1/packages/{quote(package, safe='')}/versions/{quote(version or 'newest', safe='')}"


class Client:
    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        timeout: float = 30.0,
        retries: int = 2,
    ) -> None:
        self._transport = Transport(
            url or os.environ.get("TOPHUB_URL") or DEFAULT_URL,
            token or os.environ.get("TOPHUB_TOKEN"),
            timeout,
            retries,
        )

    def lookup(
        self,
        queries: Sequence[Mapping[str, Any]],
        *,
        package: str | Sequence[str] | None = None,
        suggest: bool = False,
        same_model: bool = False,
        count: bool = True,
    ) -> list[dict[str, Any]]:
        """One Result for each `{"target": …, "workload": …}`, in order."""
        options = {"package": package, "suggest": suggest, "same_model": same_model, "count": count}
        results: list[dict[str, Any]] = []
        for start in range(0, len(queries), BATCH):
            request = {**options, "queries": list(queries[start : start + BATCH])}
            results += self._transport.json("POST", "/v1/lookup", request)["results"]
        return results

    def upload(
        self,
        package: str,
        log: bytes | IO[bytes],
        *,
        message: str = "",
        model: str | None = None,
        replace: bool = False,
        validate: bool = False,
        force: bool = False,
    ) -> dict[str, Any]:
        """The new Version, or the newest if the log changes nothing."""
        flags = {"replace": replace, "validate": validate, "force": force}
        version: dict[str, Any] = self._transport.json(
            "POST",
            f"/v1/packages/{quote(package, safe='')}/versions",
            query={"message": message, "model": model, **flags},
            body=io.BytesIO(log) if isinstance(log, bytes) else log,
            timeout=PUBLISH_TIMEOUT,
        )
        return version

    def version(self, source: str) -> dict[str, Any]:
        """The Version that `package[@version]` names."""
        version: dict[str, Any] = self._transport.json("GET", version_path(source))
        return version

    def download(self, source: str, *, for_tvm: str | None = None) -> bytes:
        """The log of `package[@version]`: as stored, or keyed for one TVM release."""
        path = version_path(source) + "/log"
        with self._transport.open("GET", path, query={"for_tvm": for_tvm}) as reply:
            return reply.body.read()
