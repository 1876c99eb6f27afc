"""Where the client keeps files, and how it writes them."""

from __future__ import annotations

import hashlib
import json
import os
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any


def user_folder(variable: str, xdg_variable: str, xdg_default: str, name: str) -> Path:
    """Return the folder that `variable` names, or one under the user's XDG folder."""
    if os.environ.get(variable):
        return Path(os.environ[variable])
    # Unlike Path.home(), this does not raise for a container's user who has no home.
    base = os.environ.get(xdg_variable) or os.path.expanduser(xdg_default)  # noqa: PTH111
    return Path(base, "tophub", name)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def replace_file(path: Path, content: bytes, *, mode: int = 0o666, durable: bool = True) -> None:
    """Write a file so that other processes see the old one or the new one, and never a part."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()
