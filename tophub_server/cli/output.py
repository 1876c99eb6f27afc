"""What a command gives back: text, JSON, files and its exit status."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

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
        with _unnamed(partial, mode) as file:
            file.writelines(chunks)
        partial.replace(path)
    except OSError as error:
        if error.filename == str(partial):
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _unnamed(path: Path, mode: int) -> Iterator[IO[bytes]]:
    """A file that gets its name once it is whole, so that a process that is killed leaves none.

    Where the system has no such files, it has its name from the start.
    """
    try:
        descriptor = os.open(path.parent, getattr(os, "O_TMPFILE", 0) | os.O_WRONLY, mode)
    except OSError:
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        return
    with os.fdopen(descriptor, "wb") as file:
        yield file
        file.flush()
        # Only with a descriptor given does Python have the system follow the link.
        os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)
