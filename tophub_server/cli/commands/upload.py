import tempfile
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any, BinaryIO, cast

import typer

from tophub_server.cli import remote
from tophub_server.cli.display import progress_bar
from tophub_server.cli.findings import counted, print_findings
from tophub_server.cli.options import Json
from tophub_server.cli.output import ANSWER_IS_NO, errors_name, note, print_json, say
from tophub_server.client import ServerError
from tophub_server.core.errors import BadInput
from tophub_server.core.findings import Finding
from tophub_server.core.versions import checked_draft, checked_package
from tophub_server.formats import text
from tophub_server.formats.log import cut_short, files_of, source_chunks


class JoinedLogs(AbstractContextManager["JoinedLogs"]):
    """Several logs as one upload, and its findings traced back to them."""

    def __init__(self, files: Sequence[Path]) -> None:
        # The two files of one MetaSchedule database name it once.
        self._files = list({files_of(f) or f: f for f in files}.values())
        self._last_lines: list[int] = []
        self._findings: list[Finding] = []
        first = self._files[0]
        if len(self._files) == 1 and first.is_file() and not files_of(first):
            self.body: BinaryIO = first.open("rb")
        else:
            self.body = cast(BinaryIO, tempfile.TemporaryFile())  # noqa: SIM115
            for file in self._files:
                with errors_name(file):
                    self._append(file)
        self.size = self.body.seek(0, 2)

    def _append(self, file: Path) -> None:
        count = self._last_lines[-1] if self._last_lines else 0
        for block, unended in text.line_blocks(text.unpacked(source_chunks(file))):
            count += len(block)
            # In the middle of the upload, the server would take it for a broken line.
            if unended and (finding := cut_short(block[0], count)):
                self._findings.append(finding)
                block[0] = b"#"
            self.body.write(b"\n".join(block) + b"\n")
        self._last_lines.append(count)

    def located(self, findings: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """The findings, each with its `file` and its line there."""
        return [self._locate(f) for f in (*findings, *(own.to_json() for own in self._findings))]

    def _locate(self, finding: dict[str, Any]) -> dict[str, Any]:
        if not finding.get("line"):
            return finding
        index = bisect_left(self._last_lines[:-1], finding["line"])
        before = self._last_lines[index - 1] if index else 0
        return finding | {"file": str(self._files[index]), "line": finding["line"] - before}

    def __exit__(self, *_: object) -> None:
        self.body.close()


def upload(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Tuning logs of one format.")
    ],
    package: Annotated[str, typer.Option("--package", "-p", help="Made if it is new.")],
    message: Annotated[str, typer.Option("--message", "-m", help="Shown with the version.")] = "",
    model: Annotated[
        str | None, typer.Option(help="The device, for records that name none.")
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Keep nothing of the newest version.")
    ] = False,
    validate: Annotated[
        bool, typer.Option("--validate", help="Publish only what runs correctly.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Publish despite errors.")] = False,
    draft: Annotated[
        str | None, typer.Option(metavar="NAME", help="Add it to this draft, and publish nothing.")
    ] = None,
    as_json: Json = False,
) -> None:
    checked_package(package)
    if draft is not None:
        checked_draft(draft)
    if draft is not None and replace:
        raise BadInput("a draft is laid over the newest version, so it cannot --replace it")
    refusal = None
    with JoinedLogs(files) as bundle, progress_bar() as progress:
        task = progress.add_task("Uploading", total=bundle.size)
        try:
            answer = remote.client().upload(
                package,
                progress.wrap_file(bundle.body, task_id=task),
                message=message,
                model=model,
                replace=replace,
                validate=validate,
                force=force,
                draft=draft,
            )
        except ServerError as error:
            if error.status not in remote.REFUSALS:
                raise
            answer, refusal = error.problem, error
    answer["findings"] = bundle.located(answer.get("findings", []))
    if as_json:
        print_json(answer)
    else:
        print_findings(answer["findings"])
    if refusal:
        note(f"tophub: refused: {refusal}")
        raise typer.Exit(ANSWER_IS_NO)
    if not as_json and draft is not None:
        source = f"{package}@{answer['version']}"
        say(f"Added to {source}. Review it, then run `tophub draft promote {package} {draft}`.")
    elif not as_json:
        outcome = "Published" if answer["new"] else "Nothing in the log improves on"
        say(
            f"{outcome} {package}@{answer['version']}, with {counted(answer['records'], 'record')}."
        )
