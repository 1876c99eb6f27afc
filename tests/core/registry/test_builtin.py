"""The declarations, held to what was read from each TVM release and to what TVM 0.19 does."""

import json
from dataclasses import replace

import pytest

from tests.support.sample_keys import ask_tvm019, sample_key
from tophub_server.core.lint import lint
from tophub_server.core.registry import BUILTIN, DEFAULT_RELEASE, parse_release
from tophub_server.core.registry.registry import has_template
from tophub_server.formats import log

# For one release its strategy passed the layout in place of `groups`, which no build survived.
NEVER_BUILT = {"group_conv2d_NCHWc_int8.cuda"}
FIELD_OF_VALUE = {
    "op strides": "strides",
    "op padding": "padding",
    "op dilation": "dilation",
    "op groups": "groups",
    "op output_padding": "output_padding",
    "op out_dtype": "out_dtype",
    "output dtype": "out_dtype",
    "output shape": "out_shape",
    "op out_layout": "out_layout",
    "op data_layout": "layout",
    "op transpose_a": "transpose_a",
    "op transpose_b": "transpose_b",
}


@pytest.fixture(scope="module")
def recorded(data):
    return json.loads((data / "tvm-0.19" / "signatures.json").read_text())


def revisions_named(name, release):
    template = BUILTIN.template(name)
    if not has_template(template, release):
        return []
    current = (r for r in template.revisions if r.covers(release))
    return [r for r in current if (r.name or template.name) == name]


def passes(revision, values):
    """Whether a revision has the values that Relay passes, position by position."""
    return len(revision.arguments) == len(values) and all(
        revision.fixed.get(name, 0) is None
        if value == "None"
        else FIELD_OF_VALUE.get(value, name) == name and revision.fixed.get(name, 0) is not None
        for name, value in zip(revision.arguments, values, strict=True)
    )


def test_every_template_has_the_arguments_that_relay_passes_in_each_release(recorded):
    assert len(recorded["templates"]) == 123
    for name, facts in recorded["templates"].items():
        asked = [("v0.19.0", form["values"]) for form in facts.get("forms", ())]
        if name not in NEVER_BUILT:
            asked += [(h["since"], v) for h in facts.get("history", ()) for v in h["values"]]
        assert len(facts["key_args"]) in {
            len(r.arguments) for r in revisions_named(name, DEFAULT_RELEASE)
        }, name
        for version, values in asked:
            revisions = revisions_named(name, parse_release(version))
            assert any(passes(revision, values) for revision in revisions), (name, version)


def test_every_name_is_asked_for_in_exactly_the_releases_that_had_it(recorded):
    for name, facts in (recorded["templates"] | recorded["gone_before_0.19"]).items():
        first = parse_release(facts["first_release"])
        last = parse_release(facts.get("last_release", "0.19"))
        for release in map(parse_release, recorded["releases_compared"]):
            assert bool(revisions_named(name, release)) == (first <= release <= last), name


def test_declared_knobs_have_the_recorded_kinds_and_factor_counts(recorded):
    for name, facts in recorded["templates"].items():
        declared = {k.name: k for k in BUILTIN.template(name).knobs if k.until is None}
        if "nhwc_winograd_" in name and name.endswith(".cuda"):
            # The two schedules share a function, so the record lists the knobs of both.
            assert declared.keys() < facts["knobs"].keys(), name
        else:
            assert declared.keys() == facts["knobs"].keys(), name
        for knob in declared.values():
            form = facts["knobs"][knob.name]
            assert knob.kind == form["kind"], (name, knob.name)
            if knob.kind == "sp":
                assert knob.parts in (form["parts"], None), (name, knob.name)


TARGETS = {
    "cuda": "cuda -arch=sm_75",
    "gpu": "cuda -arch=sm_75",
    "x86": "llvm -mcpu=cascadelake",
    "arm_cpu": "llvm -device=arm_cpu -mtriple=aarch64-linux-gnu -mattr=+neon,+v8.2a,+dotprod",
    "mali": "opencl -device=mali",
    "bifrost": "opencl -device=bifrost",
    "image2d": "opencl -device=adreno",
    "intel_graphics": "opencl -device=intel_graphics",
}


def tuning_tasks():
    for template in BUILTIN.templates.values():
        name = template.name
        target = TARGETS.get(name.rsplit(".")[-1])
        if target and template.knobs and template.family != "other" and not template.until:
            integer = any(word in name for word in ("int8", "quantized", "dsp"))
            dtype = "int8" if integer else "float16" if "tensorcore" in name else "float32"
            revision = revisions_named(name, DEFAULT_RELEASE)[0]
            yield target, sample_key(template, revision, dtype=dtype, channels=48)


@pytest.mark.full
def test_lint_accepts_every_config_that_tvm_019_would_try_and_none_with_its_knobs_cut(
    legacy_python,
):
    lines = ask_tvm019(legacy_python, "trials", list(tuning_tasks()))
    trials = log.read(["\n".join(lines).encode()]).records
    assert len({trial.template for trial in trials}) >= 70
    expected = ("shadowed", "template_fault")
    assert [f for f in lint(trials, BUILTIN, DEFAULT_RELEASE) if f.code not in expected] == []

    split = [t for t in trials if any(knob.kind == "sp" for knob in t.config.knobs)]
    cut = [replace(t, config=replace(t.config, knobs=())) for t in split]
    refused = {f.line for f in lint(cut, BUILTIN, DEFAULT_RELEASE) if f.severity == "error"}
    assert refused == {trial.line for trial in cut}
