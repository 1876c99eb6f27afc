"""The addresses of pages. Names of packages and versions need no quoting in a path."""

from urllib.parse import parse_qsl, urlencode

from starlette.datastructures import URL


def address(path: str, /, **query: object) -> str:
    """Empty parameters are left out."""
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{path}?{urlencode(given)}" if given else path


def changed(url: URL, **changes: object) -> str:
    """The address of this page with other parameters; `None` drops one."""
    return address(url.path, **{**dict(parse_qsl(url.query)), **changes})


def package(name: str) -> str:
    return f"/packages/{name}"


def version(name: str, number: str) -> str:
    return f"{package(name)}/versions/{number}"


def record(name: str, number: str, line: int) -> str:
    return f"{version(name, number)}/lines/{line}"


def diff(name: str, old: str, new: str, suffix: str = "", **only: object) -> str:
    return address(f"{package(name)}/diff{suffix}", **{"from": old, "to": new}, **only)


def records(**search: object) -> str:
    return address("/records", **search)
