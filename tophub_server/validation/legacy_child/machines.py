"""Where a program runs: in this process, or on a TVM RPC server."""

from __future__ import annotations

import platform
import sys
import tempfile
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm.rpc

from .channel import summary
from .failures import Lack

_SESSION_SECONDS = 900
"""After this the server ends a session itself, so that a kernel that hangs frees the board."""

_GUARD_BYTES = 65_536
_ALIGNMENT = 128


class Machine:
    def __init__(self, rpc: list[Any] | None, kind: str) -> None:
        self.session = None
        self.name = "this machine"
        if rpc:
            host, port = rpc
            self.name = f"the RPC server {host}:{port}"
            try:
                self.session = tvm.rpc.connect(host, port, session_timeout=_SESSION_SECONDS)
            except (RuntimeError, OSError) as error:
                raise Lack(f"cannot reach {self.name}: {summary(error)}") from None
        self.kind = kind
        self.device = (self.session or tvm).device(kind, 0)

    def function(self, name: str) -> Any:
        """One of its global functions, or None."""
        if self.session is None:
            return tvm.get_global_func(name, allow_missing=True)
        try:
            return self.session.get_function(name)
        except AttributeError:
            return None

    def processor(self) -> dict[str, Any]:
        """What its LLVM says of it. A board has none, and an old TVM does not say."""
        # Their newer namesakes in `target` return an object, which crashes an RPC client.
        ask_triple = self.function("tvm.codegen.llvm.GetDefaultTargetTriple")
        ask_cpu = self.function("tvm.codegen.llvm.GetHostCPUName")
        if not (ask_triple and ask_cpu):
            system = "apple-darwin" if sys.platform == "darwin" else "unknown-linux-gnu"
            triple = None if self.session else f"{platform.machine()}-{system}"
            return {"name": self.name, "triple": triple, "cpu": None, "features": None}
        triple, cpu = str(ask_triple()), str(ask_cpu())
        ask_features = tvm.get_global_func("target.llvm_get_cpu_features", allow_missing=True)
        target = tvm.target.Target(f"llvm -mtriple={triple} -mcpu={cpu}")
        features = [str(name) for name in ask_features(target)] if ask_features else None
        name = f"{cpu} at {self.name}" if self.session else cpu
        return {"name": name, "triple": triple, "cpu": cpu, "features": features}

    def load(self, module: Any) -> Any:
        if self.session is None:
            return module
        with tempfile.TemporaryDirectory() as folder:
            # The server's loader knows a library by its path, and would reuse an earlier one.
            path = Path(folder, f"kernel-{uuid.uuid4().hex}.tar")
            module.export_library(str(path))
            try:
                self.session.upload(str(path))
                return self.session.load_module(path.name)
            except RuntimeError as error:
                raise Lack(f"{self.name} cannot load the kernel: {summary(error)}") from None


class Argument:
    """A tensor on a machine. In this process's memory, it lies between two guards."""

    def __init__(self, array: Any, machine: Machine, guard: int) -> None:
        self._guard = guard
        self._guards: list[Any] = []
        if machine.session or machine.kind != "cpu" or not hasattr(array, "__dlpack__"):
            self.tensor = tvm.nd.array(array, machine.device)
            return
        memory = np.full(array.nbytes + 2 * _GUARD_BYTES + _ALIGNMENT, guard, "uint8")
        start = _GUARD_BYTES + -memory.ctypes.data % _ALIGNMENT
        end = start + array.nbytes
        body = memory[start:end].view(array.dtype).reshape(array.shape)
        body[...] = array
        self._guards = [memory[:start], memory[end:]]
        self.tensor = tvm.nd.from_dlpack(body.__dlpack__())

    def is_intact(self) -> bool:
        return all((guard == self._guard).all() for guard in self._guards)

    def read(self) -> Any:
        return self.tensor.numpy() if hasattr(self.tensor, "numpy") else self.tensor.asnumpy()
