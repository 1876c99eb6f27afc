"""Global, shared and local memory, each of which checks every access.

An access is `base + offset`, made by the threads of `mask`.
"""

from typing import Any

import numpy as np

from tophub_server.validation.engines.cuda.emulator.races import Access, SharedChecker
from tophub_server.validation.engines.cuda.emulator.wave import EVERYONE, Fault, Lanes, Wave
from tophub_server.validation.references import Array

_NOBODY = -1


class Memory:
    def __init__(self, wave: Wave, name: str, size: int) -> None:
        self.wave, self.name, self.size = wave, name, size

    def _check_bounds(self, base: Lanes, offset: int, mask: Lanes, verb: str) -> None:
        if base.low + offset >= 0 and base.high + offset < self.size:
            return
        outside = ((base.array < -offset) | (base.array >= self.size - offset)) & mask.array
        self._blame(outside, base.array, offset, verb, f"but {self.name} has {self.size:,} cells")

    def _blame(self, culprits: Array, base: Array | int, offset: int, verb: str, why: str) -> None:
        if culprits.any():
            who, cell = self.wave.first(culprits, base)
            raise Fault(f"{who} {verb} {self.name}[{cell + offset}], {why}")


class GlobalBuffer:
    """A buffer that outlives a kernel."""

    def __init__(self, array: Array, *, filled: bool) -> None:
        self.values = array.reshape(-1)
        self.written = None if filled else np.zeros(array.size, bool)
        """`None` once every cell holds a value."""
        self.owners: Array | None = None
        """While a kernel that writes this buffer runs: the one thread that has used each cell."""

    def begin_kernel(self, *, writes: bool) -> None:
        if self.written is not None and self.written.all():
            self.written = None
        self.owners = np.full(self.values.size, _NOBODY) if writes else None


class GlobalMemory(Memory):
    """Nothing orders two blocks, so a cell that a kernel may write belongs to one thread."""

    def __init__(self, wave: Wave, name: str, buffer: GlobalBuffer) -> None:
        super().__init__(wave, name, buffer.values.size)
        self.buffer = buffer
        self.identities = wave.blocks * wave.launch.threads + wave.threads

    def load(self, base: Lanes, offset: int, mask: Lanes) -> Any:
        self._check_bounds(base, offset, mask, "reads")
        cells = base.array + offset
        if self.buffer.owners is not None:
            self._claim(self.buffer.owners, cells, mask, "reads")
        if self.buffer.written is not None:
            unwritten = ~self.buffer.written.take(cells, mode="clip") & mask.array
            self._blame(unwritten, cells, 0, "reads", "which was never written")
        return self.buffer.values.take(cells, mode="clip")

    def store(self, base: Lanes, offset: int, mask: Lanes, value: Any) -> None:
        self._check_bounds(base, offset, mask, "writes")
        assert self.buffer.owners is not None
        cells = self._claim(self.buffer.owners, base.array + offset, mask, "writes")
        self.buffer.values[cells] = self._active(value, mask)
        if self.buffer.written is not None:
            self.buffer.written[cells] = True

    def _claim(self, owners: Array, cells: Array, mask: Lanes, verb: str) -> Array:
        """Take the cells that are free, and blame a thread whose cell is another's."""
        used, users = self._active(cells, mask), self._active(self.identities, mask)
        before = owners[used]
        owners[used] = np.where(before == _NOBODY, users, before)
        if (owners[used] != users).any():
            others = (owners.take(cells, mode="clip") != self.identities) & mask.array
            self._blame(others, cells, 0, verb, "which another thread uses too: a race")
        return used

    def _active(self, values: Any, mask: Lanes) -> Array:
        spread = np.broadcast_to(values, self.wave.shape)
        return spread if mask is EVERYONE else spread[np.broadcast_to(mask.array, spread.shape)]


class SharedMemory(Memory):
    """A column of cells for each block. Accesses are logged, and judged at the next barrier."""

    def __init__(self, wave: Wave, checker: SharedChecker, dtype: str) -> None:
        super().__init__(wave, checker.name, checker.size)
        self.values = np.zeros((self.size, wave.shape[1]), dtype)
        self.checker = checker
        self.state = checker.untouched
        self.log: dict[Any, Access] = {}

    def load(self, base: Lanes, offset: int, mask: Lanes) -> Any:
        self._note(base, offset, mask, writes=False)
        cells = base.array + offset
        if base.same_in_every_block:
            return self.values.take(cells[:, 0], axis=0, mode="clip")
        return np.take_along_axis(self.values, cells.clip(0, self.size - 1), axis=0)

    def store(self, base: Lanes, offset: int, mask: Lanes, value: Any) -> None:
        self._note(base, offset, mask, writes=True)
        shape = self.wave.shape
        if base.same_in_every_block and mask.same_in_every_block:
            threads = slice(None) if mask is EVERYONE else np.flatnonzero(mask.array)
            cells = _spread(base.array, (shape[0], 1))[threads, 0] + offset
            self.values[cells] = _spread(value, shape)[threads]
        else:
            active = np.nonzero(_spread(mask.array, shape))
            cells = _spread(base.array, shape)[active] + offset
            self.values[cells, active[1]] = _spread(value, shape)[active]

    def _note(self, base: Lanes, offset: int, mask: Lanes, *, writes: bool) -> None:
        key = writes, base.key, offset, mask.key
        if key not in self.log:
            self._check_bounds(base, offset, mask, "writes" if writes else "reads")
            self.log[key] = base, offset, mask, writes

    def synchronize(self) -> None:
        if self.log:
            self.state = self.checker.advance(self.wave, self.state, self.log)
            self.log = {}


def _spread(values: Any, shape: tuple[int, int]) -> Any:
    return values if values.shape == shape else np.broadcast_to(values, shape)


class LocalMemory(Memory):
    """Each thread's registers. A cell is an array over the wave, replaced by each write."""

    def __init__(self, wave: Wave, name: str, size: int, dtype: str) -> None:
        super().__init__(wave, name, size)
        self.values: list[Any] = [np.zeros((), dtype)] * size
        self.written = [Lanes(~EVERYONE.array)] * size

    def load(self, base: Lanes, offset: int, mask: Lanes) -> Any:
        self._check_bounds(base, offset, mask, "reads")
        if base.low == base.high:
            return self._read(base.low + offset, mask)
        value = self.values[0]
        for cell, threads in _by_cell(base, offset, mask):
            value = np.where(threads.array, self._read(cell, threads), value)
        return value

    def store(self, base: Lanes, offset: int, mask: Lanes, value: Any) -> None:
        self._check_bounds(base, offset, mask, "writes")
        if base.low == base.high:
            self._write(base.low + offset, mask, value)
            return
        for cell, threads in _by_cell(base, offset, mask):
            self._write(cell, threads, value)

    def _read(self, cell: int, mask: Lanes) -> Any:
        written = self.written[cell]
        if written is not EVERYONE and written is not mask:
            self._blame(mask.array & ~written.array, cell, 0, "reads", "which it never wrote")
        return self.values[cell]

    def _write(self, cell: int, mask: Lanes, value: Any) -> None:
        written = self.written[cell]
        if mask is EVERYONE or written is mask or not written.high:
            # No other thread has a value in this cell to keep.
            self.values[cell], self.written[cell] = value, mask
            return
        self.values[cell] = np.where(mask.array, value, self.values[cell])
        if written is not EVERYONE:
            self.written[cell] = Lanes(written.array | mask.array)


def _by_cell(base: Lanes, offset: int, mask: Lanes) -> list[tuple[int, Lanes]]:
    """Each cell that is accessed, with the threads that access it."""
    groups = ((int(cell), (base.array == cell) & mask.array) for cell in np.unique(base.array))
    return [(cell + offset, Lanes(threads)) for cell, threads in groups if threads.any()]
