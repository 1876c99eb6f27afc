"""The functions that Relax asks a database for: those of a model, or of one convolution layer."""

from typing import Any

import tvm
import tvm.s_tir.meta_schedule
from tvm import relax

from tophub_server.core.operators.conv import Convolution

EPILOGUES = ((), ("bias",), ("relu",), ("bias", "relu"))


def layer(conv: Convolution, epilogue: tuple[str, ...] = ()) -> Any:
    """A Relax module of data, kernel and, if `epilogue` has one, bias."""
    filters = conv.out_channels
    data = relax.Var("data", relax.TensorType(conv.data.shape, conv.data.dtype))
    kernel = relax.Var("kernel", relax.TensorType(conv.kernel.shape, conv.kernel.dtype))
    bias = relax.Var("bias", relax.TensorType((1, filters, *[1] * conv.rank), conv.out_dtype))
    builder = relax.BlockBuilder()
    with builder.function("main", [data, kernel, bias] if "bias" in epilogue else [data, kernel]):
        with builder.dataflow():
            value = builder.emit(_convolve(conv, data, kernel))
            if "bias" in epilogue:
                value = builder.emit(relax.op.add(value, bias))
            if "relu" in epilogue:
                value = builder.emit(relax.op.nn.relu(value))
            output = builder.emit_output(value)
        builder.emit_func_output(output)
    return builder.get()


def fused_functions(model: Any) -> dict[str, Any]:
    """Each function by name, as the module that `compile_relax` would look up for it."""
    passes = relax.transform
    fuse = tvm.transform.Sequential(
        [
            passes.LegalizeOps(),
            passes.AnnotateTIROpPattern(),
            passes.FoldConstant(),
            passes.FuseOps(),
            passes.FuseTIR(),
        ]
    )
    normalize = tvm.get_global_func("tvm.s_tir.meta_schedule.normalize_mod")
    with tvm.transform.PassContext(opt_level=3):
        functions = fuse(model).functions_items()
    return {
        str(name.name_hint): normalize(function)
        for name, function in functions
        if isinstance(function, tvm.tirx.PrimFunc)
    }


def _convolve(conv: Convolution, data: Any, kernel: Any) -> Any:
    name = f"conv{conv.rank}d_transpose" if conv.transposed else f"conv{conv.rank}d"
    extra = {"output_padding": conv.output_padding} if conv.transposed else {}
    return getattr(relax.op.nn, name)(
        data,
        kernel,
        strides=conv.strides,
        padding=conv.padding,
        dilation=conv.dilation,
        groups=conv.groups,
        out_dtype=conv.out_dtype,
        **extra,
    )
