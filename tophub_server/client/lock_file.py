"""A lock file: the versions that a build read, and what each of its questions was given."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tophub_server.client import Client, TopHubError
from tophub_server.client.files import replace_file

FORMAT = 1


class LockError(TopHubError):
    """The build cannot be the one that the lock file describes."""


class LockFile:
    """Versions never change, but a record can be refuted later, so answers are pinned as well."""

    def __init__(self, path: Path, client: Client, packages: Sequence[str]) -> None:
        self._path, self._client = path, client
        self._verified: set[str] = set()
        self.notes: list[str] = []
        document = self._read()
        self._as_saved = json.dumps(document, sort_keys=True)
        blank = {"format": FORMAT, "packages": list(packages), "versions": {}, "targets": {}}
        self._document: dict[str, Any] = document or blank
        if self._document["packages"] != list(packages):
            was, now = (", ".join(p) or "the default" for p in (document["packages"], packages))
            raise self.error(f"it pins {was}, and this build asks for {now}")

    def versions(
        self, target: str, packages: Sequence[str], by_default: Callable[[], Sequence[str]]
    ) -> list[str]:
        """The versions to ask, in order. What is not pinned yet is pinned now.

        `by_default` gives the versions that the server searches if no package is named.
        """
        targets = self._document["targets"]
        if target not in targets:
            named = {name: name for name in packages}
            named = named or {source.partition("@")[0]: source for source in by_default()}
            for name, source in named.items():
                self._pin(name, source)
            targets[target] = {"packages": list(named), "configs": {}}
        return [self._verify(name) for name in targets[target]["packages"]]

    def targets(self) -> list[str]:
        return list(self._document["targets"])

    def answers(self, target: str) -> dict[str, Any]:
        """What each question was given, for the caller to read and add to."""
        given: dict[str, Any] = self._document["targets"][target]["configs"]
        return given

    def save(self) -> None:
        if (content := json.dumps(self._document, sort_keys=True)) != self._as_saved:
            text = json.dumps(self._document, indent=2, sort_keys=True) + "\n"
            try:
                replace_file(self._path.resolve(), text.encode())
            except OSError as error:
                raise LockError(f"{self._path} cannot be written: {error.strerror}") from None
            self._as_saved = content

    def error(self, fault: str) -> LockError:
        return LockError(f"{self._path}: {fault}. To lock the build anew, delete the file.")

    def _pin(self, name: str, source: str) -> dict[str, str]:
        versions: dict[str, dict[str, str]] = self._document["versions"]
        if name not in versions:
            served = self._client.version(source)
            versions[name] = {"version": served["version"], "sha256": served["sha256"]}
        return versions[name]

    def _verify(self, name: str) -> str:
        """A new pin is verified too, which caches what a later build without the server asks."""
        pin = self._pin(name, name)
        source = f"{name.partition('@')[0]}@{pin['version']}"
        if source not in self._verified:
            served = self._client.version(source)
            if served["sha256"] != pin["sha256"]:
                raise self.error(
                    f"{source} has the hash {served['sha256']} at {self._client.url}, "
                    f"and not {pin['sha256']}"
                )
            if served["yanked"]:
                self.notes.append(f"{source} is pinned, and is yanked: {served['yanked']}")
            self._verified.add(source)
        return source

    def _read(self) -> Any:
        try:
            document = json.loads(self._path.read_bytes())
        except FileNotFoundError:
            return None
        except OSError as error:
            raise LockError(f"{self._path} cannot be read: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise self.error(f"it is not JSON: {error}") from None
        if not _is_lock(document):
            raise self.error(f"it is not a lock file of format {FORMAT}")
        return document


def _is_lock(document: Any) -> bool:
    return (
        _has(document, format=int, packages=list, versions=dict, targets=dict)
        and document["format"] == FORMAT
        and all(_has(pin, version=str, sha256=str) for pin in document["versions"].values())
        and all(_has(entry, packages=list, configs=dict) for entry in document["targets"].values())
        and all(
            isinstance(package, str)
            for entry in (document, *document["targets"].values())
            for package in entry["packages"]
        )
    )


def _has(value: Any, **kinds: type) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(n), k) for n, k in kinds.items())
