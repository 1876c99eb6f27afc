"""Two functions have one signature exactly when they do the same to the same operands."""

import json
import random
from itertools import combinations

import numpy as np
import pytest
import tvm
from tvm import te, topi

from tests.support.operators import outputs
from tests.support.sweeps import sized
from tests.support.workloads import encoded, outline, text_of, workloads_in
from tophub_server.compiler.releases.modules import module_of
from tophub_server.core.functions.graphs import function_of
from tophub_server.core.functions.outlines import outline_of
from tophub_server.core.functions.tree import Unreadable

RELEASES = ("0.19", "0.25", "0.26", "0.27")
EPILOGUES = {
    "none": lambda y: y,
    "relu": topi.nn.relu,
    "square": lambda y: y * y,
    "double": lambda y: y + y,
    "tanh": topi.tanh,
    "tanh of relu": lambda y: topi.tanh(topi.nn.relu(y)),
    "relu of tanh": lambda y: topi.nn.relu(topi.tanh(y)),
}
SHARED = {"batch": (1, 2), "dtype": ("float32", "float64"), "epilogue": tuple(EPILOGUES)}
WINDOWS = {
    "size": (7, 8),
    "taps": (1, 2, 3),
    "stride": (1, 2, 3),
    "before": (0, 1),
    "after": (0, 1),
}


def convolution(x, o):
    kernel = te.placeholder((4, 4 // o["groups"], o["taps"], 2), o["dtype"])
    pads = o["before"], 0, o["after"], 0
    window = (o["stride"], 1), pads, (o["dilation"], 1), o["groups"]
    return [kernel], topi.nn.group_conv2d_nchw(x, kernel, *window)


def transposed(x, o):
    kernel, stride = te.placeholder((4, 2, o["taps"] + 1, 2), o["dtype"]), o["stride"] + 1
    window = (stride, 1), (o["before"], 0, o["after"], 0), o["dtype"], (o["extra"], 0)
    return [kernel], topi.nn.conv2d_transpose_nchw(x, kernel, *window)


def pool(x, o):
    window = (o["taps"] + 1, 2), (o["stride"], 1), (o["dilation"], 1)
    return [], topi.nn.pool2d(x, *window, (o["before"], 0, o["after"], 0), o["kind"], o["ceil"])


def product(_, o):
    a, b = (te.placeholder((o["batch"], 5, 5), o["dtype"]) for _ in range(2))
    return [a, b], topi.nn.batch_matmul(a, b, transpose_a=o["a"], transpose_b=o["b"])


FAMILIES = {
    convolution: SHARED | WINDOWS | {"dilation": (1, 2), "groups": (1, 2, 4)},
    transposed: SHARED | WINDOWS | {"extra": (0, 1)},
    pool: SHARED | WINDOWS | {"dilation": (1, 2), "kind": ("max", "avg"), "ceil": (False, True)},
    product: SHARED | {"a": (False, True), "b": (False, True)},
}


def function(family, options):
    x = te.placeholder((options["batch"], 4, options.get("size", 1), 5), options["dtype"])
    others, result = family(x, options)
    tensors = [*[x] * (family is not product), *others, EPILOGUES[options["epilogue"]](result)]
    return tvm.IRModule({"main": te.create_prim_func(tensors)})


def have_one_effect(one, other):
    results = [outputs(each, "llvm") for each in (one, other)]
    return all(a.dtype == b.dtype and np.array_equal(a, b) for a, b in zip(*results, strict=True))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", range(sized(1, full=20)))
@pytest.mark.slow
def test_a_change_of_one_attribute_changes_the_signature_unless_it_changes_nothing(family, seed):
    rng, choices = random.Random(seed), FAMILIES[family]
    options = {name: rng.choice(values) for name, values in choices.items()}
    base = function(family, options)
    assert outline(function(family, options)) == outline(base)
    for name, values in choices.items():
        changed = function(
            family, options | {name: rng.choice([*filter(options[name].__ne__, values)])}
        )
        if outline(changed).function[1] == outline(base).function[1]:
            assert have_one_effect(base, changed), (options, name)
        else:
            # Padding that no window reaches is written all the same.
            is_idle = name in ("after", "ceil", "epilogue")
            assert is_idle or not have_one_effect(base, changed), (options, name)


def test_each_epilogue_has_a_signature_of_its_own():
    options = {name: values[0] for name, values in FAMILIES[product].items()}
    found = {outline(function(product, options | {"epilogue": e})).function for e in EPILOGUES}
    assert len({digest for _, digest, *_ in found}) == len(EPILOGUES)


def test_a_dilation_of_a_window_of_one_tap_is_no_difference():
    options = {name: values[0] for name, values in FAMILIES[convolution].items()}
    one, other = (outline(function(convolution, options | {"dilation": n})) for n in (1, 2))
    assert one.function == other.function


def test_names_literals_the_width_of_indices_and_their_spelling_are_no_part():
    def scaled(name, factor, width, index):
        x = te.placeholder((tvm.tirx.const(24, width),), name=name)
        y = te.compute((4, 6), lambda i, j: x[index(i, j)] * factor, name=f"{name}_scaled")
        return outline(tvm.IRModule({"main": te.create_prim_func([x, y])})).function

    plain = scaled("a", 2.0, "int32", lambda i, j: i * 6 + j)
    assert scaled("b", 0.5, "int64", lambda i, j: (j + 3 * (2 * i)) % 24) == plain
    assert scaled("a", 2.0, "int32", lambda i, j: j * 4 + i) != plain


def test_a_pool_has_named_fields():
    options = {"taps": 2, "stride": 2, "dilation": 1, "before": 1, "after": 0, "kind": "max"}
    options |= {"ceil": False, "batch": 1, "size": 8, "dtype": "float32", "epilogue": "relu"}
    assert outline(function(pool, options)).described[2:] == (
        *("max", (3, 2), (2, 1)),
        *((1, 0, 0, 0), (1, 1)),
    )


def outlines_in(folder):
    return {outline_of(function_of(module)) for _, module in workloads_in(folder)}


def test_releases_agree_on_each_function_that_their_importers_agree_on(data):
    found = {release: outlines_in(data / "releases" / release) for release in RELEASES}
    assert found["0.25"] == found["0.26"] == found["0.27"]
    assert (len(found["0.27"]), len(found["0.19"] & found["0.27"])) == (5, 4)
    hashes = [{name for name, _ in workloads_in(data / "releases" / r)} for r in RELEASES]
    assert not any(one & other for one, other in combinations(hashes, 2))


def test_every_public_workload_has_a_signature_which_it_keeps_when_it_is_built_anew(data):
    folders = [*data.glob("wild/ms_*"), *(data / "releases" / each for each in RELEASES)]
    functions = [function_of(module) for each in folders for _, module in workloads_in(each)]
    assert len(functions) == 9 + 20
    for each in functions:
        assert outline(module_of(each)) == outline_of(each)


def nested(graph):
    nodes = graph["nodes"]
    store = next(each for each in nodes if each["type"].endswith("BufferStore"))["data"]
    for _ in range(5000):
        nodes.append({"type": "prim.Add", "data": {"ty": 4, "a": store["value"], "b": 6}})
        store["value"] = len(nodes) - 1


def circular(graph):
    loop = next(at for at, each in enumerate(graph["nodes"]) if each["type"].endswith(".For"))
    graph["nodes"][loop]["data"]["body"] = loop


def unknown(graph):
    next(each for each in graph["nodes"] if each["type"] == "prim.Mul")["type"] = "fork.Conjure"


def emptied(graph):
    next(each for each in graph["nodes"] if each["type"] == "prim.Mul")["data"].clear()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (nested, r"node \d+ \(prim.Add\) is nested more than 150 deep"),
        (circular, r"node \d+ \(\S+\) is in a circle"),
        (unknown, r"node \d+ \(fork.Conjure\) is not known"),
        (emptied, r"node \d+ \(prim.Mul\) is incomplete"),
    ],
)
def test_a_damaged_module_is_refused_by_its_node(damage, message):
    options = {name: values[0] for name, values in FAMILIES[product].items()}
    damage(graph := json.loads(tvm.ir.save_json(function(product, options))))
    with pytest.raises(Unreadable, match=message):
        function_of(encoded(json.dumps(graph)))


@pytest.mark.parametrize("release", RELEASES)
def test_a_module_with_any_value_replaced_is_read_or_refused(data, release):
    rng, refused = random.Random(0), 0
    texts = [text_of(module) for _, module in workloads_in(data / "releases" / release)]
    for _ in range(150):
        graph = json.loads(rng.choice(texts))
        for node in rng.sample(graph["nodes"], 2):
            fields = node.get("attrs") or node.get("data")
            if fields and isinstance(fields, dict | list):
                place = rng.choice([*fields] if isinstance(fields, dict) else range(len(fields)))
                odd = [None, -1, 10**400, 1.5, "x", "", [], {}, rng.randrange(100), "7", True]
                fields[place] = rng.choice(odd)
        try:
            assert outline_of(function_of(encoded(json.dumps(graph)))).function[1]
        except Unreadable:
            refused += 1
    assert 10 < refused < 150
