"""Lint of a whole log as it is saved. The command and the dashboard both count with this."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from tophub_server.core.findings import Finding
from tophub_server.core.records import DEFAULT_FORMAT
from tophub_server.core.registry import Registry, Release
from tophub_server.formats import FORMATS, LogFormat, loading, log, text
from tophub_server.service import checks


class Linted(NamedTuple):
    records: int
    findings: list[Finding]
    release: Release
    """That for which the log was judged."""


def lint_log(
    chunks: Iterable[bytes],
    registry: Registry,
    asked: Release | None,
    obstacles: Callable[[LogFormat, Release], list[Finding]],
) -> Linted:
    """`obstacles` gives what stops TVM from loading the log, once its format is known."""
    reader, census = log.Reader(), checks.Census()
    found = checks.lint(census.counting(reader.records(text.unpacked(chunks))), registry, asked)
    release = checks.release_for(reader.format or DEFAULT_FORMAT, asked)
    if reader.format:
        found += obstacles(FORMATS[reader.format], release)
    return Linted(census.trials, [*found, *reader.findings, *census.findings()], release)


def lint_version(
    name: str, download: Callable[[], Iterable[bytes]], registry: Registry, asked: Release | None
) -> Linted:
    def obstacles(log_format: LogFormat, release: Release) -> list[Finding]:
        cure = f"`tophub pull {name} --for-tvm {release}` writes one that it loads"
        return (
            [] if log_format.is_folder else loading.obstacles(download(), log_format.traits, cure)
        )

    return lint_log(download(), registry, asked, obstacles)
