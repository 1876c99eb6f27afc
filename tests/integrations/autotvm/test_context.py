"""Real TVM 0.19 builds through the dispatch context, against a live server."""

import json

import numpy as np
import pytest

from tests.support.client_layers import DENSE, dense, given
from tests.support.client_logs import new_package
from tests.support.faulty import HANG, HANG_UP

NOPACK, PACK = "dense_nopack.x86", "dense_pack.x86"
RK3399 = "llvm -device=arm_cpu -model=rk3399 -mtriple=aarch64-linux-gnu -mattr=+neon"
RESNET_LAYER = {
    "shape": [1, 64, 56, 56],
    "layers": [["conv2d", [64, 64, 3, 3], {"padding": 1, "kernel_size": [3, 3], "channels": 64}]],
}


@pytest.fixture
def publish(server):
    def publish(log):
        name = new_package()
        server.upload(name, log, version="v0.01").raise_for_status()
        return name

    return publish


@pytest.fixture
def untuned(publish):
    """A package with another layer than `DENSE`."""
    return publish(dense(units=32))


@pytest.fixture
def build(tvm019, client):
    return lambda package, model=DENSE, **options: tvm019(
        "build", **{"client": client, "package": package, **model, **options}
    )


def counted(server, package):
    misses = server.get("/v1/misses", limit=10_000).json()["misses"]
    return [(m["workload"][0], m["count"]) for m in misses if m["packages"] == [package]]


@pytest.mark.parametrize(
    ("file", "target", "template"),
    [
        ("llvm_v0.04.log", "llvm", "conv2d_NCHWc.x86"),
        ("arm_cpu_v0.08.log", RK3399, "conv2d_nchw_winograd.arm_cpu"),
        ("cuda_v0.10.log", "cuda -model=1080ti -arch=sm_61", "conv2d_nchw_winograd.cuda"),
    ],
)
@pytest.mark.full
def test_the_program_is_the_one_that_tvm_makes_from_the_file(
    build, tvm019, publish, data, tmp_path, file, target, template
):
    lines = (data / "tophub" / file).read_bytes().splitlines(keepends=True)
    log = tmp_path / file
    log.write_bytes(b"".join(line for line in lines if b"[1, 64, 56, 56]" in line))
    model = RESNET_LAYER | {"target": target}
    report = build(publish(log), model, strict=True)
    assert given(report) == [("hit", template)]
    assert report["value"] == tvm019("build_from_file", **model, log=log)
    assert report["value"] != tvm019("build_from_file", **model, log=None)


def test_one_template_with_a_record_is_no_fallback(build, publish, server):
    package = publish(dense(NOPACK))
    report = build(package, strict=True)
    assert given(report) == [("hit", NOPACK)]
    assert report["printed"] == "TopHub: 1 hit, 0 migrated, 0 missed [tophub untuned=0]\n"
    assert counted(server, package) == []


@pytest.mark.parametrize(("cheap", "dear"), [(PACK, NOPACK), (NOPACK, PACK)])
def test_of_two_templates_the_cheaper_is_used(build, publish, cheap, dear):
    assert given(build(publish(dense(dear, 0.2) + dense(cheap, 0.1)))) == [("hit", cheap)]


def test_a_later_package_does_not_outbid_an_earlier_one_with_another_template(build, publish):
    packages = [publish(dense(NOPACK, 0.9)), publish(dense(PACK, 0.1))]
    assert given(build(packages)) == [("hit", NOPACK)]


def test_a_fallback_is_reported_and_counted_once_with_its_cause(build, publish, server):
    package = publish(dense(PACK, units=32))
    report = build(package)
    assert given(report) == [("miss", PACK)]
    assert report["printed"].count("TopHub: 0 hit, 0 migrated, 1 missed") == 1
    assert f"The nearest stored operator, {package}@v0.01 line 1" in report["printed"]
    assert counted(server, package) == [(PACK, 1)]


def test_strict_mode_fails_the_build_and_names_the_operator(build, untuned):
    report = build(untuned, strict=True)
    assert "value" not in report
    assert report["error"].startswith("MissingSchedule")
    assert "('dense_pack.x86', ('TENSOR', (1, 16), 'float32')" in report["error"]


def test_strict_mode_lets_allowed_templates_alone_fall_back(build, untuned):
    assert build(untuned, strict=True, allow="dense_*")["error"] is None
    assert build(untuned, strict=True, allow=["conv2d_*"])["error"] is not None


def test_strict_mode_covers_a_template_called_without_relay(build, untuned):
    assert "('dense_nopack.x86'" in build(untuned, strict=True, action="topi")["error"]


@pytest.mark.parametrize("action", ["extract", "ansor"])
def test_a_question_whose_answer_is_not_used_is_no_fallback(build, untuned, server, action):
    report = build(untuned, strict=True, action=action)
    assert (report["error"], report["outcomes"]) == (None, [])
    assert report["value"]
    assert counted(server, untuned) == []


def test_a_symbolic_dimension_is_asked_by_name(build, untuned):
    report = build(untuned, DENSE | {"shape": [None, 16]}, action="vm")
    (outcome,) = report["outcomes"]
    assert (outcome["status"], outcome["workload"][1][1]) == ("miss", ["any_dim", 16])


def test_a_suggestion_is_applied_computes_rightly_and_still_counts_as_wanted(
    build, publish, server, tvm019, tmp_path
):
    untuned = publish(dense(PACK, tile=2, units=32))
    report = build(untuned, suggest=True, strict=True, action="run")
    assert given(report) == [("suggested", PACK)]
    np.testing.assert_allclose(report["value"], np.sum(report["weights"], axis=2), atol=1e-5)
    assert counted(server, untuned) == [(PACK, 1)]
    workload, log = report["outcomes"][0]["workload"], tmp_path / "suggested.log"
    suggestion = server.lookup(untuned, DENSE["target"], workload, suggest=True)["suggestion"]
    log.write_text(json.dumps(suggestion["record"]))
    expected = tvm019("build_from_file", **DENSE, log=log)
    assert build(untuned, suggest=True)["value"] == expected != build(untuned)["value"]


def test_a_suggestion_never_displaces_another_templates_record(build, publish):
    assert given(build(publish(dense(NOPACK)), suggest=True)) == [("hit", NOPACK)]


def test_a_log_of_ones_own_answers_before_a_suggestion(build, untuned, server, tmp_path):
    log = tmp_path / "own.log"
    log.write_bytes(dense(NOPACK))
    assert given(build(untuned, outer=log, suggest=True)) == [("local", NOPACK)]
    inside = build(untuned, inner=log, strict=True)
    assert (inside["error"], inside["outcomes"]) == (None, [])
    assert counted(server, untuned) == []


def test_another_devices_record_is_pointed_out_or_refused(build, publish):
    package = publish(dense(target="llvm -keys=cpu -model=big"))
    model = DENSE | {"target": "llvm -keys=cpu -model=small"}
    assert "tuned on big, not small" in build(package, model)["printed"]
    assert given(build(package, model, same_model=True)) == [("miss", PACK)]


def test_with_the_server_down_a_build_is_the_same_and_says_so(build, publish, proxy):
    package = publish(dense(NOPACK))
    online = build(package)
    proxy.fault = HANG_UP
    offline = build(package, strict=True)
    assert (offline["value"], given(offline)) == (online["value"], [("hit", NOPACK)])
    assert "answers came from the cache" in offline["printed"]


def test_with_a_silent_server_and_no_cache_a_build_waits_once_and_goes_on(build, client, proxy):
    proxy.fault = HANG
    report = build("team", client=client | {"timeout": 0.3})
    assert (report["error"], given(report)) == (None, [("miss", PACK)])
    assert "the cache has no answer" in report["printed"]
    assert len(proxy.requests) <= 1


def test_each_workload_is_asked_once(build, publish, proxy):
    build(publish(dense(PACK)))
    asked = [json.loads(request.body)["queries"][0]["workload"][0] for request in proxy.requests]
    assert sorted(asked) == [NOPACK, PACK]


def test_a_misspelt_package_is_an_error_and_not_a_slow_model(build):
    assert "there is no package no-such" in build("no-such")["error"]
