import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.vta import PYNQ_4X8, TINY, answers, conv, dense, recorded, transposed
from tophub_server.core.operators.signatures import Signature
from tophub_server.core.records import Config, Knob
from tophub_server.core.targets import parse_target
from tophub_server.vta.rules import check
from tophub_server.vta.suggest import suggest

WIDE = "sim_1x16_i16w8a32_15_15_18_17"

# One config for each rule, which breaks that rule alone, and a number that its message must give.
REFUSED = [
    ("uneven_tiles", conv(1, 1, 8, 1, tile_h=3), "3, which does not divide its axis of 8"),
    ("uneven_threads", conv(1, 3, 8, 1, oc_nthread=2), "axis, 3,"),
    ("uneven_groups", conv(2, 6, 4, 1, groups=2, tile_co=2), "groups of 3"),
    ("output_padding", transposed(1, 1, 3, 4, 2, 1, extra=1, tile_h=7), "(1, 1)"),
    ("transpose_batch", transposed(1, 1, 4, 1, model=PYNQ_4X8), "not 4"),
    ("template_types", conv(2, 2, 4, 1, groups=2, model=WIDE), "int8"),
    ("gemm_shape", dense(1, 1, 4, tile_co=2), "2 output blocks"),
    ("gemm_shape", dense(1, 1, 4, oc_nthread=2), "2 output blocks"),
    ("padded_load_channels", conv(2, 1, 8, 3, 1, 1, tile_h=4, tile_ci=2), "2 channel blocks"),
    ("padding_pattern", conv(1, 1, 6, 1, 1, 1, tile_h=8, tile_w=1), "1 of 1"),
    ("padding_pattern", conv(1, 1, 6, (3, 1), 1, (1, 0), tile_h=6), "8 rows"),
    ("load_not_2d", conv(2, 1, 8, 1, tile_h=2, tile_w=2, tile_ci=2), "2 rows × 2 columns"),
    ("store_not_2d", conv(1, 2, 8, 1, tile_h=2, tile_w=2, tile_co=2), "2 rows × 2 columns"),
    ("overflow_acc", conv(1, 3, 32, 1, tile_h=32, tile_w=32, tile_co=3), "3,072"),
    ("overflow_inp", conv(3, 1, 32, 1, tile_h=32, tile_w=32, tile_ci=3), "3,072"),
    ("overflow_wgt", conv(33, 64, 1, 1, tile_ci=33, tile_co=16, oc_nthread=2), "528 for each"),
    ("overflow_uop", conv(2, 16, (34, 8), 5, tile_h=30, tile_w=4, tile_ci=2, tile_co=16), "12,000"),
    ("uop_eviction", conv(1, 1, (67, 3), (4, 2), model=TINY, tile_h=64, tile_w=2), "256 fit"),
    ("kernel_variables", conv(1, 2, 2, 1, oc_nthread=2, h_nthread=2), "oc_nthread and h_nthread"),
    ("kernel_variables", dense(2, 2, 2, tile_ci=2, oc_nthread=2), "row"),
    ("kernel_variants", dense(100, 1, 1, tile_b=100), "100 values"),
    ("kernel_variants", dense(100, 1, 2, oc_nthread=2), "100 values"),
    ("uop_hazard", conv(1, 1, 8, 3, 1, 1, tile_h=2, tile_w=8), "distance of 2"),
    ("uop_hazard", transposed(1, 1, 4, 4, 2, 1), "distance of 1"),
]
WRONG = [
    ("uneven_padding", conv(1, 1, 8, 3, 2, (0, 0, 1, 1)), "3×3 output"),
    ("pad_field", conv(1, 1, 4, 3, 1, 16, tile_h=34, tile_w=34), "pad by 16"),
    ("stride_field", conv(2, 1, 256, 1, tile_h=2, tile_w=256, tile_ci=2), "65,536"),
    ("empty_load", conv(1, 1, 4, 2, 1, 2, tile_h=7), "2 of 2"),
    ("tile_rounding", transposed(1, 1, 3, 4, 2, 1, tile_h=3, tile_w=3), "3×3"),
    ("tile_rounding", transposed(1, 2, 3, 4, 2, 1, tile_h=6, tile_w=6, tile_co=2), "6×6"),
]
EXAMPLES = [(*row, "refused") for row in REFUSED] + [(*row, "wrong") for row in WRONG]


def faults(case):
    return check(case.signature, case.record.config, case.target)


def prediction(case):
    effects = [fault.effect for fault in faults(case)]
    return {"refused": "illegal", "wrong": "wrong_result"}[effects[0]] if effects else "correct"


def on(case, model):
    return replace(case, target=parse_target(f"ext_dev -device=vta -model={model}"))


def with_field(case, name, value):
    fields = tuple((field, value if field == name else old) for field, old in case.signature.fields)
    return replace(case, signature=case.signature.with_fields(fields))


@pytest.mark.parametrize(
    ("rule", "case", "words", "effect"), EXAMPLES, ids=[x[0] for x in EXAMPLES]
)
def test_a_broken_rule_is_named_with_its_numbers_and_its_effect(rule, case, words, effect):
    found = faults(case)

    assert {(fault.rule, fault.effect) for fault in found} == {(rule, effect)}
    assert words in found[0].message
    assert ("refuses" in str(found[0])) == (effect == "refused")


@pytest.mark.parametrize(
    "case",
    [
        conv(2, 2, 32, 1, tile_h=32, tile_w=32, tile_ci=2, tile_co=2),
        conv(1, 1, 4, 3, 1, 15, tile_h=32, tile_w=32),
        conv(1, 1, 8, 3, 1, 1, tile_h=16, tile_w=99, tile_b=7),
        conv(1, 1, 8, 3, 2, (1, 1, 0, 0), tile_h=4, tile_w=4),
        transposed(1, 1, 3, 4, 2, 1, tile_h=6, tile_w=6),
        dense(99, 1, 1, tile_b=99),
    ],
    ids=["full", "pad 15", "long factors", "unused pad", "idle excess", "99 rows"],
)
def test_a_config_at_the_edge_of_a_rule_is_legal(case):
    assert faults(case) == []


@pytest.mark.parametrize("name", ["published", "defaults", "random", "random-4x8", "probes"])
def test_the_rules_predict_the_reference_stack(data, name):
    missed = [x for x in answers(data, name) if prediction(x.case) != x.verdict]

    # One rounded tile spills only zeros, and so comes out right.
    lucky = [("correct", ["tile_rounding"])] if name == "random" else []
    assert [(x.verdict, [fault.rule for fault in faults(x.case)]) for x in missed] == lucky


def test_on_other_shapes_and_hardware_the_rules_pass_exactly_what_runs_but_for_lucky_roundings():
    for answer in recorded():
        rules = {fault.rule for fault in faults(answer.case)}
        if answer.verdict == "correct":
            assert rules <= {"tile_rounding"}, answer
        else:
            assert rules, answer


def test_the_default_fails_exactly_where_the_reference_stack_says(data):
    for answer in answers(data, "defaults"):
        rules = [fault.rule for fault in check(answer.case.signature, None, answer.case.target)]
        assert rules[:1] == ([] if answer.verdict == "correct" else [answer.rule])


def test_operands_must_match_the_hardware():
    case = conv(1, 1, 4, 1)

    assert [fault.rule for fault in faults(on(case, PYNQ_4X8))] == ["block_shape"]
    assert [fault.rule for fault in faults(on(case, WIDE))] == ["operand_types"]
    assert [fault.rule for fault in faults(with_field(case, "layout", "NCHW"))] == ["not_packed"]
    assert faults(with_field(case, "dilation", (2, 2)))[0].rule == "dilation"


def test_a_loop_too_long_for_its_field_is_silently_wrong():
    case = conv(1, 128, (1, 128), 1, model="x_1x16_i8w8a32_15_15_18_20", tile_w=128, tile_co=128)

    assert [(fault.rule, fault.effect) for fault in faults(case)] == [("loop_field", "wrong")]


def test_without_a_description_of_the_hardware_only_what_holds_everywhere_is_a_fault():
    large = conv(1, 3, 32, 1, tile_h=32, tile_w=32, tile_co=3)

    assert faults(on(large, "ultra96")) == []
    assert faults(on(transposed(1, 1, 4, 4, 2, 1), "ultra96"))[0].rule == "uop_hazard"


def test_another_template_has_no_faults_and_no_suggestion():
    case = transposed(1, 1, 4, 4, 2, 1)
    other = Signature("conv2d_transpose_nchw.cuda", case.signature.family, case.signature.fields)

    assert check(other, None, case.target) == []
    assert suggest(other, case.target) is None


NUMBERS = st.sampled_from([-1, 0, 1, 2, 3, 16, 720, 2**31 - 1, 10**400])
VALUES = st.one_of(
    st.none(),
    NUMBERS,
    st.sampled_from(["any_dim", 1.5, True, ()]),
    st.tuples(NUMBERS, NUMBERS),
    st.tuples(NUMBERS, NUMBERS, NUMBERS, NUMBERS),
    st.tuples(NUMBERS, NUMBERS, NUMBERS, NUMBERS | st.just("n")).map(
        lambda shape: ("TENSOR", (*shape, 1, 16), "int8")
    ),
)
CASES = [conv(2, 2, 8, 3, 1, 1), conv(2, 2, 8, 3, groups=2), transposed(2, 2, 4, 4), dense(2, 2, 2)]


@given(st.sampled_from(CASES), st.integers(0, 20), VALUES, st.integers(0, 6), VALUES)
def test_odd_signatures_and_configs_get_an_answer(case, field, value, knob, setting):
    names = [name for name, _ in case.signature.fields]
    odd = with_field(case, names[field % len(names)], value)
    knobs = case.record.config.knobs
    config = Config((*knobs, Knob(knobs[knob].name, "sp", setting)))

    for signature in (case.signature, odd.signature):
        assert all(fault.message for fault in check(signature, config, case.target))
    suggestion = suggest(odd.signature, case.target)
    assert suggestion.basis
    assert suggestion.config is None or not check(odd.signature, suggestion.config, case.target)


def test_rules_and_suggestions_load_without_numpy():
    code = "import sys, tophub_server.vta.suggest; sys.exit('numpy' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
