"""What the legacy engine runs under the user's interpreter: Python 3.8 or later, TVM and NumPy."""

from __future__ import annotations

from typing import Any

from tophub_server.execution.protocol import summary
from tophub_server.validation.failures import Unsupported


def start() -> Any:
    """The object that the engine calls, if this interpreter has a TVM with AutoTVM."""
    try:
        import tvm
    except Exception as error:
        reason = f"this interpreter cannot import TVM: {summary(error)}"
        raise Unsupported("not_installed", reason) from None
    try:
        import tvm.autotvm
        import tvm.topi
    except ImportError as error:
        version = getattr(tvm, "__version__", "of unknown version")
        raise Unsupported(
            "not_installed",
            f"the legacy engine needs TVM 0.7 to 0.19 with AutoTVM, and this is TVM {version} "
            f"({summary(error)})",
        ) from None
    from tophub_server.validation.user_tvm.bench import Bench

    return Bench()
