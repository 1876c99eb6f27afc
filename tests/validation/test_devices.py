import pytest

from tophub_server.core.targets import parse_target
from tophub_server.core.targets.processors import Processor
from tophub_server.validation.devices import GpuAtHand, setup_for

ZEN = Processor("x86_64-unknown-linux-gnu", "znver3", ("avx2", "fma"), name="znver3")
BOARD = Processor("aarch64-linux-gnu", name="a board")
RK3399 = "llvm -device=arm_cpu -model=rk3399 -mtriple=arm64-linux-android -mattr=+neon"


@pytest.mark.parametrize(
    ("target", "processor", "model", "evidence"),
    [
        ("llvm", ZEN, None, "device"),
        ("llvm -mcpu=znver3 -model=rack7", ZEN, None, "device"),
        ("llvm -device=arm_cpu -mcpu=znver3", ZEN, None, "device"),
        ("llvm -mattr=+avx2", ZEN, None, "device"),
        ("llvm -mattr=+avx512f", ZEN, None, "host"),
        ("llvm -mcpu=skylake-avx512", ZEN, None, "host"),
        ("llvm -device=arm_cpu", ZEN, None, "host"),
        ("llvm -model=rack7", ZEN, None, "host"),
        ("llvm -model=rack7", ZEN, "rack7", "device"),
        (RK3399, ZEN, None, "host"),
        (RK3399, ZEN, "rk3399", "host"),
        (RK3399, BOARD, None, "host"),
        (RK3399, BOARD, "ultra96", "host"),
        (RK3399, BOARD, "rk3399", "device"),
        ("llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a53", BOARD, None, "host"),
    ],
)
def test_evidence_is_device_only_on_the_kind_that_the_target_names(
    target, processor, model, evidence
):
    assert setup_for(parse_target(target), processor, model).evidence == evidence


def test_a_foreign_record_is_built_for_the_processor_that_runs_it():
    plan = setup_for(parse_target(RK3399), ZEN)
    assert dict(plan.options) == {"mtriple": ZEN.triple, "mcpu": "znver3"}
    assert plan.why == "ran on znver3, so the times are not those of rk3399"


def test_a_record_on_its_own_kind_is_built_as_its_target_says():
    plan = setup_for(parse_target("llvm -mattr=+avx2"), ZEN)
    assert dict(plan.options) == {"mtriple": ZEN.triple, "mattr": "+avx2"}


@pytest.mark.parametrize(
    ("target", "word", "expected"),
    [
        ("cuda", None, True),
        ("cuda -arch=sm_90a -model=h100", None, True),
        ("cuda -arch=sm_80", None, False),
        ("cuda -model=rack7", None, False),
        ("cuda -model=rack7", "rack7", True),
        ("cuda -arch=sm_80 -model=rack7", "rack7", False),
    ],
)
def test_a_gpu_is_a_targets_device_by_its_architecture_and_its_name(target, word, expected):
    assert GpuAtHand("NVIDIA H100", "9.0").is_device_of(parse_target(target), word) == expected
