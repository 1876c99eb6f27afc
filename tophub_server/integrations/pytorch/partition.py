"""Splits a graph into runs of nodes that a library can stand in for, and what PyTorch does between.

A library reads its inputs and returns new tensors. So whatever can be seen from outside a run is
left to PyTorch, in its place in the order: a write to an older tensor, and a view that is returned.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from operator import getitem
from typing import Any

import torch
from torch import fx

from tophub_server.compiler.frontend.pytorch import graphs


def partition(
    module: fx.GraphModule,
    refused: Collection[fx.Node],
    stand_in: Callable[[fx.GraphModule], Callable[..., Any]],
) -> fx.GraphModule:
    """The same function, which calls what `stand_in` makes of each run. `refused` are in none."""
    graph, attributes = fx.Graph(), dict[str, Any]()
    copies: dict[fx.Node, Any] = {}

    def add_run(nodes: Sequence[fx.Node]) -> None:
        inside, views = set(nodes), [node for node in nodes if _is_view(node)]
        needed = {node for node in nodes if node.users.keys() - inside}
        for view in reversed(views):
            if view in needed:
                needed.update(graphs.written_by(view) or view.all_input_nodes)
        if outputs := [node for node in nodes if node in needed and node not in views]:
            inputs = [*{x: None for node in nodes for x in node.all_input_nodes if x not in inside}]
            function = stand_in(graphs.extract(nodes, inputs, outputs))
            attributes[name := f"part{len(attributes)}"] = function
            operands = graph.get_attr(name), *(copies[each] for each in inputs)
            results = graph.call_method("__call__", operands)
            for at, node in enumerate(outputs):
                copies[node] = graph.call_function(getitem, (results, at))
        for view in views:
            if view in needed:
                written = graphs.written_by(view)
                copies[view] = copies[written[0]] if written else copy(view)

    def copy(node: fx.Node) -> fx.Node:
        if node.op == "get_attr":
            attributes[node.target] = fx.graph_module._get_attr(module, node.target)
        return graph.node_copy(node, copies.__getitem__)

    given = [node for node in module.graph.nodes if node.op in ("placeholder", "get_attr")]
    copies.update({node: copy(node) for node in given})
    for run, following in _runs(module, refused):
        add_run(run)
        copies.update((node, copy(node)) for node in following)
    return fx.GraphModule(attributes, graph)


def _runs(
    module: fx.GraphModule, refused: Collection[fx.Node]
) -> Iterator[tuple[list[fx.Node], list[fx.Node]]]:
    """Each with the nodes that end it."""
    run: list[fx.Node] = []
    own: set[Any] = set()
    for step in graphs.steps_of(module):
        nodes, written = graphs.with_picks([step]), graphs.written_by(step)
        is_inner = not written or (
            written == [*step.args[:1]]
            and torch.Tag.inplace_view not in step.target.tags
            and _storages(written[0]) <= own
        )
        if step in refused or not is_inner or not _storages(step):
            yield run, nodes
            run, own = [], set()
        else:
            run += nodes
            own |= set() if _is_view(step) else _storages(step)
    yield run, [module.graph.output_node()]


def _is_view(node: fx.Node) -> bool:
    """Whether its result is in the memory of an operand, as that of a write in place is too."""
    if node.target is getitem:
        return _is_view(node.args[0])
    return any(_storages(node) & _storages(each) for each in node.all_input_nodes)


def _storages(node: fx.Node) -> set[Any]:
    return graphs.storages_in(node.meta.get("val"))
