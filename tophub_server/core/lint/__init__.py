"""Lint, and the publish gate that shares its rules."""

from tophub_server.core.lint.gate import looks_like_graph_tuner, unusable
from tophub_server.core.lint.linter import Check, lint

__all__ = ["Check", "lint", "looks_like_graph_tuner", "unusable"]
