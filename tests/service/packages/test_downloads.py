"""The channel as TVM's source of defaults."""

import json
import subprocess
from dataclasses import replace
from math import prod
from pathlib import Path

import pytest

from tests.support.sample_keys import CUDA_KNOBS, conv_key, record, sample_key
from tests.support.servers import Server, clean_environment
from tophub_server.core.lint.defaults import BORROWING_TEMPLATES
from tophub_server.core.records import Config, Knob
from tophub_server.core.registry import BUILTIN
from tophub_server.core.targets.kinds import PINNED_PACKAGES
from tophub_server.formats import autotvm, log
from tophub_server.service import checks

TUNED_ON = {
    "cuda": {"cuda": "cuda", "rocm": "rocm -mcpu=gfx900", "opencl": "opencl"},
    "intel_graphics": {"opencl": "opencl"},
    "arm_cpu": {"arm_cpu": "llvm -device=arm_cpu -model=rk3399"},
    "mali": {"mali": "opencl -device=mali -model=rk3399"},
    "bifrost": {"mali": "opencl -device=bifrost -model=rk3399"},
}


def tuners_record(name, target):
    """With -1 for each first factor, and no knob that its shape may not need."""
    template = BUILTIN.template(name)
    values = {
        "sp": lambda parts: (-1, *[1] * (parts - 1)),
        "re": lambda parts: tuple(range(parts)),
        "an": lambda parts: ("none",) * parts,
        "ot": lambda _: 0,
    }
    knobs = (
        Knob(k.name, k.kind, values[k.kind](k.parts)) for k in template.knobs if not k.optional
    )
    key = sample_key(template, template.revisions[-1], batch=1, channels=24, size=20)
    return replace(record(key, target=target), config=Config(tuple(knobs)))


def channel(api, package="cuda"):
    return log.read([api.http.get(f"/tophub/for/0.19/{package}_v0.10.log").content]).records


def test_the_gate_warns_of_a_tuners_splits_and_the_channel_gives_real_factors(api, data):
    published = api.upload("cuda", data / "reports" / "tuner-splits.log").json()
    assert "breaks_defaults" in [finding["code"] for finding in published["findings"]]
    (served,) = channel(api)
    extents = [prod(value) for _, kind, value in served.config.knobs if kind == "sp"]
    assert extents == [16, 12, 12, 8, 3, 3]
    assert checks.lint([served], BUILTIN) == []


@pytest.mark.parametrize(
    ("stored", "is_served"),
    [
        (record(knobs=CUDA_KNOBS | {"tile_f": (0, 1, 1, 1)}), True),
        (record(knobs=CUDA_KNOBS | {"tile_f": (10**18, 1, 1, 1)}), True),
        (record(conv_key(padding="SAME")), True),
        (record(target="cuda -target_device_type=2"), True),
        (record(conv_key(padding="SAME"), {"tile_f": (4, 1, 1, 1)}), False),
        (record(knobs=CUDA_KNOBS | {"tile_f": (-1, 10**9, 10**9, 1)}), False),
        (record(knobs=CUDA_KNOBS | {"unroll_explicit": "yes"}), False),
        (record(target="npu -keys=gpu"), False),
    ],
)
def test_what_would_stop_other_builds_is_mended_or_left_out(api, stored, is_served):
    api.upload("cuda", autotvm.encode(stored), version="v0.01").raise_for_status()
    assert "breaks_defaults" in [finding.code for finding in checks.lint([stored], BUILTIN)]
    served = channel(api)
    assert len(served) == is_served
    assert [f for f in checks.lint(served, BUILTIN) if f.severity != "info"] == []


@pytest.mark.full
def test_tvm_019_makes_every_default_through_the_channel(data, legacy_python, tmp_path):
    def jobs(location, name, packages):
        caches = ((package, str(tmp_path / name / package)) for package in packages)
        return [{"location": location, "cache": cache, "package": p} for p, cache in caches]

    pinned = [data / "tophub" / f"{name}_{number}.log" for name, number in PINNED_PACKAGES.items()]
    uploads = {package: [] for package in ("cuda", "rocm", "opencl", "arm_cpu", "mali")}
    for name in sorted(BORROWING_TEMPLATES):
        for package, target in TUNED_ON[name.split(".")[1]].items():
            uploads[package].append(autotvm.encode(tuners_record(name, target)))
    with Server(tmp_path / "server", "--no-starter") as server:
        server.import_file(*pinned)
        asked = []
        # The same files as the channel's, which the uploads below would change.
        for package, number in PINNED_PACKAGES.items():
            (cache := tmp_path / "published" / package).mkdir(parents=True)
            served = server.http.get(f"/tophub/for/0.19/{package}_{number}.log")
            (cache / f"{package}_{number}.log").write_bytes(served.content)
        asked += jobs("NONE", "published", PINNED_PACKAGES)
        for package, lines in uploads.items():
            server.upload(package, b"\n".join(lines)).raise_for_status()
        for path in [*data.glob("wild*/*.*"), data / "reports" / "tuner-splits.log"]:
            if path.name not in ("SOURCES.md", "expected.json") and "ansor" not in path.name:
                package = "cuda" if "cuda" in path.name + path.read_text()[:40] else "arm_cpu"
                server.upload(package, path, force=True).raise_for_status()
        asked += jobs(f"{server.url}/tophub/for/0.19", "uploaded", uploads)
        asked += jobs(f"{server.url}/tophub", "stored", ["cuda"])
        done = subprocess.run(
            [legacy_python, "-I", Path(__file__).parents[2] / "support" / "tvm019_defaults.py"],
            input=json.dumps(asked),
            env=clean_environment(HOME=str(tmp_path)),
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr[-3000:]
    *through_the_channel, stored = json.loads(done.stdout.splitlines()[-1])
    assert [failure for job in through_the_channel for failure in job["failures"]] == []
    assert sum(job["scheduled"] for job in through_the_channel) > 250
    assert any("v100: ValueError('math domain error" in failure for failure in stored["failures"])
