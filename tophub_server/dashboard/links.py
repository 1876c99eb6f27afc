"""The addresses of pages. Names of packages, versions and drafts need no quoting in a path."""

from dataclasses import dataclass
from urllib.parse import parse_qsl, urlencode

from starlette.datastructures import URL
from starlette.requests import Request


def address(path: str, /, **query: object) -> str:
    """Makes an address of a path and the parameters that are not empty."""
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{path}?{urlencode(given)}" if given else path


def changed(url: URL, **changes: object) -> str:
    """The address of this page with other parameters; `None` drops one."""
    return address(url.path, **{**dict(parse_qsl(url.query)), **changes})


@dataclass(frozen=True)
class Links:
    root: str
    """The prefix under which a proxy serves the site, or nothing."""

    @classmethod
    def of(cls, request: Request) -> "Links":
        return cls(request.scope.get("root_path", ""))

    def page(self, path: str, /, **query: object) -> str:
        return address(self.root + path, **query)

    def package(self, name: str, part: str = "", /, **query: object) -> str:
        return self.page(f"/packages/{name}{part}", **query)

    def version(self, name: str, number: str, /, **query: object) -> str:
        if number.startswith("draft:"):
            return self.package(name, f"/drafts/{number.removeprefix('draft:')}", **query)
        return self.package(name, f"/versions/{number}", **query)

    def record(self, name: str, number: str, line: int) -> str:
        return self.package(name, f"/versions/{number}/lines/{line}")

    def action(self, name: str, number: str, action: str, **query: object) -> str:
        return self.package(name, f"/versions/{number}/{action}", **query)

    def diff(self, name: str, old: str, new: str, suffix: str = "", **only: object) -> str:
        return self.package(name, f"/diff{suffix}", **{"from": old, "to": new}, **only)

    def records(self, **search: object) -> str:
        return self.page("/records", **search)
