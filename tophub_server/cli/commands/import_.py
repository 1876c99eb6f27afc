import http.client
import io
import shutil
import tempfile
import urllib.parse
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Annotated, Any

import typer

from tophub_server.cli import remote
from tophub_server.cli.display import print_table, progress_bar
from tophub_server.cli.findings import print_findings
from tophub_server.cli.options import Json
from tophub_server.cli.output import ANSWER_IS_NO, note, print_json
from tophub_server.client import ServerError
from tophub_server.core.errors import BadInput
from tophub_server.core.versions import Number, parse_file_name
from tophub_server.formats.log import files_of, source_chunks

_SQLITE = b"SQLite format 3\0"


def import_(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="PATH_OR_URL...",
            help="Files named {package}_{version}.log, folders of them, or an exported archive.",
        ),
    ],
    message: Annotated[str, typer.Option(help="Shown with each version.")] = "",
    force: Annotated[bool, typer.Option("--force", help="Keep a file with broken lines.")] = False,
    as_json: Json = False,
) -> None:
    versions, refusals = _import_all(paths, message, force)
    if as_json:
        print_json({"versions": versions, "refused": refusals})
    else:
        if versions:
            print_table(("Package", "Version", "Records", "Errors", ""), map(_row, versions))
        for refusal in refusals:
            print_findings(refusal["findings"], refusal["file"])
    if refusals:
        raise typer.Exit(ANSWER_IS_NO)


def _row(version: dict[str, Any]) -> tuple[object, ...]:
    errors = sum(finding["severity"] == "error" for finding in version["findings"])
    # A version lists only so many findings. The last one then has the whole count.
    for finding in version["findings"]:
        if finding["code"] == "more_findings" and finding["fields"]:
            errors = finding["fields"][0]["asked"]
    state = "imported" if version.get("new", True) else "already there"
    return version["package"], version["version"], version["records"], errors, state


def _import_all(
    paths: Sequence[str], message: str, force: bool
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Gives the imported versions and the refused files. One refusal does not stop the others."""
    if len(paths) == 1 and _is_archive(paths[0]):
        return _restore(Path(paths[0])), []
    files = sorted((_named(file), file) for path in paths for file in _expanded(path))
    store = partial(remote.client().import_log, message=message, force=force)
    versions, refusals = [], []
    with progress_bar() as progress:
        for (package, number), file in progress.track(files, description="Importing"):
            try:
                with _opened(file) as body:
                    versions.append(store(package, str(number), body))
            except ServerError as error:
                if error.status not in remote.REFUSALS:
                    raise
                note(f"{file}: {error}")
                refusals.append({"file": file, "detail": str(error), "findings": error.findings})
    return versions, refusals


def _is_url(text: str) -> bool:
    return text.startswith(("http://", "https://"))


def _is_archive(text: str) -> bool:
    if _is_url(text) or not Path(text).is_file():
        return False
    with Path(text).open("rb") as file:
        return file.read(len(_SQLITE)) == _SQLITE


def _restore(path: Path) -> list[dict[str, Any]]:
    client = remote.client()
    with path.open("rb") as archive:
        client.restore(archive)
    return [client.version(f"{p['package']}@{v}") for p in client.packages() for v in p["versions"]]


def _named(file: str) -> tuple[str, Number]:
    path = urllib.parse.unquote(urllib.parse.urlsplit(file).path) if _is_url(file) else file
    return parse_file_name(Path(path).name)


def _expanded(text: str) -> list[str]:
    path = Path(text)
    if _is_url(text):
        return [text]
    path.stat()
    if not path.is_dir() or files_of(path):
        return [text]
    found = []
    for child in sorted(map(str, path.iterdir())):
        try:
            _named(child)
        except BadInput as error:
            if child.endswith((".log", ".log.gz")):
                note(f"skipped: {error}")
        else:
            found.append(child)
    if not found:
        raise BadInput(f"{text} holds no file named {{package}}_{{version}}.log")
    return found


@contextmanager
def _opened(file: str) -> Iterator[IO[bytes]]:
    if _is_url(file):
        with tempfile.TemporaryFile() as copy:
            _download(file, copy)
            yield copy
    elif Path(file).is_dir():
        yield io.BytesIO(b"".join(source_chunks(Path(file))))
    else:
        with Path(file).open("rb") as opened:
            yield opened


def _download(url: str, copy: IO[bytes]) -> None:
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            shutil.copyfileobj(response, copy)
            if response.length:
                raise http.client.IncompleteRead(b"", response.length)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise BadInput(f"cannot download {url}: {error}") from None
