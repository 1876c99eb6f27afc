"""PyTorch as a client: `torch.compile(model, backend="tophub")` finds this by an entry point."""

from importlib.util import find_spec

if not all(map(find_spec, ("torch", "tvm", "onnxscript", "xxhash"))):
    raise ImportError("the back end tophub needs its extra; run pip install 'tophub-server[torch]'")

from tophub_server.integrations.pytorch.compiling import backend
from tophub_server.integrations.pytorch.fallbacks import FallbackWarning

__all__ = ["FallbackWarning", "backend"]
