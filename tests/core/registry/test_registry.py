import pytest

from tests.support.sample_keys import conv_key, published, record, tensor, transposed_key
from tophub_server.core.errors import BadInput
from tophub_server.core.records.index import DERIVATION
from tophub_server.core.records.keys import fingerprint
from tophub_server.core.registry import BUILTIN, DEFAULT_RELEASE, Release, parse_release
from tophub_server.core.registry.registry import RULES_VERSION
from tophub_server.formats import log

CUDA, ARM = "conv2d_transpose_nchw.cuda", "conv2d_transpose_nchw.arm_cpu"
signature = BUILTIN.signature


def spell(key, minor, target_keys=None):
    return BUILTIN.spell(signature(key), Release(0, minor), target_keys)


def differences(stored, asked):
    return [(f.name, f.stored, f.asked) for f in BUILTIN.key_differences(stored, asked)]


def test_a_key_without_output_padding_means_zero_and_nothing_else():
    old = signature(transposed_key(ARM))
    assert old["output_padding"] == (0, 0)
    assert old == signature(transposed_key(ARM, (0, 0)))
    assert old != signature(transposed_key(ARM, (1, 1)))


def test_cuda_gained_groups_in_09_and_arm_never_did():
    stored = transposed_key(CUDA, (0, 0))
    assert spell(stored, 8) == (stored,)
    assert spell(stored, 9) == ((*stored, 1),)
    assert differences(stored, (*stored, 1)) == [("groups", None, 1)]
    assert signature((*stored, 2)) != signature(stored)
    assert spell((*stored, 2), 8) == ()
    assert spell(transposed_key(ARM), 19) == (transposed_key(ARM, (0, 0)),)
    assert "number of arguments" in BUILTIN.flaw(transposed_key(ARM, (0, 0), 1))


def test_adreno_asks_without_groups_for_under_four_output_channels():
    few = transposed_key(CUDA, (0, 0), out_channels=3)
    assert spell(few, 14) == ((*few, 1),)
    assert spell(few, 19) == ((*few, 1), few)
    assert spell(few, 19, ["cuda", "gpu"]) == ((*few, 1),)
    assert spell(few, 19, ["adreno", "opencl", "gpu"])[0] == few


def test_conv3d_gained_groups_in_the_middle():
    head = ("conv3d_ncdhw.cuda", tensor(1, 4, 8, 8, 8), tensor(4, 4, 3, 3, 3), (1, 1, 1))
    assert spell((*head, 1, (1, 1, 1), "float32"), 9) == (
        (*head, (1,) * 6, (1, 1, 1), 1, "float32"),
    )


def test_batch_matmul_is_spelled_in_three_ways():
    old = ("batch_matmul.cuda", tensor(1, 5, 7), tensor(4, 6, 7))
    assert spell(old, 7) == (old,)
    assert spell(old, 8) == ((*old, (4, 5, 6), None, 0, 1),)
    assert spell(old, 9) == ((*old, (4, 5, 6), "float32", 0, 1),)
    assert spell((*old, (4, 5, 6), "float16", 0, 1), 8) == ()


def test_a_renamed_template_is_one_operator_under_both_names():
    arguments = (tensor(1, 8), tensor(4, 8), None, "float32")
    old, new = ("dense_small_batch.cuda", *arguments), ("dense_small_batch.gpu", *arguments)
    assert signature(old) == signature(new)
    assert (spell(new, 7), spell(old, 8)) == ((old,), (new,))
    assert differences(old, new) == [("template", old[0], new[0])]


def test_a_dense_with_a_bias_is_another_operator():
    plain = ("dense.mali", tensor(1, 8), tensor(4, 8), None, None)
    biased = (*plain[:3], tensor(4), None)
    assert spell(plain, 19) == ((*plain[:4], "float32"),)
    assert signature(biased) != signature(plain)
    assert spell(biased, 19) == ()


def test_empty_values_mean_those_of_the_data():
    key = conv_key("conv2d_NCHWc.intel_graphics", dtype="float16")
    assert signature((*key[:7], "", "")) == signature(key)
    assert spell(key, 19) == ((*key[:7], "", "float16"), key)


def test_one_dimensional_transposed_padding_is_asked_as_one_number_or_two():
    head = ("conv1d_transpose_nchw.cuda", tensor(1, 4, 8), tensor(4, 2, 3), (2,))
    even, uneven = (*head, (1,), "float32", (0,)), (*head, (1, 0), "float32", (0,))
    assert [key[4] for key in spell(even, 19)] == [(1, 1), (1,)]
    assert spell(uneven, 19) == (uneven,)


@pytest.mark.parametrize(
    ("template", "data", "groups"),
    [
        ("depthwise_conv2d_nchw.cuda", (1, 8, 5, 5), 8),
        ("depthwise_conv2d_nhwc.mali", (1, 5, 5, 8), 8),
        ("depthwise_conv2d_nchwc.image2d", (1, 2, 5, 5, 4), 8),
        ("group_conv2d_nchwc.image2d", (1, 8, 5, 5), 4),
    ],
)
def test_groups_follow_from_the_shapes_where_the_key_lacks_them(template, data, groups):
    key = (template, tensor(*data), tensor(8, 2, 3, 3), 1, 0, 1, "float32")
    assert signature(key)["groups"] == groups


def test_sibling_templates_implement_the_same_operator():
    direct = signature(conv_key("conv2d_nchw_spatial_pack.arm_cpu"))
    for sibling in ("conv2d_nchw_winograd.arm_cpu", "conv2d_NCHWc.x86"):
        assert signature(conv_key(sibling)) != direct
        assert BUILTIN.same_operator(signature(conv_key(sibling)), direct)
    for other in (conv_key("depthwise_conv2d_nchw.cuda"), conv_key("conv2d_nhwc.gpu")):
        assert not BUILTIN.same_operator(signature(other), direct)
    assert not BUILTIN.same_operator(signature(("mine", 1)), signature(("yours", 1)))


def test_an_unknown_template_is_read_by_position_and_spelled_as_it_is():
    key = ("mine", 4, "float32")
    assert signature(key).fields == (("arg1", 4), ("arg2", "float32"))
    assert (BUILTIN.flaw(key), spell(key, 19)) == (None, (key,))


def test_padding_named_same_is_legal_but_matched_by_key_alone():
    key = conv_key(padding="SAME")
    assert (signature(key).family, BUILTIN.flaw(key)) == ("unknown", None)


def test_line_688_is_repaired_and_its_misplaced_field_named(data):
    (broken,) = (r for r in published(data, "cuda_v0.10") if r.line == 688)
    (older,) = (r for r in published(data, "cuda_v0.08") if r.line == 688)
    assert signature(broken.key) == signature(older.key)
    assert BUILTIN.flaw(broken.key) == "output_padding stands inside the TENSOR of argument 2"
    asked = spell(broken.key, 19)[0]
    assert [name for name, _, _ in differences(broken.key, asked)] == ["output_padding", "groups"]


def test_a_doubled_layout_and_flat_shapes_are_repaired():
    good = ("conv2d_NCHWc_int8.cuda", *conv_key()[1:6], "NCHW", "int32")
    doubled = (*good[:7], *good[6:])
    flat = (good[0], (1, 8, 16, 16, "float32"), *good[2:])
    assert signature(doubled) == signature(flat) == signature(good)
    assert BUILTIN.flaw(doubled) == "layout is given twice"
    assert differences(doubled, good) == [("layout", ("NCHW", "NCHW"), "NCHW")]


def test_a_malformed_key_of_several_meanings_is_not_repaired():
    # The stray pair could be the strides, the padding or the dilation.
    key = ("conv2d_nchw.cuda", tensor(1, 8, 9, 9), (*tensor(4, 8, 3, 3), (2, 2)))
    key += ((1, 1), (3, 3), "float32")
    assert signature(key).family == "unknown"
    assert BUILTIN.flaw(key)
    assert spell(key, 19) == ()


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        (transposed_key(ARM, (2, 0)), "smaller than the strides"),
        (transposed_key(ARM, (-1, 0)), "at least 0"),
        (transposed_key(CUDA, (0, 0), 3), "channels disagree"),
        (transposed_key(CUDA, (0, 0), 0), "groups must be positive"),
        ((*conv_key()[:2], tensor(4, 7, 3, 3), *conv_key()[3:]), "channels disagree"),
        ((*conv_key()[:3], (0, 1), *conv_key()[4:]), "must be positive"),
        (conv_key(kernel=19), "output would have 0"),
        (conv_key(batch=0), "empty axis"),
        (("conv2d_nchw.cuda", tensor(8, 16), *conv_key()[2:]), "too few"),
        (("dense_pack.x86", tensor(1, 8), tensor(4, 9), None, ""), "inner extents"),
        (("dense_pack.x86", tensor(1, 8), tensor(4, 8), tensor(5), ""), "bias"),
        (("batch_matmul.x86", tensor(2, 3, 4), tensor(3, 3, 4)), "batches disagree"),
        (("batch_matmul.x86", tensor(2, 3, 4), tensor(2, 3, 4), (2, 9, 9)), "out_shape"),
    ],
)
def test_an_operator_that_cannot_exist_has_a_fault(key, cause):
    assert cause in BUILTIN.operator_fault(signature(key))


@pytest.mark.parametrize(
    "key",
    [
        conv_key(batch="any_dim"),
        transposed_key(CUDA, (1, 1), 2),
        (
            "conv2d_nchw_spatial_pack.arm_cpu",
            tensor(1, 8, 9, 9),
            tensor(2, 8, 3, 3, 4),
            1,
            0,
            1,
            "",
        ),
        ("dense_gemm.arm_cpu", tensor(1, 100), tensor(100, 64), None, "float32", False, False),
    ],
)
def test_symbolic_grouped_and_packed_operators_can_exist(key):
    assert signature(key).family != "unknown"
    assert BUILTIN.operator_fault(signature(key)) is None


def test_a_release_finds_only_what_its_builds_ask_for():
    old = record(transposed_key(CUDA, (0, 0)))
    assert [m for m in range(4, 20) if BUILTIN.finds(old, Release(0, m))] == [7, 8]
    assert BUILTIN.finds(record(conv_key(padding=(1, 1))), DEFAULT_RELEASE)


def test_every_published_key_is_a_known_operator_whose_signature_has_not_drifted(data):
    files = sorted((data / "tophub").glob("*.log"))
    signatures = {signature(r.key) for file in files for r in log.read_file(file).records}
    assert {s.family for s in signatures} == {"conv", "conv_transpose", "dense", "batch_matmul"}
    assert not any(map(BUILTIN.operator_fault, signatures))
    # Stores rebuild their signatures only if the stamp changes: raise one of these with it.
    digest = sum(fingerprint(s.template, s.fields) for s in signatures) % 10**9
    assert (RULES_VERSION, DERIVATION, digest) == (2, "3", 934538354)


@pytest.mark.parametrize(
    ("text", "minor"), [("0.19", 19), ("0.10", 10), ("v0.7.0", 7), ("0.8.dev0", 8), (" 0.6 ", 6)]
)
def test_releases_are_read_as_tvm_prints_them(text, minor):
    assert parse_release(text) == (0, minor)


@pytest.mark.parametrize("text", ["", "19", "latest", "0.1", "0.20", "1.0", "0.19/..", "0.١٩"])
def test_an_odd_release_is_refused(text):
    with pytest.raises(BadInput, match=r"0\.19"):
        parse_release(text)
