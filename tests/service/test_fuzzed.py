"""Whatever the parsers are fed, they answer or refuse; nothing else escapes."""

import itertools
import json
from urllib.parse import quote

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.inprocess import serving
from tests.support.trials import TARGET, layers, tensor, transposed, trial
from tophub_server.core.errors import BadInput
from tophub_server.core.records.keys import decode_workload, parse_workload
from tophub_server.core.targets import parse_target

WORDS = [
    "TENSOR",
    "float32",
    "int8",
    "NCHW",
    "",
    "sp",
    "ot",
    "ansor",
    "meta_schedule",
    "cuda",
    "\0",
]
NUMBERS = [0, 1, 2, 3, -1, 16, 2**31, 2**63, 10**400, 0.5, 1e308, True]
NUMBERING = itertools.count()
VALUES = st.recursive(
    st.sampled_from([*WORDS, *NUMBERS, None, {}]),
    lambda inner: st.lists(inner, max_size=4),
    max_leaves=5,
)
CONVOLUTION = [tensor(1, 16, 8, 8), tensor(16, 16, 3, 3), [1, 1], [1, 1, 1, 1], [1, 1]]
PACKED = [tensor(1, 2, 8, 8, 1, 16, dtype="int8"), tensor(2, 2, 3, 3, 16, 16, dtype="int8")]
VTA = "ext_dev -device=vta -model=pynq_1x16_i8w8a32_15_15_18_17"
QUERIES = [
    [TARGET, transposed()],
    [TARGET, ["conv2d_NCHWc.x86", *CONVOLUTION, "NCHW", "NCHW", "float32"]],
    ["cuda -model=tx2", ["conv2d_nchw.cuda", *CONVOLUTION, "float32"]],
    [
        "cuda",
        [
            "conv2d",
            [1, 16, 8, 8, "float32"],
            [16, 16, 3, 3, "float32"],
            [1, 1],
            [1, 1],
            "NCHW",
            "float32",
        ],
    ],
    [VTA, ["conv2d_packed.vta", *PACKED, *CONVOLUTION[2:], "NCHW1n16c", "int32"]],
    ["cuda", ["ansor", "abc", [1, 512]]],
]
LINES = [
    *(json.loads(trial(workload, target=target)) for target, workload in QUERIES),
    {
        "i": [
            "cuda",
            "topi_nn_conv2d",
            [],
            {},
            QUERIES[3][1],
            {"i": 1, "t": "direct", "c": None, "e": []},
        ],
        "r": [[0.1], 0, 1, 1],
        "v": 0.1,
    },
    {"i": [['["abc", [1, 512]]', "cuda"], [[], [["SP", 1]]]], "r": [[0.1], 0, 1, 1], "v": "v0.6"},
]


@st.composite
def mutated(draw, originals):
    """One of the originals, with a value somewhere inside it replaced, dropped or added."""
    document = json.loads(json.dumps(draw(st.sampled_from(originals))))
    places = list(places_in(document))
    parent, place = places[draw(st.integers(0, len(places) - 1))]
    action = draw(st.sampled_from(["replace", "replace", "drop", "add"]))
    if action == "drop":
        del parent[place]
    elif action == "add" and isinstance(parent, list):
        parent.insert(place, draw(VALUES))
    else:
        parent[place] = draw(VALUES)
    return document


def places_in(value):
    for place in value if isinstance(value, dict) else range(len(value)):
        yield value, place
        if isinstance(value[place], dict | list):
            yield from places_in(value[place])


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with serving(f"sqlite:///{tmp_path_factory.mktemp('fuzz')}/db") as api:
        api.upload(
            "p", layers(3) + b"\n".join(json.dumps(x).encode() for x in LINES[:5]), force=True
        )
        yield api


@settings(max_examples=400)
@given(mutated(QUERIES))
@example([TARGET, ["conv2d_NCHWc.x86", None]])
@pytest.mark.slow
def test_no_query_makes_the_server_fail(service, query):
    body = {
        "package": "p",
        "suggest": True,
        "queries": [dict(zip(("target", "workload"), query, strict=False))],
    }
    assert service.http.post("/v1/lookup", content=json.dumps(body)).status_code in (200, 422)
    assert service.http.get("/v1/misses?limit=1").status_code == 200


@settings(max_examples=150)
@given(mutated(LINES))
@pytest.mark.slow
def test_a_line_is_refused_or_can_be_stored_served_and_compared(service, document):
    log = json.dumps(document).encode() + b"\n"
    package = f"p{next(NUMBERING)}"
    imported = service.upload(package, log, version="v0.01")
    assert imported.status_code in (201, 422)
    assert service.upload(package, layers(1) + log, replace=True, force=True).status_code < 500
    if imported.is_success:
        service.get(f"/v1/packages/{package}/diff", **{"from": "v0.01"})
        for release in ("0.6", "0.19"):
            assert service.http.get(f"/tophub/for/{release}/{package}_v0.01.log").status_code < 500


PIECES = ["llvm", "cuda", " -keys=", " -model", "=", "'", '"', "\\", " ", "-", ",", "{", "é", "\n"]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join) | st.text(max_size=20))
def test_a_target_that_reads_still_reads_once_it_is_edited(text):
    try:
        target = parse_target("llvm " + text)
    except BadInput:
        return
    edited = parse_target(target.edited({"model": "m"}))
    assert (edited.keys, edited.model) == (target.keys, "m")


@settings(max_examples=300)
@given(st.text("()[]',\"-01aN. \\x", max_size=20))
def test_a_workload_that_reads_survives_json(text):
    try:
        key = parse_workload(f"('t', {text})")
    except BadInput:
        return
    assert parse_workload(json.dumps(key)) == key


@settings(max_examples=400)
@given(mutated([workload for _, workload in QUERIES]), st.booleans())
def test_the_quick_reader_of_workloads_agrees_with_the_plain_one(workload, as_text):
    def read(reader, given):
        try:
            return repr(reader(given))
        except BadInput:
            return None

    sent = json.dumps(workload) if as_text else workload
    assert read(decode_workload, json.dumps(sent).encode()) == read(parse_workload, sent)


@settings(max_examples=300)
@given(st.lists(st.sampled_from(["&", "=", "%", "%ff", "%00", "+", "target", "count", "é", "["])))
def test_no_query_string_makes_the_server_fail(service, pieces):
    query = f"workload=%5B%22a%22%5D&target=llvm{quote(''.join(pieces), safe='&=%+')}"
    assert service.http.get(f"/v1/lookup?{query}").status_code in (200, 422)


@settings(max_examples=300)
@given(st.text(" \t\r\n\x0b\xa0a=-#,", max_size=12))
def test_a_target_without_quotes_is_split_as_the_shell_would(text):
    def options(target):
        try:
            return parse_target(target).options
        except BadInput:
            return None

    assert options(f"llvm -model=m{text} -a=1") == options(f"llvm -model=m{text} -a='1'")
