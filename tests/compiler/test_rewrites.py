"""Whole graphs through `compile_model`, against TVM's plain build or against onnxruntime."""

import itertools
import random

import numpy as np
import onnxruntime
import pytest
import tvm
from tvm.relax.frontend.onnx import from_onnx

from benchmarks.model_zoo import Graph, inputs
from tests.support import operators
from tests.support.operators import FAMILIES, Case, draw, nn, op
from tests.support.outputs import max_error, seeded_inputs
from tophub_server.compiler import running, targets
from tophub_server.compiler.build import build
from tophub_server.compiler.running import Run
from tophub_server.compiler.suggestions import Rules
from tophub_server.integrations.meta_schedule import compile_model

ROUNDING = 2e-5


def difference(module, values=None):
    values = values or seeded_inputs(module)
    ours = Run(compile_model(module, "native", check=False), values).outputs()
    return max_error(ours, Run(running.unscheduled(module), values).outputs())


def kernel_names(model):
    """After checking the model's output against onnxruntime's."""
    built, values = build(from_onnx(model), targets.resolve(), [Rules()]), inputs(model)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, values)
    assert max_error(Run(built.executable, list(values.values())).outputs(), expected) < ROUNDING
    assert {choice.offer.status for choice in built.plan} == {"suggested"}
    return [each.kernel.name for each in built.plan for _ in range(each.kernel.calls)]


def count(word, names):
    return sum(word in name for name in names)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", range(300, 303))
@pytest.mark.slow
def test_an_operator_with_constant_weights_is_unchanged(family, seed):
    case = draw(family, seed)
    assert difference(case.module(constants=True)) < ROUNDING, str(case)


@pytest.mark.parametrize("output_padding", list(itertools.product(range(2), range(3))))
@pytest.mark.slow
def test_a_transposed_convolution_with_every_legal_output_padding(output_padding):
    case = operators.transposed(random.Random(sum(output_padding)), [2, 3], output_padding)
    assert difference(case.module(constants=True)) < ROUNDING, str(case)


@pytest.mark.parametrize("family", [operators.convolution, operators.transposed, operators.product])
def test_weights_may_be_parameters(family):
    assert difference(draw(family, 400).module()) < ROUNDING


def test_weights_that_a_kernel_also_adds_are_still_there_after_packing():
    for compute in (lambda x, w: op.matmul(x, w) + w, lambda x, w: op.matmul(x, x) + w):
        assert difference(Case(compute, [(24, 24), (24, 24)]).module()) < ROUNDING


def test_batch_norm_and_a_residual_cost_no_kernel_and_the_layout_changes_only_at_the_ends():
    g = Graph([2, 5, 9, 9])
    bounds = g.constant(np.float32(0)), g.constant(np.float32(1))
    x = g.op("Clip", g.conv_bn(g.input, 5, 8, 3), *bounds)
    y = g.op("Relu", g.conv_bn(x, 8, 8, 3, groups=8))
    y = g.op("Relu", g.op("Sum", x, g.conv_bn(y, 8, 8, 1)))
    names = kernel_names(g.model(g.op("MaxPool", y, kernel_shape=[3, 3], strides=[2, 2])))
    assert [count(word, names) for word in ("conv2d", "pool", "transpose")] == [3, 1, 2]
    assert len(names) == 6
    assert count("multiply", names) == count("divide", names) == 0


def test_the_layout_passes_through_gates_padding_resizing_and_concatenation():
    g = Graph([1, 3, 6, 7])
    x = g.op("PRelu", g.conv_bn(g.input, 3, 8, 3), g.weight([8, 1, 1], 1))
    gate = g.op("HardSigmoid", g.conv_bn(g.op("GlobalAveragePool", x), 8, 8, 1))
    y = g.op("Pad", g.op("Mul", x, gate), g.constant(np.array([0, 1, 0, 2, 0, 0, 1, 0])))
    y = g.op("Resize", y, "", g.constant(np.float32([1, 1, 2, 2])), mode="nearest")
    y = g.op("Concat", y, g.op("Sigmoid", y), axis=-3)
    assert count("transpose", kernel_names(g.model(g.conv_bn(y, 18, 4, 3)))) == 2


def test_a_result_that_is_used_elsewhere_is_not_scaled_in_place():
    g = Graph([1, 4, 5, 5])
    x = g.op("Conv", g.input, g.weight([6, 4, 1, 1], 1))
    y = g.op("Add", x, g.weight([6, 1, 1], 1))
    names = kernel_names(g.model(g.op("Add", g.batch_norm(x, 6), y), g.batch_norm(y, 6), y))
    assert count("conv2d", names) == 1


def test_a_batch_norm_in_training_mode_keeps_its_meaning():
    def compute(x, scale, shift, mean, variance):
        return nn.batch_norm(x, scale, shift, mean, op.abs(variance), axis=1, training=True)[0]

    module = Case(compute, [(2, 3, 4, 4), *[(3,)] * 4]).module(constants=True)
    values = seeded_inputs(module)
    expected = Run(tvm.compile(module, "llvm"), values).outputs()
    assert (
        max_error(Run(compile_model(module, "native", check=False), values).outputs(), expected)
        < ROUNDING
    )


@pytest.mark.parametrize("function", [op.exp, op.tanh, op.erf, op.sigmoid, nn.silu, nn.gelu])
def test_a_polynomial_is_right_at_each_value_and_keeps_nan(function):
    values = np.float32([np.nan, np.inf, -1e4, 1e4, 0, 1e-20, *np.linspace(-80, 80, 4090)])
    module = Case(function, [values.shape]).module()
    (ours,) = Run(compile_model(module, "native", check=False), [values]).outputs()
    (expected,) = Run(running.unscheduled(module), [values]).outputs()
    np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=1e-6)


def test_constant_weights_are_packed_when_the_model_is_built():
    def called(constants):
        module = Case(op.matmul, [(8, 16), (16, 200)]).module(constants)
        return compile_model(module, "native", check=False).as_text()

    assert "weight_prepack" in called(constants=False)
    assert "weight_prepack" not in called(constants=True)


def test_the_error_sees_a_difference_a_nan_and_another_shape():
    expected = [np.float32([1, -4, np.inf])]
    assert max_error([np.float32([1, -4, np.inf])], expected) == 0
    assert max_error([np.float32([2, -4, np.inf])], expected) == 0.25
    for wrong in ([np.nan, -4, np.inf], [1, -4, 0], [[1, -4, np.inf]]):
        assert max_error([np.float32(wrong)], expected) == np.inf
