"""The signature registry: what each template's keys mean, and how each release spells them."""

from tophub_server.core.registry.builtin import TEMPLATES
from tophub_server.core.registry.registry import Reading, Registry
from tophub_server.core.registry.releases import DEFAULT_RELEASE, RELEASES, Release, parse_release

BUILTIN = Registry(TEMPLATES)

__all__ = [
    "BUILTIN",
    "DEFAULT_RELEASE",
    "RELEASES",
    "Reading",
    "Registry",
    "Release",
    "parse_release",
]
