"""Where Relay chooses among the templates of an operator.

A dispatch context is asked about every template, and is told neither which of them belong to one
operator nor which was chosen. `select_implementation` knows both, so a context wraps it.
"""

from __future__ import annotations

import functools
import importlib
from contextlib import contextmanager
from typing import Any, Callable, Iterator

from tvm.autotvm.task import TaskExtractEnv
from tvm.ir.transform import PassContext

_OTHER_TUNERS = ("relay.backend.use_auto_scheduler", "relay.backend.use_meta_schedule")


@contextmanager
def wrapped(wrapper: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    """Have each selection go through `wrapper`, which is given a function that runs it."""
    module = _compiler()
    original = module.select_implementation

    @functools.wraps(original)
    def select(*arguments: Any, **options: Any) -> Any:
        return wrapper(functools.partial(original, *arguments, **options))

    module.select_implementation = select
    try:
        yield
    finally:
        module.select_implementation = original


def is_extracting_tasks() -> bool:
    return TaskExtractEnv.current is not None and bool(TaskExtractEnv.current.tracing)


def has_another_tuner() -> bool:
    """Tell whether Ansor or MetaSchedule drives the build. Relay then ignores its configs."""
    config = PassContext.current().config
    return any(name in config and bool(config[name]) for name in _OTHER_TUNERS)


def _compiler() -> Any:
    try:
        return importlib.import_module("tvm.relay.backend.te_compiler")
    except ModuleNotFoundError:
        # Its name before TVM 0.8.
        return importlib.import_module("tvm.relay.backend.compile_engine")
