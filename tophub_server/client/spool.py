"""Tuning results on their way to the server, kept on disk until it has them."""

from __future__ import annotations

import logging
import os
import re
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tophub_server.client.api import Client
from tophub_server.client.errors import ServerError, TopHubError
from tophub_server.client.files import digest, replace_file, user_folder
from tophub_server.client.outage import Outage

UPLOAD_TIMEOUT = 60.0
"""A tuner waits for its uploads. One that takes longer is sent again, which does no harm."""
MAX_HALVINGS = 5
"""A refused log is halved this often. If every piece is at fault, that costs 63 requests."""
_REFUSALS = (413, 422)
_DEVICE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.+-]{0,99}")
_DRAFT = re.compile(r"(?!.*\.\.)[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")

logger = logging.getLogger("tophub_server.client")


class _Piece(NamedTuple):
    name: str
    content: bytes


class Spool:
    """Pieces of a log for one package, in any format whose pieces can be joined end to end.

    A piece is a file from `add` until the server has it, so it outlives an outage, Ctrl-C and a
    crash. Any process's `send` takes all that wait for the same server, package, device and
    draft. Neither method raises for a fault of the server or the disk: each logs a warning.

    Args:
        folder: by default `TOPHUB_SPOOL`, or one in the user's state folder.
        message, model, draft: as for `Client.upload`. A name that the server would refuse raises
            `ValueError` here, before any trial is spent.
    """

    def __init__(
        self,
        client: Client,
        package: str,
        *,
        folder: str | os.PathLike[str] | None = None,
        message: str = "",
        model: str | None = None,
        draft: str | None = None,
    ) -> None:
        _check_name("device", model, _DEVICE, "up to 100 letters, digits and _ . + -")
        _check_name("draft", draft, _DRAFT, "up to 64 letters, digits and _ . -")
        root = folder or user_folder("TOPHUB_SPOOL", "XDG_STATE_HOME", "~/.local/state", "spool")
        name = re.sub(r"[^A-Za-z0-9_-]", "_", package)[:64]
        destination = [client.url, package, model, *([draft] if draft else [])]
        self.folder = Path(root, f"{name}-{digest(destination)[:12]}").absolute()
        """Pieces wait in this folder as `*.log` files. Refused ones move to `refused` below it."""
        self._client, self._package, self._message, self._device = client, package, message, model
        self._draft = draft or None
        self._unsaved: dict[str, bytes] = {}
        self._outage = Outage()

    def __len__(self) -> int:
        """Count the pieces that wait."""
        return len(self._names())

    def add(self, piece: bytes) -> None:
        if not piece.strip():
            return
        name = f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}.log"
        piece = piece if piece.endswith(b"\n") else piece + b"\n"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            replace_file(self.folder / name, piece)
        except OSError as error:
            if not self._unsaved:
                logger.warning("Trials are kept in memory alone until they are sent: %s", error)
            self._unsaved[name] = piece

    def send(self, *, insist: bool = True) -> dict[str, Any] | None:
        """Upload what waits, as one log. Return the Version or Draft, or None if none came of it.

        Without `insist`, a server that has just failed is not tried again for a while.
        """
        try:
            with self._outage.guard(insist=insist):
                return self._upload(self._read(), MAX_HALVINGS)
        except TopHubError as error:
            logger.warning(
                "Trials for %s wait in %s and go with the next upload: %s",
                self._package,
                self.folder,
                error,
            )
            return None

    def _names(self) -> list[str]:
        saved = []
        with suppress(OSError):
            saved = [path.name for path in self.folder.glob("*.log")]
        return sorted([*saved, *self._unsaved])

    def _read(self) -> list[_Piece]:
        pieces = []
        for name in self._names():
            try:
                content = self._unsaved.get(name) or (self.folder / name).read_bytes()
                pieces.append(_Piece(name, content))
            except FileNotFoundError:
                continue  # Another process has sent it.
            except OSError as error:
                logger.warning("Some spooled trials cannot be read: %s", error)
        return pieces

    def _upload(self, pieces: list[_Piece], halvings: int) -> dict[str, Any] | None:
        """Upload pieces as one log. If it is refused, halve it, so that the good pieces get in."""
        if not pieces:
            return None
        try:
            version = self._client.upload(
                self._package,
                _joined(pieces),
                message=self._message,
                model=self._device,
                draft=self._draft,
                timeout=UPLOAD_TIMEOUT,
            )
        except ServerError as error:
            if error.status not in _REFUSALS:
                raise
            if len(pieces) == 1 or halvings == 0:
                self._set_aside(pieces, error)
                return None
            half = len(pieces) // 2
            first = self._upload(pieces[:half], halvings - 1)
            return self._upload(pieces[half:], halvings - 1) or first
        self._drop(pieces)
        return version

    def _set_aside(self, pieces: list[_Piece], error: ServerError) -> None:
        path = self.folder / "refused" / pieces[0].name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, _joined(pieces))
        except OSError:
            logger.warning("The server refused some trials for %s: %s", self._package, error)
        else:
            self._drop(pieces)
            logger.warning("The server refused the trials in %s: %s", path, error)

    def _drop(self, pieces: list[_Piece]) -> None:
        for piece in pieces:
            self._unsaved.pop(piece.name, None)
            with suppress(OSError):
                (self.folder / piece.name).unlink()


def _check_name(what: str, name: str | None, pattern: re.Pattern[str], rule: str) -> None:
    if name and not pattern.fullmatch(name):
        raise ValueError(f"{name!r} is no {what} name: use {rule}, starting with a letter or digit")


def _joined(pieces: list[_Piece]) -> bytes:
    return b"".join(piece.content for piece in pieces)
