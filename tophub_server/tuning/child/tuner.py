"""The interface of a kind of tuner. A config is a text that only its tuner can read."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Mapping, Optional, Sequence

from tophub_server.execution.timing import Timer

Costs = Mapping[str, Optional[float]]
"""The seconds of each config that has been tried; None if it failed."""


class Tuner(ABC):
    """Tunes one kernel. It may be lost with its process, so it is told all that it must know."""

    def __init__(self, kernel: Mapping[str, Any]) -> None:
        self.kernel = kernel
        """The fields of its `KernelToTune` and of its `Placement`."""

    @staticmethod
    @abstractmethod
    def describe(kind: str, rpc: Any, own_triple: str | None) -> dict[str, Any]:
        """The fields of a `Processor` as `cpu`, and of a `GpuAtHand`, if it is one, as `gpu`."""

    @abstractmethod
    def starts(self, incumbent: Any | None) -> list[str]:
        """The config that a build uses today, given its record if any; then other guesses."""

    @abstractmethod
    def propose(self, costs: Costs, hints: Sequence[str], count: int) -> list[str]:
        """Configs that have not been tried; none if there are no more.

        `hints` are the best configs of other kernels, which need not fit this one.
        """

    @abstractmethod
    def build(self, config: str) -> Any:
        """All the work that must be over before anything is timed."""

    @abstractmethod
    def timers(self, builds: Sequence[Any]) -> list[Timer]:
        """A timer for each build, all on the same data."""

    @abstractmethod
    def log(self, config: str, seconds: float) -> str:
        """A tuning log with one record."""
