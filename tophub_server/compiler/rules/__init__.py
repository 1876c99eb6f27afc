"""Schedules for any static function on today's TVM, from rules and with no tuning.

A rule recognises a function and gives a `Space` of configs. `suggest` applies the rule's own pick;
a tuner tries the others. Every trace names its config, which `config_of` reads back and `refit`
applies to a function of another shape.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tvm

from tophub_server.compiler import traces
from tophub_server.compiler.analysis import blocks, nest
from tophub_server.compiler.rules import gpu
from tophub_server.compiler.rules.cpu.rows import RowSpace
from tophub_server.compiler.rules.cpu.tiles import TileSpace
from tophub_server.compiler.rules.processor import Processor
from tophub_server.compiler.rules.space import Config, Space, Unfit, config_of

__all__ = ["Config", "Space", "Suggestion", "Unfit", "config_of", "refit", "spaces", "suggest"]


@dataclass(frozen=True)
class Suggestion:
    schedule: Any
    """An `s_tir.Schedule`, whose trace replays on the module that was asked about."""
    rule: str
    config: Config


def suggest(module: Any, target: Any) -> Suggestion | None:
    """A schedule for the function `main` of `module`, or None if no rule fits it."""
    for space in spaces(module, target):
        if suggestion := _attempt(space, space.pick()):
            return suggestion
    return None


def refit(module: Any, target: Any, config: Config) -> Suggestion | None:
    """The schedule of a config that was tuned for another shape, or None if it does not fit."""
    fitting = (space for space in spaces(module, target) if space.rule == config.rule)
    return next((found for space in fitting if (found := _attempt(space, config))), None)


def spaces(module: Any, target: Any) -> Iterator[Space]:
    """The space of each rule that recognises the function, the most particular first."""
    target = tvm.target.Target(target)
    if target.kind.name == "llvm":
        yield from _cpu_spaces(module, Processor.of(target))
    elif "gpu" in target.keys:
        yield from gpu.spaces(module, target)


def _cpu_spaces(module: Any, processor: Processor) -> Iterator[Space]:
    if not blocks.is_plain(module["main"]):
        return
    try:
        left = blocks.inline_cheap(tvm.s_tir.Schedule(module, error_render_level="none"))
    except traces.TVM_ERRORS:
        return
    if found := nest.recognise(left):
        yield TileSpace(module, processor, found)
    yield RowSpace(module, processor, left)


def _attempt(space: Space, config: Config) -> Suggestion | None:
    try:
        return Suggestion(space.apply(config), space.rule, config)
    except Unfit:
        return None
