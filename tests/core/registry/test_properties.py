"""What holds for every template, revision and release."""

from dataclasses import replace

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.support.sample_keys import migrate, record, sample_arguments, sample_key
from tophub_server.core.lint import lint, unusable
from tophub_server.core.lint.rules import Workload, key_findings
from tophub_server.core.records import Config, Knob
from tophub_server.core.registry import BUILTIN, DEFAULT_RELEASE, RELEASES, Registry, format01
from tophub_server.formats import autotvm, log
from tophub_server.service.packages.rewrite import rewrite_file

# Without knobs any config fits, so that keys alone decide what migrates.
KEYS_ONLY = Registry(replace(template, knobs=()) for template in BUILTIN.templates.values())
TEMPLATES = [t for t in BUILTIN.templates.values() if t.layout or "meta_schedule" not in t.name]
REVISIONS = [(t, r) for t in TEMPLATES for r in t.revisions]
TARGETS = {
    "cpu": "llvm",
    "gpu": "cuda",
    "arm_cpu": "llvm -device=arm_cpu",
    "vta": "ext_dev -device=vta",
}

releases = st.sampled_from(RELEASES)
junk = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 2**70)
    | st.sampled_from([0, 1, 2, 1.0, 0.5, "", "TENSOR", "float32", "NCHW", "SAME", "any_dim"]),
    lambda inner: (
        st.lists(inner, max_size=5).map(tuple)
        | st.tuples(st.just("TENSOR"), st.lists(inner, max_size=6).map(tuple), inner)
    ),
    max_leaves=8,
)


@st.composite
def keys(draw):
    template, revision = draw(st.sampled_from(REVISIONS))
    sizes = {"batch": draw(st.sampled_from([1, 64])), "window": draw(st.sampled_from([1, 3]))}
    values = sample_arguments(template, **sizes) | dict(revision.fixed)
    per_axis = st.tuples(*[st.integers(0, 1)] * template.rank)
    varied = {
        "strides": st.just((2,) * template.rank),
        "padding": st.tuples(per_axis, per_axis).map(lambda sides: sides[0] + sides[1]),
        "output_padding": per_axis,
        "out_dtype": st.sampled_from(["float32", "float16"]),
    }
    values |= {name: draw(varied[name]) for name in varied if name not in revision.fixed}
    return (revision.name or template.name, *(values[name] for name in revision.arguments))


def on_its_target(key):
    ancestor = format01.ancestor_of(key[0])
    backend = ancestor.backend if ancestor else "gpu"
    return record(key, {}, target=TARGETS.get(backend, f"opencl -device={backend}"))


def through_a_file(records, release):
    lines, _ = rewrite_file([autotvm.encode(r) + b"\n" for r in records], KEYS_ONLY, release)
    return log.read(lines).records


def test_every_revision_reads_its_own_key_and_every_release_keeps_the_meaning():
    for template, revision in REVISIONS:
        key = sample_key(template, revision)
        meaning = BUILTIN.signature(key)
        assert (meaning.template, meaning.family) == (template.name, template.family)
        spellings = {k for release in RELEASES for k in BUILTIN.spell(meaning, release)}
        assert spellings, key
        assert {BUILTIN.signature(spelling) for spelling in spellings} == {meaning}


@settings(max_examples=300)
@given(keys(), releases)
def test_migration_keeps_the_signature_and_the_release_finds_the_record(key, release):
    migrated, findings = migrate([on_its_target(key)], KEYS_ONLY, release)
    if not migrated:
        assert [finding.severity for finding in findings] == ["error"]
        return
    (written,) = through_a_file([on_its_target(key)], release)
    assert KEYS_ONLY.signature(written.key) == KEYS_ONLY.signature(key)
    assert KEYS_ONLY.finds(written, release) or findings[-1].severity == "warning"
    assert migrate([written], KEYS_ONLY, release)[0] == [written]


@settings(max_examples=300)
@given(keys(), releases)
def test_a_round_trip_gives_the_same_key(key, release):
    start = through_a_file([on_its_target(key)], DEFAULT_RELEASE)
    there = through_a_file(start, release)
    back = through_a_file(there, DEFAULT_RELEASE)
    if there:
        # Where a release asks in two ways, the trip may end at the other.
        asked = KEYS_ONLY.spell(KEYS_ONLY.signature(start[0].key), DEFAULT_RELEASE)
        assert back[0].key == start[0].key or (len(asked) > 1 and back[0].key in asked)


def nudged(value):
    """The value with a different meaning."""
    if type(value) is tuple and value[0] == "TENSOR":
        return ("TENSOR", (value[1][0] + 1, *value[1][1:]), value[2])
    if type(value) is tuple:
        return (*value[:-1], value[-1] + 1)
    return {0: 1, 1: 0, None: ("TENSOR", (4,), "int8")}.get(value, f"{value}x")


def test_two_different_operators_never_match():
    seen = {}
    for template, revision in REVISIONS:
        key = sample_key(template, revision)
        meaning = BUILTIN.signature(key)
        assert seen.setdefault(meaning, template) is template
        spellings = {k for release in RELEASES[2::3] for k in BUILTIN.spell(meaning, release)}
        for position in range(1, len(key)):
            other = BUILTIN.signature(
                (*key[:position], nudged(key[position]), *key[position + 1 :])
            )
            assert not BUILTIN.same_operator(other, meaning), (key, position)
            assert spellings.isdisjoint(BUILTIN.spell(other, DEFAULT_RELEASE)), (key, position)


def with_booleans(value):
    if type(value) is tuple:
        return tuple(map(with_booleans, value))
    return {0: False, 1: True, 2: 2.0}.get(value, value)


@given(keys())
def test_equal_keys_have_equal_signatures(key):
    assert BUILTIN.signature(with_booleans(key)) == BUILTIN.signature(key)


@settings(max_examples=400)
@given(keys(), st.data(), junk, releases)
def test_no_argument_however_odd_makes_anything_raise(key, data, value, release):
    position = data.draw(st.integers(1, len(key)))
    odd = (*key[:position], value, *key[position + data.draw(st.integers(0, 1)) :])
    assume(odd != key)
    assert BUILTIN.key_differences(odd, key) or BUILTIN.signature(odd) == BUILTIN.signature(key)
    forms = BUILTIN.template(key[0]).knobs
    config = Config(tuple(Knob(form.name, form.kind, value) for form in forms))
    trial = replace(on_its_target(odd), config=config)
    errors = [f for f in lint([trial], BUILTIN, release) if f.severity == "error"]
    assert errors or not unusable(trial, BUILTIN)
    assert errors or migrate([trial], BUILTIN, release, every_spelling=True)[0]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(keys(), releases)
def test_the_shortcut_for_sound_keys_agrees_with_the_full_check(key, release):
    workload = Workload(key, BUILTIN, release)
    if workload.is_sound:
        assert key_findings(workload, on_its_target(key)) == []
        assert BUILTIN.finds(on_its_target(key), release)
