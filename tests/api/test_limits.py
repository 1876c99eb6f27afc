"""Input at each stated limit is served, and input just past it is refused."""

import gzip
from http.client import HTTPResponse

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import load
from tests.support.servers import Server
from tests.support.trials import TARGET, codes, layers, tensor, transposed, trial

MIB = 1 << 20
ANONYMOUS = {"Authorization": ""}


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    """The kernel ends it if it takes more than a minute of CPU, or 400 MiB more than at rest."""
    with Server(tmp_path_factory.mktemp("capped"), max_log_bytes=20 * MIB) as server:
        server.upload("p", layers(40))
        server.get("/why")
        process = psutil.Process(server.process.pid)
        if hasattr(process, "rlimit"):
            process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + 400 * MIB,) * 2)
            process.rlimit(psutil.RLIMIT_CPU, (60, 60))
        yield server


def ask(server, workload=None, target=TARGET, count=1, package="p", **options):
    queries = [{"target": target, "workload": workload or transposed()}] * count
    body = {"package": package, "queries": queries, **options}
    return server.http.post("/v1/lookup", json=body, headers=ANONYMOUS)


def nested(depth):
    return [1] if depth == 1 else [nested(depth - 1)]


def padded_lookup(server, size):
    return server.http.post("/v1/lookup", content=b'{"queries": []}'.ljust(size))


def commented_log(size):
    comments = (b"#" * 1023 + b"\n") * (size // 1024 + 1)
    return gzip.compress((trial() + comments)[:size], 1)


def pasted(server, count):
    text = load.warnings(["custom", n] for n in range(count))
    return server.http.post("/why?format=json", data={"text": text, "package": "p"})


LIMITS = {
    "workload": (65_536, lambda s, n: ask(s, load.long_workload(n))),
    "workload as text": (65_536, lambda s, n: ask(s, str(("custom", "x" * (n - 14))))),
    "depth": (32, lambda s, n: ask(s, ["custom", nested(n - 1)])),
    "arguments": (64, lambda s, n: ask(s, ["conv2d_nchw.cuda", *[1] * n])),
    "target": (8192, lambda s, n: ask(s, target="llvm -model=".ljust(n, "m"))),
    "keys": (32, lambda s, n: ask(s, target="llvm -keys=" + ",".join(map(str, range(n))))),
    "options": (
        128,
        lambda s, n: ask(s, target={"kind": "llvm"} | {f"o{k}": 1 for k in range(n)}),
    ),
    "queries": (1000, lambda s, n: ask(s, count=n)),
    "packages": (16, lambda s, n: ask(s, package=["p"] * n)),
    "request": (16 * MIB, padded_lookup),
    "pasted workloads": (1000, pasted),
    "log": (20 * MIB, lambda s, n: s.upload("log", commented_log(n))),
    "broken lines": (1000, lambda s, n: s.upload("broken", trial() + b"?\n" * n, force=True)),
    "message": (2000, lambda s, n: s.upload("message", trial(), message="m" * n)),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_limit_is_where_the_manual_says(capped, name):
    limit, send = LIMITS[name]
    assert (served := send(capped, limit)).is_success, served.text
    refused = send(capped, limit + 1)
    assert refused.status_code in (413, 422)
    assert f"{limit:,}" in refused.json()["detail"]


def test_a_line_past_the_limit_is_refused_by_its_number(capped):
    response = capped.upload("line", gzip.compress(trial() + b"x" * (16 * MIB + 1), 1))
    assert (response.status_code, "line 2" in response.text) == (413, True)


def test_an_endless_header_is_refused(capped):
    start = b"GET /healthz HTTP/1.1\r\nX-Long: "
    with load.send(capped.port, start) as connection, pytest.raises(ConnectionError):
        for _ in range(1000):
            connection.sendall(b"x" * MIB)
    assert capped.get("/healthz").json()["status"] == "ok"


@pytest.mark.parametrize(
    ("path", "length", "status"), [("/v1/lookup", 17 * MIB, 413), ("/v1/tokens", MIB, 401)]
)
def test_a_body_that_will_be_refused_is_not_waited_for(capped, path, length, status):
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n\r\n"
    with load.send(capped.port, head.encode() + b" " * 100_000) as connection:
        (response := HTTPResponse(connection)).begin()
    assert response.status == status


def test_long_misses_are_answered_and_not_kept(capped):
    before = capped.get("/v1/misses", limit=1).json()["total"]
    listed, long = (ask(capped, load.long_workload(n)).json()["results"][0] for n in (8000, 9000))
    assert ("not_listed" in codes(listed), "not_listed" in codes(long)) == (False, True)
    assert capped.get("/v1/misses", limit=1).json()["total"] == before + 1


def test_a_link_to_long_warnings_is_answered_or_refused(capped):
    unknown = [load.long_workload(40_000, n) for n in range(17)]
    assert len(capped.get(load.why_link(load.warnings(unknown)) + "&format=json").json()["results"])
    known = [["conv2d_nchw.cuda", n, *[1] * 3000] for n in range(17)]
    refused = capped.http.get(load.why_link(load.warnings(known)))
    assert (refused.status_code, "at most 64 arguments" in refused.text) == (413, True)


FRAGMENTS = [
    *("1 tuned, 1 ported, ", "f: its schedule (", "tophub_server", "Cannot find workload: "),
    *("Cannot find config for target=", "miss from ", "miss: ('", "fused", "\x1b[", "\\n", "'"),
]


@pytest.mark.parametrize("fragment", FRAGMENTS)
def test_no_long_line_takes_the_server_past_its_cap(capped, fragment):
    text = "Kernel Calls Status Source\n" + fragment * (500_000 // len(fragment))
    assert capped.http.post("/why?format=json", data={"text": text}).is_success


VAST = st.sampled_from([1, 3, 720_720, 2**31 - 1, 2**61 - 1, 2**63, 10**400])
TEMPLATES = {
    "conv2d_nchw.cuda": ("cuda -model=tx2", []),
    "conv2d_nchw_winograd.cuda": ("cuda", []),
    "depthwise_conv2d_nchw.cuda": ("cuda", []),
    "conv2d_nchw_spatial_pack.arm_cpu": ("llvm -device=arm_cpu", []),
    "conv2d_NCHWc.x86": ("llvm", ["NCHW", "NCHW"]),
}


@settings(max_examples=150)
@given(st.sampled_from(list(TEMPLATES)), *[VAST] * 4, st.just(3) | VAST, *[st.just(1) | VAST] * 2)
def test_no_number_is_too_large_for_a_suggestion(
    capped, template, batch, inputs, outputs, size, window, stride, pad
):
    target, layouts = TEMPLATES[template]
    kernel = (inputs, 1) if "depthwise" in template else (outputs, inputs)
    tensors = tensor(batch, inputs, size, size), tensor(*kernel, window, window)
    workload = [template, *tensors, [stride] * 2, [pad] * 4, [1, 1], *layouts, "float32"]
    [result] = ask(capped, workload, target, suggest=True).json()["results"]
    assert result["suggestion"] or {"invalid_operator", "no_suggestion"} & {*codes(result)}
    if max(batch, inputs, size, window, stride, pad) >= 2**63:
        assert "invalid_operator" in codes(result)
