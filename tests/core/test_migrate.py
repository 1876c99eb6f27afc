from dataclasses import replace

import pytest

from tests.support.sample_keys import conv_key, migrate, published, record, tensor, transposed_key
from tophub_server.core.errors import BadInput
from tophub_server.core.registry import BUILTIN, Release
from tophub_server.formats import log

CUDA = "conv2d_transpose_nchw.cuda"
BIASED = ("dense.mali", tensor(1, 8), tensor(4, 8), tensor(4), None)
MALI_KNOBS = {"tile_y": (-1, 1, 1), "tile_x": (-1, 1, 1), "c_unroll": (-1, 1)}

# Lines of the maintainers' format 0.2 files that a migration of the format 0.1 side does not give.
ADDED = {"vta_v0.08": [*range(2, 13), 14]}
LOST_OUTPUT_PADDING = {
    "vta_v0.08": [65, 66, 67],
    "cuda_v0.08": [688],
    "arm_cpu_v0.06": list(range(1127, 1135)),
}
LAYOUT_TWICE = {"vta_v0.08": list(range(79, 89))}
NULL_OUT_DTYPE = {"mali_v0.06": [140, 361]}


def migrated(*records, minor=19, **options):
    return migrate(records, BUILTIN, Release(0, minor), **options)


def mended(name, theirs):
    key = theirs.key
    if theirs.line in LOST_OUTPUT_PADDING.get(name, ()):
        return (*key, (0, 0))
    if theirs.line in LAYOUT_TWICE.get(name, ()):
        return key[:6] + key[7:]
    if theirs.line in NULL_OUT_DTYPE.get(name, ()):
        return (*key[:-1], key[1][2])
    return key


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("vta_v0.07", "vta_v0.08"),
        ("cuda_v0.07", "cuda_v0.08"),
        ("arm_cpu_v0.05", "arm_cpu_v0.06"),
        ("llvm_v0.03", "llvm_v0.04"),
        ("mali_v0.05", "mali_v0.06"),
        ("rocm_v0.03", "rocm_v0.04"),
    ],
)
def test_format_01_migrates_to_what_the_maintainers_published_but_for_their_mistakes(
    data, old, new
):
    ours, _ = migrated(*published(data, old), minor=7)
    theirs = [r for r in published(data, new) if r.line not in ADDED.get(new, ())]
    assert len(ours) == len(theirs)
    assert {(r.key, r.config, r.costs, r.timestamp) for r in ours} == {
        (mended(new, r), r.config, r.costs, r.timestamp) for r in theirs
    }


def test_going_back_to_06_gives_the_workloads_that_were_published_for_it(data):
    for old, new in [("cuda_v0.06", "cuda_v0.08"), ("llvm_v0.03", "llvm_v0.04")]:
        ours, _ = migrated(*published(data, new), minor=6)
        assert {r.legacy_key for r in ours} == {r.legacy_key for r in published(data, old)}


def test_line_688_is_repaired_and_gains_groups_too(data):
    (broken,) = (r for r in published(data, "cuda_v0.10") if r.line == 688)
    (repaired,), (finding,) = migrated(broken)
    assert repaired.key[2] == tensor(512, 1, 1, 512)
    assert repaired.key[-3:] == ("float32", (0, 0), 1)
    assert (repaired.config, repaired.costs) == (broken.config, broken.costs)
    assert (finding.code, finding.severity, finding.line) == ("migrated", "info", 688)


def test_output_padding_of_one_is_left_out_for_a_release_without_it():
    zero, one = record(transposed_key(CUDA, (0, 0))), record(transposed_key(CUDA, (1, 1)), line=2)
    kept, findings = migrated(zero, one, minor=6)
    assert [r.key for r in kept] == [transposed_key(CUDA)]
    lost = findings[-1]
    assert (lost.code, lost.severity, lost.line) == ("stale_signature", "error", 2)
    assert [field.name for field in lost.fields] == ["output_padding"]


@pytest.mark.parametrize(
    ("trial", "minor", "code"),
    [
        (record(transposed_key(CUDA, (0, 0), 2)), 8, "stale_signature"),
        (record(conv_key(padding=(0, 0, 1, 1))), 6, "stale_signature"),
        (record(conv_key(), target="opencl -device=mali"), 6, "stale_signature"),
        (record(conv_key()[:3]), 19, "malformed_signature"),
        (record(conv_key(batch=0)), 19, "invalid_operator"),
        (record(transposed_key(), {}), 19, "incompatible_config"),
    ],
)
def test_what_would_need_a_guess_or_break_a_build_is_left_out(trial, minor, code):
    kept, (finding,) = migrated(trial, minor=minor)
    assert (kept, finding.code, finding.severity) == ([], code, "error")
    assert finding.message.startswith("left out")


def test_a_dense_with_a_bias_keeps_it_and_stays_out_of_the_channel():
    trial = record(BIASED, MALI_KNOBS)
    kept, (finding,) = migrated(trial)
    assert (kept, finding.severity) == ([trial], "warning")
    assert migrated(trial, every_spelling=True)[0] == []


def test_a_retired_option_is_dropped_only_for_releases_that_refuse_it():
    trial = record(target="cuda -model=v100 -system-lib")
    assert migrated(trial, minor=9) == ([trial], [])
    (new,), (finding,) = migrated(trial, minor=10)
    assert new.target == "cuda -model=v100"
    assert "-system-lib" in finding.message


def test_failed_trials_are_rekeyed_and_stay_out_of_the_channel():
    failed = record(transposed_key(), {}, error_no=4)
    assert [r.key for r in migrated(failed)[0]] == [transposed_key(CUDA, (0, 0), 1)]
    assert migrated(failed, every_spelling=True) == ([], [])


def test_the_channel_has_every_spelling_in_the_order_that_decides_ties():
    few = transposed_key(CUDA, (0, 0), out_channels=3)
    first, second = record(few, line=1), record((*few, 1), line=2)
    served, _ = migrated(first, second, every_spelling=True)
    assert [(r.line, len(r.key)) for r in served] == [(1, 8), (1, 7), (2, 8), (2, 7)]


def test_the_channel_keeps_a_shorthand_key_beside_the_usual_one():
    short = conv_key(padding=(1, 1))
    assert [r.key for r in migrated(record(short), every_spelling=True)[0]] == [conv_key(), short]


def test_the_channel_revives_all_73_intel_records(data):
    served, _ = migrated(*published(data, "intel_graphics_v0.02"), every_spelling=True)
    assert [r.key[7] for r in served] == ["", "NCHW"] * 73


def test_a_users_template_crosses_formats_but_an_unmapped_operator_is_left_out():
    mine = record(("mine", tensor(4), None), {})
    (old,), _ = migrated(mine, minor=6)
    assert old.legacy_key == ("mine", (4, "float32"), 0)
    assert migrated(old)[0] == [mine]
    unmapped = replace(old, key=old.legacy_key)
    kept, (finding,) = migrated(unmapped)
    assert (kept, finding.code) == ([], "legacy_format")


def test_meta_schedule_is_refused_by_name(data):
    with pytest.raises(BadInput, match="MetaSchedule"):
        migrated(*log.read_file(data / "wild" / "ms_cuda_a100_resnet34").records)
