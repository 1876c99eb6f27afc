"""Takes the graphs that Dynamo captures, and builds each for the shapes that it is called with."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from tophub_server.compiler.frontend.pytorch.conversion import cause_of
from tophub_server.integrations.pytorch import fallbacks, tracing
from tophub_server.integrations.pytorch.building import Options, apart
from tophub_server.integrations.pytorch.fallbacks import Fallbacks
from tophub_server.integrations.pytorch.parts import with_libraries


class _Backend:
    __name__ = "tophub"

    def __call__(
        self,
        graph: fx.GraphModule,
        _examples: Sequence[Any],
        options: Mapping[str, Any] | None = None,
        mode: str | None = None,
    ) -> Callable[..., Any]:
        if mode is not None:
            raise ValueError(f"mode={mode!r} is Inductor's; to tune a model, run tophub tune")
        return _Compiled(graph, Options.of(options or {}))

    def reset(self) -> None:
        """`torch.compiler.reset` calls it."""
        fallbacks.forget()


backend = _Backend()


class _Compiled:
    def __init__(self, graph: fx.GraphModule, options: Options) -> None:
        self._graph, self._options = graph, options
        self._inputs = tracing.Inputs.of(graph)
        self._obstacle = tracing.obstacle_in(graph)
        self._fallbacks = Fallbacks(tracing.place_of(graph))
        self._by_shapes: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, *args: Any) -> Any:
        shapes = self._inputs.shapes_of(args)
        outputs = (self._by_shapes.get(shapes) or self._prepare(shapes, args))(*args)
        self._fallbacks.warn()
        return outputs

    def _prepare(self, shapes: Hashable, args: Sequence[Any]) -> Any:
        most = torch._dynamo.config.recompile_limit
        if len(self._by_shapes) >= most:
            self._fallbacks.add(
                f"other shapes than the first {most}; pad the inputs to a few shapes, or raise "
                "torch._dynamo.config.recompile_limit"
            )
            return self._graph
        obstacle, prepared = self._obstacle, self._graph
        if obstacle is None:
            try:
                traced = apart(tracing.trace, self._graph, self._inputs, args)
            except Exception as error:  # Its errors have no common base.
                obstacle = f"a graph that cannot be traced: {cause_of(error)}"
            else:
                prepared = with_libraries(traced, {}, self._options, self._fallbacks)
        if obstacle:
            self._fallbacks.add(obstacle)
        self._by_shapes[shapes] = prepared
        return prepared
