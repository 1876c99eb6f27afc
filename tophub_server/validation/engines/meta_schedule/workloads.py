"""Loads a stored workload. TVM believes whatever hash comes with a module, so it is checked."""

from collections.abc import Sequence
from typing import Any

from tvm.s_tir.meta_schedule.database import MemoryDatabase, Workload

from tophub_server.validation.failures import RecordFailed

_EQUALITIES = ("structural", "anchor-block", "ignore-tensor")
"""The ways in which TVM's databases hash a module."""


def load(workload: Sequence[str]) -> Any:
    """The module of `[hash, module]`. Raises `RecordFailed` if the hash is not its own."""
    module = Workload.from_json([*workload]).mod
    stored = (MemoryDatabase(each).commit_workload(module).as_json() for each in _EQUALITIES)
    # Some releases write a hash with a sign, and some without.
    if all((int(found) - int(workload[0])) % 2**64 for found, _ in stored):
        reason = "its module is not the function that its hash names"
        raise RecordFailed("hash_mismatch", "static", reason)
    return module
