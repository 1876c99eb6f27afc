"""Loads a stored workload. TVM believes whatever hash comes with a module, so it is checked.

TVM's loader can crash on the module of another release, so that is read by ours, and built anew.
"""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm.s_tir.meta_schedule.database import MemoryDatabase, Workload

from tophub_server.compiler import traces
from tophub_server.compiler.releases.modules import module_of
from tophub_server.core.functions.graphs import function_of
from tophub_server.core.functions.tree import Unreadable
from tophub_server.formats.meta_schedule.workloads import writer_of
from tophub_server.validation.failures import RecordFailed, Unsupported

_EQUALITIES = ("structural", "anchor-block", "ignore-tensor")
"""The ways in which TVM's databases hash a module."""


def is_of_this_release(workload: Sequence[str]) -> bool:
    return writer_of(workload[1]) == str(tvm.__version__)


def load(workload: Sequence[str]) -> Any:
    """The module of `[hash, module]`. Raises `RecordFailed` if the hash is not its own."""
    if not is_of_this_release(workload):
        return _built_anew(workload[1])
    module = Workload.from_json([*workload]).mod
    stored = (MemoryDatabase(each).commit_workload(module).as_json() for each in _EQUALITIES)
    # Some releases write a hash with a sign, and some without.
    if all((int(found) - int(workload[0])) % 2**64 for found, _ in stored):
        reason = "its module is not the function that its hash names"
        raise RecordFailed("hash_mismatch", "static", reason)
    return module


def _built_anew(encoded: str) -> Any:
    try:
        return module_of(function_of(encoded))
    except (Unreadable, *traces.TVM_ERRORS) as error:
        writer = writer_of(encoded) or "of an unknown version"
        reason = (
            f"its module cannot be brought from TVM {writer} to {tvm.__version__}: "
            f"{traces.cause(error)}"
        )
        raise Unsupported("other_release", reason) from None
