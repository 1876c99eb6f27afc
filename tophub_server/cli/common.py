"""Options and exit statuses that commands share. This module must stay cheap to import."""

import json
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

ANSWER_IS_NO = 1
COULD_NOT_RUN = 2

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Source = Annotated[
    str, typer.Argument(metavar="SOURCE", help="A file, or package[@version].", show_default=False)
]
ForTvm = Annotated[str, typer.Option(metavar="X.Y", help="The TVM release that will read it.")]
Templates = Annotated[
    Path | None,
    typer.Option(envvar="TOPHUB_TEMPLATES", help="A TOML file that declares your own templates."),
]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: object) -> str:
    """Text from a log must not be able to drive the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(text))


def say(text: object = "") -> None:
    print(printable(text))


def note(text: object) -> None:
    """Says something beside the result, on stderr."""
    print(printable(text), file=sys.stderr)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2 if sys.stdout.isatty() else None))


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
