"""The steps that TVM's CUDA templates share: tiling, thread binding, staging and unrolling."""

from collections.abc import Sequence

from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV, SBlockRV

from tophub_server.core.records import Config, UnusableConfig


def extent(sch: Schedule, loop: LoopRV) -> int:
    return int(sch.get(loop).extent)


def tile(sch: Schedule, config: Config, **axes: LoopRV) -> list[list[LoopRV]]:
    """Split each axis in four by the knob that names it.

    Returns the axes' block loops, virtual threads, threads and inner loops.
    """
    splits = [sch.split(loop, [None, *config.inner_factors(k, 4)]) for k, loop in axes.items()]
    return [list(level) for level in zip(*splits, strict=True)]


def split_sum(sch: Schedule, loop: LoopRV, config: Config, knob: str, parts: int) -> list[LoopRV]:
    """Split a reduction axis.

    Some published factors exceed their axis. AutoTVM's bound inference cut those loops short,
    whereas today's TVM would stage the excess in shared memory.
    """
    factors, left = [], extent(sch, loop)
    for factor in reversed(config.inner_factors(knob, parts)):
        factors.append(min(factor, left))
        left = -(-left // factors[-1])
    return list(sch.split(loop, [None, *reversed(factors)]))


def bind_all(
    sch: Schedule, grid: Sequence[LoopRV], virtual: Sequence[LoopRV], threads: Sequence[LoopRV]
) -> None:
    _bind(sch, "blockIdx", grid)
    _bind(sch, "vthread", virtual)
    _bind(sch, "threadIdx", threads)


def _bind(sch: Schedule, kind: str, loops: Sequence[LoopRV]) -> None:
    for loop, axis in zip(loops, "zyx"[3 - len(loops) :], strict=True):
        sch.bind(loop, f"{kind}.{axis}")


def accumulate_locally(sch: Schedule, block: SBlockRV, at: LoopRV) -> None:
    """Keep each thread's sums in registers, and write them out after one iteration of `at`."""
    sch.reverse_compute_at(sch.cache_write(block, 0, "local"), at, preserve_unit_loops=True)


def stage(sch: Schedule, block: SBlockRV, operand: int, scope: str, at: LoopRV) -> SBlockRV:
    """Copy the part of an operand that one iteration of `at` reads."""
    copy = sch.cache_read(block, operand, scope)
    sch.compute_at(copy, at, preserve_unit_loops=True)
    return copy


def own_loops(sch: Schedule, block: SBlockRV) -> list[LoopRV]:
    """The loops that `compute_at` gave a block: one for each of its axes."""
    return list(sch.get_loops(block))[-len(sch.get(block).iter_vars) :]


def fetch_in_runs(sch: Schedule, loops: Sequence[LoopRV], threads: Sequence[LoopRV]) -> None:
    """Share a copy among a block's threads, each taking one run of neighbouring elements."""
    rest = sch.fuse(*loops)
    shares = []
    for thread in threads:
        share, rest = sch.split(rest, [extent(sch, thread), None])
        shares.append(share)
    _bind(sch, "threadIdx", shares)


def fetch_in_turns(sch: Schedule, loops: Sequence[LoopRV], threads: Sequence[LoopRV]) -> None:
    """Share a copy among a block's threads, neighbours taking neighbouring elements."""
    _, *shares = sch.split(sch.fuse(*loops), [None, *(extent(sch, t) for t in threads)])
    _bind(sch, "threadIdx", shares)


def inline_producers(sch: Schedule, block: SBlockRV) -> None:
    while producers := sch.get_producers(block):
        sch.compute_inline(producers[0])


def unroll(sch: Schedule, outermost: LoopRV, config: Config) -> None:
    for knob in ("auto_unroll_max_step", "unroll_explicit"):
        value = config[knob]
        if not isinstance(value, int) or not 0 <= value < 2**31:
            raise UnusableConfig(f"{knob} must be a whole number, not {value}")
        sch.annotate(outermost, f"pragma_{knob}", int(value))
