"""Several logs as one upload, and its findings traced back to them."""

import tempfile
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, BinaryIO, cast

from tophub_server.core.errors import BadInput
from tophub_server.core.findings import Finding
from tophub_server.formats import meta_schedule, text
from tophub_server.formats.log import cut_short, source_chunks


class Bundle(AbstractContextManager["Bundle"]):
    def __init__(self, files: Sequence[Path]) -> None:
        # The two files of one MetaSchedule database name it once.
        self._files = list({meta_schedule.database_files(f) or f: f for f in files}.values())
        self._last_lines: list[int] = []
        self._findings: list[Finding] = []
        first = self._files[0]
        if len(self._files) == 1 and first.is_file() and not meta_schedule.database_files(first):
            self.body: BinaryIO = first.open("rb")
        else:
            self.body = cast(BinaryIO, tempfile.TemporaryFile())  # noqa: SIM115
            for file in self._files:
                try:
                    self._append(file)
                except BadInput as error:
                    raise BadInput(f"{file}: {error}") from None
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
