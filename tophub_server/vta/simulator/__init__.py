"""Executes an encoded VTA stream. It knows nothing of layers, plans or rules."""

from dataclasses import dataclass

import numpy as np

from tophub_server.vta.isa import HEAD, TOKENS, TRANSFER, Array, Opcode, Stream, VtaIsa
from tophub_server.vta.simulator.machine import Chip
from tophub_server.vta.simulator.steps import COUNTERS, Step, Trap
from tophub_server.vta.simulator.tokens import DependencyTokens

__all__ = ["Simulation", "Trap", "simulate"]

# Instructions become Python integers this many at a time.
_CHUNK = 1 << 16


@dataclass(frozen=True, slots=True)
class Simulation:
    counters: dict[str, int]
    """The reference simulator's, over the instructions that were executed."""
    trap: Trap | None
    finished: bool
    """True with a trap too, if every instruction ran but another timing could change the result."""


def simulate(isa: VtaIsa, stream: Stream, dram: Array, seed: int = 0) -> Simulation:
    """Run `stream` on `dram`, an array of bytes that it changes in place."""
    executor = _Executor(Chip(isa, dram, seed))
    try:
        tokens = DependencyTokens(stream)
        order = tokens.order()
        executor.run(stream, order)
    except Trap as trap:
        return Simulation(executor.counters(), trap, finished=False)
    step_of = np.empty(len(stream), np.int64)
    step_of[order] = executor.trace
    return Simulation(executor.counters(), tokens.audit(executor.steps, step_of), finished=True)


class _Executor:
    """Instructions that differ only in tokens and DRAM address share one compiled step."""

    def __init__(self, machine: Chip) -> None:
        self._machine = machine
        self._known: dict[tuple[int, int], int] = {}
        self.steps: list[Step] = []
        self.trace: list[int] = []
        """The step of each instruction executed so far."""

    def run(self, stream: Stream, order: Array) -> None:
        try:
            for start in range(0, len(order), _CHUNK):
                self._run_chunk(stream[order[start : start + _CHUNK]])
        except Trap as trap:
            raise Trap(trap.kind, f"instruction {order[len(self.trace)]:,} {trap}") from None

    def counters(self) -> dict[str, int]:
        totals = dict.fromkeys(COUNTERS, 0)
        runs = np.bincount(np.array(self.trace, np.int64), minlength=len(self.steps))
        for step, count in zip(self.steps, runs.tolist(), strict=True):
            if step.counter:
                totals[step.counter] += count * step.amount
        return totals

    def _run_chunk(self, words: Stream) -> None:
        transfers = HEAD.read(words, "opcode") <= Opcode.STORE
        addresses = TRANSFER.read(words, "dram_base")
        TRANSFER.write(words, "dram_base", np.where(transfers, 0, addresses))
        for token in TOKENS:
            HEAD.write(words, token, 0)

        known, steps, trace = self._known, self.steps, self.trace
        keys = zip(words[:, 0].tolist(), words[:, 1].tolist(), strict=True)
        for key, address in zip(keys, addresses.tolist(), strict=True):
            if (number := known.get(key)) is None:
                steps.append(self._machine.compile(*key))
                number = known[key] = len(steps) - 1
            step = steps[number]
            step.execute(address)
            trace.append(number)
            if step.counter == "uop_load_nbytes":
                known.clear()  # GEMM and ALU steps were compiled from the old micro-ops.
