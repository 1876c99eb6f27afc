import pytest

from tophub_server.validation.engines.cuda import gpu


@pytest.fixture
def no_gpu(monkeypatch):
    """Judge as a laptop would, wherever the tests run."""
    monkeypatch.setattr(gpu, "find_gpu", lambda: None)
