"""What NumPy makes of an operator, in the layouts that a template takes and gives."""

from tophub_server.core.operators.signatures import Signature
from tophub_server.core.registry.declarations import Template
from tophub_server.validation.references import (
    Array,
    pack_channels,
    reference,
    unpack_channels,
    unpack_kernel,
)


def expected_output(
    template: Template, signature: Signature, inputs: dict[str, Array], output: Array
) -> Array | None:
    """The expected output, or None if only the template knows how an operand is packed.

    `output` is looked at only for whether, and by how much, the template blocks its channels.
    """
    family = template.operator_family
    operator = family.operator(template.layouts, dict(signature.fields))
    if operator is None or inputs.keys() - {*family.operands, *family.defaults}:
        return None
    operands = [inputs[name] for name in family.operands]
    if template.name.endswith("NCHWc.x86") and [each.ndim for each in operands] == [5, 6]:
        operands = [unpack_channels(operands[0]), unpack_kernel(operands[1])]
    if any(each.ndim != len(operator.output_shape) for each in operands):
        return None
    result = reference(operator, *operands)
    if "bias" in inputs:
        result = result + inputs["bias"].astype(result.dtype)
    if output.ndim == result.ndim:
        return result
    blocked = template.layout == "NCHW" and output.ndim == 5
    if blocked and result.shape[1] % output.shape[-1] == 0:
        return pack_channels(result, output.shape[-1])
    # A block that does not divide the channels makes some templates pad them, and others drop some.
    return result if output.size < result.size else None


def sum_length(template: Template, signature: Signature, output: Array) -> int:
    fields = dict(signature.fields)
    return template.operator_family.sum_length(template.layouts, fields, output.shape)
