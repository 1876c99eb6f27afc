"""A hash that changes whenever one of the named packages does. It imports none of them."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import Iterator

_SUFFIXES = (".py", ".so", ".dylib", ".json")


def files_of(package: str) -> Iterator[Path]:
    spec = importlib.util.find_spec(package)
    for folder in map(Path, (spec and spec.submodule_search_locations) or ()):
        yield from folder.rglob("*")
        # A TVM that was built from source keeps its libraries outside the package.
        yield from folder.parent.parent.glob("build/*")


def fingerprint(packages: list[str]) -> str:
    files = [path for package in packages for path in files_of(package)]
    for variable in ("TVM_LIBRARY_PATH", "VTA_HW_PATH"):
        if variable in os.environ:
            files += Path(os.environ[variable]).rglob("*")
    digest = hashlib.sha256(sys.version.encode())
    for path in sorted(files):
        if path.suffix in _SUFFIXES and path.is_file():
            status = path.stat()
            digest.update(ascii((str(path), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()
