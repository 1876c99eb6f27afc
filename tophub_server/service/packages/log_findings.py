"""Lint of a whole log as it is saved. The command and the dashboard both count with this."""

from collections.abc import Callable, Iterable

from tophub_server.core.findings import Finding
from tophub_server.core.registry import Registry, Release
from tophub_server.formats import FORMATS, LogFormat, loading, log, text
from tophub_server.service import checks


def lint_log(
    chunks: Iterable[bytes],
    registry: Registry,
    release: Release,
    obstacles: Callable[[LogFormat], list[Finding]],
) -> tuple[int, list[Finding]]:
    """Gives a log's number of records, and its findings. Records are not kept.

    `obstacles` gives what stops TVM from loading the log, once its format is known.
    """
    reader, census = log.Reader(), checks.Census()
    found = checks.lint(census.counting(reader.records(text.unpacked(chunks))), registry, release)
    if reader.format:
        found += obstacles(FORMATS[reader.format])
    return census.trials, [*found, *reader.findings, *census.findings()]


def lint_version(
    name: str, download: Callable[[], Iterable[bytes]], registry: Registry, release: Release
) -> tuple[int, list[Finding]]:
    def obstacles(log_format: LogFormat) -> list[Finding]:
        cure = f"`tophub pull {name} --for-tvm {release}` writes one that it loads"
        return (
            [] if log_format.is_folder else loading.obstacles(download(), log_format.traits, cure)
        )

    return lint_log(download(), registry, release, obstacles)
