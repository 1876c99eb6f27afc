from pathlib import Path

import pytest

from tests.support.sample_keys import CUDA_KNOBS, conv_key, migrate, record
from tophub_server.core.errors import BadInput
from tophub_server.core.lint import lint
from tophub_server.core.registry import BUILTIN, DEFAULT_RELEASE, Release

QGEMM = """
[templates."qgemm.npu"]
defaults = { bits = 4 }
knobs.tile_m = { kind = "split", parts = 2 }
revisions = [
  { name = "qgemm", arguments = ["m", "n"] },
  { since = "0.12", arguments = ["m", "n", "bits"], change = "appended bits" },
]
"""
FORK = """
[templates."conv2d_nchw.cuda"]
defaults = { activation = "none" }
[[templates."conv2d_nchw.cuda".revisions]]
since = "0.18"
arguments = ["data", "kernel", "strides", "padding", "dilation", "out_dtype", "activation"]
"""


def codes(records, registry):
    return [finding.code for finding in lint(records, registry, DEFAULT_RELEASE)]


def test_the_manuals_example_is_valid():
    manual = (Path(__file__).parents[3] / "docs" / "keys.md").read_text()
    registry = BUILTIN.extended(manual.split("```toml")[1].split("```")[0])
    assert registry.signature(("qgemm", 8, 16)) == registry.signature(("qgemm.npu", 8, 16, 4))


def test_a_declared_template_is_linted_and_migrated_like_a_built_in_one():
    registry = BUILTIN.extended(QGEMM)
    old = record(("qgemm", 8, 16), {"tile_m": (-1, 2)})
    assert codes([old], BUILTIN) == ["unknown_template"]
    (stale,) = lint([old], registry, DEFAULT_RELEASE)
    assert "TVM 0.12 appended bits" in stale.message
    (new,), _ = migrate([old], registry, DEFAULT_RELEASE)
    assert new.key == ("qgemm.npu", 8, 16, 4)
    assert codes([new], registry) == []
    assert codes([record(new.key, {"tile_m": (-1, 2, 2)})], registry) == ["incompatible_config"]
    assert registry.spell(registry.signature(("qgemm.npu", 8, 16, 2)), Release(0, 11)) == ()


def test_a_fork_can_add_a_revision_to_a_built_in_template():
    registry = BUILTIN.extended(FORK)
    (migrated,), _ = migrate([record(conv_key(), CUDA_KNOBS)], registry, DEFAULT_RELEASE)
    assert migrated.key == (*conv_key(), "none")
    assert registry.signature((*conv_key(), "relu")) != registry.signature(conv_key())
    assert BUILTIN.flaw(migrated.key)


def test_a_declared_convolution_is_the_sibling_of_the_built_in_ones():
    registry = BUILTIN.extended(
        '[templates.mine]\nfamily = "conv"\nkernel_layout = "OIHW"\n'
        'revisions = [{ arguments = ["data", "kernel", "padding"] }]'
    )
    mine = registry.signature(("mine", *conv_key()[1:3], 1))
    assert registry.same_operator(mine, registry.signature(conv_key()))


def test_the_stamp_changes_exactly_when_signatures_could():
    stamps = [BUILTIN.extended(text).stamp for text in (QGEMM, QGEMM.replace("= 4", "= 8"), FORK)]
    assert len({BUILTIN.stamp, *stamps}) == 4
    assert BUILTIN.extended("").stamp == BUILTIN.stamp
    assert BUILTIN.extended(QGEMM.replace("appended", "added")).stamp == stamps[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[templates", "not TOML"),
        ("[template.a]", "only tables"),
        ("[templates.a]", "at least one revision"),
        ("[templates.a.cuda]", "needs quotes"),
        (QGEMM.replace("defaults = { bits = 4 }", ""), "lacks bits"),
        (QGEMM.replace("bits = 4", "bits = 4, bots = 1"), "bots has a default"),
        (QGEMM.replace("bits = 4", "bits = 1979-05-27"), "cannot be part of a key"),
        (QGEMM.replace('"0.12"', '"soon"'), "not a TVM release"),
        (QGEMM.replace('"0.12"', "0.12"), "Expected `str`"),
        (QGEMM.replace('"split"', '"spilt"'), "kind"),
        (QGEMM.replace('"qgemm"', '"dense.mali"'), "would name both"),
        (QGEMM.replace('["m", "n"]', '["m", "m"]'), "distinct names"),
        (
            '[templates.a]\nrevisions = [{arguments = ["x", "y"]}, {arguments = ["y", "x"]}]',
            "either",
        ),
        ('[templates.a]\nfamily = "conv"\nrevisions = [{arguments = ["data"]}]', "lacks kernel"),
        (FORK.replace("defaults", 'layout = "NHW"\ndefaults'), "layout must name"),
        (FORK.replace("defaults", 'family = "other"\ndefaults'), "built in"),
    ],
)
def test_a_faulty_declaration_is_refused_with_its_cause(text, cause):
    with pytest.raises(BadInput, match=cause):
        BUILTIN.extended(text)
