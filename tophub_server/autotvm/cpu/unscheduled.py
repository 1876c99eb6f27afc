"""The operator as its definition reads, with no schedule: what a record has to beat."""

from tvm import te

from tophub_server.autotvm.convolution import definition, placeholders, product
from tophub_server.autotvm.cpu.kernel import Kernel
from tophub_server.core.operators.conv import Convolution
from tophub_server.core.operators.family import Operator


def unscheduled(operator: Operator) -> Kernel:
    """For the operators of the CPU templates: a convolution, or a dense layer."""
    if isinstance(operator, Convolution):
        return Kernel(operator, definition(operator, operator.transposed or any(operator.padding)))
    data, weights = placeholders(operator)
    k = te.reduce_axis((0, operator.terms), "k")
    output = te.compute(
        operator.output_shape, lambda y, x: te.sum(product(operator, data[y, k], weights[x, k]), k)
    )
    return Kernel(operator, te.create_prim_func([data, weights, output]))
