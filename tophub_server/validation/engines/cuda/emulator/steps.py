"""Turns the statements of a lowered kernel into functions that a wave executes."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import tirx

from tophub_server.kernels.cuda.program import Kernel, nodes, owner, tensor_of
from tophub_server.validation.engines.cuda.emulator import indices
from tophub_server.validation.engines.cuda.emulator.memory import (
    GlobalBuffer,
    GlobalMemory,
    LocalMemory,
    Memory,
    SharedMemory,
)
from tophub_server.validation.engines.cuda.emulator.races import SharedChecker
from tophub_server.validation.engines.cuda.emulator.wave import (
    EVERYONE,
    Fault,
    Lanes,
    NotEmulated,
    Wave,
    both,
)

Step = Callable[[Wave, Lanes], Any]
"""Runs a statement, or evaluates an expression, for the threads of a mask."""

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Min": np.minimum,
    "Max": np.maximum,
}


class Steps:
    """One kernel, bound to its global buffers."""

    def __init__(self, kernel: Kernel, buffers: Sequence[GlobalBuffer]) -> None:
        self.private_cells = 0
        """The shared and local cells that one block holds."""
        self.written: set[GlobalBuffer] = set()
        self._threads = kernel.launch.threads
        self._indices = indices.Indices()
        self._arguments = dict(zip(kernel.function.params, buffers, strict=True))
        self._globals: dict[int, GlobalBuffer] = {}
        self._slots: dict[Any, int] = {}
        self._allocators: list[Callable[[Wave], Memory]] = []
        self._shared: list[int] = []
        for statement in nodes(kernel.function.body, tirx.DeclBuffer, tirx.AllocBuffer):
            self._declare(statement)
        self._body = self._statement(kernel.function.body)

    def run(self, wave: Wave) -> None:
        wave.memories = [allocate(wave) for allocate in self._allocators]
        self._body(wave, EVERYONE)
        self._barrier(wave, EVERYONE)

    def _declare(self, statement: Any) -> None:
        buffer, slot = statement.buffer, len(self._allocators)
        name, tensor = buffer.name, tensor_of(buffer)
        size = math.prod(tensor.shape)
        if isinstance(statement, tirx.DeclBuffer):
            if statement.data not in self._arguments:
                self._slots[buffer] = self._viewed_slot(statement)
                return
            argument = self._globals[slot] = self._arguments[statement.data]
            self._allocators.append(lambda wave: GlobalMemory(wave, name, argument))
        elif buffer.scope() == "shared":
            checker = SharedChecker(name, size)
            self._allocators.append(lambda wave: SharedMemory(wave, checker, tensor.dtype))
            self._shared.append(slot)
            self.private_cells += size
        elif buffer.scope() == "local":
            self._allocators.append(lambda wave: LocalMemory(wave, name, size, tensor.dtype))
            self.private_cells += size * self._threads
        else:
            raise NotEmulated(f"{name} is in {buffer.scope()} memory")
        self._slots[buffer] = slot

    def _viewed_slot(self, declaration: Any) -> int:
        """TVM lets buffers that are never live together share one allocation."""
        viewed = owner(declaration.data)
        if viewed is None or viewed.dtype != declaration.buffer.dtype:
            raise NotEmulated(f"{declaration.buffer.name} reinterprets other memory")
        return self._slots[viewed]

    def _statement(self, node: Any) -> Step:
        match type(node).__name__:
            case "BufferStore":
                return self._store(node)
            case "SeqStmt":
                return _sequence([self._statement(part) for part in node.seq])
            case "For":
                return self._loop(node)
            case "IfThenElse":
                return self._branch(node)
            case "AttrStmt":
                if node.attr_key == "thread_extent":
                    variable, tag = node.node.var, str(node.node.thread_tag)
                    self._indices.variables[variable] = indices.coordinate(tag)
                return self._statement(node.body)
            case "Bind":
                self._indices.variables[node.var] = self._indices.read(node.value)
                return _nothing
            case "Evaluate" if _calls(node.value, "tirx.tvm_storage_sync"):
                return self._barrier
            case "Evaluate" if isinstance(node.value, tirx.IntImm):
                return _nothing
            case "DeclBuffer" | "AllocBuffer":
                return _nothing
        raise NotEmulated(f"the kernel holds the statement {str(node).strip()[:80]}")

    def _barrier(self, wave: Wave, mask: Lanes) -> None:
        if mask is not EVERYONE:
            absent = ~mask.array & mask.array.any(axis=0)
            if absent.any():
                who, _ = wave.first(absent, 0)
                raise Fault(f"{who} skips a barrier at which others of its block wait")
            raise NotEmulated("only some blocks reach a barrier")
        for slot in self._shared:
            wave.memories[slot].synchronize()

    def _loop(self, node: Any) -> Step:
        if node.step is not None or not (isinstance(node.min, tirx.IntImm) and node.min.value == 0):
            raise NotEmulated("a loop does not count up from zero")
        number, extent = len(self._indices.variables), self._indices.read(node.extent)
        variable = self._indices.variables[node.loop_var] = indices.loop_variable(number)
        count, body = self._indices.lanes(extent), self._statement(node.body)
        if extent.varies:
            body = self._guarded(indices.apply("LT", variable, extent), body)

        def loop(wave: Wave, mask: Lanes) -> None:
            for value in range(count(wave).high):
                wave.loops[number] = value
                body(wave, mask)

        return loop

    def _branch(self, node: Any) -> Step:
        condition = self._indices.read(node.condition)
        then = self._guarded(condition, self._statement(node.then_case))
        if node.else_case is None:
            return then
        otherwise = self._guarded(indices.apply("Not", condition), self._statement(node.else_case))
        return _sequence([then, otherwise])

    def _guarded(self, condition: indices.Index, step: Step) -> Step:
        holds = self._indices.lanes(condition)

        def guarded(wave: Wave, mask: Lanes) -> None:
            if threads := both(mask, holds(wave)):
                step(wave, threads)

        return guarded

    def _store(self, node: Any) -> Step:
        slot, value = self._slots[node.buffer], self._value(node.value)
        base, offset = self._indices.address(*node.indices)
        if slot in self._globals:
            self.written.add(self._globals[slot])
        return lambda wave, mask: wave.memories[slot].store(
            base(wave), offset(wave), mask, value(wave, mask)
        )

    def _value(self, node: Any) -> Step:
        kind = type(node).__name__
        if kind == "TensorLoad":
            slot, (base, offset) = self._slots[node.source], self._indices.address(*node.indices)
            return lambda wave, mask: wave.memories[slot].load(base(wave), offset(wave), mask)
        if kind in _ARITHMETIC:
            combine, left, right = _ARITHMETIC[kind], self._value(node.a), self._value(node.b)
            return lambda wave, mask: combine(left(wave, mask), right(wave, mask))
        if kind in ("FloatImm", "IntImm"):
            number = np.array(node.value, str(node.ty.dtype))
            return lambda *_: number
        if kind == "Cast":
            dtype, operand = str(node.ty.dtype), self._value(node.value)
            return lambda wave, mask: operand(wave, mask).astype(dtype)
        if kind == "Select":
            return self._choice(node.condition, node.true_value, node.false_value)
        if _calls(node, "prim.if_then_else"):
            return self._choice(*node.args)
        raise NotEmulated(f"the kernel holds the expression {str(node)[:80]}")

    def _choice(self, test: Any, if_true: Any, if_false: Any) -> Step:
        """As in C, a thread evaluates only the side that it takes."""
        condition = self._indices.read(test)
        holds = self._indices.lanes(condition)
        first, second = self._value(if_true), self._value(if_false)
        second_reads = not isinstance(if_false, tirx.FloatImm | tirx.IntImm)

        def choice(wave: Wave, mask: Lanes) -> Any:
            truth = holds(wave)
            taking = both(mask, truth)
            if taking is None or taking is mask:
                return (first if taking else second)(wave, mask)
            others = both(mask, Lanes(~truth.array)) if second_reads else mask
            if others is None:
                return first(wave, mask)
            return np.where(truth.array, first(wave, taking), second(wave, others))

        return choice


def _calls(node: Any, name: str) -> bool:
    return type(node).__name__ == "Call" and node.op.name == name


def _nothing(wave: Wave, mask: Lanes) -> None:
    pass


def _sequence(steps: list[Step]) -> Step:
    def sequence(wave: Wave, mask: Lanes) -> None:
        for step in steps:
            step(wave, mask)

    return sequence
