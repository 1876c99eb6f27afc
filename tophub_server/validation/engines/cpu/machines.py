"""Where a kernel runs: in this process, or on a TVM RPC server."""

import uuid
from collections.abc import Callable
from functools import cache
from typing import Any, Protocol

import numpy as np
import tvm.rpc
from tvm.target import codegen

from tophub_server.core.targets import Target
from tophub_server.validation.case import rpc_address
from tophub_server.validation.engines.cpu.compiler import llvm_target, object_code
from tophub_server.validation.legacy_child.channel import summary
from tophub_server.validation.processors import Processor
from tophub_server.validation.references import Array

ALIGNMENT = 64
SESSION_SECONDS = 900
"""After this the server ends a session itself, so that a kernel that hangs frees the board."""

_DESCRIPTION = ("target.llvm_get_system_triple", "target.llvm_get_system_cpu")


class Unavailable(Exception):
    """The machine cannot be reached, or cannot load the kernel."""


class Machine(Protocol):
    device: Any
    is_remote: bool

    def processor(self, target: Target) -> Processor: ...

    def load(self, module: Any) -> Any: ...

    def place(self, image: Array, start: int) -> tuple[Any, Callable[[], Array]]:
        """Copy bytes over. Give a tensor of those from `start` on, and a way to read all back."""


class Local:
    is_remote = False

    def __init__(self) -> None:
        self.device = tvm.cpu()

    def processor(self, target: Target) -> Processor:
        triple, cpu = codegen.llvm_get_system_triple(), codegen.llvm_get_system_cpu()
        return Processor(cpu, triple, cpu, _features(triple, cpu))

    def load(self, module: Any) -> Any:
        return module

    def place(self, image: Array, start: int) -> tuple[Any, Callable[[], Array]]:
        room = np.empty(image.size + ALIGNMENT, "uint8")
        skip = -(room.ctypes.data + start) % ALIGNMENT
        memory = room[skip : skip + image.size]
        memory[:] = image
        return tvm.runtime.from_dlpack(memory[start:]), lambda: memory


class Remote:
    is_remote = True

    def __init__(self, address: str) -> None:
        self._name = f"the RPC server {address}"
        try:
            self._session = tvm.rpc.connect(*rpc_address(address), session_timeout=SESSION_SECONDS)
        except (RuntimeError, OSError) as error:
            raise Unavailable(f"cannot reach {self._name}: {summary(error)}") from None
        self.device = self._session.cpu()

    def processor(self, target: Target) -> Processor:
        try:
            triple, cpu = (str(self._session.get_function(name)()) for name in _DESCRIPTION)
        except AttributeError:
            # A board has TVM's runtime alone. It will refuse the code of another architecture.
            triple = target.options.get("mtriple") or codegen.llvm_get_system_triple()
            return Processor(self._name, triple)
        return Processor(f"{cpu} at {self._name}", triple, cpu, _features(triple, cpu))

    def load(self, module: Any) -> Any:
        # The server's loader knows a library by its path, and would answer with an earlier one.
        name = f"kernel-{uuid.uuid4().hex}.o"
        code = bytearray(object_code(module))
        try:
            self._session.upload(code, name)
            return self._session.load_module(name)
        except RuntimeError as error:
            raise Unavailable(f"{self._name} cannot load the kernel: {summary(error)}") from None

    def place(self, image: Array, start: int) -> tuple[Any, Callable[[], Array]]:
        """A remote tensor has to start where its memory does, so nothing guards its front."""
        try:
            tensor = tvm.runtime.tensor(image[start:], self.device)
        except RuntimeError as error:
            raise Unavailable(f"{self._name} cannot hold the tensors: {summary(error)}") from None
        return tensor, lambda: np.concatenate([image[:start], tensor.numpy()])


@cache
def _features(triple: str, cpu: str) -> frozenset[str]:
    target = llvm_target((("mtriple", triple), ("mcpu", cpu)))
    return frozenset(map(str, codegen.llvm_get_cpu_features(target)))
