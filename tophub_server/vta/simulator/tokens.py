"""The order that dependency tokens impose on the three queues, and what it leaves open.

Each queue runs in order, and the n-th pop of a channel takes its n-th push. That fixes which
instructions may overlap in time, so one run shows every race that any timing could have.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tophub_server.vta.isa import HEAD, Array, MemoryType, Opcode, Stream, Unit, queues
from tophub_server.vta.simulator.steps import BUFFER_NAMES, Step, Trap

# The buffers that two queues share. One of the two always writes.
_SHARED = (
    (MemoryType.INP, Unit.LOAD, Unit.COMPUTE),
    (MemoryType.WGT, Unit.LOAD, Unit.COMPUTE),
    (MemoryType.ACC, Unit.COMPUTE, Unit.STORE),
)
_NOTHING = -1


class _Channel(NamedTuple):
    """The instructions that push and that pop, by their place in the stream."""

    pushes: Array
    pops: Array


class DependencyTokens:
    def __init__(self, stream: Stream) -> None:
        self._queue = queues(stream)
        self._finishes = np.flatnonzero(HEAD.read(stream, "opcode") == Opcode.FINISH)

        def flagged(queue: Unit, flag: str) -> Array:
            return np.flatnonzero((self._queue == queue) & (HEAD.read(stream, flag) == 1))

        for queue, side in ((Unit.LOAD, "prev"), (Unit.STORE, "next")):
            if len(found := np.r_[flagged(queue, f"pop_{side}"), flagged(queue, f"push_{side}")]):
                raise Trap("bad_instruction", f"instruction {found[0]:,} signals to no queue")

        self._channels: dict[tuple[Unit, Unit], _Channel] = {}
        for early, late in ((Unit.LOAD, Unit.COMPUTE), (Unit.COMPUTE, Unit.STORE)):
            forward = _Channel(flagged(early, "push_next"), flagged(late, "pop_prev"))
            backward = _Channel(flagged(late, "push_prev"), flagged(early, "pop_next"))
            self._channels |= {(early, late): forward, (late, early): backward}

    def order(self) -> Array:
        """One order in which the instructions can run."""
        if not len(self._finishes):
            raise Trap("deadlock", "the stream has no FINISH, so the host would wait forever")
        if all(
            len(pushes) >= len(pops) and (pushes[: len(pops)] < pops).all()
            for pushes, pops in self._channels.values()
        ):
            return np.arange(len(self._queue))
        return self._interleave()

    def audit(self, steps: Sequence[Step], step_of: Array) -> Trap | None:
        """What is wrong with the tokens of a stream that ran to its end."""
        for memory, first, second in _SHARED:
            ranges = [step.touches.get(memory, range(0)) for step in steps]
            starts = np.array([entries.start for entries in ranges])[step_of]
            stops = np.array([entries.stop for entries in ranges])[step_of]
            if race := self._race(first, second, starts, stops):
                entry = max(starts[list(race)])
                return Trap(
                    "unordered",
                    f"no token orders instructions {min(race):,} and {max(race):,}, which both "
                    f"use {BUFFER_NAMES[memory]} entry {entry:,}",
                )
        stores = np.flatnonzero(self._queue == Unit.STORE)
        if len(stores) and stores[-1] > self._seen(Unit.STORE, Unit.COMPUTE)[self._finishes[0]]:
            return Trap("unordered", f"FINISH does not wait for instruction {stores[-1]:,}")
        for (source, target), (pushes, pops) in self._channels.items():
            if len(pushes) > len(pops):
                return Trap(
                    "stray_token",
                    f"the {target.name.lower()} queue never takes {len(pushes) - len(pops):,} of "
                    f"the {source.name.lower()} queue's tokens, which would mislead the next run",
                )
        return None

    def _interleave(self) -> Array:
        """Run each queue until it must wait, as the reference simulator does."""
        never = len(self._queue)
        needs: dict[int, list[int]] = {}
        for pushes, pops in self._channels.values():
            for count, pop in enumerate(pops.tolist()):
                needs.setdefault(pop, []).append(pushes[count] if count < len(pushes) else never)

        waiting = [np.flatnonzero(self._queue == queue)[::-1].tolist() for queue in Unit]
        done: dict[int, None] = {}
        while any(waiting):
            before = len(done)
            for queue in waiting:
                while queue and all(need in done for need in needs.get(queue[-1], ())):
                    done[queue.pop()] = None
            if len(done) == before:
                stuck = min(queue[-1] for queue in waiting if queue)
                raise Trap("deadlock", f"instruction {stuck:,} waits for a token that never comes")
        return np.array(list(done))

    def _seen(self, source: Unit, target: Unit) -> Array:
        """For each instruction of `target`, the last one of `source` that is sure to be over."""
        pushes, pops = self._channels[source, target]
        seen = np.full(len(self._queue), _NOTHING)
        seen[pops] = pushes[: len(pops)]
        return np.maximum.accumulate(seen)

    def _race(
        self, first: Unit, second: Unit, starts: Array, stops: Array
    ) -> tuple[int, int] | None:
        """Two instructions, one of each queue, that may overlap both in time and in entries."""
        ours, theirs = (
            np.flatnonzero((self._queue == queue) & (stops > starts)) for queue in (first, second)
        )
        # Those that may run beside one of ours are consecutive: neither over, nor waiting for it.
        rival = np.searchsorted(theirs, self._seen(second, first)[ours], side="right")
        end = np.searchsorted(self._seen(first, second)[theirs], ours)
        while (left := rival < end).any():
            ours, rival, end = ours[left], rival[left], end[left]
            other = theirs[rival]
            clashes = np.flatnonzero((starts[ours] < stops[other]) & (starts[other] < stops[ours]))
            if len(clashes):
                return int(ours[clashes[0]]), int(other[clashes[0]])
            rival += 1
        return None
