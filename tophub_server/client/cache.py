"""Answers on disk. Whatever is wrong with the folder, the worst outcome is an answer not found."""

from __future__ import annotations

import hashlib
import logging
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tophub_server.client.files import digest, replace_file

MAX_BYTES = 512 << 20
_PRUNING_INTERVAL = 24 * 3600
_OURS = re.compile(r"[0-9a-f]{64}\.answer|\.[0-9a-f]{32}\.partial")

logger = logging.getLogger("tophub_server.client")


class CachedAnswer(NamedTuple):
    etag: str
    content: bytes
    confirmed: float
    """The time at which the server last gave or confirmed this answer."""


class Cache:
    """Keeps a file for each answer: a checksum line, an ETag line, and the content."""

    def __init__(self, folder: Path, url: str) -> None:
        self._folder, self._url = folder, url
        self._has_written = self._has_warned = False

    def get(self, key: Any) -> CachedAnswer | None:
        path = self._path(key)
        try:
            checksum, _, rest = path.read_bytes().partition(b"\n")
            confirmed = path.stat().st_mtime
        except OSError:
            return None
        if checksum != _checksum(path, rest):
            return None
        etag, _, content = rest.partition(b"\n")
        return CachedAnswer(etag.decode(), content, confirmed)

    def put(self, key: Any, etag: str, content: bytes) -> None:
        path, rest = self._path(key), etag.encode() + b"\n" + content
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            # Private, since the server's reads may be closed. The checksum stands in for fsync.
            replace_file(path, _checksum(path, rest) + b"\n" + rest, mode=0o600, durable=False)
            if not self._has_written:
                self._has_written = True
                self._prune()
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("TopHub answers cannot be cached in %s: %s", self._folder, error)

    def confirm(self, key: Any) -> None:
        with suppress(OSError):
            os.utime(self._path(key))

    def _path(self, key: Any) -> Path:
        return self._folder / f"{digest([self._url, key])}.answer"

    def _prune(self) -> None:
        """Once a day, drop the answers that were confirmed longest ago, down to the limit."""
        marker = self._folder / "pruned"
        if marker.exists() and time.time() - marker.stat().st_mtime < _PRUNING_INTERVAL:
            return
        marker.touch()
        files = []
        for path in self._folder.iterdir():
            if _OURS.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    files.append((status.st_mtime, status.st_size, path))
        total = 0
        for _, size, path in sorted(files, reverse=True):
            total += size
            if total > MAX_BYTES:
                path.unlink(missing_ok=True)


def _checksum(path: Path, rest: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + rest).hexdigest().encode()
