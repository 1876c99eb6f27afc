"""Folders that lie beside the package in a checkout, and inside it in a wheel."""

from pathlib import Path
from typing import Literal


def bundled(name: Literal["migrations", "schedules"]) -> Path:
    package = Path(__file__).resolve().parent
    inside = package / "_bundled" / name
    return inside if inside.is_dir() else package.parent / name
