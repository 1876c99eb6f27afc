"""Faults planted in a sound program's bits, and the illegal programs that the rules forbid."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.vta import TINY, conv, dense, plan_of, transposed
from tophub_server.validation.engines.vta import run
from tophub_server.vta.isa import HEAD, TOKENS, TRANSFER, MemoryType, Opcode, Unit, queues
from tophub_server.vta.lowering import lower
from tophub_server.vta.plan import EPILOGUE_STEPS

THREADED = conv(2, 4, 8, 3, 1, 1, tile_h=4, tile_w=8, tile_co=2, oc_nthread=2)


class Broken:
    """A program to tamper with."""

    def __init__(self, case=THREADED):
        self.plan = plan_of(case)
        self.program = lower(self.plan)
        self.stream = self.program.stream

    def find(self, opcode, memory=None):
        found = HEAD.read(self.stream, "opcode") == opcode
        if memory is not None:
            found &= TRANSFER.read(self.stream, "memory") == memory
            found &= TRANSFER.read(self.stream, "x_size") > 0
        return np.flatnonzero(found)

    def add(self, form, index, field, amount):
        form.write(self.stream[index], field, form.read(self.stream[index], field) + amount)

    def verdict(self):
        return run(replace(self.program, stream=self.stream), self.plan.layer)


def test_the_program_is_correct_before_it_is_tampered_with():
    assert Broken().verdict().verdict == "correct"


@pytest.mark.parametrize("field", ["dram_base", "x_stride"])
@pytest.mark.parametrize(
    ("opcode", "memory"),
    [(Opcode.LOAD, MemoryType.INP), (Opcode.LOAD, MemoryType.WGT), (Opcode.STORE, MemoryType.OUT)],
)
def test_one_changed_offset_gives_a_wrong_result(opcode, memory, field):
    broken = Broken()
    broken.add(TRANSFER, broken.find(opcode, memory)[1], field, -1)

    verdict = broken.verdict()

    assert verdict.verdict == "wrong_result"
    assert verdict.metrics["max_error"] > 0


def test_a_change_to_any_one_micro_op_of_a_gemm_is_noticed():
    for index in range(len(Broken().program.uops) - 2 * EPILOGUE_STEPS):
        broken = Broken()
        broken.program.uops[index] += 1
        assert broken.verdict().verdict != "correct", index


@pytest.mark.parametrize("case", [THREADED, dense(4, 2, 2, tile_b=2)], ids=["conv", "dense"])
@pytest.mark.parametrize("token", TOKENS)
def test_every_dropped_token_is_reported(case, token):
    holders = np.flatnonzero(HEAD.read(Broken(case).stream, token))
    kinds = set()
    for index in holders:
        broken = Broken(case)
        HEAD.write(broken.stream[index], token, 0)
        verdict = broken.verdict()
        assert verdict.verdict != "correct", index
        kinds.add(verdict.reason.partition("the simulator reports ")[2].partition(":")[0])

    assert kinds <= ({"deadlock"} if token.startswith("push") else {"unordered", "stray_token"})
    assert kinds - {"stray_token"}


@pytest.mark.parametrize(
    ("pusher", "push", "popper", "pop", "buffer"),
    [
        (Unit.LOAD, "push_next", Unit.COMPUTE, "pop_prev", "input"),
        (Unit.COMPUTE, "push_prev", Unit.LOAD, "pop_next", "input"),
        (Unit.COMPUTE, "push_next", Unit.STORE, "pop_prev", "accumulator"),
        (Unit.STORE, "push_prev", Unit.COMPUTE, "pop_next", "accumulator"),
    ],
)
def test_a_race_is_reported_though_this_run_got_the_right_output(pusher, push, popper, pop, buffer):
    broken = Broken()
    for queue, token in ((pusher, push), (popper, pop)):
        kept = HEAD.read(broken.stream, token) * (queues(broken.stream) != queue)
        HEAD.write(broken.stream, token, kept)

    verdict = broken.verdict()

    assert (verdict.verdict, verdict.metrics["max_error"]) == ("illegal", 0)
    assert f"which both use {buffer} entry" in verdict.reason


def test_finishing_before_the_last_store_is_reported():
    broken = Broken(conv(1, 1, 4, 1))
    HEAD.write(broken.stream[-2], "pop_next", 0)
    HEAD.write(broken.stream[-3], "push_prev", 0)

    assert "FINISH does not wait" in broken.verdict().reason


def test_a_stream_without_finish_hangs():
    broken = Broken()
    broken.stream = broken.stream[:-1]

    assert "deadlock: the stream has no FINISH" in broken.verdict().reason


def test_tokens_decide_the_order_and_not_the_place_in_the_stream():
    broken = Broken()
    broken.stream = broken.stream[np.argsort(queues(broken.stream), kind="stable")]

    assert broken.verdict().verdict == "correct"


def test_a_missing_reset_shows_because_buffers_do_not_start_at_zero():
    broken = Broken(conv(1, 1, 4, 1, tile_h=4, tile_w=4))
    broken.program.isa.gemm.write(broken.stream[broken.find(Opcode.GEMM)[0]], "iter_out", 0)

    assert broken.verdict().verdict == "wrong_result"


@pytest.mark.parametrize(
    ("opcode", "memory", "field", "amount", "report"),
    [
        (Opcode.LOAD, MemoryType.INP, "sram_base", 2000, "overflow: instruction 5 reaches input"),
        (Opcode.LOAD, MemoryType.WGT, "sram_base", 1020, "weight entry 1,037 of 1,024"),
        (Opcode.LOAD, MemoryType.INP, "dram_base", 10**6, "loads past the end of DRAM"),
        (Opcode.STORE, MemoryType.OUT, "dram_base", 10**6, "stores past the end of DRAM"),
        (Opcode.STORE, MemoryType.OUT, "x_pad_0", 1, "bad_instruction"),
        (Opcode.STORE, MemoryType.OUT, "push_next", 1, "signals to no queue"),
        (Opcode.LOAD, MemoryType.UOP, "memory", 7, "unknown memory 7"),
        (Opcode.ALU, None, "opcode", 3, "unknown opcode 7"),
    ],
)
def test_an_instruction_that_cannot_run_stops_the_program(opcode, memory, field, amount, report):
    broken = Broken()
    broken.add(TRANSFER, broken.find(opcode, memory)[0], field, amount)

    verdict = broken.verdict()

    assert (verdict.verdict, verdict.evidence) == ("illegal", "simulated")
    assert report in verdict.reason


@pytest.mark.parametrize(
    ("case", "report"),
    [
        (transposed(1, 1, 4, 4, 2, 1), "hazard: instruction 5 runs micro-ops 1 and 2"),
        (
            conv(1, 1, 8, 3, 1, 1, tile_h=2, tile_w=8),
            "hazard: instruction 5 runs micro-ops 1 and 3",
        ),
        (conv(1, 3, 32, 1, tile_h=32, tile_w=32, tile_co=3), "accumulator entry 3,071 of 2,048"),
        (conv(3, 1, 32, 1, tile_h=32, tile_w=32, tile_ci=3), "input entry 3,071 of 2,048"),
        (conv(1, 1, (67, 3), (4, 2), model=TINY, tile_h=64, tile_w=2), "micro-op entry"),
    ],
)
def test_the_simulator_finds_by_itself_what_the_rules_refuse(case, report):
    verdict = Broken(case).verdict()

    assert verdict.verdict == "illegal"
    assert report in verdict.reason
