"""What a command gives back: text, JSON, files and its exit status."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tophub_server.core.errors import BadInput
from tophub_server.core.terminal import printable

ANSWER_IS_NO = 1
COULD_NOT_RUN = 2


def say(text: object = "") -> None:
    print(printable(text))


def note(text: object) -> None:
    """Says something beside the result, on stderr."""
    print(printable(text), file=sys.stderr)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2 if sys.stdout.isatty() else None))


def print_result(as_json: bool, document: Any, text: str) -> None:
    print_json(document) if as_json else say(text)


@contextmanager
def errors_name(file: object) -> Iterator[None]:
    """Puts the file's name before the message of a `BadInput`."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{file}: {error}") from None


def write_whole(path: Path, chunks: Iterable[bytes], mode: int = 0o666) -> None:
    """The file is replaced by all of the content, or stays as it was."""
    if path.exists() and not path.is_file():
        with path.open("wb") as device:
            device.writelines(chunks)
        return
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines(chunks)
        partial.replace(path)
    except OSError as error:
        if error.filename == str(partial):
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)
