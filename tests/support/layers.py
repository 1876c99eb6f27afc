"""Convolution layers as Relax fuses them, and what they should compute."""

import numpy as np
import tvm
from tvm import relax

from tophub_server.autotvm.port.layers import fused_functions, layer
from tophub_server.core.operators.conv import Convolution
from tophub_server.core.operators.signatures import Tensor
from tophub_server.validation.compare import seeded_inputs
from tophub_server.validation.references import convolve


def conv(data, kernel, strides=1, padding=0, dilation=1, extra=None, groups=1, dtype="float32"):
    """It is transposed if `extra`, its output padding, is given."""
    rank = len(data) - 2

    def each(value, count=rank):
        return value if isinstance(value, tuple) else (value,) * count

    return Convolution(
        Tensor(data, dtype),
        Tensor(kernel, dtype),
        each(strides),
        each(padding, 2 * rank),
        each(dilation),
        each(extra or 0),
        groups,
        "int32" if dtype == "int8" else dtype,
        transposed=extra is not None,
    )


def function_of(convolution, epilogue=()):
    (module,) = fused_functions(layer(convolution, epilogue)).values()
    return module


def operator_function(build, *shapes):
    """The one function that Relax fuses `build` into, for float32 inputs of these shapes."""
    inputs = [relax.Var(f"x{i}", relax.TensorType(s, "float32")) for i, s in enumerate(shapes)]
    builder = relax.BlockBuilder()
    with builder.function("main", inputs):
        with builder.dataflow():
            output = builder.emit_output(build(*inputs))
        builder.emit_func_output(output)
    (module,) = fused_functions(builder.get()).values()
    return module


def problem(convolution, epilogue=()):
    """The layer's inputs, and its output by NumPy."""
    inputs = seeded_inputs([convolution.data, convolution.kernel], seed=0)
    output = convolve(convolution, *inputs)
    if "bias" in epilogue:
        shape = (1, output.shape[1], *[1] * convolution.rank)
        inputs += seeded_inputs([Tensor(shape, convolution.out_dtype)], seed=1)
        output = output + inputs[-1]
    output = np.maximum(output, 0) if "relu" in epilogue else output
    return inputs, output.astype(convolution.out_dtype)


def assert_computes(module, convolution, epilogue=()):
    inputs, expected = problem(convolution, epilogue)
    tensors = [tvm.runtime.tensor(array) for array in (*inputs, np.full_like(expected, 77))]
    tvm.tirx.build(module, tvm.target.Target("llvm"))(*tensors)
    np.testing.assert_allclose(tensors[-1].numpy(), expected, atol=1e-3)
