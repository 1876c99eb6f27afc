"""The lock file: the versions that a build read, and the hash of each config it was given."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Sequence

from tophub_server.client import Client, TopHubError
from tophub_server.client.files import digest, replace_file
from tophub_server.integrations.autotvm.questions import Question

FORMAT = 1


class LockError(TopHubError):
    """The build cannot be the one that the lock file describes."""


class Lock:
    """Versions never change, but a record can be refuted later, so configs are pinned as well."""

    def __init__(self, path: Path, client: Client, packages: Sequence[str]) -> None:
        self._path, self._client, self._packages = path, client, list(packages)
        self._verified: set[str] = set()
        self.notes: list[str] = []
        document = self._read()
        self._as_read = json.dumps(document, sort_keys=True)
        self._document = document or {
            "format": FORMAT,
            "packages": self._packages,
            "versions": {},
            "targets": {},
        }
        if self._document["packages"] != self._packages:
            was, now = (", ".join(p) or "the default" for p in (document["packages"], packages))
            raise self._error(f"it pins {was}, and this build asks for {now}")

    def sources(self, question: Question) -> list[str]:
        """The versions to ask, in order. What is not pinned yet is pinned now."""
        targets = self._document["targets"]
        if question.target not in targets:
            searched = self._packages or self._searched_by_default(question)
            targets[question.target] = {"packages": searched, "configs": {}}
        return [self._pinned(source) for source in targets[question.target]["packages"]]

    def check(self, question: Question, record: dict[str, Any] | None, why: Sequence[str]) -> None:
        self._hold(question, json.dumps(question.workload), record, why)

    def check_suggestion(self, question: Question, record: dict[str, Any] | None) -> None:
        self._hold(question, f"suggestion for {json.dumps(question.workload)}", record, ())

    def save(self) -> None:
        if json.dumps(self._document, sort_keys=True) != self._as_read:
            text = json.dumps(self._document, indent=2, sort_keys=True) + "\n"
            try:
                replace_file(self._path.resolve(), text.encode())
            except OSError as error:
                raise LockError(f"{self._path} cannot be written: {error.strerror}") from None

    def _hold(
        self, question: Question, name: str, record: dict[str, Any] | None, why: Sequence[str]
    ) -> None:
        found = digest(record["config"]["entity"]) if record else None
        if self._document["targets"][question.target]["configs"].setdefault(name, found) != found:
            change = f"the server no longer gives the same config for {question.workload}"
            raise self._error(". ".join([change, *(reason.rstrip(".") for reason in why)]))

    def _searched_by_default(self, question: Question) -> list[str]:
        (result,) = self._client.lookup([question.to_json()], count=False)
        searched = {source.partition("@")[0]: source for source in result["searched"]}
        for package, source in searched.items():
            self._pin(package, source)
        return list(searched)

    def _pin(self, name: str, source: str) -> dict[str, str]:
        versions: dict[str, dict[str, str]] = self._document["versions"]
        if name not in versions:
            served = self._client.version(source)
            versions[name] = {"version": served["version"], "sha256": served["sha256"]}
        return versions[name]

    def _pinned(self, name: str) -> str:
        """A new pin is verified too, which caches what a later build without the server asks."""
        pin = self._pin(name, name)
        source = f"{name.partition('@')[0]}@{pin['version']}"
        if source not in self._verified:
            served = self._client.version(source)
            if served["sha256"] != pin["sha256"]:
                raise self._error(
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
        except ValueError as error:
            raise self._error(f"it is not JSON: {error}") from None
        if not _is_lock(document):
            raise self._error(f"it is not a lock file of format {FORMAT}")
        return document

    def _error(self, fault: str) -> LockError:
        return LockError(f"{self._path}: {fault}. To lock the build anew, delete the file.")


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
