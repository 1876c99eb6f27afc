"""Says what runs in PyTorch because it cannot be built, and says it once."""

import warnings

from torch import fx

from tophub_server.compiler.frontend.pytorch.graphs import PLACE

_told: set[tuple[str, str]] = set()
"""Each cause with its place. Other shapes and graph breaks bring the same ones again."""


class FallbackWarning(UserWarning):
    """Some of a compiled model runs in PyTorch."""


class Fallbacks:
    """Those of one graph that are yet to be told."""

    def __init__(self, place: str) -> None:
        self._place, self._new = place, dict[str, str]()

    def add(self, cause: str, node: fx.Node | None = None) -> None:
        place = (node and node.meta.get(PLACE)) or self._place
        text = f"{node.target}: {cause}" if node else cause
        if (text, place) not in _told:
            _told.add((text, place))
            self._new.setdefault(text, place)

    def warn(self) -> None:
        if self._new:
            lines, self._new = [f"{text} ({place})" for text, place in self._new.items()], {}
            head = "tophub cannot build this, so it runs in PyTorch:"
            warnings.warn("\n  ".join([head, *lines]), FallbackWarning, stacklevel=3)


def forget() -> None:
    _told.clear()
