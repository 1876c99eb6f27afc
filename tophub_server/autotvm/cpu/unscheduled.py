"""The operator as its definition reads, with no schedule: what a record has to beat."""

from tvm import te

from tophub_server.autotvm.convolution import definition, placeholders, product
from tophub_server.autotvm.cpu.rendering import Rendering
from tophub_server.core.operators.conv import Convolution
from tophub_server.core.operators.family import Operator


def unscheduled(operator: Operator) -> Rendering:
    """A convolution or a dense layer as plain loops, with no schedule."""
    if isinstance(operator, Convolution):
        return Rendering(
            operator, definition(operator, operator.transposed or any(operator.padding))
        )
    data, weights = placeholders(operator)
    k = te.reduce_axis((0, operator.terms), "k")
    output = te.compute(
        operator.output_shape, lambda y, x: te.sum(product(operator, data[y, k], weights[x, k]), k)
    )
    return Rendering(operator, te.create_prim_func([data, weights, output]))
