"""Targets: parsing them, which releases load them, and the devices that they name."""

from tophub_server.core.targets.parsing import (
    MAX_TARGET_CHARS,
    UNKNOWN_MODEL,
    Target,
    checked_device,
    parse_asked_target,
    parse_target,
)

__all__ = [
    "MAX_TARGET_CHARS",
    "UNKNOWN_MODEL",
    "Target",
    "checked_device",
    "parse_asked_target",
    "parse_target",
]
