import math

import pytest
from tvm import relax, te, topi

from tests.support.layers import conv, function_of, operator_function
from tests.support.rules import describe, recognise
from tophub_server.autotvm.port.layers import EPILOGUES
from tophub_server.core.functions.convolution import spellings
from tophub_server.core.operators import FAMILIES
from tophub_server.core.registry import BUILTIN

CONVOLUTIONS = [
    conv((1, 4, 8, 8), (6, 4, 3, 3), 2, (1, 0, 2, 3)),
    conv((2, 4, 9, 8), (6, 4, 1, 3), (2, 1), dilation=(1, 2)),
    conv((1, 1, 1, 1), (1, 1, 1, 1)),
    conv((1, 4, 8, 8), (4, 1, 3, 3), padding=1, groups=4),
    conv((1, 4, 8, 8), (6, 2, 3, 3), groups=2),
    conv((1, 4, 8, 8), (6, 4, 3, 3), dtype="int8"),
    conv((1, 4, 8), (6, 4, 3), 2, (1, 2)),
    conv((1, 2, 5, 6, 7), (3, 2, 3, 1, 2), padding=1),
    conv((1, 4, 8, 8), (4, 6, 3, 3), 2, 1, extra=1),
    conv((1, 4, 8, 8), (4, 6, 3, 3), 2, 1, extra=0),
    conv((1, 4, 8, 8), (4, 4, 1, 1), extra=0),
    conv((1, 4, 16, 16), (4, 2, 1, 1), 2, extra=(1, 0)),
    conv((1, 4, 8, 8), (4, 3, 3, 3), padding=3, extra=0, groups=2),
    conv((1, 4, 8), (4, 6, 5), 3, 2, extra=2),
    conv((1, 2, 3, 4, 5), (2, 3, 2, 3, 3), 2, 1, extra=1),
]


def of_tensors(*tensors):
    return recognise(te.create_prim_func(list(tensors)))


@pytest.mark.parametrize("convolution", CONVOLUTIONS)
@pytest.mark.parametrize("epilogue", [EPILOGUES[0], EPILOGUES[-1]])
def test_a_convolution_is_read_back_from_the_function_that_relax_makes(convolution, epilogue):
    found = recognise(function_of(convolution, epilogue)["main"])
    assert found.conv == convolution
    assert found.is_plain_layout


def test_the_description_is_a_signature_with_named_fields():
    described = describe(function_of(conv((1, 4, 8, 8), (4, 6, 3, 3), 2, 1, extra=1))["main"])
    signature = BUILTIN.signature(described)
    assert (signature.family, signature["output_padding"]) == ("conv_transpose", (1, 1))


def test_a_trailing_pad_that_trades_against_output_padding_is_among_the_spellings():
    written = conv((1, 4, 8, 8), (4, 6, 3, 3), 2, (1, 1, 0, 1), extra=0)
    found = recognise(function_of(written)["main"])
    assert found.conv != written
    assert written in spellings(found.conv)
    assert {each.output_size for each in spellings(found.conv)} == {written.output_size}


def test_another_layout_is_described_as_it_is():
    data, kernel = te.placeholder((1, 8, 8, 4)), te.placeholder((3, 3, 4, 6))
    function = te.create_prim_func([data, kernel, topi.nn.conv2d_nhwc(data, kernel, 1, 1, 1)])
    found = recognise(function)
    assert (found.layout, found.is_plain_layout) == ("NHWC", False)
    assert describe(function)[1:3] == (
        ("TENSOR", (1, 8, 8, 4), "float32"),
        ("TENSOR", (3, 3, 4, 6), "float32"),
    )


@pytest.mark.parametrize(
    ("shapes", "family", "described_shapes"),
    [
        ([(4, 8), (8, 6)], "dense", [(4, 8), (8, 6)]),
        ([(1, 1), (1, 1)], "dense", [(1, 1), (1, 1)]),
        ([(2, 5, 8), (8, 6)], "dense", [(10, 8), (8, 6)]),
        ([(2, 3, 5, 8), (2, 3, 8, 6)], "batch_matmul", [(6, 5, 8), (6, 8, 6)]),
        ([(3, 5, 8), (1, 8, 6)], "batch_matmul", [(3, 5, 8), (1, 8, 6)]),
    ],
)
def test_a_matrix_product_is_described_with_its_leading_axes_merged(
    shapes, family, described_shapes
):
    module = operator_function(lambda a, b: relax.op.nn.relu(relax.op.matmul(a, b)), *shapes)
    signature = BUILTIN.signature(describe(module["main"]))
    assert (signature.family, signature["transpose_a"], signature["transpose_b"]) == (family, 0, 0)
    assert [signature[name][1] for name in ("data", "weight")] == described_shapes
    assert BUILTIN.operation_count(signature) == 2 * math.prod(shapes[0]) * shapes[1][-1]


@pytest.mark.parametrize("flags", [(False, True), (True, False), (True, True)])
def test_a_transposed_operand_is_described_as_one(flags):
    left, right = te.placeholder((8, 8)), te.placeholder((8, 8))
    function = te.create_prim_func([left, right, topi.nn.matmul(left, right, None, None, *flags)])
    assert describe(function)[-2:] == flags


def test_each_family_has_a_template_for_its_descriptions():
    families = {name for name, family in FAMILIES.items() if family.operands}
    assert {BUILTIN.templates[f"{name}.meta_schedule"].family for name in families} == families
    assert describe(operator_function(relax.op.nn.softmax, (4, 8))["main"]) is None
    assert describe(operator_function(relax.op.matmul, (4, 8), (8,))["main"]) is None


def test_other_sums_and_symbolic_shapes_are_not_recognised():
    left, right = te.placeholder((4, 8)), te.placeholder((6, 8))
    assert of_tensors(left, right, topi.nn.dense(left, right)) is None
    assert of_tensors(left, topi.nn.softmax(left)) is None
    data, kernel = te.placeholder((te.var("n"), 4, 8, 8)), te.placeholder((6, 4, 3, 3))
    assert of_tensors(data, kernel, topi.nn.conv2d_nchw(data, kernel, 1, 1, 1)) is None


@pytest.mark.parametrize(("period", "is_convolution"), [(8, True), (5, False)])
def test_indices_that_only_start_like_a_convolutions_are_not_taken_for_one(period, is_convolution):
    data, kernel = te.placeholder((1, 4, 8)), te.placeholder((6, 4, 3))
    channel, tap = te.reduce_axis((0, 4)), te.reduce_axis((0, 3))
    output = te.compute(
        (1, 6, 6),
        lambda n, f, x: te.sum(
            data[n, channel, (x + tap) % period] * kernel[f, channel, tap], axis=[channel, tap]
        ),
    )
    assert (of_tensors(data, kernel, output) is not None) == is_convolution
