"""A matrix product, and traces of it that are right, forbidden, wrong or slow."""

import tvm
import tvm_ffi

from tests.support.tuning import record_of
from tophub_server.compiler import records


def sound(schedule, block):
    schedule.parallel(schedule.get_loops(block)[0])


def narrowing(schedule, block):
    schedule.unsafe_set_dtype(schedule.cache_read(block, 0, "global"), 0, "int8")


def unguarded(schedule, block):
    schedule.split(schedule.get_loops(block)[-1], [None, 16], disable_predication=True)


def transposing(schedule, block):
    """The allow-list lets it through, and it reads an argument as if that were transposed."""
    schedule.transform_layout(block, ("read", 0), lambda i, j: (j, i))


def unrolling(schedule, block):
    for loop in schedule.get_loops(block):
        schedule.unroll(loop)


def scheduled(module, steps):
    schedule = tvm.s_tir.Schedule(module)
    steps(schedule, schedule.get_child_blocks(schedule.get_sblock("root"))[0])
    return schedule


def log_of(module, target, *steps):
    """A database with a record for each, the first the fastest."""
    return records.stream(
        record_of(scheduled(module, each), module, target, cost=0.001 * number)
        for number, each in enumerate(steps, 1)
    )


def under_the_hash_of(log, module, other):
    return log.replace(*(str(tvm_ffi.structural_hash(each)).encode() for each in (module, other)))
