import pytest

from tests.support.sample_keys import conv_key, published, record, tensor, transposed_key
from tophub_server.core.lint import looks_like_graph_tuner, unusable
from tophub_server.core.registry import BUILTIN
from tophub_server.formats import log

DENSE_PACK = ("dense_pack.x86", tensor(1, 8), tensor(4, 8), None, "float32")
KNOBS_OF_07 = {"tile_y": (-1, 1, 1), "tile_x": (-1, 1, 1), "tile_k": (-1, 1)}


@pytest.mark.parametrize(
    "trial",
    [
        record(transposed_key()),
        record(target="cuda -system-lib"),
        record(DENSE_PACK, KNOBS_OF_07),
        record(("mine", 1), {}),
    ],
)
def test_what_some_release_could_use_is_welcome(trial):
    assert unusable(trial, BUILTIN) == []


@pytest.mark.parametrize(
    ("trial", "code"),
    [
        (record((*conv_key(), "float32"), line=7), "malformed_signature"),
        (record(conv_key(batch=0), line=7), "invalid_operator"),
        (record(DENSE_PACK, {"tile_y": (-1, 1, 1)}, line=7), "incompatible_config"),
    ],
)
def test_what_no_release_could_use_is_an_error(trial, code):
    assert [(f.code, f.severity, f.line) for f in unusable(trial, BUILTIN)] == [(code, "error", 7)]


def test_the_gate_would_have_stopped_cuda_v009_and_not_its_predecessors(data):
    refused = {
        name: [r.line for r in published(data, name) if unusable(r, BUILTIN)]
        for name in ("cuda_v0.07", "cuda_v0.08", "cuda_v0.09")
    }
    assert refused == {"cuda_v0.07": [], "cuda_v0.08": [], "cuda_v0.09": [688]}


def test_only_the_graph_tuners_log_looks_like_one(data):
    files = [*(data / "wild").glob("autotvm*"), data / "tophub" / "llvm_v0.04.log"]
    alike = [file.name for file in files if looks_like_graph_tuner(log.read_file(file).records)]
    assert alike == ["autotvm02_x86_graph_tuner.log"]
    trials = [record(conv_key("conv2d_NCHWc.x86"), {"tile_ic": (-1, n)}) for n in (1, 2)]
    assert not looks_like_graph_tuner(trials)
