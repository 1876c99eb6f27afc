"""Builds a whole model from Python."""

from typing import Any

from tophub_server.compiler import targets
from tophub_server.compiler.build import build
from tophub_server.compiler.suggestions import Rules
from tophub_server.integrations.meta_schedule import outcomes
from tophub_server.integrations.meta_schedule.database import Database
from tophub_server.sources.trials import TvmDatabase


def compile_model(module: Any, target: Any, database: Any = None) -> Any:
    """Compile a Relax module, and return the executable for `relax.VirtualMachine`.

    Batch normalisation is folded, operators are fused, and constant weights are packed. Each kernel
    takes its schedule from `database`, which may be ours or any of TVM's, or else from our rules.

    Args:
        module: a Relax `IRModule`, with its weights as constants or as parameters.
        target: a TVM target, as an object, a dictionary or text; `"native"` is this machine.
        database: a MetaSchedule database, or None for the rules alone.
    """
    target = targets.resolve(target) if isinstance(target, str) else target
    if isinstance(database, Database):
        built = build(module, target, [*database.chain.sources, Rules(is_last_resort=True)])
        database.settle(built.plan)
    else:
        built = build(
            module, target, [*([] if database is None else [TvmDatabase(database)]), Rules()]
        )
        outcomes.log(built.plan)
    return built.executable
