"""A weight's fingerprint follows every way to write it, and seldom has to read it."""

import pytest

torch = pytest.importorskip("torch", reason="the extra torch is not installed")

from tophub_server.integrations.pytorch import weights  # noqa: E402
from tophub_server.integrations.pytorch.weights import fingerprint  # noqa: E402

pytestmark = pytest.mark.slow


def own(_):
    return torch.nn.Parameter(torch.zeros(64))


def of_numpy(_):
    return torch.from_numpy(torch.zeros(64).numpy().copy())


def shared(_):
    return torch.zeros(64).share_memory_()


def mapped(folder):
    torch.save(torch.zeros(64), folder / "weight.pt")
    return torch.load(folder / "weight.pt", mmap=True)


def of_inference(_):
    with torch.inference_mode():
        return torch.zeros(64)


@pytest.fixture
def reads(monkeypatch):
    found, digest = [], weights.xxhash.xxh3_128_digest
    monkeypatch.setattr(weights.xxhash, "xxh3_128_digest", lambda x: found.append(1) or digest(x))
    return found


@pytest.mark.parametrize("make", [own, of_numpy, shared, mapped, of_inference])
@pytest.mark.parametrize(
    "writer",
    [lambda x: x, lambda x: x.data, lambda x: x[3:], lambda x: x.detach().numpy()],
    ids=["itself", "data", "view", "array"],
)
@pytest.mark.parametrize("is_taken_first", [True, False])
def test_a_write_changes_the_fingerprint(make, writer, is_taken_first, tmp_path):
    weight = make(tmp_path)
    with torch.inference_mode():
        early = writer(weight) if is_taken_first else None
        seen = {fingerprint(weight), fingerprint(weight)}
        for value in (1, 2):
            (writer(weight) if early is None else early)[5] = value
            assert weight.sum() == value
            seen.add(fingerprint(weight))
    assert len(seen) == 3


def test_a_write_to_the_array_that_a_weight_was_made_of_changes_its_fingerprint():
    array = torch.zeros(64).numpy().copy()
    before = fingerprint(weight := torch.from_numpy(array))
    array[5] = 1
    assert fingerprint(weight) != before
    assert weight[5] == 1


@pytest.mark.parametrize("make", [own, mapped, of_inference])
def test_a_weight_that_is_only_read_is_hashed_once(make, reads, tmp_path):
    weight = make(tmp_path)
    for _ in range(3):
        fingerprint(weight)
        assert (weight @ weight, weight.clone().sum()) == (0, 0)
    assert len(reads) == 1
