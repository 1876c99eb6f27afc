"""The rules and the analysis, asked about a bare function."""

from types import SimpleNamespace

import tvm

from tophub_server.compiler import suggestions
from tophub_server.compiler.analysis import Analysis
from tophub_server.compiler.kernels import Kernel
from tophub_server.compiler.plan import plan
from tophub_server.compiler.rules.space import config_of


def kernel(module, target, name="main"):
    return Kernel(module, tvm.target.Target(target), name)


def suggest(module, target):
    """The schedule, rule and config that the rules alone give; None if none fits."""
    (choice,) = plan([kernel(module, target)], [suggestions.Rules()])
    if choice.offer.schedule is None:
        return None
    config = config_of(choice.offer.trace)
    return SimpleNamespace(schedule=choice.offer.schedule, rule=config.rule, config=config)


def spaces(module, target):
    return suggestions.spaces(kernel(module, target))


def refit(module, target, config):
    return suggestions.refit(kernel(module, target), config)


def recognise(function):
    return Analysis(tvm.IRModule({"main": function})).convolution


def describe(function):
    described = Analysis(tvm.IRModule({"main": function})).outline.described
    return None if described[0] == "prim_func" else described
