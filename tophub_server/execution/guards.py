"""A kernel's arguments between guards, which show a stray write. It works on any TVM."""

from __future__ import annotations

from typing import Any

import numpy as np

from tophub_server.execution.devices import TENSOR_CLASS, TENSOR_MODULE, TvmDevice

_GUARD_BYTES = 65_536
_ALIGNMENT = 128
# NaN as any float, so a read beside an input spoils the result. NaN would hide an addition,
# so the output has another guard.
_INPUT_GUARD, _OUTPUT_GUARD = 0xFF, 0xA5

_numpy = getattr(TENSOR_CLASS, "numpy", None) or TENSOR_CLASS.asnumpy


class Argument:
    """A tensor between two guards, as far as its device allows, which show a stray write."""

    def __init__(self, name: str, array: Any, device: TvmDevice, writable: bool = False) -> None:
        self._name, self._array, self._writable = name, array, writable
        self._guard = _OUTPUT_GUARD if writable else _INPUT_GUARD
        memory = np.full(array.nbytes + 2 * _GUARD_BYTES + _ALIGNMENT, self._guard, "uint8")
        start = _GUARD_BYTES + -memory.ctypes.data % _ALIGNMENT
        self._front = memory[:start]
        self._rest = memory[start : start + array.nbytes + _GUARD_BYTES].view(array.dtype)
        body = self._rest[: array.size].reshape(array.shape)
        body[...] = array
        self._copy = None
        if device.is_local_cpu and hasattr(body, "__dlpack__"):
            self.tensor = TENSOR_MODULE.from_dlpack(body)
        elif device.kind == "cpu" and hasattr(TENSOR_CLASS, "_create_view"):
            # A copy has to start where its memory does, so nothing guards its front.
            self._copy = device.tensor(self._rest)
            self.tensor = self._copy._create_view(array.shape)
        else:
            self.tensor = self._copy = device.tensor(body)

    def inspect(self) -> tuple[Any, list[str]]:
        """The tensor's contents now, and the damage in and around it."""
        copy, size = self._copy, self._array.size
        cells = self._rest if copy is None else _numpy(copy).ravel()
        contents = cells[:size].reshape(self._array.shape).copy()
        changed = {
            "before the start of": (self._front != self._guard).any(),
            "past the end of": (cells[size:].view("uint8") != self._guard).any(),
            "into": not self._writable and not np.array_equal(contents, self._array),
        }
        damage = [f"the kernel wrote {at} its {self._name}" for at in changed if changed[at]]
        return contents, damage
