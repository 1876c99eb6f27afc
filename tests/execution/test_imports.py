import subprocess
import sys
from importlib.util import find_spec

import pytest

PROGRAM = """
import sys
from tophub_server.execution.imports import keep_torch_from_tvm
keep_torch_from_tvm()
import tvm.relax
assert "torch" not in sys.modules
import torch
print(torch.ones(3).sum().item())
"""


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("torch"), reason="the extra torch is not installed")
def test_tvm_does_not_import_pytorch_and_others_still_can():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True) == "3.0\n"
