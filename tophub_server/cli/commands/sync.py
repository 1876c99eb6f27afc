"""TVM downloads a package into its cache only if the file is not there, so we put it there."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import typer

from tophub_server.cli import remote
from tophub_server.cli.options import Json
from tophub_server.cli.output import ANSWER_IS_NO, note, print_json, say, write_whole
from tophub_server.client import Client, ServerError
from tophub_server.core.errors import BadInput
from tophub_server.core.registry import DEFAULT_RELEASE, Release, parse_release
from tophub_server.core.targets.kinds import PINNED_PACKAGES
from tophub_server.core.versions import parse_source

DEFAULT_FOLDER = Path("~", ".tvm", "tophub")
"""TVM's cache folder. No release of TVM has a variable that moves it, other than `HOME`."""

_PINS_OF_05 = {
    "arm_cpu": "v0.04",
    "llvm": "v0.03",
    "cuda": "v0.04",
    "rocm": "v0.02",
    "opencl": "v0.02",
    "mali": "v0.04",
    "vta": "v0.04",
}
_PINS_OF_06 = _PINS_OF_05 | {
    "cuda": "v0.06",
    "rocm": "v0.03",
    "opencl": "v0.03",
    "mali": "v0.05",
    "intel_graphics": "v0.01",
    "vta": "v0.06",
}
_PINS_OF_08 = {name: pin for name, pin in PINNED_PACKAGES.items() if name != "adreno"}
_PINS_OF_07 = _PINS_OF_08 | {"arm_cpu": "v0.07", "cuda": "v0.09", "vta": "v0.09"}
_PINS_SINCE = {
    (0, 11): PINNED_PACKAGES,
    (0, 8): _PINS_OF_08,
    (0, 7): _PINS_OF_07,
    (0, 6): _PINS_OF_06,
    (0, 5): _PINS_OF_05,
}

Status = Literal["added", "updated", "unchanged", "kept", "empty", "missing"]


class CachedFile(NamedTuple):
    name: str
    status: Status
    source: str | None
    """The `package@version` that the file holds, or `None` if the server has none."""
    records: int | None
    reason: str | None
    """Why the server has no version for the file."""

    def __str__(self) -> str:
        about = f"{self.source}, {self.records:,} records" if self.source else "not on the server"
        return f"{self.name:<26}{self.status:<11}{about}"


def _client(channel_url: str | None) -> Client:
    """Makes a client without a cache, so that a refresh never reports old files as new."""
    if channel_url and not os.environ.get("TOPHUB_URL"):
        return Client(channel_url, timeout=remote.TIMEOUT, cache=False)
    return remote.client()


def file_names(release: Release) -> dict[str, str]:
    """For each package that the release downloads, the file that it looks for."""
    for since, pins in _PINS_SINCE.items():
        if release >= since:
            return {package: f"{package}_{pin}.log" for package, pin in pins.items()}
    # Before 0.5 the files had no versions.
    return {package: f"{package}.log" for package in _PINS_OF_05}


def _by_package(sources: Sequence[str], names: dict[str, str], release: Release) -> dict[str, str]:
    wanted: dict[str, str] = {}
    for source in sources:
        package, _ = parse_source(source)
        if package not in names:
            raise BadInput(f"TVM {release} never loads {package}; it loads {', '.join(names)}")
        if wanted.setdefault(package, source) != source:
            raise BadInput(f"TVM has one file for {package}, so name one version of it")
    return wanted


def _fetch(
    client: Client, source: str, name: str, release: Release, team: str | None
) -> tuple[CachedFile, bytes | None]:
    try:
        version = client.version(source)
    except ServerError as error:
        # A 404 that is no problem document is another server's, or a proxy's.
        if error.problem.get("status") != 404:
            raise
        # The team may have tuned for a target whose package the server lacks.
        own = (
            team and "@" not in source and client.download(source, for_tvm=str(release), team=team)
        )
        if own:
            return CachedFile(name, "added", team, own.count(b"\n"), None), own
        return CachedFile(name, "missing", None, None, str(error)), None
    pinned = f"{version['package']}@{version['version']}"
    log = client.download(pinned, for_tvm=str(release), team=team)
    return CachedFile(name, "added", pinned, log.count(b"\n"), None), log


def _store(path: Path, log: bytes | None, offline: bool) -> Status:
    held = path.read_bytes() if path.is_file() else None
    if log is not None:
        if log == held:
            return "unchanged"
        write_whole(path, [log])
        return "added" if held is None else "updated"
    if held is not None:
        return "kept" if held else "empty"
    if offline:
        write_whole(path, [])
    return "empty" if offline else "missing"


def sync(
    packages: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PACKAGE[@VERSION]]...",
            help="By default, all that the release downloads.",
            show_default=False,
        ),
    ] = None,
    for_tvm: Annotated[
        str | None,
        typer.Option(
            metavar="X.Y",
            help="The TVM release that will read it.  [default: TOPHUB_LOCATION's, or 0.19]",
        ),
    ] = None,
    folder: Annotated[
        Path | None, typer.Option(help="TVM's cache.  [default: ~/.tvm/tophub]")
    ] = None,
    offline: Annotated[
        bool,
        typer.Option(
            "--offline",
            help="Leave an empty file for a package that the server lacks, "
            "so that TVM does not try to download it.",
        ),
    ] = False,
    team: Annotated[
        str | None,
        typer.Option(
            "--with",
            metavar="PACKAGE",
            help="Its records replace the published ones.  [default: TOPHUB_LOCATION's]",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    location = os.environ.get("TOPHUB_LOCATION", "")
    channel = re.fullmatch(
        r"(?P<url>.+)/tophub/for/(?P<release>[^/]+)(/with/(?P<team>[^/]+))?/*", location
    )
    named = for_tvm or (channel["release"] if channel else None)
    release = parse_release(named) if named else DEFAULT_RELEASE
    folder = (folder or DEFAULT_FOLDER).expanduser().absolute()
    client = _client(channel["url"] if channel else None)
    team = team or (channel["team"] if channel else None)
    names = file_names(release)
    wanted = _by_package(packages or [], names, release) or {package: package for package in names}
    # Everything is downloaded before anything is written, and each file is replaced whole.
    fetched = [_fetch(client, source, names[n], release, team) for n, source in wanted.items()]
    folder.mkdir(parents=True, exist_ok=True)
    files = [f._replace(status=_store(folder / f.name, log, offline)) for f, log in fetched]
    if as_json:
        document = [file._asdict() for file in files]
        print_json({"folder": str(folder), "for_tvm": str(release), "files": document})
    else:
        say(f"{folder}, for TVM {release}:")
        for file in files:
            say(f"  {file}")
    if location == "NONE":
        note("TOPHUB_LOCATION is NONE, and while it is, TVM takes no records from its cache.")
    if not packages and any(file.status == "missing" for file in files):
        note("TVM will try to download what is missing; --offline prevents that.")
    served = [file.source is not None for file in files]
    if not (all(served) if packages else any(served)):
        raise typer.Exit(ANSWER_IS_NO)
