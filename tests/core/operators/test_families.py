import pytest

from tests.support import cpu, toy_family
from tests.support.inprocess import serving
from tests.support.toy_family import key, trial
from tophub_server.core.errors import BadInput
from tophub_server.core.registry import BUILTIN
from tophub_server.validation.compare import operator_inputs
from tophub_server.validation.references import reference


@pytest.fixture
def toy():
    with toy_family.declared():
        yield


def test_a_declared_family_is_uploaded_looked_up_and_compared(toy, tmp_path):
    templates = tmp_path / "templates.toml"
    templates.write_text(toy_family.TEMPLATES)
    with serving(f"sqlite:///{tmp_path}/hub.db", templates=templates) as api:
        api.upload("p", trial(key(4, 1)) + trial(key(8, 2))).raise_for_status()
        api.upload("p", trial(key(4, 1), 0.005) + trial(key(16, 1))).raise_for_status()

        assert api.lookup("p", "llvm", key(4))["status"] == "migrated"  # The step has a default.
        assert api.lookup("p", "llvm", key(8, 2))["status"] == "hit"
        assert api.lookup("p", "llvm", key(8, 3))["status"] == "miss"
        diff = api.get("/v1/packages/p/diff", **{"from": "v0.01", "to": "v0.02"}).json()
        assert [entry["kind"] for entry in diff["entries"]] == ["changed", "added"]
        assert "the step must be positive" in api.upload("p", trial(key(4, 0))).text


def test_a_declared_family_has_an_operation_count_and_a_reference(toy):
    registry = BUILTIN.extended(toy_family.TEMPLATES)
    signature, template = registry.signature(key(4, 2)), registry.templates["row_sum.toy"]
    operator = template.operator_family.operator(template.layouts, dict(signature.fields))
    (data,) = operator_inputs(operator, seed=0)
    assert registry.operation_count(signature) == 2 * 4 * 3
    assert reference(operator, data)[0] == pytest.approx(data[0, 0] + data[0, 2] + data[0, 4])


def test_a_template_of_an_undeclared_family_is_refused():
    with pytest.raises(BadInput, match=r"must be one of conv, .* not 'row_sum'"):
        BUILTIN.extended(toy_family.TEMPLATES)


def tensors(*shapes):
    return tuple(("TENSOR", shape, "float32") for shape in shapes)


WINDOW = ((1, 1), (1, 1, 1, 1), (1, 1))
PLAIN = 8 * 8 * 8 * 4 * 9


@pytest.mark.parametrize(
    ("workload", "multiply_adds"),
    [
        (cpu.key(cpu.BLOCKED), PLAIN),
        (cpu.key(cpu.BLOCKED, (1, 2, 8, 8, 2), (1, 2, 3, 3, 2, 8)), PLAIN),
        (cpu.key(cpu.SPATIAL_PACK, kernel=(2, 4, 3, 3, 4)), PLAIN),
        (cpu.key(cpu.WINOGRAD), PLAIN),
        (("conv2d_nhwc.gpu", *tensors((1, 8, 8, 4), (3, 3, 4, 8)), *WINDOW, "float32"), PLAIN),
        (
            ("conv.meta_schedule", *tensors((1, 8, 8, 4), (3, 3, 4, 8)), *WINDOW, 1, "NHWC", ""),
            PLAIN,
        ),
        (
            ("conv.meta_schedule", *tensors((1, 8, 8, 4), (8, 4, 3, 3)), *WINDOW, 1, "NHWC", ""),
            PLAIN,
        ),
        (cpu.key(cpu.DEPTHWISE), 8 * 8 * 4 * 9),
        (cpu.key(cpu.TRANSPOSED), PLAIN),
        (cpu.key(cpu.DENSE), 8 * 20 * 24),
        (("dense_pack.x86", *tensors((8, 20), (6, 20, 4)), None, "float32"), 8 * 20 * 24),
        (("dense_packed.vta", *tensors((2, 3, 1, 16), (4, 3, 16, 16)), None, "int32"), 2 * 48 * 64),
        (("batch_matmul.x86", *tensors((1, 8, 20), (5, 24, 20))), 5 * 8 * 20 * 24),
        (cpu.key(cpu.WINOGRAD, kernel=(6, 6, 2, 4, 4)), None),
        (cpu.key(cpu.BLOCKED, ("any", 4, 8, 8)), None),
        (cpu.key(cpu.BLOCKED, (1, 5, 8, 8)), None),
        (("mystery.x86", *tensors((8, 20))), None),
    ],
)
def test_operations_are_counted_however_the_operands_are_arranged(workload, multiply_adds):
    count = BUILTIN.operation_count(BUILTIN.signature(workload))
    assert count == (multiply_adds and 2 * multiply_adds)
