"""What the tuners share that run their kernels with TVM, of whichever release."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from tophub_server.execution.devices import TvmDevice
from tophub_server.execution.timing import Timer
from tophub_server.tuning.child.tuner import Tuner


class TvmTuner(Tuner):
    entry: str
    """The name of the function in a built module."""

    @staticmethod
    def describe(kind: str, rpc: Any, own_triple: str | None) -> dict[str, Any]:
        device = _connect(kind, rpc)
        return {
            "cpu": device.processor(own_triple),
            "gpu": None if kind == "llvm" else device.gpu(),
        }

    def connect(self) -> TvmDevice:
        """An RPC server has one session at a time, so none is kept between timings."""
        return _connect(self.kernel["kind"], self.kernel["rpc"])

    def finished(self, module: Any) -> Any:
        """LLVM generates a module's code when its function is first fetched."""
        if self.kernel["rpc"] is None and self.kernel["kind"] == "llvm":
            module[self.entry]
        return module

    def timer(
        self,
        device: TvmDevice,
        module: Any,
        tensors: Sequence[Any],
        before: Callable[[], object] = lambda: None,
    ) -> Timer:
        """A timer of a built module. On this machine's CPU, `before` precedes each run."""
        loaded = device.load(module)
        return device.timer(loaded, self.entry, tensors, before, self.kernel["threads"])


def _connect(kind: str, rpc: Any) -> TvmDevice:
    return TvmDevice(rpc, "cpu" if kind == "llvm" else kind)
