"""The operators for which ONNX has few cases of its own, or none, against onnxruntime."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnxruntime import quantization

from benchmarks.model_zoo import Graph
from tests.support.onnx_models import assert_agrees, built, our_outputs, parse, reference_outputs
from tophub_server.compiler.running import Run

RNG = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return (RNG.standard_normal(shape) * scale).astype("float32")


def integers(*shape, dtype="uint8", below=None):
    return RNG.integers(0, below or 64, shape).astype(dtype)


def assert_node_agrees(op_type, inputs, outputs=1, variables=(0,), domain="", **attributes):
    names = ["" if value is None else f"x{at}" for at, value in enumerate(inputs)]
    values = {name: np.asarray(value) for name, value in zip(names, inputs, strict=True) if name}
    given = {f"x{at}": values.pop(f"x{at}") for at in variables}
    results = [f"y{at}" for at in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, domain=domain, **attributes)],
        "one",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in given.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results],
        [numpy_helper.from_array(value, name) for name, value in values.items()],
    )
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    assert_agrees(helper.make_model(graph, opset_imports=opsets, ir_version=10), given)


@pytest.mark.parametrize(
    ("kind", "batch", "size", "attributes"),
    [
        ("LSTM", 1, 70, {"direction": "bidirectional"}),
        ("LSTM", 7, 5, {"direction": "reverse", "input_forget": 1}),
        (
            "LSTM",
            2,
            5,
            {
                "activations": ["HardSigmoid", "Softsign", "Tanh"],
                "activation_alpha": [0.3],
                "activation_beta": [0.4],
            },
        ),
        ("GRU", 3, 20, {"direction": "bidirectional", "clip": 0.7}),
        ("GRU", 4, 33, {"linear_before_reset": 1}),
        ("RNN", 2, 9, {"activations": ["Relu"]}),
    ],
)
def test_a_recurrent_layer_with_every_input(kind, batch, size, attributes):
    gates, count = (
        {"RNN": 1, "GRU": 3, "LSTM": 4}[kind],
        1 + ("bi" in attributes.get("direction", "")),
    )
    weights = [normal(count, gates * size, n, scale=0.3) for n in (6, size)]
    lengths, state = RNG.integers(1, 6, batch).astype("int32"), normal(count, batch, size)
    inputs = [normal(5, batch, 6), *weights, normal(count, 2 * gates * size), lengths, state]
    inputs += [state / 2, normal(count, 3 * size)] * (kind == "LSTM")
    assert_node_agrees(
        kind, inputs, 2 + (kind == "LSTM"), (0, 4, 5), hidden_size=size, **attributes
    )


COLLATZ = """g (int64 n, int64 most, float[2] x) => (int64 last, float[?] grown, int64[?] path)
<int64 one = {1}, int64 two = {2}, int64 three = {3}, bool yes = {1}> {
    last, grown, path = Loop<body = b (int64 turn, bool go, int64 m, float[?] kept)
    => (bool again, int64 next, float[?] more, int64 item) {
        rest = Mod(m, two)
        is_odd = Equal(rest, one)
        next = If<then_branch = t () => (int64 a) { triple = Mul(m, three) a = Add(triple, one) },
                  else_branch = e () => (int64 b) { b = Div(m, two) }>(is_odd)
        again = Greater(next, one)
        more = Concat<axis=0>(kept, x)
        item = Identity(m)
    }>(most, yes, n, x)
}"""


def test_a_loop_ends_where_data_says_and_its_values_may_grow():
    model, x = parse(COLLATZ), normal(2)
    executable = built(model).executable
    for n, most in ((27, 1000), (27, 5), (2, 1000), (6, 0)):
        inputs = {"n": np.array(n), "most": np.array(most), "x": x}
        ours = Run(executable, list(inputs.values())).outputs()
        for mine, expected in zip(ours, reference_outputs(model, inputs), strict=True):
            np.testing.assert_array_equal(mine, expected)


def test_a_long_loop_does_not_overflow_the_stack():
    model = parse("""g (int64 turns) => (int64 total) <int64 zero = {0}> {
        total = Loop<body = b (int64 turn, bool go, int64 sum) => (bool again, int64 next) {
            again = Identity(go) next = Add(sum, turn) }>(turns, "", zero) }""")
    assert our_outputs(model, {"turns": np.array(100_000)})[0] == sum(range(100_000))


def test_a_long_scan_keeps_its_shapes_fixed():
    model = parse("""g (float[3] start, float[3,50] x) => (float[3] last, float[3,50] y) {
        last, y = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
        scan_output_axes=[1], body = b (float[3] s, float[3] row) => (float[3] t, float[3] u) {
            t = Add(s, row) u = Tanh(t) }>(start, x) }""")
    assert_agrees(model, {"start": normal(3), "x": normal(3, 50)})


@pytest.mark.parametrize("length", [400, 2048])
def test_a_spectrogram(length):
    window = np.hanning(length).astype("float32")
    model = parse(
        f"g (float[1,4096,1] x, float[{length}] w) => (float[] y)"
        f"<int64 hop = {{160}}> {{ y = STFT(x, hop, w) }}"
    )
    signal = normal(1, 4096, 1)
    (ours,) = our_outputs(model, {"x": signal, "w": window})
    frames = np.lib.stride_tricks.sliding_window_view(signal.ravel(), length)[::160]
    np.testing.assert_allclose(ours[0] @ [1, 1j], np.fft.rfft(frames * window), atol=2e-4)


def test_random_numbers_have_their_distributions_and_are_new_at_each_call():
    model = parse("""g (float[200,200] x, float[1,3] logits)
    => (float[] n, float[] m, float[] u, float[] b, int32[] c) {
        n = RandomNormalLike<mean=3.0, scale=2.0>(x)
        m = RandomNormalLike<mean=3.0, scale=2.0>(x)
        u = RandomUniform<shape=[40000], low=-1.0, seed=5.0>()
        b = Bernoulli(x)
        c = Multinomial<sample_size=40000>(logits) }""")
    run = Run(
        built(model).executable,
        [np.full((200, 200), 0.3, "float32"), np.log(np.float32([[1, 2, 7]]))],
    )
    first, (n, m, u, b, c) = run.outputs(), run.outputs()
    facts = [n.mean(), n.std(), u.mean(), u.min(), u.max(), b.mean(), *np.bincount(c[0]) / 40000]
    np.testing.assert_allclose(facts, [3, 2, 0, -1, 1, 0.3, 0.1, 0.2, 0.7], atol=0.06)
    for one, other in ((n, m), (n, first[0]), (u, first[2]), (u[1:], u[:-1])):
        assert abs(np.corrcoef(one.ravel(), other.ravel())[0, 1]) < 0.03


X, ROW, SCALE, ZERO = normal(2, 5, 16), normal(16), np.float32(0.05), np.uint8(30)
MASK = np.int32([[1] * 5, [1, 1, 1, 0, 0]])
CACHE, TURNS = normal(2, 2, 2, 5, 16), normal(2, 9, 8)
TABLES = [normal(n, 16) for n in (64, 8, 2)]
IDS, SEGMENTS = integers(2, 5, dtype="int32"), integers(2, 5, dtype="int32", below=2)


@pytest.mark.parametrize(
    ("op_type", "inputs", "options"),
    [
        ("Attention", [X, normal(16, 48, scale=0.3), normal(48), MASK], {"num_heads": 2}),
        (
            "Attention",
            [X, normal(16, 48, scale=0.3), normal(48), np.int32([7, 4]), normal(2, 2, 2, 3, 8)],
            {"num_heads": 2, "unidirectional": 1, "outputs": 2},
        ),
        (
            "MultiHeadAttention",
            [X, normal(2, 5, 16), normal(2, 5, 16), normal(48), MASK, normal(2, 2, 5, 5)],
            {"num_heads": 2},
        ),
        (
            "QAttention",
            [integers(2, 5, 16), integers(16, 48), normal(48), SCALE, SCALE / 4, MASK, ZERO, ZERO],
            {"num_heads": 2},
        ),
        ("SkipLayerNormalization", [X, normal(2, 5, 16), ROW, ROW, ROW], {}),
        ("SkipSimplifiedLayerNormalization", [X, normal(2, 5, 16), ROW, ROW], {}),
        ("EmbedLayerNormalization", [IDS, SEGMENTS, *TABLES, ROW, ROW, MASK], {"outputs": 2}),
        (
            "QEmbedLayerNormalization",
            [
                IDS,
                SEGMENTS,
                *(integers(*x.shape) for x in (*TABLES, ROW, ROW)),
                MASK,
                *[SCALE] * 5,
                *[ZERO] * 5,
            ],
            {"outputs": 2},
        ),
        ("RotaryEmbedding", [X, np.int64([2]), normal(9, 4), normal(9, 4)], {}),
        (
            "RotaryEmbedding",
            [X, integers(2, 5, dtype="int64", below=9), normal(9, 2), normal(9, 2)],
            {"interleaved": 1, "num_heads": 2, "rotary_embedding_dim": 4},
        ),
        (
            "GroupQueryAttention",
            [normal(2, 5, 64), X, -X, None, None, np.int32([4, 4]), np.int32(5)],
            {"num_heads": 8, "kv_num_heads": 2, "outputs": 3, "local_window_size": 2},
        ),
        (
            "GroupQueryAttention",
            [normal(2, 1, 128), None, None, *CACHE, np.int32([5, 2]), np.int32(6), *TURNS],
            {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, "do_rotary": 1, "variables": (0, 5)},
        ),
        (
            "GroupQueryAttention",
            [normal(1, 2, 128), None, None, *CACHE[:, :1], np.int32([3]), np.int32(4), *TURNS],
            {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, "do_rotary": 1, "softcap": 2.0},
        ),
        (
            "GatherBlockQuantized",
            [integers(64, 24, below=256), IDS, normal(64, 3), integers(64, 2, below=256)],
            {"block_size": 16, "variables": (1,)},
        ),
        (
            "DynamicQuantizeLSTM",
            [X, integers(2, 16, 24), integers(2, 6, 24), normal(2, 48), *[None] * 4]
            + [np.abs(normal(2, 24)) / 99, np.full((2, 24), ZERO)] * 2,
            {"hidden_size": 6, "direction": "bidirectional", "outputs": 3},
        ),
        ("FusedMatMul", [X, normal(7, 16)], {"transB": 1, "alpha": 0.5}),
        (
            "FusedConv",
            [X, normal(4, 5, 3), normal(4)],
            {"activation": "Clip", "activation_params": [0.0, 2.0]},
        ),
        ("QuickGelu", [X], {}),
        ("BiasGelu", [X / 4, ROW / 4], {}),
        (
            "DynamicQuantizeMatMul",
            [X, integers(16, 7), np.abs(normal(7)), integers(7), normal(7)],
            {},
        ),
        ("MatMulIntegerToFloat", [integers(5, 16), integers(16, 7), SCALE, SCALE, ZERO, ZERO], {}),
        (
            "MatMulNBits",
            [normal(3, 48), integers(7, 3, 8, below=256), normal(21), integers(14, below=256)],
            {"K": 48, "N": 7, "bits": 4, "block_size": 16},
        ),
    ],
)
@pytest.mark.slow
def test_an_operator_of_onnxruntimes_own(op_type, inputs, options):
    assert_node_agrees(op_type, inputs, domain="com.microsoft", **options)


def test_what_onnxruntimes_quantiser_writes_is_within_a_step(tmp_path):
    g = Graph([1, 3, 8, 8])
    x = g.op("LeakyRelu", g.op("Conv", g.input, g.weight([8, 3, 3, 3], 0.2), g.weight([8], 1)))
    x = g.op("Concat", g.op("Mul", x, g.op("Sigmoid", x)), g.op("Add", x, x), axis=1)
    x = g.op("Softmax", g.op("AveragePool", x, kernel_shape=[2, 2]), axis=1)
    image = normal(1, 3, 8, 8)

    class Reader(quantization.CalibrationDataReader):
        batches = iter([{"input": image}])

        def get_next(self):
            return next(self.batches, None)

    unsigned = dict.fromkeys(("activation_type", "weight_type"), quantization.QuantType.QUInt8)
    form = quantization.QuantFormat.QOperator
    quantization.quantize_static(
        g.model(g.classifier(x, 16)),
        tmp_path / "q.onnx",
        Reader(),
        form,
        per_channel=True,
        **unsigned,
    )
    model = onnx.load(tmp_path / "q.onnx")
    assert len({node.op_type for node in model.graph.node if node.domain}) >= 8
    (ours,), (expected,) = (
        our_outputs(model, {"input": image}),
        reference_outputs(model, {"input": image}),
    )
    assert np.abs(ours - expected).max() <= 1.01 * np.diff(np.unique(expected)).min()
