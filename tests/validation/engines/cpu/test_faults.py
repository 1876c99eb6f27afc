"""Faults planted in a kernel. Each must cost it the verdict `correct`."""

from dataclasses import replace

import pytest
from tvm import te, tirx

from tests.support import cpu
from tophub_server.autotvm import convolution as stages
from tophub_server.autotvm.cpu import knobs, spatial_pack
from tophub_server.validation.engines import cpu as engine
from tophub_server.validation.engines.cpu import compiler

RECORD = cpu.record(cpu.key(cpu.TRANSPOSED))


@pytest.fixture
def no_static_check(monkeypatch):
    monkeypatch.setattr(engine, "out_of_bounds", lambda function: [])


def test_the_record_is_correct_without_a_fault():
    assert cpu.verdict(RECORD).verdict == "correct"


def test_padding_that_leaves_out_output_padding_is_caught_before_it_runs(monkeypatch):
    size = stages.padded_size
    monkeypatch.setattr(stages, "padded_size", lambda c: size(replace(c, output_padding=(0, 0))))
    # Inlining the short stage would hide it: its element is defined beyond its shape too.
    monkeypatch.setattr("tvm.s_tir.Schedule.compute_inline", lambda schedule, block: None)
    verdict = cpu.verdict(RECORD)
    assert (verdict.verdict, verdict.evidence) == ("illegal", "static")
    assert "axis 2 of padded has 17 elements, but is indexed from 0 to 17" in verdict.reason


def test_extra_rows_filled_with_zeros_are_caught(monkeypatch):
    unpack = spatial_pack._unpack

    def zero_filled(conv, tiles, tile):
        def element(n, f, h, w):
            value = tiles[n, f // 4, h // 2, w // 2, h % 2, w % 2, f % 4]
            return tirx.if_then_else(tirx.all(h < 15, w < 15), value, tirx.const(0.0))

        return te.compute(unpack(conv, tiles, tile).shape, element, name="output")

    monkeypatch.setattr(spatial_pack, "_unpack", zero_filled)
    verdict = cpu.verdict(RECORD)
    assert verdict.verdict == "wrong_result"
    assert "248 of 2,048 outputs differ" in verdict.reason


def test_a_tile_one_too_large_is_caught(monkeypatch):
    monkeypatch.setattr(knobs, "whole_tile", lambda config, name, _: knobs.tile(config, name))
    verdict = cpu.verdict(cpu.record(RECORD.key, tile_ow=3))
    assert verdict.verdict == "wrong_result"


def test_a_tile_that_starts_one_late_is_caught(monkeypatch):
    position = spatial_pack._position
    monkeypatch.setattr(
        spatial_pack, "_position", lambda which, tile, _: position(which, tile, [0, 1])
    )
    verdict = cpu.verdict(RECORD)
    assert verdict.verdict == "wrong_result"
    assert verdict.metrics["max_error"] > 0.25


def with_statement(make):
    """The verdict on the record's kernel, followed by one more statement."""
    kernel = cpu.kernel(RECORD)
    function = kernel.function
    body = tirx.SeqStmt([function.body, make(*function.params)])
    return engine.judge(replace(kernel, function=function.with_body(body)), cpu.case(RECORD))


def past_the_output(data, weights, output):
    return tirx.BufferStore(output, output[0, 7, 15, 16] + 1.0, [0, 7, 15, 16])


def test_a_write_past_the_output_is_caught_before_it_runs():
    verdict = with_statement(past_the_output)
    assert (verdict.verdict, verdict.evidence) == ("illegal", "static")
    assert "axis 3 of output has 16 elements" in verdict.reason


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        (past_the_output, "the kernel wrote past the end of its output"),
        (
            lambda data, weights, output: tirx.BufferStore(output, data[0, 0, 0, 0], [0, 0, 0, -1]),
            "the kernel wrote before the start of its output",
        ),
        (
            lambda data, weights, output: tirx.BufferStore(weights, tirx.const(0.0), [1, 1, 1, 1]),
            "the kernel wrote into its weights",
        ),
        (
            lambda data, weights, output: tirx.BufferStore(output, data[0, 3, 7, 8], [0, 0, 0, 0]),
            "at [0, 0, 0, 0], is nan",
        ),
    ],
)
def test_the_guards_alone_catch_a_stray_access(statement, reason, no_static_check):
    verdict = with_statement(statement)
    assert verdict.verdict == "wrong_result"
    assert reason in verdict.reason


def test_an_output_that_is_never_written_is_caught():
    kernel = cpu.kernel(RECORD)
    idle = kernel.function.with_body(tirx.Evaluate(0))
    verdict = engine.judge(replace(kernel, function=idle), cpu.case(RECORD))
    assert "2,048 of 2,048 outputs differ" in verdict.reason


def test_a_kernel_that_its_own_target_cannot_compile_is_illegal(monkeypatch):
    def refuse(module):
        raise RuntimeError("cannot select an instruction")

    monkeypatch.setattr(compiler, "is_known", lambda options: True)
    monkeypatch.setattr(compiler, "object_code", refuse)
    verdict = cpu.verdict(replace(RECORD, target="llvm -mtriple=riscv64-linux-gnu"))
    assert (verdict.verdict, verdict.evidence) == ("illegal", "compiled")
    assert "does not compile for riscv64-linux-gnu" in verdict.reason
