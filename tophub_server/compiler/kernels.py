"""A kernel: one function of a model, for one target, that needs a schedule."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tvm
from tvm.s_tir.meta_schedule.database import Workload

from tophub_server.compiler import records
from tophub_server.compiler.analysis import Analysis
from tophub_server.core.records.hashed import FUNCTION
from tophub_server.core.records.keys import Key
from tophub_server.core.targets import Target, parse_asked_target

SCHEDULED = "tirx.is_scheduled"
"""The attribute of a function that needs no schedule."""
OPAQUE = 8
"""The `op_pattern` of a function that `FuseOps` leaves alone."""


@dataclass(frozen=True, eq=False)
class Kernel:
    module: Any
    """The function as a database is asked for it: `main` of a module of its own."""
    target: Any
    name: str = "main"
    calls: int = 1
    """How often one run of the model calls the function."""

    @classmethod
    def of(cls, function: Any, target: Any, name: str = "main", calls: int = 1) -> "Kernel":
        normalize = tvm.get_global_func("tvm.s_tir.meta_schedule.normalize_mod")
        return cls(normalize(function), target, name, calls)

    @cached_property
    def analysis(self) -> Analysis:
        return Analysis(self.module)

    @cached_property
    def workload(self) -> list[str]:
        """The function as a database stores it: its hash, and its module."""
        return [str(part) for part in Workload(self.module).as_json()]

    @property
    def hash(self) -> str:
        return self.workload[0]

    @cached_property
    def target_text(self) -> str:
        return records.target_text(self.target)

    @cached_property
    def parsed_target(self) -> Target:
        return parse_asked_target(self.target_text)

    @property
    def function(self) -> Key | None:
        """Its signature, unless it is more than plain loops."""
        return self.analysis.outline and self.analysis.outline.function

    @cached_property
    def described(self) -> Key | None:
        """The operator that it computes, or failing that its arguments."""
        if self.analysis.outline:
            return self.analysis.outline.described
        infos = records.arguments(self.module) or ()
        tensors = [("TENSOR", tuple(map(int, info.shape)), str(info.dtype)) for info in infos]
        return (FUNCTION, *tensors) if tensors else None
