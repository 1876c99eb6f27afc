import json

import pytest

from tests.support.vta import PYNQ, PYNQ_4X8
from tophub_server.core.errors import BadInput
from tophub_server.vta.hardware import DEFAULT, from_config, from_model

CONFIG = {
    "TARGET": "sim",
    "LOG_INP_WIDTH": 3,
    "LOG_WGT_WIDTH": 3,
    "LOG_ACC_WIDTH": 5,
    "LOG_BATCH": 2,
    "LOG_BLOCK": 3,
    "LOG_UOP_BUFF_SIZE": 15,
    "LOG_INP_BUFF_SIZE": 16,
    "LOG_WGT_BUFF_SIZE": 16,
    "LOG_ACC_BUFF_SIZE": 18,
}


@pytest.mark.parametrize(
    ("model", "depths"),
    [
        (PYNQ, (8192, 2048, 1024, 2048)),
        (PYNQ_4X8, (8192, 2048, 1024, 2048)),
        ("ultra96_2x32_i8w8a32_12_14_17_16", (1024, 256, 128, 256)),
        ("my_own_board_1x16_i16w8a32_15_15_18_17", (8192, 1024, 1024, 2048)),
    ],
)
def test_a_model_gives_the_depth_of_each_buffer(model, depths):
    found = from_model(model)

    assert (found.uop_depth, found.inp_depth, found.wgt_depth, found.acc_depth) == depths
    assert model.endswith(f"_{found.name}")
    assert not found.assumed


@pytest.mark.parametrize(
    "model",
    ["sim", "unknown", "", "pynq_3x16_i8w8a32_15_15_18_17", "pynq_1x16_i8w8a32_15_99_18_17"],
)
def test_a_model_that_describes_no_hardware_gives_the_default_and_says_so(model):
    assert from_model(model).assumed
    assert from_model(model).name == DEFAULT.name


def test_a_config_file_describes_the_same_hardware_as_its_model():
    saved = "\ufeff" + json.dumps(CONFIG, indent=2).replace("\n", "\r\n")

    assert from_config(saved) == from_model(PYNQ_4X8)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not JSON.*line 1"),
        ("[" * 100_000, "not JSON"),
        ("[]", "JSON object"),
        ("{}", "has no LOG_BATCH"),
        (json.dumps(CONFIG | {"LOG_BLOCK": "4"}), "LOG_BLOCK .* whole number"),
        (json.dumps(CONFIG | {"LOG_BLOCK": 10**9}), "LOG_BLOCK .* whole number"),
        (json.dumps(CONFIG | {"LOG_WGT_BUFF_SIZE": 2}), "weight buffer must hold"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_config_file_is_refused_with_the_cause(text, cause):
    with pytest.raises(BadInput, match=cause):
        from_config(text)
