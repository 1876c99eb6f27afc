"""Runs a script under TVM 0.19, with faults planted in its transposed convolution for Arm.

A record's knob `planted` picks the fault. Each is real code that TVM builds and runs.
"""

import runpy
import sys
from pathlib import Path

import tvm
import tvm.topi
from tvm import autotvm, te, tir

template = autotvm.task.task.TASK_TABLE["conv2d_transpose_nchw.arm_cpu"]
sound_compute, sound_schedule = template.fcompute, template.fschedule


def fault():
    config = autotvm.DispatchContext.current.query(None, None)
    return "none" if config.is_fallback else config["planted"].val


def copy_then(sound, misdeed):
    def body(inputs, outputs):
        builder = tir.ir_builder.create()
        source, target = (builder.buffer_ptr(b.get_flattened_buffer()) for b in inputs + outputs)
        size = tvm.topi.utils.prod(sound.shape)
        with builder.for_range(0, size) as index:
            target[index] = source[index]
        misdeed(builder, target, size)
        return builder.get()

    source, target = (tir.decl_buffer(sound.shape, sound.dtype) for _ in range(2))
    return te.extern(sound.shape, [sound], body, in_buffers=[source], out_buffers=[target])


def write_at(distance):
    def misdeed(builder, target, size):
        # Through a value, so that the compiler cannot see where it lands.
        target[size + distance + (target[0] > 1e9).astype("int32")] = 1.0

    return misdeed


def loop_forever(builder, target, size):
    with builder.while_loop(target[0] < 1e9):
        target[0] = te.sin(target[0])


def compute(data, kernel, strides, padding, out_dtype, output_padding):
    planted = fault()
    if planted == "no_output_padding":
        output_padding = (0, 0)
    sound = sound_compute(data, kernel, strides, padding, out_dtype, output_padding)
    last = sound.shape[2] - 1
    return {
        "zero_rows": lambda: te.compute(
            sound.shape, lambda n, c, h, w: tir.Select(h == last, 0.0, sound[n, c, h, w])
        ),
        "write_past": lambda: copy_then(sound, write_at(0)),
        "segfault": lambda: copy_then(sound, write_at(2**30)),
        "endless": lambda: copy_then(sound, loop_forever),
    }.get(planted, lambda: sound)()


def schedule(outputs):
    return sound_schedule(outputs) if fault() == "none" else te.create_schedule(outputs[0].op)


template.fcompute, template.fschedule = compute, schedule
sys.path[0] = str(Path(sys.argv[1]).parent)
runpy.run_path(sys.argv[1], run_name="__main__")
